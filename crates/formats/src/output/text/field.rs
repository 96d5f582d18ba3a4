//! Formats one value that is not text as a delimited field, in the syntax of the dialect.

use tunnel_types::text::format_value;
use tunnel_types::{Result, Type, Value, error, quote_text};

use super::quoting::QuotingRules;
use crate::dialect::hive::HiveSyntax;
use crate::dialect::{BinarySyntax, NestedSyntax, postgres};

/// Appends `value`, which is not NULL, to `output`. `scratch` is a reusable buffer.
///
/// # Errors
///
/// `BadData` if the field could not be read back as `value`.
pub(super) fn write_value_field(
    rules: &QuotingRules,
    value: &Value,
    data_type: &Type,
    reserved_text: &[u8],
    scratch: &mut Vec<u8>,
    output: &mut Vec<u8>,
) -> Result<()> {
    let settings = rules.settings;
    let format = &rules.value_format;
    scratch.clear();
    match (value, settings.nested_syntax) {
        (Value::Binary(bytes), _)
            if settings.binary_syntax == BinarySyntax::Raw && format.binary_encoding.is_none() =>
        {
            return rules.write_field(bytes, true, reserved_text, output);
        }
        (Value::List(_) | Value::Map(_), NestedSyntax::Postgres) => {
            postgres::write_value(scratch, value, data_type, format);
        }
        (Value::List(_) | Value::Map(_), NestedSyntax::Hive) => {
            // Without quotes, escapes belong to the leaves, where they protect the separators.
            let escape = rules.escape.filter(|_| rules.quote.is_none());
            if escape.is_some() {
                return write_hive_value(rules, escape, value, data_type, output);
            }
            write_hive_value(rules, None, value, data_type, scratch)?;
        }
        _ => settings
            .scalar_style
            .write_value(scratch, value, data_type, format),
    }
    match value {
        // A spreadsheet would take `-inf` for a formula.
        Value::Float(f64::NEG_INFINITY) => rules.write_text(scratch, true, reserved_text, output),
        _ => rules.write_field(scratch, true, reserved_text, output),
    }
}

fn write_hive_value(
    rules: &QuotingRules,
    escape: Option<u8>,
    value: &Value,
    data_type: &Type,
    output: &mut Vec<u8>,
) -> Result<()> {
    let syntax = HiveSyntax {
        escape,
        null_text: &rules.null_text,
        format: &rules.value_format,
    };
    let delimiter_starts =
        [&rules.field_delimiter, &rules.record_delimiter].map(|delimiter| delimiter[0]);
    syntax
        .write_value(output, value, data_type, &delimiter_starts)
        .map_err(|reason| {
            error!(
                BadData,
                "{} {reason}",
                quote_text(&format_value(value, data_type))
            )
        })
}
