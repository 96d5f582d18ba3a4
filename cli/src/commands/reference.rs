//! `tunnel completions` and `tunnel man`, which are generated from the same definition as the help.

use std::path::PathBuf;

use clap::{Args, Command};
use clap_complete::Shell;
use serde_json::json;
use tunnel_types::Error;

use crate::context::Context;
use crate::exit::CommandResult;

#[derive(Args)]
pub(crate) struct Completions {
    shell: Shell,
}

impl Completions {
    pub(super) fn run(self, context: &Context, mut definition: Command) -> CommandResult {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut definition, "tunnel", &mut script);
        let script = String::from_utf8_lossy(&script);
        context
            .console
            .print_result(&json!({"script": script}), || script.to_string())?;
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct Man {
    /// The output directory, such as ~/.local/share/man/man1. Each command gets one page
    directory: PathBuf,
}

impl Man {
    pub(super) fn run(self, context: &Context, definition: Command) -> CommandResult {
        let directory = self.directory.display().to_string();
        std::fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(definition, &self.directory))
            .map_err(|cause| Error::io(&directory, cause))?;
        context.console.print_summary(
            &json!({"folder": directory}),
            &format!("wrote the man pages to {directory}"),
        );
        Ok(())
    }
}
