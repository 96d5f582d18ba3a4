//! Job identity: the hash by which a run finds the unfinished job or shared state to resume.
//!
//! Keys are stored in file names, so the hashed text must never change.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// What a job is recorded under.
#[derive(Clone, Debug)]
pub struct JobIdentity {
    /// Equal for jobs that resume each other.
    pub key: JobKey,
    /// The arguments to record, including those that are not part of `key`. Must contain no secrets.
    pub arguments: Vec<String>,
}

/// The process state that determines what a job's parameters refer to.
#[derive(Clone, Debug, Default)]
pub struct JobEnvironment {
    /// The base of relative paths.
    pub working_directory: Option<PathBuf>,
    /// The configured S3 endpoints. The same bucket name at another endpoint is another bucket.
    pub s3_endpoints: Vec<OsString>,
}

impl JobEnvironment {
    /// Returns this process's environment for a job on a table.
    pub fn for_table_job() -> Self {
        Self {
            working_directory: std::env::current_dir().ok(),
            s3_endpoints: Vec::new(),
        }
    }

    /// Returns this process's environment for a job that accesses objects without a server.
    pub fn for_object_job() -> Self {
        Self {
            s3_endpoints: ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"]
                .into_iter()
                .filter_map(std::env::var_os)
                .collect(),
            ..Self::for_table_job()
        }
    }
}

/// A hash of the parameters that define a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobKey(String);

impl JobKey {
    /// Hashes `parameters` in order. Leave out those that may change between runs of one job, such
    /// as connection settings and rate limits.
    pub fn from_parameters(parameters: &[impl AsRef<str>], environment: &JobEnvironment) -> Self {
        let parameters = format_list(parameters.iter().map(AsRef::as_ref));
        let working_directory = match &environment.working_directory {
            Some(directory) => format!("Some({})", format_string(directory)),
            None => "None".into(),
        };
        let endpoints = format_list(&environment.s3_endpoints);
        Self::from_text(&format!("{parameters} ({working_directory}, {endpoints})"))
    }

    /// Returns the key of a tree migration to a directory. Only the source and destination count,
    /// since hooks and options may be corrected between runs.
    pub fn for_tree_to_directory(source: &Path, destination: &Path) -> Self {
        let source = format_string(source);
        let destination = format_string(destination);
        Self::from_text(&format!("{source} {destination}"))
    }

    /// Returns the key of a tree migration to S3. See [`Self::for_tree_to_directory`].
    pub fn for_tree_to_bucket(
        source: &Path,
        bucket: &str,
        prefix: &str,
        environment: &JobEnvironment,
    ) -> Self {
        let source = format_string(source);
        let endpoints = format_list(&environment.s3_endpoints);
        Self::from_text(&format!("{source} {bucket}/{prefix} {endpoints}"))
    }

    /// Returns the key as 32 hexadecimal digits.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn from_text(text: &str) -> Self {
        let hash = xxhash_rust::xxh3::xxh3_128(text.as_bytes());
        Self(format!("{hash:032x}"))
    }
}

/// Formats `["a", "b"]`.
fn format_list(items: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let items: Vec<_> = items.into_iter().map(format_string).collect();
    format!("[{}]", items.join(", "))
}

/// Formats a double-quoted string with Rust's escapes, and `\xNN` for bytes that are not UTF-8.
fn format_string(value: impl AsRef<OsStr>) -> String {
    let mut text = String::from('"');
    for chunk in value.as_ref().as_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\'' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        text.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02X}")));
    }
    text.push('"');
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn string_escapes_are_stable() {
        let text = "a'\"\\\t\n\0\u{1}\u{7f}北é\u{301}\u{200b}";
        let expected = r#""a'\"\\\t\n\0\u{1}\u{7f}北é\u{301}\u{200b}""#;
        assert_eq!(format_string(text), expected);
        assert_eq!(format_string(OsStr::from_bytes(b"a\xfe")), r#""a\xFE""#);
    }
}
