//! Names that journals and destinations store. Changing one breaks interrupted migrations.

/// The directory at the top of the destination that holds the switch records.
pub(super) const RECORDS_DIRECTORY: &str = ".tunnel-migrate";

/// The pseudo-owner of files above the owner depth. Only a migration without hooks copies them.
pub(super) const ROOT_OWNER: &str = "";

/// Returns a fixed-length file name for arbitrary text.
pub(super) fn hash_to_file_name(text: &str) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashed_file_name_is_stable() {
        assert_eq!(hash_to_file_name(""), "99aa06d3014798d86001c324468d497f");
    }
}
