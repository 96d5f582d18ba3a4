//! The `tunnel` command: argument parsing, progress and output. The libraries do all the work.

mod arguments;
mod commands;
mod context;
mod exit;
mod jobs;
mod maxcompute_aliases;
mod options;
mod output;
mod redaction;
mod resource_limits;
mod signals;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, FromArgMatches, Parser};
use tunnel_types::{Error, ErrorKind};

use crate::commands::Command;
use crate::commands::resume::{self, Resume};
use crate::context::Context;
use crate::exit::CommandResult;
use crate::options::global::GlobalOptions;
use crate::options::write_mode::reject_detached_scope;
use crate::output::console::Console;
use crate::output::parameters::ParameterRenderer;
use crate::redaction::redact_argument;

/// The bulk data channel for Delta Lake tables on disk and S3.
#[derive(Parser)]
#[command(name = "tunnel", version, after_help = exit::HELP, max_term_width = 110, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: GlobalOptions,
}

/// Runs the command with the `arguments` after the program name, and exits the process.
///
/// It takes over the process's signal handlers and resource limits, so no other thread may be running.
pub fn run_and_exit(arguments: impl IntoIterator<Item = OsString>) -> ! {
    let (command, mut context) = parse_arguments(arguments);
    resource_limits::raise_open_file_limit();
    let exit_code = match run_command(command, &mut context) {
        Ok(()) => 0,
        Err(failure) => {
            context.console.print_error(&failure.error);
            failure.exit_code()
        }
    };
    std::process::exit(exit_code)
}

/// Parses the arguments after the program name. Exits the process for help or a usage error.
fn parse_arguments(raw_arguments: impl IntoIterator<Item = OsString>) -> (Command, Context) {
    let mut definition = Cli::command();
    let arguments = maxcompute_aliases::normalize_arguments(raw_arguments, &definition);
    let renderer = ParameterRenderer::new(&definition, &arguments);
    let command_line = std::iter::once("tunnel".into()).chain(arguments.clone());
    let Cli { command, options } = reject_detached_scope(&arguments)
        .and_then(|()| definition.try_get_matches_from_mut(command_line))
        .and_then(|mut matches| Cli::from_arg_matches_mut(&mut matches))
        .unwrap_or_else(|error| exit_with_usage_error(&error, &arguments));
    let context = Context {
        console: Console::new(options.json, options.quiet, renderer),
        options,
        arguments,
        resumed_job: None,
    };
    (command, context)
}

/// Exits as clap does, but omits passwords, renders the parameter names in an error from a library's
/// parser, and also prints the error as JSON if `arguments` ask for that.
fn exit_with_usage_error(error: &clap::Error, arguments: &[OsString]) -> ! {
    let definition = Cli::command();
    let renderer = ParameterRenderer::new(&definition, arguments);
    let clap_text = error.to_string();
    let mut text = clap_text.clone();
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<Error>());
    if let Some(message) = cause.map(Error::message) {
        text = text.replace(message, &renderer.render_message(message));
    }
    for argument in arguments.iter().filter_map(|argument| argument.to_str()) {
        text = text.replace(argument, &redact_argument(argument));
    }
    if text == clap_text {
        let _ = error.print();
    } else {
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
    let mut options = arguments.iter().take_while(|argument| *argument != "--");
    if error.use_stderr() && options.any(|argument| argument == "--json") {
        let console = Console::new(true, false, renderer);
        if is_download_to_stdout(&definition, arguments) {
            console.reserve_stdout();
        }
        console.print_json_error(ErrorKind::Invalid, &summarize_usage_error(&text), false);
    }
    std::process::exit(error.exit_code())
}

fn is_download_to_stdout(definition: &clap::Command, arguments: &[OsString]) -> bool {
    let subcommand = arguments
        .iter()
        .find(|argument| !argument.to_string_lossy().starts_with('-'))
        .and_then(|name| definition.find_subcommand(name));
    subcommand.is_some_and(|subcommand| subcommand.get_name() == "download")
        && arguments
            .iter()
            .any(|argument| argument == "-" || argument == "/dev/stdout")
}

/// Returns the first paragraph of clap's text as one line, without the usage and the hints.
fn summarize_usage_error(text: &str) -> String {
    let Some(message) = text.strip_prefix("error: ") else {
        // Clap prints the help instead of an error.
        return "a subcommand or an argument is missing; see --help".into();
    };
    let lines = message.lines().take_while(|line| !line.is_empty());
    lines.map(str::trim).collect::<Vec<_>>().join(" ")
}

fn run_command(command: Command, context: &mut Context) -> CommandResult {
    let command = match command {
        Command::Resume(resume) => load_resumed_command(&resume, context)?,
        command => command,
    };
    let runtime = resource_limits::build_runtime(matches!(command, Command::Serve(_)))
        .map_err(|cause| Error::io("cannot start the async runtime", cause))?;
    let result = runtime.block_on(command.run(context, Cli::command));
    runtime.shutdown_background();
    result
}

/// Returns the command of the job to resume, and replaces `context` with that command's.
fn load_resumed_command(resume: &Resume, context: &mut Context) -> CommandResult<Command> {
    let job = resume.find_job(context)?;
    let (command, job_context) = parse_arguments(resume::merge_arguments(context, &job));
    resume::enter_job(context, job_context, job)?;
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_message(command_line: &str, message: &str) -> String {
        let arguments: Vec<_> = command_line.split(' ').map(OsString::from).collect();
        ParameterRenderer::new(&Cli::command(), &arguments).render_message(message)
    }

    #[test]
    fn command_definition_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn parameters_are_rendered_as_flags_of_the_current_command() {
        for (parameter, expected) in [
            ("`expect_rows`", "--expect-rows"),
            ("`format=csv`", "--format csv"),
            ("`header=false`", "--header=false"),
            ("`overwrite=dynamic`", "--overwrite=dynamic"),
            ("`create=true`", "--create"),
            ("`field_delimiter=;`", "--field-delimiter ';'"),
            ("`ca_cert`", "--ca-cert"),
        ] {
            assert_eq!(render_message("--json u a.csv t", parameter), expected);
        }
    }

    #[test]
    fn flag_of_another_command_is_shown_with_that_command() {
        assert_eq!(render_message("session commit 1", "`blocks`"), "--blocks");
        assert_eq!(
            render_message("session commit 1", "`replace`"),
            "`tunnel upload --replace`"
        );
    }

    #[test]
    fn text_that_is_not_a_parameter_is_unchanged() {
        let value = tunnel_types::quote_text("`format`");
        let message = format!("{value} is not INT; see `tunnel show bad` and `no_such_flag`");
        assert_eq!(render_message("upload a.csv t", &message), message);
    }

    #[test]
    fn maxcompute_options_are_normalized() {
        let command_line = "upload a.csv t -fd | -h true -overwrite --limit 3 -- -c";
        let expected = "upload a.csv t --quotes-unsettled --field-delimiter=| --header=true --overwrite --limit=3 -- -c";
        let raw_arguments = command_line.split(' ').map(OsString::from);
        let arguments = maxcompute_aliases::normalize_arguments(raw_arguments, &Cli::command());
        assert_eq!(arguments.join(" ".as_ref()), expected);
    }
}
