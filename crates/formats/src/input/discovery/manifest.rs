//! Checks that the downloaded directories from which an upload reads are complete.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;
use tunnel_types::{Result, Shard, bail, quote_text};

use crate::format::PARTIAL_FILE_SUFFIX;

const REMEDY: &str = "get a complete copy, or remove the manifests to upload the files as they are";

/// Returns whether `name` is that of the manifest of a download, or of one of its shards.
pub(super) fn is_manifest(name: &str) -> bool {
    name == "_manifest.json" || parse_manifest_shard(name).is_some()
}

/// Returns whether `name` is that of the marker that a download keeps until it has its manifest.
pub(super) fn is_unfinished_marker(name: &str) -> bool {
    name.strip_suffix(PARTIAL_FILE_SUFFIX)
        .is_some_and(is_manifest)
}

/// Returns whether `name` has the form of a data file in a downloaded directory.
pub(super) fn is_downloaded_file(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default();
    let file_index = stem.rsplit('-').next().unwrap_or_default();
    stem.starts_with("part-")
        && file_index.len() >= 6
        && file_index.bytes().all(|byte| byte.is_ascii_digit())
}

fn parse_manifest_shard(name: &str) -> Option<Shard> {
    let infix = name.strip_prefix('_')?.strip_suffix("-manifest.json")?;
    let (index, count) = infix.split_once("-of-")?;
    Shard::new(index.parse().ok()?, count.parse().ok()?).ok()
}

/// What the shards of one download have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ShardedDownload {
    target: String,
    version: u64,
    shard_count: u32,
}

struct FoundShards {
    first_manifest_path: String,
    indexes: BTreeSet<u32>,
}

/// Validates the manifests of an upload's input. Shards of one download may be in several directories.
#[derive(Default)]
pub(super) struct ManifestValidator {
    /// The input, if the user named exactly one file. The rest of its download is then not required.
    only_file: Option<PathBuf>,
    shards: BTreeMap<ShardedDownload, FoundShards>,
}

impl ManifestValidator {
    pub(super) fn set_only_file(&mut self, path: PathBuf) {
        self.only_file = Some(path);
    }

    /// Checks that each listed file has its listed size. Other tools' manifests are ignored.
    ///
    /// `get_size_bytes` takes a path relative to the manifest, and returns `None` for a missing file.
    pub(super) fn add_manifest(
        &mut self,
        manifest_path: &str,
        content: &[u8],
        get_size_bytes: impl Fn(&str) -> Option<u64>,
    ) -> Result<()> {
        let manifest: Value = match serde_json::from_slice(content) {
            Err(cause) if cause.is_eof() => {
                bail!(BadData, "{manifest_path} is truncated; {REMEDY}")
            }
            result => result.unwrap_or_default(),
        };
        for file in manifest["files"].as_array().into_iter().flatten() {
            let Some(path) = file["path"].as_str().filter(|path| self.is_required(path)) else {
                continue;
            };
            let Some(expected_bytes) = file["bytes"].as_u64().filter(|_| file["rows"].is_u64())
            else {
                continue;
            };
            match get_size_bytes(path) {
                None => bail!(
                    BadData,
                    "{manifest_path} lists {}, which is missing; {REMEDY}",
                    quote_text(path)
                ),
                Some(actual_bytes) if actual_bytes != expected_bytes => bail!(
                    BadData,
                    "{manifest_path} lists {} with {expected_bytes} bytes, but it has \
                     {actual_bytes}; {REMEDY}",
                    quote_text(path)
                ),
                Some(_) => {}
            }
        }
        self.record_shard(manifest_path, &manifest);
        Ok(())
    }

    /// Fails if one of the `names` in `directory` is a marker without its manifest. `directory` is
    /// a path or URL that ends in a slash.
    pub(super) fn validate_markers(
        &self,
        directory: &str,
        names: &[impl AsRef<str>],
    ) -> Result<()> {
        if self.only_file.is_some() {
            return Ok(());
        }
        let names = || names.iter().map(AsRef::as_ref);
        for marker in names().filter(|name| is_unfinished_marker(name)) {
            let manifest_name = marker.strip_suffix(PARTIAL_FILE_SUFFIX);
            if !names().any(|name| Some(name) == manifest_name) {
                bail!(
                    BadData,
                    "{directory}{marker} shows that the download to its directory is unfinished; \
                     complete the download, or remove that file to upload the others as they are"
                );
            }
        }
        Ok(())
    }

    /// Checks that every sharded download has the manifests of all of its shards.
    pub(super) fn validate_shards(&self) -> Result<()> {
        if self.only_file.is_some() {
            return Ok(());
        }
        for (download, found) in &self.shards {
            let shard_count = download.shard_count;
            if let Some(index) = (0..shard_count).find(|index| !found.indexes.contains(index)) {
                bail!(
                    BadData,
                    "{} is from a download of version {} in {shard_count} shards, but shard \
                     {index}/{shard_count} is missing or unfinished; {REMEDY}",
                    found.first_manifest_path,
                    download.version
                );
            }
        }
        Ok(())
    }

    fn is_required(&self, listed_path: &str) -> bool {
        self.only_file
            .as_ref()
            .is_none_or(|only_file| only_file.ends_with(Path::new(listed_path)))
    }

    fn record_shard(&mut self, manifest_path: &str, manifest: &Value) {
        let name = manifest_path.rsplit('/').next().unwrap_or_default();
        if let Some(shard) = parse_manifest_shard(name)
            && let Some(target) = manifest["target"].as_str()
            && let Some(version) = manifest["version"].as_u64()
        {
            let download = ShardedDownload {
                target: target.into(),
                version,
                shard_count: shard.count(),
            };
            let found = self.shards.entry(download).or_insert_with(|| FoundShards {
                first_manifest_path: manifest_path.into(),
                indexes: BTreeSet::new(),
            });
            found.indexes.insert(shard.index());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_manifest(version: u64) -> Vec<u8> {
        let files = json!([{"path": "p=1/a.csv", "rows": 1, "bytes": 4}]);
        let manifest = json!({"target": "default.t", "version": version, "files": files});
        manifest.to_string().into()
    }

    #[test]
    fn listed_file_must_have_its_listed_size() {
        let validate = |content: &[u8], size_bytes| {
            ManifestValidator::default().add_manifest("_manifest.json", content, |_| size_bytes)
        };
        let manifest = build_manifest(1);
        validate(&manifest, Some(4)).unwrap();
        for size_bytes in [None, Some(3), Some(5)] {
            validate(&manifest, size_bytes).unwrap_err();
        }
        validate(&manifest[..10], Some(4)).unwrap_err();
        validate(br#"{"files":[{"path":"other tool"}]}"#, None).unwrap();
    }

    #[test]
    fn shards_must_be_complete_and_of_one_version() {
        let validate = |shards: &[(u32, u64)]| {
            let mut validator = ManifestValidator::default();
            for &(index, version) in shards {
                let path = format!("out{index}/_{index:05}-of-00002-manifest.json");
                validator.add_manifest(&path, &build_manifest(version), |_| Some(4))?;
            }
            validator.validate_shards()
        };
        validate(&[(0, 7), (1, 7)]).unwrap();
        validate(&[(0, 7), (1, 8)]).unwrap_err();
        let error = validate(&[(0, 7)]).unwrap_err();
        assert!(error.message().contains("shard 1/2 is missing"), "{error}");
    }

    #[test]
    fn marker_is_rejected_unless_its_manifest_exists() {
        let validate =
            |names: &[&str]| ManifestValidator::default().validate_markers("out/", names);
        let marker = "_00001-of-00002-manifest.json.tunnel-partial";
        validate(&[marker, "_00000-of-00002-manifest.json"]).unwrap_err();
        validate(&[marker, "_00001-of-00002-manifest.json"]).unwrap();
        validate(&["a.csv.tunnel-partial"]).unwrap();
    }

    #[test]
    fn downloaded_files_are_recognized_by_name() {
        assert!(is_downloaded_file("part-000007.csv.gz"));
        assert!(is_downloaded_file("part-00001-of-00004-000000.parquet"));
        assert!(!is_downloaded_file("part-00000-1f2e-c000.snappy.parquet"));
    }
}
