//! Finds the keys that differ only by case and occur in the same object.

use std::collections::{HashMap, HashSet};

use tunnel_types::text::json::ObjectMembers;

use super::indexer::convert_key_to_column_name;
use crate::input::text::dialect::JSON_ELEMENT_DELIMITER;
use crate::input::text::scanner::Record;

/// Returns the lowercase column name of each such key in `rows`, which are valid objects.
/// `column_names` are those of all their keys, so most segments need not be parsed again.
pub(crate) fn find_case_collisions(
    text: &[u8],
    rows: &[Record],
    column_names: impl Iterator<Item = String>,
) -> HashSet<String> {
    let mut colliding_names = HashSet::new();
    if list_case_variants(column_names).is_empty() {
        return colliding_names;
    }
    for row in rows {
        let record = String::from_utf8_lossy(
            &text[row.start as usize..text.len().min(row.next_start as usize)],
        );
        let object = record.trim_end_matches(char::from(JSON_ELEMENT_DELIMITER));
        if let Ok(ObjectMembers(members)) = ObjectMembers::parse(object) {
            let names = members
                .iter()
                .map(|(key, _)| convert_key_to_column_name(key));
            colliding_names.extend(list_case_variants(names));
        }
    }
    colliding_names
}

/// Returns the lowercase form of each name that has more than one case variant in `names`.
fn list_case_variants(names: impl Iterator<Item = String>) -> Vec<String> {
    let mut first_variants = HashMap::new();
    names
        .filter_map(|name| {
            let lowercase_name = name.to_lowercase();
            let first_variant = first_variants
                .entry(lowercase_name.clone())
                .or_insert_with(|| name.clone());
            (*first_variant != name).then_some(lowercase_name)
        })
        .collect()
}
