//! The format of a download's files, and how they are split and named.

use tunnel_types::Shard;

use crate::format::{Compression, Format};

/// The format of a download's files, and how they are split and named.
#[derive(Clone, Copy, Debug)]
pub struct OutputOptions {
    /// The format of every file.
    pub format: Format,
    /// The compression of text files. Other formats ignore it.
    pub compression: Option<Compression>,
    /// Writes a directory, with separate files for each partition and a manifest.
    pub is_directory: bool,
    /// The maximum size of a file in the directory. A single row may exceed it.
    pub max_file_bytes: Option<u64>,
    /// Distinguishes this download's files from those of other shards in the same directory.
    pub shard: Option<Shard>,
}

impl OutputOptions {
    /// Returns whether a file can be closed and continued later. A workbook cannot, because its
    /// compressor has state.
    pub(super) fn can_continue_files(&self) -> bool {
        self.format != Format::Xlsx
    }

    /// Returns the prefix of the names of this download's data files.
    pub(super) fn format_file_prefix(&self) -> String {
        format!("part-{}", self.format_shard_infix())
    }

    pub(super) fn format_file_name(&self, file_index: usize) -> String {
        let prefix = self.format_file_prefix();
        let extension = self.format.extension();
        let compression_suffix = match self.compression {
            None => "",
            Some(Compression::Gzip) => ".gz",
            Some(Compression::Zstd) => ".zst",
            Some(Compression::Bzip2) => ".bz2",
            Some(Compression::Xz) => ".xz",
            Some(Compression::Zip) => ".zip",
        };
        format!("{prefix}{file_index:06}.{extension}{compression_suffix}")
    }

    /// Reports whether `file_name` is a result of [`Self::format_file_name`].
    pub(super) fn is_own_file_name(&self, file_name: &str) -> bool {
        file_name
            .strip_prefix(&self.format_file_prefix())
            .and_then(|suffix| suffix.split('.').next()?.parse().ok())
            .is_some_and(|file_index| self.format_file_name(file_index) == file_name)
    }

    pub(super) fn format_manifest_name(&self) -> String {
        format!("_{}manifest.json", self.format_shard_infix())
    }

    /// Reports whether `file_name` belongs to any shard of a download with the same shard count.
    pub(super) fn has_same_shard_count(&self, file_name: &str) -> bool {
        self.shard
            .is_some_and(|shard| file_name.contains(&format!("-of-{:05}-", shard.count())))
    }

    fn format_shard_infix(&self) -> String {
        match self.shard {
            Some(shard) => format!("{:05}-of-{:05}-", shard.index(), shard.count()),
            None => String::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_names_include_shard_and_compression() {
        let unsharded = OutputOptions {
            format: Format::Csv,
            compression: Some(Compression::Gzip),
            is_directory: true,
            max_file_bytes: None,
            shard: None,
        };
        assert_eq!(unsharded.format_file_name(7), "part-000007.csv.gz");
        assert_eq!(unsharded.format_manifest_name(), "_manifest.json");
        assert!(unsharded.is_own_file_name("part-000007.csv.gz"));
        assert!(!unsharded.is_own_file_name("part-00007.csv.gz"));
        assert!(!unsharded.is_own_file_name("part-000007.csv"));

        let sharded = OutputOptions {
            compression: None,
            shard: Some(Shard::new(1, 4).unwrap()),
            ..unsharded
        };
        assert_eq!(
            sharded.format_file_name(0),
            "part-00001-of-00004-000000.csv"
        );
        assert_eq!(
            sharded.format_manifest_name(),
            "_00001-of-00004-manifest.json"
        );
        assert!(sharded.has_same_shard_count("part-00003-of-00004-000000.csv"));
        assert!(!sharded.has_same_shard_count("part-00003-of-00005-000000.csv"));
        assert!(!unsharded.has_same_shard_count("part-00003-of-00004-000000.csv"));
    }
}
