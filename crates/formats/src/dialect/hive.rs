//! Hive's text for nested values, in which each level has a control character as its separator.

use std::borrow::Cow;

use tunnel_types::text::{self, ItemCounter, TextFormat};
use tunnel_types::{Type, Value, quote_text};

use super::escapes::{EscapeStyle, append_unescaped};
use super::settings::Dialect;

/// The separator of each level below the fields of a record. A MAP takes two levels.
const SEPARATORS: &[u8] =
    b"\x02\x03\x04\x05\x06\x07\x08\x0b\x0e\x0f\x10\x11\x12\x13\x14\x15\x16\x17\x18\x19\x1a\x1c\x1d\x1e\x1f";

/// Parses and formats nested values.
///
/// An `Err` of its methods is a [reason](tunnel_types::text#reasons).
pub(crate) struct HiveSyntax<'a> {
    /// The escape inside the text. Hive escapes each leaf once, however deeply it is nested.
    pub(crate) escape: Option<u8>,
    /// The text of a NULL at any level.
    pub(crate) null_text: &'a [u8],
    pub(crate) format: &'a TextFormat,
}

impl HiveSyntax<'_> {
    pub(crate) fn parse_value(
        &self,
        text: &str,
        data_type: &Type,
    ) -> Result<Value<'static>, String> {
        self.parse_at_level(text, data_type, 0, &mut ItemCounter::default())
    }

    fn parse_at_level(
        &self,
        text: &str,
        data_type: &Type,
        level: usize,
        item_counter: &mut ItemCounter,
    ) -> Result<Value<'static>, String> {
        let is_null = text.as_bytes() == self.null_text;
        if is_null || text.is_empty() || !data_type.is_nested() {
            item_counter.add_absent_value(data_type)?;
        }
        match data_type {
            _ if is_null => Ok(Value::Null),
            Type::Array(_) if text.is_empty() => Ok(Value::List(Vec::new())),
            Type::Map(..) if text.is_empty() => Ok(Value::Map(Vec::new())),
            Type::Array(element_type) => self
                .split_items(text, get_separator(level)?)
                .map(|element| self.parse_at_level(element, element_type, level + 1, item_counter))
                .collect::<Result<_, _>>()
                .map(Value::List),
            Type::Map(key_type, value_type) => {
                let key_separator = get_separator(level + 1)?;
                let mut entries = Vec::new();
                for entry in self.split_items(text, get_separator(level)?) {
                    let (key, Some(value)) = self.split_first_item(entry, key_separator) else {
                        return Err(format!("has the entry {} with no value", quote_text(entry)));
                    };
                    let key = self.parse_at_level(key, key_type, level + 2, item_counter)?;
                    if key == Value::Null {
                        return Err("has a NULL key".into());
                    }
                    let value = self.parse_at_level(value, value_type, level + 2, item_counter)?;
                    entries.push((key, value));
                }
                Ok(Value::Map(entries))
            }
            Type::Struct(fields) => {
                let items = || get_separator(level).map(|byte| self.split_items(text, byte));
                if items()?.count() != fields.len() {
                    return Err(format!("does not have the fields of {data_type}"));
                }
                items()?
                    .zip(fields)
                    .map(|(item, (_, field_type))| {
                        self.parse_at_level(item, field_type, level + 1, item_counter)
                    })
                    .collect::<Result<_, _>>()
                    .map(Value::List)
            }
            _ => self
                .parse_leaf(text, data_type)
                .map_err(|reason| format!("contains {}, which {reason}", quote_text(text))),
        }
    }

    fn parse_leaf(&self, text: &str, data_type: &Type) -> Result<Value<'static>, String> {
        let mut text = Cow::Borrowed(text);
        if let Some(escape) = self.escape.filter(|byte| text.as_bytes().contains(byte)) {
            let mut bytes = Vec::new();
            append_unescaped(text.as_bytes(), escape, &mut bytes, |sequence, output| {
                let (byte, length) = EscapeStyle::Hive.decode_sequence(sequence);
                output.push(byte);
                length
            });
            text = String::from_utf8_lossy(&bytes).into_owned().into();
        }
        text::parse_value(&text, data_type, self.format).map(Value::into_owned)
    }

    /// Splits `text` at its first unescaped `separator`, if it has one.
    fn split_first_item<'t>(&self, text: &'t str, separator: u8) -> (&'t str, Option<&'t str>) {
        let mut is_escaped = false;
        let position = text.bytes().position(|byte| {
            let is_separator = byte == separator && !is_escaped;
            is_escaped = !is_escaped && Some(byte) == self.escape;
            is_separator
        });
        position.map_or((text, None), |end| (&text[..end], Some(&text[end + 1..])))
    }

    fn split_items<'t>(&self, text: &'t str, separator: u8) -> impl Iterator<Item = &'t str> {
        let mut rest = Some(text);
        std::iter::from_fn(move || {
            let (item, after_item) = self.split_first_item(rest?, separator);
            rest = after_item;
            Some(item)
        })
    }

    /// Appends the text of `value`. With an escape, `delimiter_starts` are escaped too.
    pub(crate) fn write_value(
        &self,
        output: &mut Vec<u8>,
        value: &Value,
        data_type: &Type,
        delimiter_starts: &[u8],
    ) -> Result<(), String> {
        let mut writer = HiveWriter {
            syntax: self,
            delimiter_starts,
            output,
        };
        writer.write_at_level(value, data_type, 0)
    }
}

struct HiveWriter<'a> {
    syntax: &'a HiveSyntax<'a>,
    delimiter_starts: &'a [u8],
    output: &'a mut Vec<u8>,
}

impl HiveWriter<'_> {
    fn write_at_level(
        &mut self,
        value: &Value,
        data_type: &Type,
        level: usize,
    ) -> Result<(), String> {
        let start = self.output.len();
        match (value, data_type) {
            (Value::Null, _) => {
                self.output.extend_from_slice(self.syntax.null_text);
                return Ok(());
            }
            (Value::List(elements), Type::Array(element_type)) => {
                for (index, element) in elements.iter().enumerate() {
                    self.write_separator(index, level)?;
                    self.write_at_level(element, element_type, level + 1)?;
                }
                if !elements.is_empty() && self.output.len() == start {
                    return Err(describe_ambiguity("an empty array"));
                }
            }
            (Value::List(values), Type::Struct(fields)) => {
                for (index, (value, (_, field_type))) in values.iter().zip(fields).enumerate() {
                    self.write_separator(index, level)?;
                    self.write_at_level(value, field_type, level + 1)?;
                }
            }
            (Value::Map(entries), Type::Map(key_type, value_type)) => {
                for (index, (key, value)) in entries.iter().enumerate() {
                    self.write_separator(index, level)?;
                    self.write_at_level(key, key_type, level + 2)?;
                    self.output.push(get_separator(level + 1)?);
                    self.write_at_level(value, value_type, level + 2)?;
                }
            }
            _ => self.write_leaf(value, data_type, level)?,
        }
        if self.output[start..] == *self.syntax.null_text {
            return Err(describe_ambiguity("NULL"));
        }
        Ok(())
    }

    /// Writes what precedes the item with `index`.
    fn write_separator(&mut self, index: usize, level: usize) -> Result<(), String> {
        let separator = get_separator(level)?;
        if index > 0 {
            self.output.push(separator);
        }
        Ok(())
    }

    fn write_leaf(&mut self, value: &Value, data_type: &Type, level: usize) -> Result<(), String> {
        let start = self.output.len();
        let style = Dialect::Hive.settings().scalar_style;
        style.write_value(self.output, value, data_type, self.syntax.format);
        let separators = &SEPARATORS[..level];
        let Some(escape) = self.syntax.escape else {
            if self.output[start..]
                .iter()
                .any(|byte| separators.contains(byte))
            {
                return Err(
                    "contains one of Hive's separators; set `escape=\\`, as for a table that is \
                     declared with ESCAPED BY"
                        .into(),
                );
            }
            return Ok(());
        };
        let is_special = |byte: &u8| {
            [escape, b'\r', b'\n'].contains(byte)
                || separators.contains(byte)
                || self.delimiter_starts.contains(byte)
        };
        if self.output[start..].iter().any(is_special) {
            for byte in self.output.split_off(start) {
                if is_special(&byte) {
                    EscapeStyle::Hive.append_sequence(escape, byte, self.output);
                } else {
                    self.output.push(byte);
                }
            }
        }
        Ok(())
    }
}

fn get_separator(level: usize) -> Result<u8, String> {
    let separator = SEPARATORS.get(level).copied();
    separator.ok_or_else(|| format!("needs more than Hive's {} separators", SEPARATORS.len()))
}

fn describe_ambiguity(misread_value: &str) -> String {
    format!(
        "would read back with {misread_value} in it, since Hive's text is the same for both; set \
         `format=parquet`"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_syntax(escape: Option<u8>, format: &TextFormat) -> HiveSyntax<'_> {
        HiveSyntax {
            escape,
            null_text: br"\N",
            format,
        }
    }

    #[test]
    fn each_level_has_its_own_separator() {
        let format = TextFormat::default();
        for (hive_text, escape, type_name, json) in [
            ("", None, "ARRAY<STRING>", "[]"),
            (
                "a\\b\x02\x02\\N",
                None,
                "ARRAY<STRING>",
                r#"["a\\b","",null]"#,
            ),
            (
                "a\\\x02\\n\x02b",
                Some(b'\\'),
                "ARRAY<STRING>",
                r#"["a\u0002\n","b"]"#,
            ),
            (
                "a\x031\x042\x02b\x03",
                None,
                "MAP<STRING,ARRAY<INT>>",
                r#"{"a":[1,2],"b":[]}"#,
            ),
            (
                "1\x03x\x02\\N",
                None,
                "ARRAY<STRUCT<n:INT,s:STRING>>",
                r#"[{"n":1,"s":"x"},null]"#,
            ),
        ] {
            let syntax = build_syntax(escape, &format);
            let data_type = type_name.parse().unwrap();
            let value = syntax.parse_value(hive_text, &data_type).unwrap();
            assert_eq!(text::format_value(&value, &data_type), json);
            let mut output = Vec::new();
            syntax
                .write_value(&mut output, &value, &data_type, &[])
                .unwrap();
            assert_eq!(output, hive_text.as_bytes());
        }
    }

    #[test]
    fn value_with_the_text_of_another_is_not_written() {
        let format = TextFormat::default();
        let data_type = "ARRAY<STRING>".parse().unwrap();
        for json in [r#"[""]"#, "[null]", r#"["a\u0002b"]"#, r#"["a","\\N"]"#] {
            let value = text::parse_value(json, &data_type, &format).unwrap();
            let syntax = build_syntax(None, &format);
            let result = syntax.write_value(&mut Vec::new(), &value, &data_type, &[]);
            assert!(result.is_err(), "{json}");
        }
    }
}
