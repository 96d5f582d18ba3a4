//! The options that determine how an upload changes its table.

use std::ffi::OsString;

use clap::{Args, ValueEnum};
use tunnel_client::{SessionOptions, WriteMode};

use super::parsers::parse_bool;

#[derive(Clone, Copy, ValueEnum)]
enum OverwriteScope {
    #[value(hide = true)]
    False,
    #[value(hide = true)]
    True,
    Dynamic,
    All,
}

/// Rejects `--overwrite all`, in which the scope would be taken for a path or the target.
pub(crate) fn reject_detached_scope(arguments: &[OsString]) -> Result<(), clap::Error> {
    let pairs = arguments
        .array_windows()
        .take_while(|[first, _]| first != "--");
    for [option, next_argument] in pairs {
        if option == "--overwrite"
            && let Some(scope) = next_argument.to_str()
            && OverwriteScope::from_str(scope, true).is_ok()
        {
            let message = format!(
                "write --overwrite={scope}, with no space. If \"{scope}\" is a path or a table, put --overwrite after it\n"
            );
            return Err(clap::Error::raw(clap::error::ErrorKind::NoEquals, message));
        }
    }
    Ok(())
}

#[derive(Args)]
pub(crate) struct WriteModeArgs {
    /// [-ow] Replaces an unpartitioned table, or the partitions that the target selects; with =dynamic, the
    /// partitions that the upload has rows for; with =all, the whole table
    #[arg(long, value_enum, value_name = "SCOPE", ignore_case = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    overwrite: Option<OverwriteScope>,
    /// An idempotency key: the same rows with the same label are added only once
    #[arg(long, value_name = "KEY")]
    label: Option<String>,
    /// [-acp] If false, a row for a partition that does not exist fails the upload
    #[arg(long, value_name = "BOOL", value_parser = parse_bool, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    auto_create_partition: Option<bool>,
}

impl WriteModeArgs {
    pub(crate) fn to_options(&self) -> SessionOptions {
        let mode = match self.overwrite {
            None | Some(OverwriteScope::False) => WriteMode::Append,
            Some(OverwriteScope::True) => WriteMode::Overwrite,
            Some(OverwriteScope::Dynamic) => WriteMode::OverwriteDynamic,
            Some(OverwriteScope::All) => WriteMode::OverwriteAll,
        };
        SessionOptions {
            mode,
            label: self.label.clone(),
            existing_partitions_only: self.auto_create_partition == Some(false),
            ..SessionOptions::default()
        }
    }
}
