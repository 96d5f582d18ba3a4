//! Decides whether names that differ only by case are one column or several.
//!
//! They are several if they are keys of the same JSON object anywhere in the input. Until that is
//! known, the evidence for each case variant is kept apart.

use std::collections::HashMap;

use tunnel_types::Result;

use super::state::SchemaInference;

/// Merges each variant into its column or, if their keys collide, adds it after that column with a
/// numeric suffix. Returns the exact key of each added column, by the column's name.
pub(super) fn resolve_case_variants(
    inference: &mut SchemaInference,
) -> Result<HashMap<String, String>> {
    let mut keys_by_column_name = HashMap::new();
    let mut last_suffixes = HashMap::new();
    for (key, variant) in std::mem::take(&mut inference.case_variants) {
        let lowercase_key = key.to_lowercase();
        let mut name = key.clone();
        if inference.colliding_names.contains(&lowercase_key) {
            let suffix = last_suffixes.entry(lowercase_key).or_insert(1);
            while inference.get_entry(&name).is_some() {
                *suffix += 1;
                name = format!("{key}_{suffix}");
            }
            keys_by_column_name.insert(name.clone(), key);
        }
        inference.merge_column(&name, &variant.original_name, Ok(variant.inference))?;
    }
    let indexes = &mut inference.index_by_lowercase_name;
    inference.columns.sort_by_cached_key(|column| {
        let key = keys_by_column_name
            .get(&column.name)
            .unwrap_or(&column.name);
        indexes.get(&key.to_lowercase()).copied()
    });
    for (index, column) in inference.columns.iter().enumerate() {
        indexes.insert(column.name.to_lowercase(), index);
    }
    Ok(keys_by_column_name)
}
