//! Options of a bulk deletion, and their validation.

use std::path::{Path, PathBuf};

use tunnel_jobs::{Job, MessageRenderer};
use tunnel_types::{Result, bail};

/// Options of [`delete_objects`](super::delete_objects).
#[derive(Clone, Default)]
pub struct DeleteOptions {
    /// Where the keys come from.
    pub key_source: KeySource,
    /// Prepended to each key from a file or a database.
    pub key_prefix: String,
    /// Whether to delete. If false, the job is a dry run.
    pub confirmed: bool,
    /// Deletes every version and delete marker. Otherwise a versioned bucket only gains markers.
    pub all_versions: bool,
    /// A rate limit. By default, the rate adapts to what the store accepts.
    pub max_keys_per_second: Option<u64>,
    /// Allows an empty prefix.
    pub allow_whole_bucket: bool,
    /// Allows keys that belong to a Delta table or a Tunnel store.
    pub allow_tables: bool,
    /// Continues even if no key in a sample of the input exists.
    pub allow_absent: bool,
    /// Continues even if the store rejects all of the first keys.
    pub allow_denied: bool,
    /// The CSV file for keys that were not deleted. By default, a file in the job's journal.
    pub failed_file: Option<PathBuf>,
    /// An estimate of the number of keys, for progress reporting.
    pub expected_key_count: Option<u64>,
    /// Converts the messages in the failed file to the caller's parameter syntax.
    pub render_message: Option<MessageRenderer>,
    /// Progress, cancellation and the journal.
    pub job: Job,
}

impl DeleteOptions {
    /// Whether an interrupted job can be resumed. Standard input cannot be read again.
    pub fn is_resumable(&self) -> bool {
        let reads_stdin = matches!(&self.key_source, KeySource::File(file) if file.is_stdin());
        self.confirmed && !reads_stdin
    }

    /// Checks the options without sending a request. Each deletion calls it; call it before opening a
    /// journal too, so that an invalid option does not mark an unfinished job as failed.
    ///
    /// # Errors
    ///
    /// `Invalid` if the rate is 0, the key file's options conflict, or the failed file is the input.
    pub fn validate(&self) -> Result<()> {
        if self.max_keys_per_second == Some(0) {
            bail!(Invalid, "`rate` must be at least 1, but is 0");
        }
        if let KeySource::File(key_file) = &self.key_source {
            key_file.validate()?;
            let failed_file = self.get_failed_file_path();
            if failed_file.is_some_and(|path| is_same_file(&path, &key_file.path)) {
                bail!(
                    Invalid,
                    "the failed file is also the input; choose another `failed_file`"
                );
            }
        }
        Ok(())
    }

    /// Returns `None` for a dry run, which writes no failed file.
    pub(super) fn get_failed_file_path(&self) -> Option<PathBuf> {
        if !self.confirmed {
            return None;
        }
        let journal = self.job.journal.as_ref();
        let default_path = || journal.map(|journal| journal.get_file_path("failed.csv"));
        self.failed_file.clone().or_else(default_path)
    }
}

fn is_same_file(left: &Path, right: &Path) -> bool {
    match (left.canonicalize(), right.canonicalize()) {
        (Ok(left), Ok(right)) => left == right,
        _ => false,
    }
}

/// Where the keys to delete come from.
#[derive(Clone, Default)]
pub enum KeySource {
    /// Every object under the prefix.
    #[default]
    Listing,
    /// The keys in a file.
    File(KeyFile),
    /// The keys that a database query returns.
    Database(KeyQuery),
}

impl KeySource {
    /// Whether keys come from the bucket itself, in which case they are known to exist, include
    /// their versions, and need no position to resume from.
    pub(super) fn is_listing(&self) -> bool {
        match self {
            Self::Listing => true,
            Self::File(_) | Self::Database(_) => false,
        }
    }
}

/// A file of keys, optionally compressed with gzip.
#[derive(Clone, Debug)]
pub struct KeyFile {
    /// A local path, an `s3://` URL, or `-` for standard input.
    pub path: PathBuf,
    /// By default, inferred from the file name.
    pub format: Option<KeyFormat>,
    /// The key column of a CSV or Parquet file. By default, `key`.
    pub column: Option<String>,
}

impl KeyFile {
    pub(super) fn is_stdin(&self) -> bool {
        self.path.as_os_str() == "-"
    }

    pub(super) fn resolve_format(&self) -> KeyFormat {
        self.format
            .unwrap_or_else(|| KeyFormat::from_file_name(&self.path))
    }

    fn validate(&self) -> Result<()> {
        let has_columns = match self.resolve_format() {
            KeyFormat::Csv | KeyFormat::Parquet => true,
            KeyFormat::Lines | KeyFormat::Nul | KeyFormat::Inventory => false,
        };
        if self.column.is_some() && !has_columns {
            bail!(
                Invalid,
                "`key` names a column, which only CSV and Parquet files have; pass `keys_format=csv` or `keys_format=parquet`"
            );
        }
        Ok(())
    }
}

/// The format of a [`KeyFile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFormat {
    /// One key per line, terminated by LF or CRLF.
    Lines,
    /// Keys terminated by NUL.
    Nul,
    /// CSV with a header.
    Csv,
    /// Parquet with a string or binary key column.
    Parquet,
    /// The `manifest.json` of an S3 Inventory report.
    Inventory,
}

impl KeyFormat {
    fn from_file_name(path: &Path) -> Self {
        let lowercase_path = path.to_string_lossy().to_lowercase();
        match lowercase_path.trim_end_matches(".gz") {
            name if name.ends_with("manifest.json") => Self::Inventory,
            name if name.ends_with(".csv") => Self::Csv,
            name if name.ends_with(".parquet") => Self::Parquet,
            _ => Self::Lines,
        }
    }
}

/// A database query that returns keys. It does not implement `Debug`, because of the password.
#[derive(Clone)]
pub struct KeyQuery {
    /// `postgres://USER:PASSWORD@HOST:PORT/DATABASE`, or the same form with `mysql://`.
    pub url: String,
    /// Used if the URL has no password.
    pub password: Option<String>,
    /// A SELECT statement without pagination.
    pub query: String,
    /// The result column to paginate by. It should be indexed.
    pub cursor_column: String,
    /// The result column that holds the keys.
    pub key_column: String,
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    fn make_options(path: impl Into<PathBuf>, column: Option<&str>) -> DeleteOptions {
        DeleteOptions {
            key_source: KeySource::File(KeyFile {
                path: path.into(),
                format: None,
                column: column.map(Into::into),
            }),
            confirmed: true,
            ..DeleteOptions::default()
        }
    }

    #[test]
    fn format_is_inferred_from_the_file_name() {
        for (name, expected) in [
            ("keys.CSV.gz", KeyFormat::Csv),
            ("keys.parquet", KeyFormat::Parquet),
            ("s3://b/report/manifest.json", KeyFormat::Inventory),
            ("keys.csv.txt", KeyFormat::Lines),
            ("-", KeyFormat::Lines),
        ] {
            assert_eq!(KeyFormat::from_file_name(Path::new(name)), expected);
        }
    }

    #[test]
    fn column_requires_a_format_with_columns() {
        assert_eq!(make_options("keys.csv", Some("path")).validate(), Ok(()));
        let error = make_options("keys.txt", Some("path")).validate();
        assert_eq!(error.unwrap_err().kind(), ErrorKind::Invalid);
    }

    #[test]
    fn zero_rate_is_rejected() {
        let options = DeleteOptions {
            max_keys_per_second: Some(0),
            ..DeleteOptions::default()
        };
        assert!(options.validate().unwrap_err().message().contains("`rate`"));
    }

    #[test]
    fn failed_file_must_not_overwrite_the_input() {
        let directory = tempfile::tempdir().unwrap();
        let input_path = directory.path().join("keys.csv");
        let link_path = directory.path().join("link.csv");
        std::fs::write(&input_path, "key\n").unwrap();
        std::os::unix::fs::symlink(&input_path, &link_path).unwrap();
        let mut options = make_options(input_path, None);
        options.failed_file = Some(link_path);
        assert_eq!(options.validate().unwrap_err().kind(), ErrorKind::Invalid);
        options.confirmed = false;
        assert_eq!(options.validate(), Ok(()));
    }

    #[test]
    fn dry_runs_and_standard_input_are_not_resumable() {
        assert!(make_options("keys.txt", None).is_resumable());
        assert!(!make_options("-", None).is_resumable());
        assert!(!DeleteOptions::default().is_resumable());
    }
}
