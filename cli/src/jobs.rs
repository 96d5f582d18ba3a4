//! Connects a job to the command line: its identity from the arguments, signals and the console.

use tunnel_jobs::{
    Job, JobEnvironment, JobIdentity, JobKey, JobRun, JobStart, JobState, RunOptions,
};
use tunnel_types::{Result, bail};

use crate::arguments::get_option_name;
use crate::context::Context;
use crate::exit::CommandResult;
use crate::redaction::redact_argument;
use crate::signals::install_signal_handlers;

/// Options that may differ between runs of one job. For example, a server may restart at another
/// address.
const NON_IDENTIFYING_OPTIONS: [&str; 13] = [
    "endpoint",
    "store",
    "add-store",
    "config",
    "ca-cert",
    "client-cert",
    "client-key",
    "retry-for",
    "json",
    "quiet",
    "threads",
    "rate",
    "restart",
];

/// How a command is recorded in the history.
pub(crate) struct JobRequest {
    pub(crate) identity: JobIdentity,
    /// Abandon an unfinished job with the same identity instead of resuming it.
    pub(crate) restart: bool,
    pub(crate) resumable: bool,
    pub(crate) requires_journal: bool,
}

/// The result of a job.
pub(crate) struct JobOutput<T> {
    pub(crate) value: T,
    /// One line for the history and the console.
    pub(crate) summary: String,
}

/// Returns the identity of a command on a table. Its arguments include an endpoint or store that
/// came from the environment, since `tunnel resume` may run in a different one.
pub(crate) fn build_table_job_identity(context: &Context) -> JobIdentity {
    let is_explicit =
        context.has_explicit_option("endpoint") || context.has_explicit_option("store");
    let location_argument = match (&context.options.endpoint, &context.options.store) {
        _ if is_explicit => None,
        (Some(endpoint), _) => Some(format!("--endpoint={endpoint}")),
        (None, Some(store)) => Some(format!("--store={store}")),
        (None, None) => None,
    };
    let arguments = location_argument
        .into_iter()
        .chain(collect_recorded_arguments(context));
    build_identity(arguments.collect(), &JobEnvironment::for_table_job())
}

/// Returns the identity of a command that accesses objects without a server.
pub(crate) fn build_object_job_identity(context: &Context) -> JobIdentity {
    let arguments = collect_recorded_arguments(context);
    build_identity(arguments, &JobEnvironment::for_object_job())
}

/// Returns the arguments that repeat the command, without a database password or a shell command.
fn collect_recorded_arguments(context: &Context) -> Vec<String> {
    let mut arguments = Vec::new();
    if context.options.project != "default" {
        arguments.push(format!("--project={}", context.options.project));
    }
    for argument in &context.arguments {
        let argument = argument.to_string_lossy();
        if argument != "--restart" {
            arguments.push(redact_argument(&argument).into());
        }
    }
    arguments
}

fn build_identity(arguments: Vec<String>, environment: &JobEnvironment) -> JobIdentity {
    let identifying_arguments: Vec<_> = arguments
        .iter()
        .filter(|argument| {
            get_option_name(argument).is_none_or(|name| !NON_IDENTIFYING_OPTIONS.contains(&name))
        })
        .collect();
    JobIdentity {
        key: JobKey::from_parameters(&identifying_arguments, environment),
        arguments,
    }
}

/// Returns the context of a job that needs no local history, such as one that the server tracks.
pub(crate) fn create_unrecorded_job(context: &Context) -> Result<Job> {
    Ok(Job {
        progress: context.console.create_listener(),
        cancellation: install_signal_handlers(&context.console)?,
        ..Job::default()
    })
}

/// Fails under `tunnel resume`, for a job that cannot tell whether its killed run has committed.
pub(crate) fn reject_resume(job: &Job) -> Result<()> {
    if job.must_resume {
        bail!(
            Conflict,
            "this job cannot be resumed, and may have committed before it was killed; check its destination, and run the command again if the rows are missing"
        );
    }
    Ok(())
}

/// Runs `operation` as a job in the history. If it fails and can be resumed, the error says how.
pub(crate) async fn run_job<T>(
    context: &Context,
    request: JobRequest,
    operation: impl AsyncFnOnce(Job) -> CommandResult<JobOutput<T>>,
) -> CommandResult<JobOutput<T>> {
    let start = match context.resumed_job.clone() {
        Some(job) => JobStart::Resume(job),
        None if request.restart => JobStart::Restart(request.identity),
        None => JobStart::Identity(request.identity),
    };
    let options = RunOptions {
        history_directory: context.options.history_dir.clone(),
        resumable: request.resumable,
        requires_journal: request.requires_journal,
        progress: context.console.create_listener(),
        render_message: Some(context.console.create_message_renderer()),
    };
    let run = JobRun::start(start, options)?;
    let cancellation = install_signal_handlers(&context.console)?;
    match operation(run.create_context(cancellation)).await {
        Ok(output) => {
            run.record_outcome(Ok(&output.summary));
            Ok(output)
        }
        Err(mut failure) => {
            if run.record_outcome(Err(&failure.error)) == JobState::Unfinished
                && let Some(id) = run.id()
            {
                let message = format!(
                    "{}. To resume, run the same command or `tunnel resume {id}`",
                    failure.error
                );
                failure.error = failure.error.with_message(message);
            }
            Err(failure)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_key(command_line: &str) -> JobKey {
        let arguments = command_line.split(' ').map(String::from).collect();
        build_identity(arguments, &JobEnvironment::default()).key
    }

    #[test]
    fn key_ignores_only_non_identifying_options() {
        let key = compute_key("upload a.csv t");
        assert_eq!(
            key,
            compute_key("--store=s upload a.csv t --threads=2 --json")
        );
        assert_ne!(key, compute_key("upload a.csv t --overwrite"));
        assert_ne!(key, compute_key("upload b.csv t"));
    }
}
