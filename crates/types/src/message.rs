//! The conventions of error and notice text: quoted user input, and parameter references.
//!
//! A library message refers to a parameter as `` `name` `` or `` `name=value` ``. Each interface
//! rewrites those references in its own syntax with [`render_parameters`]. All other text in a
//! message goes through [`quote_text`] or [`format_name`], which protect it from that rewriting.

use std::borrow::Cow;
use std::fmt::Display;

/// The length at which [`quote_text`] truncates its input.
const MAX_QUOTED_BYTES: usize = 100;

/// Escapes control characters and bidirectional overrides, which a terminal would interpret.
pub fn escape_control_characters(text: &str) -> Cow<'_, str> {
    let needs_escape =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if needs_escape(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// Formats user input for a message: double-quoted, escaped, and truncated to 100 bytes.
///
/// An inner quote is written as `\"`. Backslashes are doubled only directly before a quote, so
/// that the end of the text is unambiguous while input such as `\N` is shown as it was typed.
pub fn quote_text(text: &str) -> String {
    let end = text.floor_char_boundary(MAX_QUOTED_BYTES);
    let ellipsis = if end < text.len() { "..." } else { "" };
    quote_in_full(&format!("{}{ellipsis}", &text[..end]))
}

/// Removes the quoting that [`quote_text`] adds, or returns `None` if `text` is not in quotes.
///
/// ```
/// use tunnel_types::{quote_text, unquote_text};
/// assert_eq!(unquote_text(&quote_text(r#"\N "a\" \"#)).unwrap(), r#"\N "a\" \"#);
/// ```
pub fn unquote_text(text: &str) -> Option<String> {
    let segments: Vec<_> = text
        .strip_prefix('"')?
        .strip_suffix('"')?
        .split('"')
        .map(|segment| {
            let prefix_length = segment.trim_end_matches('\\').len();
            &segment[..prefix_length + (segment.len() - prefix_length) / 2]
        })
        .collect();
    Some(segments.join("\""))
}

/// Formats a column name, a path or another library's text for a message.
///
/// It is quoted only if it contains a backtick, so that [`render_parameters`] cannot mistake a part
/// of it for a parameter.
pub fn format_name(name: impl Display) -> String {
    let name = name.to_string();
    if name.contains('`') {
        quote_in_full(&name)
    } else {
        name
    }
}

fn quote_in_full(text: &str) -> String {
    let segments: Vec<_> = escape_control_characters(text)
        .split('"')
        .map(|segment| {
            let trailing_backslashes = &segment[segment.trim_end_matches('\\').len()..];
            format!("{segment}{trailing_backslashes}")
        })
        .collect();
    format!("\"{}\"", segments.join("\\\""))
}

/// Replaces each `` `name` `` or `` `name=value` `` for which `render` returns `Some`.
///
/// A name is in snake case. Double-quoted text, as [`quote_text`] writes it, is never changed.
///
/// ```
/// let message = tunnel_types::render_parameters("set `format=csv`", |name, value| {
///     Some(format!("--{name} {}", value?))
/// });
/// assert_eq!(message, "set --format csv");
/// ```
pub fn render_parameters(
    message: &str,
    render: impl Fn(&str, Option<&str>) -> Option<String>,
) -> String {
    let mut output = String::with_capacity(message.len());
    let mut position = 0;
    while let Some(offset) = message[position..].find(['"', '`']) {
        let (preceding, rest) = message.split_at(position + offset);
        output.push_str(&preceding[position..]);
        let length = if let Some(reference) = ParameterReference::parse(rest) {
            let rendered = render(reference.name, reference.value);
            output.push_str(rendered.as_deref().unwrap_or(&rest[..reference.length]));
            reference.length
        } else {
            // A quote inside a word, as in an unquoted file name, does not open a string.
            let is_inside_word = preceding.ends_with(char::is_alphanumeric);
            let length = measure_quoted_text(rest)
                .filter(|_| !is_inside_word)
                .unwrap_or(1);
            output.push_str(&rest[..length]);
            length
        };
        position += offset + length;
    }
    output + &message[position..]
}

/// A `` `name` `` or `` `name=value` `` in a message.
struct ParameterReference<'a> {
    name: &'a str,
    value: Option<&'a str>,
    /// The length in bytes, including both backticks.
    length: usize,
}

impl<'a> ParameterReference<'a> {
    /// Parses the reference at the start of `text`.
    fn parse(text: &'a str) -> Option<Self> {
        let content = text.strip_prefix('`')?;
        let name_length = content.find(|c| !matches!(c, 'a'..='z' | '0'..='9' | '_'))?;
        let (name, rest) = content.split_at(name_length);
        if !name.starts_with(|c: char| c.is_ascii_lowercase()) {
            return None;
        }
        let value = if rest.starts_with('`') {
            None
        } else {
            let rest = rest.strip_prefix('=')?;
            // A quoted value may contain backticks, but `quote="` has an unquoted value.
            let value_length = measure_quoted_text(rest)
                .filter(|&length| rest[length..].starts_with('`') && !rest.starts_with("\"`"))
                .or_else(|| rest.find('`'))?;
            Some(&rest[..value_length])
        };
        Some(Self {
            name,
            value,
            length: name.len() + value.map_or(0, |value| value.len() + 1) + 2,
        })
    }
}

/// Returns the length, with both quotes, of the double-quoted string at the start of `text`.
fn measure_quoted_text(text: &str) -> Option<usize> {
    let mut bytes = text.strip_prefix('"')?.bytes().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'"' => return Some(index + 2),
            b'\\' => drop(bytes.next()),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_as_flags(message: &str) -> String {
        render_parameters(message, |name, value| match (name, value) {
            ("unknown", _) => None,
            (_, None) => Some(format!("--{name}")),
            (_, Some(value)) => Some(format!("--{name} {value}")),
        })
    }

    #[test]
    fn quote_text_escapes_and_truncates() {
        assert_eq!(quote_text(""), r#""""#);
        assert_eq!(quote_text(r"\N"), r#""\N""#);
        assert_eq!(quote_text(r#"3" wide"#), r#""3\" wide""#);
        assert_eq!(quote_text(r#"a\"b\"#), r#""a\\\"b\\""#);
        assert_eq!(quote_text("a\n\x1b\u{202e}"), r#""a\n\u{1b}\u{202e}""#);
        let expected = format!("\"{}...\"", "北".repeat(33));
        assert_eq!(quote_text(&"北".repeat(34)), expected);
    }

    #[test]
    fn renders_names_and_values() {
        for (message, expected) in [
            ("set `label` or `format=csv`", "set --label or --format csv"),
            ("`a=b=c`, `empty=`", "--a b=c, --empty "),
            (r#"`quote="` or `escape="`"#, r#"--quote " or --escape ""#),
            (r#"`null="a`b`c`"`"#, r#"--null "a`b`c`""#),
            ("`unknown`a`b`", "`unknown`a--b"),
            ("run `tunnel vacuum` or `a`", "run `tunnel vacuum` or --a"),
            (r#"a"b.csv: "`a`" `a`"#, r#"a"b.csv: "`a`" --a"#),
            (r#"unmatched " and ` `a`"#, r#"unmatched " and ` --a"#),
            ("`` `1` `a `a=", "`` `1` `a `a="),
        ] {
            assert_eq!(render_as_flags(message), expected);
        }
    }

    #[test]
    fn never_changes_quoted_text() {
        let fragments = ["`", "`a`", "`a=", "\"", "\\", "\n", " ", "a", "北"];
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..70))
                .map(|_| rng.choice(fragments).unwrap())
                .collect();
            let quoted = quote_text(&text);
            assert_eq!(
                render_as_flags(&format!("`a` {quoted} `b=1` {quoted} `c`")),
                format!("--a {quoted} --b 1 {quoted} --c")
            );
        }
    }

    #[test]
    fn name_with_backticks_is_not_rendered_as_a_parameter() {
        assert_eq!(format_name("label"), "label");
        let message = format!("column {}: set `label`", format_name("`label`"));
        let rendered = render_parameters(&message, |name, _| Some(format!("--{name}")));
        assert_eq!(rendered, r#"column "`label`": set --label"#);
    }
}
