//! Assembles the JSON text of arrays and structs from their formatted children.

use arrow_array::Array;
use tunnel_runtime::simd::{SHORT_COPY_BYTES, copy_prefix};

const JSON_NULL: &[u8; 4] = b"null";

/// The rows of a nested array's children as JSON, each followed by a one-byte terminator.
pub(super) struct FormattedChildren {
    pub(super) text: Vec<u8>,
    /// The start of each row in `text`, and then the end of the last.
    pub(super) offsets: Vec<usize>,
}

/// Returns the offsets and bytes of one JSON value for each row of `array`.
///
/// With `list_offsets`, a row is a list of children, which start at the first list's first element.
/// Without, it is a struct, whose text is one child row.
pub(super) fn assemble_json_values(
    array: &dyn Array,
    list_offsets: Option<&[i32]>,
    children: &FormattedChildren,
) -> (Vec<i32>, Vec<u8>) {
    let row_count = array.len();
    let nulls = array.nulls();
    let bracket_bytes = usize::from(list_offsets.is_some());
    let first_child = list_offsets.map_or(0, |offsets| offsets[0]);
    let get_text_offset = |row: usize| {
        children.offsets[list_offsets.map_or(row, |offsets| (offsets[row] - first_child) as usize)]
    };

    let mut offsets = Vec::with_capacity(row_count + 1);
    let mut text = vec![0; children.text.len() + JSON_NULL.len() * row_count + SHORT_COPY_BYTES];
    let mut cursor = 0;
    for row in 0..row_count {
        offsets.push(cursor as i32);
        if nulls.is_some_and(|nulls| nulls.is_null(row)) {
            text[cursor..cursor + JSON_NULL.len()].copy_from_slice(JSON_NULL);
            cursor += JSON_NULL.len();
            continue;
        }
        // Omit the last child's terminator. For a struct, both brackets are overwritten.
        let start = get_text_offset(row);
        let length = (get_text_offset(row + 1) - start).saturating_sub(1);
        text[cursor] = b'[';
        copy_prefix(
            &children.text[start..],
            length,
            &mut text[cursor + bracket_bytes..],
        );
        text[cursor + bracket_bytes + length] = b']';
        cursor += length + 2 * bracket_bytes;
    }
    offsets.push(cursor as i32);
    text.truncate(cursor);
    (offsets, text)
}
