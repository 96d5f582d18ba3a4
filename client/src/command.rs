//! Uploads the output of a shell command.

use tunnel_formats::input::{CommandProcess, CommandSource};
use tunnel_runtime::run_blocking;
use tunnel_types::{ErrorKind, Result, Target};

use crate::client::Client;
use crate::transfer::upload::{InputKind, UploadOptions, UploadResult};

impl Client {
    /// Uploads the standard output of the shell `command`, and commits only if it exits with 0.
    /// `command` is the parameter `exec`.
    ///
    /// It runs in bash with `errexit` and `pipefail`, and inherits standard error. The processes that
    /// remain in its process group are terminated when the upload ends, or if this process dies.
    ///
    /// # Errors
    ///
    /// Those of [`Self::upload`]; `BadData` if the command fails; `Invalid` if `command` is blank.
    pub async fn upload_command(
        &self,
        command: &str,
        target: &Target,
        options: &UploadOptions,
    ) -> Result<UploadResult> {
        // The command may have side effects, so it does not start with invalid options.
        options.validate_with_job()?;
        options.validate_for_input(InputKind::Source)?;
        let process = CommandProcess::start(command)?;
        let source = Box::new(CommandSource::new(&process, options.format));
        let result = self.upload_source(source, target, options).await;
        // A failed command is the cause of whatever a parser reports about its partial output.
        let result = result.map_err(|error| match process.get_failure() {
            Some(failure) if error.kind() != ErrorKind::Interrupted => failure,
            _ => error,
        });
        let terminate = move || {
            drop(process);
            Ok(())
        };
        // The upload's outcome stands in any case.
        let _ = run_blocking(terminate).await;
        result
    }
}
