//! Renders the parameter names in a library's messages as command-line flags.

use std::borrow::Cow;
use std::ffi::OsString;

use clap::{Arg, Command};
use tunnel_types::render_parameters;

use crate::arguments::quote_for_shell;

#[derive(Clone, Copy)]
enum ValueSyntax {
    /// `--flag`
    None,
    /// `--flag VALUE`
    Separate,
    /// `--flag=VALUE`
    Attached,
}

struct Flag {
    long_name: String,
    value_syntax: ValueSyntax,
    /// The command that defines the flag, such as `tunnel upload`, unless the current one accepts it.
    other_command: Option<String>,
}

/// The flags of every command, as seen from the current one.
pub(crate) struct ParameterRenderer {
    flags: Vec<Flag>,
}

impl ParameterRenderer {
    /// `arguments` must be normalized, so that the words without a dash start with the subcommand.
    pub(crate) fn new(definition: &Command, arguments: &[OsString]) -> Self {
        let subcommand_names = arguments
            .iter()
            .filter(|argument| !argument.to_string_lossy().starts_with('-'));
        let mut flags = Vec::from_iter(list_flags(definition, None));
        let mut command = definition;
        for name in subcommand_names {
            let Some(subcommand) = command.find_subcommand(name) else {
                break;
            };
            command = subcommand;
            flags.extend(list_flags(command, None));
        }
        // A lookup takes the first match, so the current command's flags have priority.
        collect_subcommand_flags(definition, definition.get_name(), &mut flags);
        Self { flags }
    }

    /// Rewrites each parameter that is a flag of some command. Any other text is unchanged.
    pub(crate) fn render_message(&self, message: &str) -> String {
        render_parameters(message, |name, value| self.render_parameter(name, value))
    }

    fn render_parameter(&self, name: &str, value: Option<&str>) -> Option<String> {
        let long_name = name.replace('_', "-");
        let flag = self.flags.iter().find(|flag| flag.long_name == long_name)?;
        let usage = match (flag.value_syntax, value) {
            (ValueSyntax::None, Some("false")) => return Some(format!("no --{long_name}")),
            (ValueSyntax::None, _) | (_, None) => format!("--{long_name}"),
            (ValueSyntax::Separate, Some(value)) => {
                format!("--{long_name} {}", quote_value(value))
            }
            (ValueSyntax::Attached, Some(value)) => {
                format!("--{long_name}={}", quote_value(value))
            }
        };
        Some(match &flag.other_command {
            Some(command) => format!("`{command} {usage}`"),
            None => usage,
        })
    }
}

/// Quotes a value for a shell, unless the message has already quoted it as user input.
fn quote_value(value: &str) -> Cow<'_, str> {
    if value.len() > 1 && value.starts_with('"') && value.ends_with('"') {
        value.into()
    } else {
        quote_for_shell(value)
    }
}

fn list_flags(command: &Command, other_command: Option<&str>) -> impl Iterator<Item = Flag> {
    command.get_arguments().filter_map(move |option| {
        Some(Flag {
            long_name: option.get_long()?.into(),
            value_syntax: get_value_syntax(option),
            other_command: other_command.map(Into::into),
        })
    })
}

fn collect_subcommand_flags(command: &Command, command_path: &str, flags: &mut Vec<Flag>) {
    for subcommand in command.get_subcommands() {
        let subcommand_path = format!("{command_path} {}", subcommand.get_name());
        flags.extend(list_flags(subcommand, Some(&subcommand_path)));
        collect_subcommand_flags(subcommand, &subcommand_path, flags);
    }
}

fn get_value_syntax(option: &Arg) -> ValueSyntax {
    if !option.get_action().takes_values() {
        ValueSyntax::None
    } else if option.is_require_equals_set() {
        ValueSyntax::Attached
    } else {
        ValueSyntax::Separate
    }
}
