//! The bucket and prefix outside which a job deletes nothing.

use tunnel_store::s3::split_url;
use tunnel_types::{Result, bail};

#[derive(Clone, Debug)]
pub(super) struct DeleteScope {
    pub(super) bucket_name: String,
    /// Empty or ending in `/`, so that `photos` never matches `photos2/`.
    pub(super) prefix: String,
}

impl DeleteScope {
    pub(super) fn parse(url: &str, allow_whole_bucket: bool) -> Result<Self> {
        let (bucket_name, path) = split_url(url)?;
        if path.is_empty() && !allow_whole_bucket {
            bail!(
                Invalid,
                "s3://{bucket_name} is a whole bucket; add a prefix, or pass `whole_bucket`"
            );
        }
        let mut prefix = path.to_owned();
        if !prefix.is_empty() && !prefix.ends_with('/') {
            prefix.push('/');
        }
        Ok(Self {
            bucket_name: bucket_name.into(),
            prefix,
        })
    }

    pub(super) fn contains_key(&self, key: &str) -> bool {
        key.starts_with(&self.prefix)
    }

    pub(super) fn to_url(&self) -> String {
        format!("s3://{}/{}", self.bucket_name, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefix_does_not_match_siblings() {
        for url in ["s3://b/photos", "s3://b/photos/"] {
            let scope = DeleteScope::parse(url, false).unwrap();
            assert!(scope.contains_key("photos/a"));
            assert!(!scope.contains_key("photos2/a"));
            assert!(!scope.contains_key("photos"));
        }
    }

    #[test]
    fn whole_bucket_must_be_allowed() {
        for url in ["s3://b", "s3://b/"] {
            let error = DeleteScope::parse(url, false).unwrap_err();
            assert!(error.message().contains("`whole_bucket`"));
            assert!(DeleteScope::parse(url, true).unwrap().contains_key("a"));
        }
    }
}
