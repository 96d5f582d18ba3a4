//! The CSV of `head()`: a header, quoted values, `\N` for NULL, and `[a,b]` or `{k:v}` for nested ones.

use arrow_array::RecordBatch;
use bytes::Bytes;
use tunnel_types::calendar::MICROS_RANGE;
use tunnel_types::text::{TimeZone, format_value};
use tunnel_types::{
    Column, Error, Result, TextLength, TimestampKind, Type, Value, error, format_name,
};

const NULL_TEXT: &str = "\\N";
const MICROS_PER_SECOND: i64 = 1_000_000;

pub(super) struct CsvEncoder {
    columns: Vec<Column>,
    /// The zone in which instants are shown, since clients parse no offset. `None` is UTC.
    time_zone: Option<TimeZone>,
    /// The text that is not yet sent.
    output: String,
}

impl CsvEncoder {
    pub(super) fn new(columns: &[Column], time_zone: Option<TimeZone>) -> Self {
        let names = Vec::from_iter(columns.iter().map(|column| quote_field(&column.name)));
        Self {
            columns: columns.to_vec(),
            time_zone,
            output: names.join(",") + "\n",
        }
    }

    /// Fails with `BadData` for a value that clients would read as another one.
    pub(super) fn encode_batch(&mut self, batch: &RecordBatch) -> Result<Bytes> {
        let mut output = std::mem::take(&mut self.output);
        for row in 0..batch.num_rows() {
            for (column, array) in self.columns.iter().zip(batch.columns()) {
                let value = Value::from_array(array, row, &column.data_type);
                output += &self
                    .format_field(&value, &column.data_type)
                    .map_err(|error| {
                        error.with_context(format_args!("column {}", format_name(&column.name)))
                    })?;
                output.push(',');
            }
            output.pop();
            output.push('\n');
        }
        Ok(output.into())
    }

    pub(super) fn finish(self) -> Bytes {
        self.output.into()
    }

    fn format_field(&self, value: &Value, data_type: &Type) -> Result<String> {
        let text = match value {
            Value::Null => return Ok(NULL_TEXT.into()),
            Value::List(_) | Value::Map(_) => self.format_item(value, data_type)?,
            _ => self.format_scalar(value, data_type)?,
        };
        if text == NULL_TEXT {
            return Err(build_inexact_value_error("the text \\N"));
        }
        Ok(quote_field(&text))
    }

    fn format_scalar(&self, value: &Value, data_type: &Type) -> Result<String> {
        Ok(match (value, data_type) {
            (Value::Binary(bytes), _) => match str::from_utf8(bytes) {
                Ok(text) => text.into(),
                Err(_) => return Err(build_inexact_value_error("bytes that are not UTF-8")),
            },
            (Value::Text(text), Type::Text(TextLength::Char(length))) => {
                let padding_count = (*length as usize).saturating_sub(text.chars().count());
                format!("{text}{}", " ".repeat(padding_count))
            }
            (&Value::Int(micros), &Type::Timestamp(kind)) => self.format_time(micros, kind)?,
            _ => format_value(value, data_type),
        })
    }

    fn format_time(&self, micros: i64, kind: TimestampKind) -> Result<String> {
        // PyODPS fails on the fraction, and Java drops it.
        if kind == TimestampKind::DateTime && micros % MICROS_PER_SECOND != 0 {
            return Err(build_inexact_value_error(
                "a DATETIME with a fraction of a second",
            ));
        }
        let local_micros = match &self.time_zone {
            Some(time_zone) if kind != TimestampKind::Ntz => time_zone
                .get_offset_at_instant(micros)
                .map(|offset_seconds| micros + i64::from(offset_seconds) * MICROS_PER_SECOND)
                .filter(|local_micros| MICROS_RANGE.contains(local_micros))
                .ok_or_else(|| {
                    build_inexact_value_error("a time at the limit of the years 1 to 9999")
                })?,
            _ => micros,
        };
        let local_type = Type::Timestamp(TimestampKind::Ntz);
        Ok(format_value(&Value::Int(local_micros), &local_type))
    }

    /// Formats a nested value, or a part of one.
    fn format_item(&self, value: &Value, data_type: &Type) -> Result<String> {
        let join_items = |items: Result<Vec<String>>| items.map(|items| items.join(","));
        Ok(match (value, data_type) {
            (Value::Null, _) => NULL_TEXT.into(),
            (Value::List(elements), Type::Array(element_type)) => {
                let items = (elements.iter()).map(|item| self.format_item(item, element_type));
                format!("[{}]", join_items(items.collect())?)
            }
            (Value::List(values), Type::Struct(fields)) => {
                let items = fields
                    .iter()
                    .zip(values)
                    .map(|((name, field_type), value)| {
                        let is_plain = name.chars().all(|c| c.is_alphanumeric() || c == '_');
                        let name = if is_plain {
                            name.clone()
                        } else {
                            quote_item(name)?
                        };
                        Ok(format!("{name}:{}", self.format_item(value, field_type)?))
                    });
                format!("{{{}}}", join_items(items.collect())?)
            }
            (Value::Map(entries), Type::Map(key_type, value_type)) => {
                let items = entries.iter().map(|(key, value)| {
                    let key = self.format_item(key, key_type)?;
                    Ok(format!("{key}:{}", self.format_item(value, value_type)?))
                });
                format!("{{{}}}", join_items(items.collect())?)
            }
            (_, Type::Text(_) | Type::Binary | Type::Timestamp(_)) => {
                quote_item(&self.format_scalar(value, data_type)?)?
            }
            _ => self.format_scalar(value, data_type)?,
        })
    }
}

fn quote_field(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

/// Clients unescape only quotes, so a backslash is ambiguous.
fn quote_item(text: &str) -> Result<String> {
    if text.contains('\\') {
        return Err(build_inexact_value_error("nested text with a backslash"));
    }
    Ok(format!("\"{}\"", text.replace('"', "\\\"")))
}

fn build_inexact_value_error(description: &str) -> Error {
    error!(
        BadData,
        "the CSV of `head()` cannot represent {description}; use `head(use_legacy=False)` or a download session"
    )
}
