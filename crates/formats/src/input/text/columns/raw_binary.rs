//! Parses BINARY fields that hold the bytes themselves, in a file that is therefore not all UTF-8.

use arrow_array::ArrayRef;
use tunnel_types::{Column, ColumnBuilder, Result, Type, Value};

use super::column_parser::{ColumnInput, ColumnParser};
use crate::input::text::rejection::Rejection;
use crate::input::text::span::{ABSENT_SPAN, Span};

pub(super) fn parse_raw_binary(parser: &mut ColumnParser) -> Result<ArrayRef> {
    let ColumnInput {
        text,
        spans,
        syntax,
        column,
        ..
    } = parser.input;
    let mut builder = ColumnBuilder::new(&Type::Binary);
    for (row, &(start, end)) in spans.iter().enumerate() {
        let field = text.get(start as usize..end as usize);
        let value = match field.map_or(Ok(None), |field| syntax.decode_bytes(field)) {
            Ok(Some(bytes)) => Value::Binary(bytes),
            // The general parser checks that the column is nullable.
            Ok(None) => parser.parse_general(row),
            Err(reason) => {
                let rejection = Rejection::from(reason).with_subject("the value");
                parser
                    .rejected_rows
                    .push((row, rejection.with_column(column)));
                Value::Null
            }
        };
        builder.push(&value);
    }
    builder.finish()
}

/// Unless `column` is BINARY, rejects each of its fields that is not UTF-8, and makes it absent.
pub(crate) fn remove_invalid_utf8(
    text: &[u8],
    spans: &mut [Span],
    column: &Column,
) -> Vec<(usize, Rejection)> {
    let mut rejected_rows = Vec::new();
    if column.data_type == Type::Binary {
        return rejected_rows;
    }
    for (row, span) in spans.iter_mut().enumerate() {
        let field = text.get(span.0 as usize..span.1 as usize);
        if field.is_some_and(|field| !field.is_ascii() && str::from_utf8(field).is_err()) {
            *span = ABSENT_SPAN;
            let reason = "its bytes are not UTF-8; make the column BINARY (with `types` for a new \
                          table), or set `charset` to the file's encoding";
            rejected_rows.push((row, Rejection::from(reason.to_owned()).with_column(column)));
        }
    }
    rejected_rows
}
