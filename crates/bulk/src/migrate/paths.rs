//! The canonical source and destination of a migration.

use std::path::{Component, Path, PathBuf};

use tunnel_store::s3::split_url;
use tunnel_types::{Error, Result, bail, format_name, quote_text};

/// A canonical source and destination, which together identify a migration.
#[derive(Clone, Debug)]
pub struct MigrationPaths {
    /// The directory to copy. It is never modified.
    pub source: PathBuf,
    /// Where the files are copied to.
    pub destination: DestinationLocation,
}

impl MigrationPaths {
    /// Canonicalizes a source directory and a destination directory or `s3://BUCKET/PREFIX`.
    /// Neither has to exist.
    ///
    /// # Errors
    ///
    /// `Invalid` if the source is a URL, the destination is malformed, or one contains the other.
    /// `Storage` if a path cannot be made absolute.
    pub fn resolve(source: &Path, destination: &str) -> Result<Self> {
        if source.to_string_lossy().contains("://") {
            bail!(Invalid, "the source must be a directory, not a URL");
        }
        let source = resolve_path(source)?;
        let destination = DestinationLocation::parse(destination)?;
        if let DestinationLocation::Directory(directory) = &destination
            && (directory.starts_with(&source) || source.starts_with(directory))
        {
            bail!(
                Invalid,
                "the source {} and the destination {} are nested one inside the other; choose another destination",
                format_name(source.display()),
                format_name(directory.display())
            );
        }
        Ok(Self {
            source,
            destination,
        })
    }
}

/// The canonical location of a destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DestinationLocation {
    /// A prefix of an S3 bucket.
    Bucket {
        /// The bucket's name.
        name: String,
        /// Empty or ending in `/`.
        prefix: String,
    },
    /// A local directory.
    Directory(PathBuf),
}

impl DestinationLocation {
    fn parse(location: &str) -> Result<Self> {
        if location.is_empty() {
            bail!(
                Invalid,
                "the destination is empty; expected a directory or s3://BUCKET/PREFIX/"
            );
        }
        if !location.contains("://") && !location.starts_with("s3:") {
            return resolve_path(Path::new(location)).map(Self::Directory);
        }
        let (name, path) = split_url(location)?;
        if path.contains('?') {
            bail!(
                Invalid,
                "the destination URL accepts no query parameters; set AWS_ENDPOINT_URL, AWS_REGION or AWS_PROFILE instead"
            );
        }
        let segments = path.split('/').filter(|segment| !segment.is_empty());
        Ok(Self::Bucket {
            name: name.into(),
            prefix: segments.map(|segment| format!("{segment}/")).collect(),
        })
    }
}

/// Like [`Path::canonicalize`], but the last components need not exist.
pub(super) fn resolve_path(path: &Path) -> Result<PathBuf> {
    let absolute_path = std::path::absolute(path)
        .map_err(|cause| Error::io(quote_text(&path.to_string_lossy()), cause))?;
    let mut resolved_path = PathBuf::new();
    for component in absolute_path.components() {
        if component == Component::ParentDir {
            resolved_path.pop();
        } else {
            resolved_path.push(component);
            resolved_path = resolved_path.canonicalize().unwrap_or(resolved_path);
        }
    }
    Ok(resolved_path)
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    #[test]
    fn bucket_prefix_is_normalized() {
        for (url, prefix) in [("s3://b", ""), ("s3://b//x//y", "x/y/")] {
            let expected = DestinationLocation::Bucket {
                name: "b".into(),
                prefix: prefix.into(),
            };
            assert_eq!(DestinationLocation::parse(url), Ok(expected));
        }
    }

    #[test]
    fn malformed_destinations_are_rejected() {
        for location in ["", "s3:/b/x", "gs://b/x", "s3://b/x?region=r"] {
            let error = DestinationLocation::parse(location).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid, "{location}");
        }
    }

    #[test]
    fn nested_paths_are_rejected_even_through_links() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        std::fs::create_dir(root.join("from")).unwrap();
        std::os::unix::fs::symlink("from", root.join("link")).unwrap();
        let resolve_destination = |destination| {
            MigrationPaths::resolve(&root.join("from"), root.join(destination).to_str().unwrap())
        };
        for destination in [".", "from", "from/to", "link/new/../to"] {
            let error = resolve_destination(destination).unwrap_err();
            assert!(error.message().contains("nested"), "{destination}");
        }
        assert!(resolve_destination("from2").is_ok());
    }
}
