//! A file or an object that an upload with `new_files` compares with those that it has loaded.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio_util::sync::CancellationToken;
use tunnel_types::{Result, bail};
use xxhash_rust::xxh3::xxh3_64;

use super::file::{InputFile, InputLocation, OpenMode, SharedHash, hash_prefixes};
use super::file_fingerprint::FileFingerprint;
use super::file_source::FileSource;
use super::source::Source;

/// How long after a write another one may get the same timestamp: twice the kernel's longest tick.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_millis(20);
/// The same on a file system that stores whole seconds.
const COARSE_TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(2);

/// A regular file or an S3 object, with its metadata at the time of the listing.
pub struct ListedFile {
    /// The whole listing, which is shared because moving each source would double its memory.
    sources: Arc<Vec<FileSource>>,
    source_index: usize,
    location: String,
    /// Lacks the content hash.
    fingerprint: FileFingerprint,
    /// Whether a write could still leave the metadata unchanged.
    is_version_ambiguous: bool,
    age: Duration,
    content_hash: SharedHash,
}

impl ListedFile {
    /// Keeps the first of the sources that have one location. Fails for a stream.
    pub(super) fn from_sources(sources: Vec<FileSource>) -> Result<Vec<Self>> {
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let sources = Arc::new(sources);
        let mut files = Vec::with_capacity(sources.len());
        for source_index in 0..sources.len() {
            files.push(Self::new(&sources, source_index, now)?);
        }
        if files.is_sorted_by(|left, right| left.location < right.location) {
            return Ok(files);
        }
        let mut locations = HashSet::with_capacity(files.len());
        let is_first: Vec<_> = files
            .iter()
            .map(|file| locations.insert(file.location()))
            .collect();
        let mut is_first = is_first.into_iter();
        files.retain(|_| is_first.next() == Some(true));
        Ok(files)
    }

    /// `now` is the time since the Unix epoch.
    fn new(sources: &Arc<Vec<FileSource>>, source_index: usize, now: Duration) -> Result<Self> {
        let source = &sources[source_index];
        let mut fingerprint = FileFingerprint {
            size_bytes: source.size_bytes().unwrap_or(0),
            depth: source.depth.unwrap_or(0),
            content_hash: None,
            inode_hash: None,
            version_hash: None,
        };
        let mut is_version_ambiguous = false;
        let (location, modified_millis) = match (&source.file.location, &source.canonical_path) {
            (InputLocation::File { metadata, .. }, Some(path)) => {
                let inode_hash = hash_inode(metadata);
                let version_hash =
                    hash_timestamp(inode_hash, metadata.ctime(), metadata.ctime_nsec());
                fingerprint.inode_hash = Some(inode_hash);
                fingerprint.version_hash = Some(version_hash);
                is_version_ambiguous = is_within_timestamp_resolution(metadata, now);
                let modified_millis = metadata
                    .mtime()
                    .saturating_mul(1000)
                    .saturating_add(metadata.mtime_nsec() / 1_000_000);
                (
                    encode_location(path.as_os_str().as_bytes()),
                    modified_millis,
                )
            }
            (InputLocation::Object { bucket, object, .. }, _) => {
                fingerprint.version_hash = Some(xxh3_64(object.etag.as_bytes()));
                let url = bucket.get_url(&object.key);
                (encode_location(url.as_bytes()), object.modified_millis)
            }
            _ => bail!(
                Invalid,
                "`new_files` needs regular files or S3 objects, but {} is neither; name a directory, a pattern or an S3 prefix that has only those",
                source.name()
            ),
        };
        let modified = Duration::from_millis(modified_millis.try_into().unwrap_or(0));
        Ok(Self {
            sources: sources.clone(),
            source_index,
            location,
            fingerprint,
            is_version_ambiguous,
            age: now.saturating_sub(modified),
            content_hash: SharedHash::default(),
        })
    }

    fn get_source(&self) -> &FileSource {
        &self.sources[self.source_index]
    }

    /// Returns the path or URL as the user's arguments spell it, with control characters escaped.
    pub fn path(&self) -> &str {
        &self.get_source().file.path_text
    }

    /// Returns the canonical path or the URL, in an encoding that is distinct for distinct files.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Returns the [`location`](Self::location) of the local file `path`, which may have been
    /// deleted. Returns `None` if `path` is empty or the working directory is unknown.
    pub fn resolve_location(path: &Path) -> Option<String> {
        let path = std::path::absolute(path).ok()?;
        path.ancestors().find_map(|ancestor| {
            let mut canonical_path = ancestor.canonicalize().ok()?;
            canonical_path.extend(path.strip_prefix(ancestor).ok()?);
            Some(encode_location(canonical_path.as_os_str().as_bytes()))
        })
    }

    /// Returns the canonical path, or `None` for an object.
    pub fn canonical_path(&self) -> Option<&Path> {
        self.get_source().canonical_path.as_deref()
    }

    /// Returns the time from the last modification to the listing.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// Returns the fingerprint to record. It has a content hash once the whole file has been read.
    pub fn get_fingerprint(&self) -> FileFingerprint {
        FileFingerprint {
            content_hash: self.content_hash.get().copied(),
            version_hash: self
                .fingerprint
                .version_hash
                .filter(|_| !self.is_version_ambiguous),
            ..self.fingerprint
        }
    }

    /// Returns whether the metadata alone proves that the file has the `recorded` content.
    pub fn has_version(&self, recorded: &FileFingerprint) -> bool {
        self.fingerprint.size_bytes == recorded.size_bytes
            && self.fingerprint.version_hash == recorded.version_hash
    }

    /// Returns whether a local file was modified or removed after the listing.
    pub fn has_changed(&self) -> bool {
        self.get_source().has_changed()
    }

    /// Reads the file to complete its fingerprint, unless that is done. Blocks the calling thread.
    ///
    /// # Errors
    ///
    /// Those of [`Self::hash_prefixes`].
    pub fn hash_content(&self, cancellation: &CancellationToken) -> Result<()> {
        if self.content_hash.get().is_none() {
            let hashes = self.hash_prefixes(&[self.fingerprint.size_bytes], cancellation)?;
            self.content_hash.get_or_init(|| hashes[0]);
        }
        Ok(())
    }

    /// Returns the content hash of each of the ascending `prefix_sizes`. Blocks the calling thread.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read or is shorter than a prefix, and after `cancellation`.
    pub fn hash_prefixes(
        &self,
        prefix_sizes: &[u64],
        cancellation: &CancellationToken,
    ) -> Result<Vec<u128>> {
        let file = &self.get_source().file;
        file.open_stored(OpenMode::Consume)
            .and_then(|reader| hash_prefixes(reader, prefix_sizes, cancellation))
            .map_err(|cause| file.classify_read_error(cause))
    }

    /// Creates a source of the listed content. Reading an object completes its fingerprint.
    ///
    /// Must be called within the tokio runtime that is to run an object's requests.
    pub fn create_source(&self) -> Box<dyn Source> {
        let source = self.get_source();
        let mut file = match &source.file.location {
            InputLocation::File { path, metadata } => {
                InputFile::from_metadata(path, (**metadata).clone())
            }
            InputLocation::Object { bucket, object, .. } => {
                InputFile::from_object(bucket, object.clone())
            }
            InputLocation::Stream(_) | InputLocation::Bytes(_) | InputLocation::OpenFile { .. } => {
                unreachable!("`ListedFile::new` accepts only files and objects")
            }
        };
        file.object_hash = Some(self.content_hash.clone());
        Box::new(FileSource {
            file,
            partition_values: source.partition_values.clone(),
            canonical_path: source.canonical_path.clone(),
            source_column: source.source_column.clone(),
            ..*source
        })
    }
}

/// The creation time, where there is one, distinguishes files that reuse an inode number.
fn hash_inode(metadata: &Metadata) -> u64 {
    let created = metadata.created().ok();
    let created = created.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let created_nanos = created.unwrap_or_default().as_nanos() as u64;
    hash_timestamp(
        metadata.ino() ^ created_nanos,
        metadata.mtime(),
        metadata.mtime_nsec(),
    )
}

fn hash_timestamp(prefix: u64, seconds: i64, nanoseconds: i64) -> u64 {
    let fields = [
        prefix.to_le_bytes(),
        seconds.to_le_bytes(),
        nanoseconds.to_le_bytes(),
    ];
    xxh3_64(fields.as_flattened())
}

fn is_within_timestamp_resolution(metadata: &Metadata, now: Duration) -> bool {
    let nanoseconds = metadata.ctime_nsec().try_into().unwrap_or(0);
    let changed = Duration::new(metadata.ctime().try_into().unwrap_or(0), nanoseconds);
    let resolution = match nanoseconds {
        0 => COARSE_TIMESTAMP_RESOLUTION,
        _ => TIMESTAMP_RESOLUTION,
    };
    now.abs_diff(changed) < resolution
}

/// Escapes each name in `path` that has a backslash or a control character, or is not UTF-8.
fn encode_location(path: &[u8]) -> String {
    fn as_plain_text(bytes: &[u8]) -> Option<&str> {
        let needs_escape = |character: char| character == '\\' || character.is_control();
        str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains(needs_escape))
    }
    if let Some(text) = as_plain_text(path) {
        return text.to_owned();
    }
    let encode_name = |name: &[u8]| {
        as_plain_text(name).map_or_else(|| name.escape_ascii().to_string(), str::to_owned)
    };
    let names: Vec<_> = path.split(|&byte| byte == b'/').map(encode_name).collect();
    names.join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distinct_paths_have_distinct_locations() {
        assert_eq!(encode_location("/北/it's.csv".as_bytes()), "/北/it's.csv");
        assert_eq!(encode_location(b"/it's/\xff\n.csv"), r"/it's/\xff\n.csv");
        assert_eq!(encode_location(br"/\xff\n.csv"), r"/\\xff\\n.csv");
    }
}
