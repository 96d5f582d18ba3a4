//! Translates MaxCompute's option syntax: multi-letter short options, and long options with one dash.

use std::ffi::OsString;

use clap::Command;

/// Each MaxCompute option, with the long option that it stands for.
const ALIASES: &[(&str, &str)] = &[
    ("-acp", "auto-create-partition"),
    ("-bs", "block-size"),
    ("-c", "charset"),
    ("-cf", "csv-format"),
    ("-ci", "columns-index"),
    ("-cn", "columns"),
    ("-columns-name", "columns"),
    ("-cp", "compress"),
    ("-dbr", "discard-bad-records"),
    ("-dfp", "date-format-pattern"),
    ("-e", "exponential"),
    ("-fd", "field-delimiter"),
    ("-h", "header"),
    ("-limit", "limit"),
    ("-mbr", "max-bad-records"),
    ("-n", "last"),
    ("-ni", "null-indicator"),
    ("-ow", "overwrite"),
    ("-qn", "quota-name"),
    ("-rd", "record-delimiter"),
    ("-s", "scan"),
    ("-sd", "history-dir"),
    ("-session-dir", "history-dir"),
    ("-ss", "strict-schema"),
    ("-t", "threads"),
    ("-te", "endpoint"),
    ("-threads", "threads"),
    ("-time", "time"),
    ("-tunnel_endpoint", "endpoint"),
    ("-tz", "time-zone"),
    ("-wp", "with-partition"),
];

/// The words that an option with an optional value takes from the next argument.
const OPTIONAL_VALUES: [&str; 3] = ["true", "false", "only"];

#[derive(Clone, Copy)]
enum ValueRequirement {
    Required,
    Optional,
}

/// Rewrites each option that has a value as the single word `--long=value`.
///
/// The result is hashed into job keys, so a change here stops unfinished jobs from resuming.
pub(crate) fn normalize_arguments(
    raw_arguments: impl IntoIterator<Item = OsString>,
    definition: &Command,
) -> Vec<OsString> {
    let mut remaining = raw_arguments.into_iter().peekable();
    let mut arguments = Vec::new();
    while let Some(argument) = remaining.next() {
        let text = argument.to_str().unwrap_or_default();
        if text == "--" {
            arguments.push(argument);
            arguments.extend(remaining);
            break;
        }
        let (name, inline_value) = match text.split_once('=') {
            Some((name, value)) => (name, Some(OsString::from(value))),
            None => (text, None),
        };
        let alias_target = resolve_alias(name);
        let long_name = alias_target.or(name.strip_prefix("--")).unwrap_or_default();
        let Some(requirement) = find_value_requirement(definition, long_name) else {
            arguments.push(argument);
            continue;
        };
        let is_value = |next: &OsString| match requirement {
            ValueRequirement::Required => true,
            ValueRequirement::Optional => {
                name != "--overwrite"
                    && OPTIONAL_VALUES
                        .iter()
                        .any(|value| next.eq_ignore_ascii_case(value))
            }
        };
        let value = inline_value.or_else(|| remaining.next_if(is_value));
        if matches!(alias_target, Some("field-delimiter" | "record-delimiter")) {
            // MaxCompute treats quotes as data by default, whereas Tunnel treats them as in CSV.
            arguments.push("--quotes-unsettled".into());
        }
        arguments.push(match value {
            Some(value) => OsString::from_iter([format!("--{long_name}=").into(), value]),
            // Without a value, -h requests help.
            None if name == "-h" => argument,
            None => format!("--{long_name}").into(),
        });
    }
    arguments
}

fn resolve_alias(name: &str) -> Option<&'static str> {
    ALIASES
        .iter()
        .find(|(alias, long_name)| *alias == name || name.strip_prefix('-') == Some(long_name))
        .map(|(_, long_name)| *long_name)
}

/// Searches `command` and its subcommands. Returns `None` if no such option takes a value.
fn find_value_requirement(command: &Command, long_name: &str) -> Option<ValueRequirement> {
    let option = command
        .get_arguments()
        .find(|option| option.get_long() == Some(long_name) && option.get_action().takes_values());
    match option {
        Some(option) if option.is_require_equals_set() => Some(ValueRequirement::Optional),
        Some(_) => Some(ValueRequirement::Required),
        None => command
            .get_subcommands()
            .find_map(|subcommand| find_value_requirement(subcommand, long_name)),
    }
}
