//! PostgreSQL's text for arrays, `{1,NULL}`, and for composite values, `(1,"a b")`.
//!
//! PostgreSQL has no map type, so a MAP is JSON, which a `jsonb` column holds. JSON is read for the
//! other nested types too.

use std::borrow::Cow;

use tunnel_types::text::{self, ItemCounter, TextFormat};
use tunnel_types::{Type, Value, quote_text};

/// Parses `text`, which has no escapes of `COPY`, as a value of `data_type`.
///
/// # Errors
///
/// Returns a [reason](tunnel_types::text#reasons) if `text` is not such a value.
pub(crate) fn parse_value(
    text: &str,
    data_type: &Type,
    format: &TextFormat,
) -> Result<Value<'static>, String> {
    let mut parser = LiteralParser {
        format,
        item_counter: ItemCounter::default(),
    };
    parser.parse_value(text, data_type)
}

struct LiteralParser<'a> {
    format: &'a TextFormat,
    item_counter: ItemCounter,
}

impl LiteralParser<'_> {
    fn parse_value(&mut self, text: &str, data_type: &Type) -> Result<Value<'static>, String> {
        let mut rest = strip_bounds(text.trim_ascii());
        let value = match data_type {
            Type::Array(element_type) if rest.starts_with('{') => {
                self.parse_array(&mut rest, element_type)?
            }
            Type::Struct(fields) if rest.starts_with('(') => {
                self.parse_composite(&mut rest, fields)?
            }
            _ => {
                self.item_counter.add_absent_value(data_type)?;
                return text::parse_value(text, data_type, self.format).map(Value::into_owned);
            }
        };
        if !rest.is_empty() {
            return Err("has text after its closing bracket".into());
        }
        Ok(value)
    }

    /// Consumes the array at the start of `rest`, from its opening brace on.
    fn parse_array(
        &mut self,
        rest: &mut &str,
        element_type: &Type,
    ) -> Result<Value<'static>, String> {
        let mut elements = Vec::new();
        *rest = rest[1..].trim_ascii_start();
        if let Some(after_array) = rest.strip_prefix('}') {
            *rest = after_array;
            self.item_counter.add_absent_value(element_type)?;
            return Ok(Value::List(elements));
        }
        loop {
            *rest = rest.trim_ascii_start();
            elements.push(match (rest.starts_with('{'), element_type) {
                (true, Type::Array(inner_type)) => self.parse_array(rest, inner_type)?,
                (true, _) => return Err("has more dimensions than its column".into()),
                (false, _) => {
                    let element = match take_item(rest, b'}')? {
                        Cow::Borrowed(bare) => Some(bare.trim_ascii_end())
                            .filter(|bare| !bare.eq_ignore_ascii_case("NULL"))
                            .map(Cow::Borrowed),
                        quoted => Some(quoted),
                    };
                    if matches!(element, Some(Cow::Borrowed(""))) {
                        return Err("has an element with no text".into());
                    }
                    self.parse_child(element.as_deref(), element_type)?
                }
            });
            if take_separator(rest, '}')? {
                return Ok(Value::List(elements));
            }
        }
    }

    /// Consumes the composite value at the start of `rest`, from its opening parenthesis on.
    fn parse_composite(
        &mut self,
        rest: &mut &str,
        fields: &[(String, Type)],
    ) -> Result<Value<'static>, String> {
        *rest = &rest[1..];
        let mut values = Vec::with_capacity(fields.len());
        for (_, field_type) in fields {
            let item = take_item(rest, b')')?;
            let is_null = matches!(item, Cow::Borrowed(""));
            values.push(self.parse_child((!is_null).then_some(&item), field_type)?);
            if take_separator(rest, ')')? != (values.len() == fields.len()) {
                return Err(format!(
                    "does not have the {} fields of its column",
                    fields.len()
                ));
            }
        }
        Ok(Value::List(values))
    }

    /// `text` is `None` for NULL.
    fn parse_child(
        &mut self,
        text: Option<&str>,
        data_type: &Type,
    ) -> Result<Value<'static>, String> {
        let Some(text) = text else {
            self.item_counter.add_absent_value(data_type)?;
            return Ok(Value::Null);
        };
        self.parse_value(text, data_type).map_err(|reason| {
            if self.item_counter.is_over_limit() {
                return reason;
            }
            format!("contains {}, which {reason}", quote_text(text))
        })
    }
}

/// Removes the bounds that precede an array whose indexes do not start at 1, as in `[0:1]={7,8}`.
fn strip_bounds(text: &str) -> &str {
    let after_bounds = text.trim_start_matches(|c| matches!(c, '0'..='9' | '[' | ']' | ':' | '-'));
    match after_bounds.strip_prefix('=') {
        Some(array) if text.starts_with('[') => array,
        _ => text,
    }
}

/// Consumes one element or field, up to an unquoted comma or `closing_bracket`. The result is
/// borrowed only if the item has neither quotes nor escapes.
fn take_item<'a>(rest: &mut &'a str, closing_bracket: u8) -> Result<Cow<'a, str>, String> {
    let text = *rest;
    let is_end = |byte: u8| byte == b',' || byte == closing_bracket;
    let bare_length = text
        .bytes()
        .position(|byte| is_end(byte) || matches!(byte, b'"' | b'\\'))
        .ok_or(UNCLOSED_REASON)?;
    if is_end(text.as_bytes()[bare_length]) {
        *rest = &text[bare_length..];
        return Ok(text[..bare_length].into());
    }
    let is_array = closing_bracket == b'}';
    let mut item = String::new();
    let mut in_quotes = false;
    let mut characters = text.char_indices().peekable();
    while let Some((offset, character)) = characters.next() {
        match character {
            '\\' => item.extend(characters.next().map(|(_, escaped)| escaped)),
            '"' if in_quotes && characters.next_if(|&(_, next)| next == '"').is_some() => {
                item.push('"');
            }
            '"' => in_quotes = !in_quotes,
            _ if in_quotes => item.push(character),
            _ if u8::try_from(character).is_ok_and(is_end) => {
                *rest = &text[offset..];
                return Ok(item.into());
            }
            // An array ignores the spaces after a closing quote.
            ' ' if is_array && text.starts_with('"') => {}
            // PostgreSQL rejects this too. It is typically a key of a JSON object.
            _ if is_array && text.starts_with('"') => {
                return Err("has text after the closing quote of an element".into());
            }
            _ => item.push(character),
        }
    }
    Err(UNCLOSED_REASON.into())
}

const UNCLOSED_REASON: &str = "lacks its closing bracket";

/// Consumes a comma or `closing_bracket`, and returns whether it was the bracket.
fn take_separator(rest: &mut &str, closing_bracket: char) -> Result<bool, String> {
    let text = rest.trim_ascii_start();
    *rest = text
        .strip_prefix([',', closing_bracket])
        .ok_or(UNCLOSED_REASON)?;
    Ok(text.starts_with(closing_bracket))
}

/// Appends the text of `value`, without the escapes of `COPY`.
pub(crate) fn write_value(
    output: &mut Vec<u8>,
    value: &Value,
    data_type: &Type,
    format: &TextFormat,
) {
    match (value, data_type) {
        (Value::List(elements), Type::Array(element_type)) => {
            output.push(b'{');
            for (index, element) in elements.iter().enumerate() {
                if index > 0 {
                    output.push(b',');
                }
                let start = output.len();
                write_value(output, element, element_type, format);
                match (element, &**element_type) {
                    (Value::Null, _) => output.extend_from_slice(b"NULL"),
                    (_, Type::Array(_)) => {}
                    _ => quote_item_if_needed(output, start),
                }
            }
            output.push(b'}');
        }
        (Value::List(values), Type::Struct(fields)) => {
            output.push(b'(');
            for (index, (value, (_, field_type))) in values.iter().zip(fields).enumerate() {
                if index > 0 {
                    output.push(b',');
                }
                if !matches!(value, Value::Null) {
                    let start = output.len();
                    write_value(output, value, field_type, format);
                    quote_item_if_needed(output, start);
                }
            }
            output.push(b')');
        }
        _ => text::write_value(output, value, data_type, format),
    }
}

/// Quotes `output[start..]` if an array or a composite value would misread it.
fn quote_item_if_needed(output: &mut Vec<u8>, start: usize) {
    let item = &output[start..];
    let is_special = |byte: &u8| {
        matches!(
            byte,
            0..=b' ' | b'{' | b'}' | b'(' | b')' | b',' | b'"' | b'\\'
        )
    };
    if !item.is_empty() && !item.eq_ignore_ascii_case(b"NULL") && !item.iter().any(is_special) {
        return;
    }
    let item = output.split_off(start);
    output.push(b'"');
    for byte in item {
        if matches!(byte, b'"' | b'\\') {
            output.push(b'\\');
        }
        output.push(byte);
    }
    output.push(b'"');
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert_to_json(literal: &str, type_name: &str) -> Result<String, String> {
        let data_type = type_name.parse().unwrap();
        let value = parse_value(literal, &data_type, &TextFormat::default())?;
        Ok(text::format_value(&value, &data_type))
    }

    #[test]
    fn literals_are_parsed_as_postgres_writes_them() {
        for (literal, type_name, expected) in [
            ("{}", "ARRAY<INT>", "[]"),
            ("{ 1 , null }", "ARRAY<INT>", "[1,null]"),
            ("[0:1]={7,8}", "ARRAY<INT>", "[7,8]"),
            ("[7,8]", "ARRAY<INT>", "[7,8]"),
            ("{{1,2},{3,4}}", "ARRAY<ARRAY<INT>>", "[[1,2],[3,4]]"),
            (
                r#"{a b,"NULL","","q\"\\,}" }"#,
                "ARRAY<STRING>",
                r#"["a b","NULL","","q\"\\,}"]"#,
            ),
            (
                r#"(,"a ""b""","")"#,
                "STRUCT<n:INT,s:STRING,e:STRING>",
                r#"{"n":null,"s":"a \"b\"","e":""}"#,
            ),
            (r#"{"(1)"}"#, "ARRAY<STRUCT<n:INT>>", r#"[{"n":1}]"#),
        ] {
            assert_eq!(convert_to_json(literal, type_name).unwrap(), expected);
        }
    }

    #[test]
    fn malformed_literals_are_rejected() {
        for literal in ["{1", "{1,}", "{1}2", "{{1}}", r#"{"1}"#, "{x}", "{1\\"] {
            assert!(convert_to_json(literal, "ARRAY<INT>").is_err(), "{literal}");
        }
        for literal in ["(1)", "(1,2,3)", "(1,2"] {
            let result = convert_to_json(literal, "STRUCT<a:INT,b:INT>");
            assert!(result.is_err(), "{literal}");
        }
    }
}
