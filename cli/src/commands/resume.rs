//! `tunnel resume`, which runs the recorded command of an unfinished job.

use std::ffi::OsString;

use clap::Args;
use tunnel_jobs::JobRecord;
use tunnel_types::{Error, ErrorKind, Result};

use crate::arguments::{format_command_line, get_option_name};
use crate::context::Context;

#[derive(Args)]
pub(crate) struct Resume {
    /// A job id from `tunnel show history`. Defaults to the latest unfinished job
    id: Option<String>,
}

impl Resume {
    pub(crate) fn find_job(&self, context: &Context) -> Result<JobRecord> {
        context
            .locate_history()?
            .find_resumable_job(self.id.as_deref())
    }
}

/// Returns the options given to `tunnel resume`, followed by the job's recorded arguments.
pub(crate) fn merge_arguments(context: &Context, job: &JobRecord) -> Vec<OsString> {
    // An endpoint or an explicit store that is set now overrides the recorded one.
    let has_new_location =
        context.options.endpoint.is_some() || context.has_explicit_option("store");
    let recorded_arguments = job.arguments.iter().filter(|argument| {
        let is_location = matches!(get_option_name(argument), Some("endpoint" | "store"));
        !(has_new_location && is_location) && *argument != "--json"
    });
    context
        .arguments
        .iter()
        .filter(|argument| argument.to_string_lossy().starts_with('-'))
        .cloned()
        .chain(recorded_arguments.map(Into::into))
        .collect()
}

/// Changes to the job's working directory, and takes the options and arguments of `job_context`.
/// The history directory and the output mode remain those of `tunnel resume`.
pub(crate) fn enter_job(context: &mut Context, job_context: Context, job: JobRecord) -> Result<()> {
    let history_directory = context.options.history_dir.as_deref();
    let absolute_history_directory = history_directory
        .map(std::path::absolute)
        .transpose()
        .map_err(|cause| Error::from_source(ErrorKind::Storage, "invalid `history_dir`", cause))?;
    std::env::set_current_dir(&job.working_directory)
        .map_err(|cause| Error::io(job.working_directory.display(), cause))?;
    let command_line = format_command_line(&job.arguments);
    context
        .console
        .print_verbatim_notice(&format!("resuming job {}: {command_line}", job.id));

    context.console.copy_renderer_from(&job_context.console);
    context.options = job_context.options;
    context.options.history_dir = absolute_history_directory;
    context.arguments = job_context.arguments;
    context.resumed_job = Some(job);
    Ok(())
}
