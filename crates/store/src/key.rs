//! Validation of object keys.

use tunnel_types::{Result, bail, quote_text};

/// Returns `key`, unless it could resolve to a path outside its store.
pub(crate) fn validate_key(key: &str) -> Result<&str> {
    let has_invalid_segment = key
        .split('/')
        .any(|segment| matches!(segment, "" | "." | ".."));
    if has_invalid_segment || key.contains('\0') {
        bail!(
            Invalid,
            "{} is not a path inside the store",
            quote_text(key)
        );
    }
    Ok(key)
}
