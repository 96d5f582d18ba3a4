//! Identifies the files of an earlier download in an output directory, so that only those are replaced.
//!
//! A data file belongs to it if a manifest lists the file with its size. While a marker shows that a
//! download is unfinished, the files that lack their manifest are identified by their names.

use std::collections::HashMap;

use serde::Deserialize;
use tunnel_store::Store;
use tunnel_types::{Error, Result, error, quote_text};

use crate::format::{Format, PARTIAL_FILE_SUFFIX};

/// The keys by which a download's manifest is told from another tool's.
#[derive(Deserialize)]
struct StoredManifest {
    #[serde(rename = "target")]
    _target: String,
    #[serde(rename = "version")]
    _version: u64,
    files: Vec<StoredFile>,
}

#[derive(Deserialize)]
struct StoredFile {
    path: String,
    bytes: u64,
}

/// The files that earlier downloads wrote to a directory.
#[derive(Default)]
pub(super) struct EarlierExport {
    pub(super) manifest_keys: Vec<String>,
    pub(super) marker_keys: Vec<String>,
    pub(super) data_keys: Vec<String>,
    /// The final names of the data files that are not published.
    pub(super) partial_names: Vec<String>,
    /// Whether a data file is in no manifest, so that only a marker identifies it.
    pub(super) needs_marker: bool,
}

impl EarlierExport {
    /// Lists `directory`. Hidden files and partial files with other names are left out.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if it holds any other file, or a listed file of another size.
    pub(super) async fn load(directory: &dyn Store) -> Result<Self> {
        let mut export = Self::default();
        let mut other_objects = Vec::new();
        let mut listed_sizes = HashMap::new();
        for object in directory.list("", "").await? {
            let key = object.key.as_str();
            match key.strip_suffix(PARTIAL_FILE_SUFFIX) {
                Some(name) if is_manifest_key(name) => export.marker_keys.push(object.key),
                Some(name) if is_data_key(name) => export.partial_names.push(name.into()),
                Some(_) => {}
                None if is_manifest_key(key) => {
                    // A concurrent overwrite may have deleted it since the listing.
                    if let Some(sizes) = read_listed_sizes(directory, key).await? {
                        listed_sizes.extend(sizes);
                        export.manifest_keys.push(object.key);
                    }
                }
                None if key.rsplit('/').next().unwrap_or(key).starts_with('.') => {}
                None => other_objects.push(object),
            }
        }
        for object in other_objects {
            let listed_size = listed_sizes.get(&object.key);
            let is_known = |manifest_key| {
                listed_size.is_some()
                    || !export.marker_keys.is_empty()
                        && !export.manifest_keys.contains(&manifest_key)
            };
            if !derive_manifest_key(&object.key).is_some_and(is_known) {
                return Err(build_error(&object.key, "no download's manifest lists"));
            }
            if listed_size.is_some_and(|size_bytes| *size_bytes != object.size_bytes) {
                return Err(build_error(&object.key, "has changed since its download"));
            }
            export.needs_marker |= listed_size.is_none();
            export.data_keys.push(object.key);
        }
        Ok(export)
    }
}

/// Returns the size of each file that the manifest at `key` lists, or `None` if there is no such key.
///
/// # Errors
///
/// `AlreadyExists` if `key` is not a download's manifest, or the store's error.
pub(super) async fn read_listed_sizes(
    directory: &dyn Store,
    key: &str,
) -> Result<Option<HashMap<String, u64>>> {
    let Some(content) = directory.get(key).await? else {
        return Ok(None);
    };
    let manifest: StoredManifest = serde_json::from_slice(&content)
        .map_err(|_| build_error(key, "is not the manifest of a download"))?;
    let files = manifest.files.into_iter();
    Ok(Some(files.map(|file| (file.path, file.bytes)).collect()))
}

fn build_error(key: &str, reason: &str) -> Error {
    error!(
        AlreadyExists,
        "`overwrite` replaces only an earlier download, but the output directory holds {}, which {reason}; move that file, or choose another directory",
        quote_text(key)
    )
}

fn is_padded_number(text: &str, min_digits: usize) -> bool {
    text.len() >= min_digits && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Removes a leading `00001-of-00004-`.
fn strip_shard_infix(name: &str) -> &str {
    match name.splitn(4, '-').collect::<Vec<_>>()[..] {
        [index, "of", count, remainder]
            if is_padded_number(index, 5) && is_padded_number(count, 5) =>
        {
            remainder
        }
        _ => name,
    }
}

fn is_manifest_key(key: &str) -> bool {
    key.strip_prefix('_').map(strip_shard_infix) == Some("manifest.json")
}

/// Returns whether `key` has the form `k=v/part-000000.csv`, for any shard, format and partition.
pub(super) fn is_data_key(key: &str) -> bool {
    derive_manifest_key(key).is_some()
}

/// Returns the key of the manifest that would list `data_key`, or `None` if no download writes it.
fn derive_manifest_key(data_key: &str) -> Option<String> {
    let mut components = data_key.rsplit('/');
    let file_name = components.next()?;
    let suffix = file_name.strip_prefix("part-")?;
    let indexed_name = strip_shard_infix(suffix);
    let shard_infix = suffix.strip_suffix(indexed_name)?;
    let (file_index, extensions) = indexed_name.split_once('.')?;
    let extension = Format::from_file_name(file_name)?.extension();
    let is_written = is_padded_number(file_index, 6)
        && extensions.split('.').next() == Some(extension)
        && components.all(|directory_name| directory_name.contains('='));
    is_written.then(|| format!("_{shard_infix}manifest.json"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_a_download_writes_are_recognized() {
        assert!(is_manifest_key("_manifest.json"));
        assert!(is_manifest_key("_00001-of-00004-manifest.json"));
        assert!(!is_manifest_key("day=1/_manifest.json"));
        assert!(!is_manifest_key("_old-manifest.json"));

        assert!(is_data_key("part-000000.csv.gz"));
        assert!(is_data_key("a=1/b=2/part-00001-of-00004-000007.parquet"));
        assert!(!is_data_key("backup/part-000000.csv"));
        assert!(!is_data_key("part-00000.csv"));
        assert!(!is_data_key("part-000000.csv.bak"));
        assert!(!is_data_key("part-000000.fixed.csv"));
        assert!(!is_data_key("part-00000-3f2a-c000.snappy.parquet"));
    }
}
