//! Detects duplicate map keys. Delta engines either reject them or disagree on which value applies.

use std::collections::HashSet;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, MapArray};

use crate::arrays;

/// The [reason](crate::text#reasons) for rejecting a value that has a duplicate map key.
pub const DUPLICATE_KEY_REASON: &str = "has a map with the same key twice; remove one";

/// The largest map whose keys are compared pairwise instead of being hashed.
const MAX_PAIRWISE_KEYS: usize = 8;

/// Returns, in ascending order, the rows that contain a map with a duplicate key at any depth.
pub fn find_duplicate_key_rows(array: &dyn Array) -> Vec<usize> {
    let (offsets, children) = arrays::get_children(array);
    let child_rows = children
        .iter()
        .flat_map(|child| find_duplicate_key_rows(child));
    let mut rows: Vec<_> = match offsets {
        None => child_rows.collect(),
        // The children of a sliced array also hold the elements of rows outside the slice.
        Some(offsets) => child_rows
            .filter_map(|child_row| {
                offsets
                    .partition_point(|&offset| offset as usize <= child_row)
                    .checked_sub(1)
            })
            .collect(),
    };
    if let Some(map) = array.as_map_opt() {
        rows.extend(find_top_level_duplicates(map));
    }
    rows.retain(|&row| row < array.len() && array.is_valid(row));
    rows.sort_unstable();
    rows.dedup();
    rows
}

/// Returns the rows of `map` whose own keys are not distinct. Keys are compared as bytes.
fn find_top_level_duplicates(map: &MapArray) -> Vec<usize> {
    let keys = map.keys();
    let key_data = keys.to_data();
    let variable_width_keys = arrays::get_offsets_and_bytes(keys);
    let fixed_width = keys.data_type().primitive_width();
    let get_key_bytes = |index: usize| match (variable_width_keys, fixed_width) {
        (Some((offsets, bytes)), _) => &bytes[offsets[index] as usize..offsets[index + 1] as usize],
        (None, Some(width)) => {
            &key_data.buffers()[0][(key_data.offset() + index) * width..][..width]
        }
        (None, None) if keys.as_boolean().value(index) => &[1],
        (None, None) => &[0],
    };
    let has_duplicate = |entries: Range<usize>| {
        if entries.len() <= MAX_PAIRWISE_KEYS {
            return entries.clone().any(|index| {
                (entries.start..index).any(|other| get_key_bytes(other) == get_key_bytes(index))
            });
        }
        let distinct_keys: HashSet<_, foldhash::fast::RandomState> =
            entries.clone().map(get_key_bytes).collect();
        distinct_keys.len() < entries.len()
    };
    let offsets = map.offsets();
    (0..map.len())
        .filter(|&row| has_duplicate(offsets[row] as usize..offsets[row + 1] as usize))
        .collect()
}

#[cfg(test)]
mod tests {
    use arrow_array::ArrayRef;

    use super::*;
    use crate::text::{TextFormat, parse_value};
    use crate::{ColumnBuilder, Type};

    fn build_array(data_type: &str, rows: &[&str]) -> ArrayRef {
        let data_type: Type = data_type.parse().unwrap();
        let mut builder = ColumnBuilder::new(&data_type);
        for json in rows {
            builder.push(&parse_value(json, &data_type, &TextFormat::default()).unwrap());
        }
        builder.finish().unwrap()
    }

    #[test]
    fn finds_duplicates_of_every_key_layout() {
        for key_type in ["STRING", "BIGINT", "BOOLEAN"] {
            let rows = [r#"{"0":1,"1":1}"#, "null", r#"{"1":1,"0":1,"1":2}"#];
            let array = build_array(&format!("MAP<{key_type},INT>"), &rows);
            assert_eq!(find_duplicate_key_rows(&array), [2], "{key_type}");
        }
    }

    #[test]
    fn finds_duplicates_in_large_nested_maps_of_a_slice() {
        let entries: Vec<_> = (0..20).map(|key| format!(r#""{key}":0"#)).collect();
        let distinct = format!("[{{{}}}]", entries.join(","));
        let duplicate = format!(r#"[{{}},{{{},"7":1}}]"#, entries.join(","));
        let rows = [&duplicate, &distinct, &duplicate, &duplicate].map(String::as_str);
        let array = build_array("ARRAY<MAP<INT,INT>>", &rows);
        assert_eq!(find_duplicate_key_rows(&array.slice(1, 2)), [1]);
    }
}
