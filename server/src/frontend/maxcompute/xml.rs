//! Writes XML documents, in which any text stays text.

use std::fmt::{self, Display, Write};
use std::time::{Duration, UNIX_EPOCH};

use super::response::{ApiResponse, build_response};

/// The last second of the year 9999.
const MAX_DATE_SECONDS: i64 = 253_402_300_799;

/// An element that is built in order: its attributes, and then its content.
pub(super) struct Element {
    name: &'static str,
    attributes: String,
    content: String,
}

impl Element {
    pub(super) fn new(name: &'static str) -> Self {
        Self {
            name,
            attributes: String::new(),
            content: String::new(),
        }
    }

    pub(super) fn with_attribute(mut self, name: &'static str, value: &str) -> Self {
        let _ = write!(self.attributes, " {name}=\"{}\"", escape_text(value));
        self
    }

    pub(super) fn with_text(mut self, text: impl Display) -> Self {
        self.content += &escape_text(&text.to_string());
        self
    }

    /// Appends a child that has only `text`.
    pub(super) fn with_field(self, name: &'static str, text: impl Display) -> Self {
        self.with_child(Self::new(name).with_text(text))
    }

    pub(super) fn with_child(mut self, child: Self) -> Self {
        let _ = write!(self.content, "{child}");
        self
    }

    pub(super) fn with_children(self, children: impl IntoIterator<Item = Self>) -> Self {
        children.into_iter().fold(self, Self::with_child)
    }

    pub(super) fn into_response(self) -> ApiResponse {
        let document = format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{self}");
        build_response("application/xml; charset=utf-8", document)
    }
}

impl Display for Element {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            attributes,
            content,
        } = self;
        write!(formatter, "<{name}{attributes}>{content}</{name}>")
    }
}

/// Escapes markup, and the whitespace that a parser would normalize. A character that XML cannot
/// hold becomes U+FFFD.
fn escape_text(text: &str) -> String {
    let mut output = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '<' | '>' | '&' | '"' | '\t' | '\n' | '\r' => {
                let _ = write!(output, "&#{};", u32::from(character));
            }
            '\0'..'\u{20}' | '\u{fffe}' | '\u{ffff}' => output.push(char::REPLACEMENT_CHARACTER),
            _ => output.push(character),
        }
    }
    output
}

/// Formats milliseconds since the Unix epoch as in RFC 822.
pub(super) fn format_date(epoch_millis: i64) -> String {
    let seconds = (epoch_millis / 1000).clamp(0, MAX_DATE_SECONDS);
    httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(seconds.unsigned_abs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_never_becomes_markup() {
        let element = Element::new("A")
            .with_attribute("B", "\"\n")
            .with_field("C", "</C>&\0");
        assert_eq!(
            element.to_string(),
            "<A B=\"&#34;&#10;\"><C>&#60;/C&#62;&#38;\u{fffd}</C></A>"
        );
    }
}
