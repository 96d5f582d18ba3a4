//! Parses the fields of one column into an Arrow array.

mod column_parser;
mod field_parser;
mod raw_binary;
mod scalars;
mod strings;
#[cfg(test)]
mod tests;
mod unquote;
mod widening_check;

use std::cell::Cell;

use arrow_array::ArrayRef;
use tunnel_types::limits::MAX_NESTED_ITEMS;
use tunnel_types::maps::{DUPLICATE_KEY_REASON, find_duplicate_key_rows};
use tunnel_types::{Column, ColumnBuilder, Result, Type};

pub(super) use column_parser::ColumnInput;
use column_parser::ColumnParser;
pub(super) use raw_binary::remove_invalid_utf8;

use super::json::parse_nested_column;
use super::rejection::Rejection;
use super::span::Span;
use super::syntax::FieldSyntax;

pub(super) struct ParsedColumn {
    /// One element for each span. The caller must remove those of rejected rows.
    pub(super) array: ArrayRef,
    /// The index of each rejected row, with the reason. It may be incomplete once it is longer than
    /// `ReadContext::max_bad_records`.
    pub(super) rejected_rows: Vec<(usize, Rejection)>,
    /// The number of values that were truncated to microseconds.
    pub(super) truncated_count: u64,
}

pub(super) fn parse_column(input: ColumnInput) -> Result<ParsedColumn> {
    let mut parser = ColumnParser::new(input);
    let array = match &input.column.data_type {
        Type::Text(length) => strings::parse_strings(&mut parser, length.max_chars())?,
        Type::Boolean => scalars::parse_booleans(&mut parser),
        Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt => {
            scalars::parse_integers(&mut parser)?
        }
        Type::Float => scalars::parse_floats(&mut parser)?,
        Type::Double => scalars::parse_doubles(&mut parser)?,
        Type::Decimal { scale, .. } => scalars::parse_decimals(&mut parser, usize::from(*scale))?,
        Type::Date => scalars::parse_dates(&mut parser)?,
        Type::Timestamp(kind) => scalars::parse_timestamps(&mut parser, *kind)?,
        Type::Binary if input.syntax.has_raw_binary() => raw_binary::parse_raw_binary(&mut parser)?,
        Type::Binary => parse_with_general_parser(&mut parser)?,
        Type::Array(_) | Type::Map(..) | Type::Struct(_) => parse_nested(&mut parser)?,
    };
    parser.field_parser.report_encoding_evidence();
    Ok(ParsedColumn {
        array,
        rejected_rows: parser.rejected_rows,
        truncated_count: parser.field_parser.truncated_count,
    })
}

fn parse_with_general_parser(parser: &mut ColumnParser) -> Result<ArrayRef> {
    let mut builder = ColumnBuilder::new(&parser.input.column.data_type);
    for row in 0..parser.input.spans.len() {
        builder.push(&parser.parse_general(row));
    }
    builder.finish()
}

fn parse_nested(parser: &mut ColumnParser) -> Result<ArrayRef> {
    let ColumnInput {
        context, column, ..
    } = parser.input;
    let array = match parse_as_child_columns(parser) {
        Some(array) => array,
        None => parse_with_general_parser(parser)?,
    };
    for row in find_duplicate_key_rows(&array)
        .into_iter()
        .take(context.max_bad_records + 1)
    {
        let rejection = Rejection::from(format!("the value {DUPLICATE_KEY_REASON}"));
        parser
            .rejected_rows
            .push((row, rejection.with_column(column)));
    }
    Ok(array)
}

/// The fast path for nested JSON values. Returns `None` if any value needs the general parser.
fn parse_as_child_columns(parser: &mut ColumnParser) -> Option<ArrayRef> {
    let input = parser.input;
    if !input.syntax.is_json || parser.field_parser.is_inferring_type() {
        return None;
    }
    // Only the general parser counts items. An element of two bytes may take a slot in every leaf.
    let max_field_bytes =
        2 * MAX_NESTED_ITEMS / input.column.data_type.count_element_leaves().max(1);
    let is_long = |&(start, end): &Span| end.saturating_sub(start) as usize > max_field_bytes;
    if input.text.len() > max_field_bytes && input.spans.iter().any(is_long) {
        return None;
    }
    // NULL indicators apply only to top-level values.
    let child_syntax = FieldSyntax {
        null_indicators: Vec::new(),
        ..input.syntax.clone()
    };
    let truncated_count = Cell::new(0);
    let parse_child = |spans: &[Span], data_type: &Type| {
        let child_column = Column {
            is_type_inferred: input.column.is_type_inferred,
            ..Column::new(&input.column.name, data_type.clone())
        };
        let child_input = ColumnInput {
            spans,
            syntax: &child_syntax,
            column: &child_column,
            is_partition: false,
            ..input
        };
        let child = parse_column(child_input).ok()?;
        truncated_count.update(|count| count + child.truncated_count);
        child.rejected_rows.is_empty().then_some(child.array)
    };
    let array = parse_nested_column(
        input.text,
        input.spans,
        &input.column.data_type,
        parse_child,
    )
    .filter(|array| input.column.nullable || array.null_count() == 0)?;
    parser.field_parser.truncated_count += truncated_count.get();
    Some(array)
}
