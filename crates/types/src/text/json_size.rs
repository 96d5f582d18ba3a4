//! Bounds the memory for parsing one nested JSON value, which is many times the size of its text.

use crate::Type;
use crate::limits::MAX_NESTED_ITEMS;

/// Returns whether `json` has more than [`MAX_NESTED_ITEMS`] elements, keys and members. It reads no
/// byte of text that is too short for that.
#[inline]
pub fn has_too_many_items(json: &[u8]) -> bool {
    json.len() > MAX_NESTED_ITEMS && count_items(json, MAX_NESTED_ITEMS) > MAX_NESTED_ITEMS
}

/// Counts the punctuation that precedes an item, and stops once that exceeds `max_count`.
fn count_items(json: &[u8], max_count: usize) -> usize {
    let mut count = 0;
    let mut in_string = false;
    let mut offset = 0;
    while offset < json.len() && count <= max_count {
        match (json[offset], in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => offset += 1,
            (b'[' | b'{' | b',' | b':', false) => count += 1,
            _ => {}
        }
        offset += 1;
    }
    count
}

/// Returns the [reason](super#reasons) for rejecting a value with too many items.
pub(super) fn describe_item_limit() -> String {
    format!(
        "has more than {MAX_NESTED_ITEMS} items, the limit for one nested value in text; split it over several rows"
    )
}

/// Counts the items of one value as it is parsed, including those that its text omits.
#[derive(Default)]
pub struct ItemCounter(usize);

impl ItemCounter {
    /// Returns whether there are more than [`MAX_NESTED_ITEMS`] items.
    pub fn is_over_limit(&self) -> bool {
        self.0 > MAX_NESTED_ITEMS
    }

    pub(super) fn add_item(&mut self) -> Result<(), String> {
        self.0 += 1;
        if self.is_over_limit() {
            return Err(describe_item_limit());
        }
        Ok(())
    }

    /// Counts each leaf of `data_type`, since a value that is absent still has a slot in each.
    ///
    /// # Errors
    ///
    /// Returns the [reason](super#reasons) if that exceeds the limit.
    pub fn add_absent_value(&mut self, data_type: &Type) -> Result<(), String> {
        self.0 += data_type.count_leaves() - 1;
        self.add_item()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_are_counted_outside_strings() {
        assert_eq!(count_items(br#"[1,"a,\",[",{"k":2}]"#, 100), 5);
        assert_eq!(count_items(b"[1,2,3,4,5]", 2), 3);
    }
}
