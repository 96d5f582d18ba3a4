//! Parses a column of JSON arrays or objects by splitting it into child columns, so that the
//! scalars in it take the columnar fast paths too.
//!
//! It declines anything uncommon, and the general parser then accepts or rejects each value.

use arrow_array::ArrayRef;
use arrow_buffer::NullBufferBuilder;
use tunnel_types::{Type, arrays};

use super::members::find_value_end;
use crate::input::text::span::{ABSENT_SPAN, Span};

/// A span in which [`for_each_item`] finds no item.
const EMPTY_CONTAINER_SPAN: Span = (0, 1);

/// Parses `spans`, which are valid JSON values, as the nested `data_type`. `parse_child` parses the
/// spans of one child type.
pub(crate) fn parse_nested_column(
    text: &[u8],
    spans: &[Span],
    data_type: &Type,
    parse_child: impl Fn(&[Span], &Type) -> Option<ArrayRef>,
) -> Option<ArrayRef> {
    let child_types = data_type.children();
    let opening_byte = if matches!(data_type, Type::Array(_)) {
        b'['
    } else {
        b'{'
    };
    let mut child_spans = vec![Vec::with_capacity(spans.len()); child_types.len()];
    let mut offsets = vec![0];
    let mut nulls = NullBufferBuilder::new(spans.len());
    for (row, &span) in spans.iter().enumerate() {
        let is_present = span != ABSENT_SPAN;
        nulls.append(is_present);
        if is_present && text[span.0 as usize] != opening_byte {
            return None;
        }
        let span = if is_present {
            span
        } else {
            EMPTY_CONTAINER_SPAN
        };
        if let Type::Struct(fields) = data_type {
            split_struct(text, span, fields, row, &mut child_spans)?;
        } else {
            // An array has one child. The items of a map alternate between its keys and its values.
            let mut child_index = 0;
            for_each_item(text, span, |item| {
                child_spans[child_index].push(item);
                child_index = child_types.len() - 1 - child_index;
                Some(())
            })?;
            offsets.push(child_spans[0].len() as i32);
        }
    }
    let children = child_spans
        .iter()
        .zip(child_types)
        .map(|(spans, child_type)| {
            // An empty string means NULL only at the top level, but `parse_child` would accept it.
            let is_empty_string =
                |&(start, end): &Span| end == start + 2 && text[start as usize] == b'"';
            let can_parse =
                matches!(child_type, Type::Text(_)) || !spans.iter().any(is_empty_string);
            can_parse.then(|| parse_child(spans, child_type))?
        });
    arrays::from_children(
        data_type,
        offsets,
        children.collect::<Option<_>>()?,
        nulls.finish(),
    )
    .ok()
}

/// Appends one span for `row` to each of `field_spans`. Returns `None` if a key is repeated, or is
/// not exactly the name of a field.
#[inline(always)]
fn split_struct(
    text: &[u8],
    span: Span,
    fields: &[(String, Type)],
    row: usize,
    field_spans: &mut [Vec<Span>],
) -> Option<()> {
    // Keys are usually in field order, so each search starts after the previous match.
    let mut search_start = 0;
    let mut pending_field_index = None;
    for_each_item(text, span, |item| {
        let Some(field_index) = pending_field_index.take() else {
            let key = text.get(item.0 as usize + 1..item.1 as usize - 1)?;
            let mut candidates = (search_start..fields.len()).chain(0..search_start);
            pending_field_index = candidates
                .find(|&index| fields[index].0.as_bytes() == key && !key.contains(&b'\\'));
            return pending_field_index.map(drop);
        };
        search_start = field_index + 1;
        (field_spans[field_index].len() == row).then(|| field_spans[field_index].push(item))
    })?;
    for spans in field_spans {
        spans.resize(row + 1, ABSENT_SPAN);
    }
    Some(())
}

/// Visits each element of a valid array, or each key and each value of a valid object. A `null` is
/// [`ABSENT_SPAN`].
#[inline(always)]
fn for_each_item(
    text: &[u8],
    (start, end): Span,
    mut visit_item: impl FnMut(Span) -> Option<()>,
) -> Option<()> {
    let mut offset = start as usize + 1;
    let closing_offset = end as usize - 1;
    while offset < closing_offset {
        if matches!(text[offset], b',' | b':' | ..=b' ') {
            offset += 1;
            continue;
        }
        let item_end = find_value_end(text, offset..closing_offset)?;
        let is_null = text[offset] == b'n';
        visit_item(if is_null {
            ABSENT_SPAN
        } else {
            (offset as u32, item_end as u32)
        })?;
        offset = item_end;
    }
    Some(())
}
