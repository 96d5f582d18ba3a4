//! Inspection and formatting of normalized arguments, in which an option and its value are one word.

use std::borrow::Cow;

/// Returns `name` for `--name` or `--name=value`.
pub(crate) fn get_option_name(argument: &str) -> Option<&str> {
    argument.strip_prefix("--")?.split('=').next()
}

/// Quotes `word` for a POSIX shell, unless that is unnecessary.
pub(crate) fn quote_for_shell(word: &str) -> Cow<'_, str> {
    let is_safe = |character: char| character.is_alphanumeric() || "-_./=:,".contains(character);
    if !word.is_empty() && word.chars().all(is_safe) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', "'\\''")).into()
    }
}

/// Formats the shell command that runs `tunnel` with `arguments`.
pub(crate) fn format_command_line(arguments: &[String]) -> String {
    let mut words = vec![Cow::from("tunnel")];
    words.extend(arguments.iter().map(|argument| quote_for_shell(argument)));
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_line_is_quoted_for_a_shell() {
        let arguments = ["upload", "it's.csv", "", "--names=a,b"].map(String::from);
        let expected = r"tunnel upload 'it'\''s.csv' '' --names=a,b";
        assert_eq!(format_command_line(&arguments), expected);
    }
}
