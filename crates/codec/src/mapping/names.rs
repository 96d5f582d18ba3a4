//! Derives, normalizes and formats column names.

use std::collections::{HashMap, HashSet};

use tunnel_types::{quote_text, sanitize_column_name};

const MAX_LISTED_NAMES: usize = 20;

/// Derives a column name from each field of a header. The names are valid in Delta Lake, not empty,
/// and unique when case is ignored.
pub fn derive_column_names(header: &[impl AsRef<str>]) -> Vec<String> {
    let mut used_names = HashSet::new();
    // Continuing from the last suffix keeps many equal fields from taking quadratic time.
    let mut last_suffixes = HashMap::new();
    let mut names = Vec::with_capacity(header.len());
    for (index, field) in header.iter().enumerate() {
        let mut base_name = sanitize_column_name(field.as_ref());
        if base_name.is_empty() {
            base_name = format!("column_{}", index + 1);
        }
        let mut name = base_name.clone();
        let suffix = last_suffixes.entry(base_name.to_lowercase()).or_insert(1);
        while !used_names.insert(name.to_lowercase()) {
            *suffix += 1;
            name = format!("{base_name}_{suffix}");
        }
        names.push(name);
    }
    names
}

/// Converts a name to lower case, and removes its whitespace and separators.
pub(super) fn normalize_name(name: &str) -> String {
    name.chars()
        .filter(|character| !character.is_whitespace() && !"_-.".contains(*character))
        .flat_map(char::to_lowercase)
        .collect()
}

/// Formats names as a quoted, comma-separated list for a message. A long list is truncated.
pub fn format_name_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let mut items: Vec<_> = names
        .by_ref()
        .take(MAX_LISTED_NAMES)
        .map(|name| quote_text(name.as_ref()))
        .collect();
    if items.len() == MAX_LISTED_NAMES && names.next().is_some() {
        items.push("...".to_owned());
    }
    items.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_names_are_unique_and_not_empty() {
        let names = derive_column_names(&["id", "", "ID", "id_2", "id"]);
        assert_eq!(names, ["id", "column_2", "ID_2", "id_2_2", "id_3"]);
    }

    #[test]
    fn long_name_list_is_truncated() {
        assert_eq!(format_name_list(["a", "b"]), r#""a", "b""#);
        assert!(format_name_list(["a"; 20]).ends_with(r#""a""#));
        assert!(format_name_list(["a"; 21]).ends_with(r#""a", ..."#));
    }
}
