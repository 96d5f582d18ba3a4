//! S3 URLs, and the client configuration in their query strings.

use std::str::FromStr;

use aws_config::meta::region::ProvideRegion;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::{
    RequestChecksumCalculation, ResponseChecksumValidation, StalledStreamProtectionConfig,
};
use tunnel_types::{Error, ErrorKind, Result, bail, quote_text};

use super::payload::ChecksumKind;

const ENDPOINT_VARIABLES: [&str; 2] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"];

/// The options in a store URL such as `s3://bucket/prefix?endpoint=https://host:9000&profile=archive`.
/// Unset options come from the standard AWS configuration.
#[derive(Clone, Debug, Default)]
pub struct S3Config {
    /// The endpoint URL of an S3-compatible service.
    pub endpoint: Option<String>,
    /// The bucket's region.
    pub region: Option<String>,
    /// The AWS profile that is the only source of credentials.
    pub profile: Option<String>,
    /// Whether to use path-style addressing. Defaults to true for a custom endpoint.
    pub path_style: Option<bool>,
}

impl S3Config {
    /// Takes an unset region and endpoint from `profile`. The SDK would prefer the environment's,
    /// which may belong to another account.
    ///
    /// # Errors
    ///
    /// Returns `Invalid` if the profile does not exist, or if its endpoint is ambiguous.
    pub(crate) async fn apply_profile(mut self) -> Result<Self> {
        let Some(name) = &self.profile else {
            return Ok(self);
        };
        let profiles = aws_config::profile::load(
            &Default::default(),
            &Default::default(),
            &Default::default(),
            Some(name.clone().into()),
        )
        .await
        .map_err(|cause| {
            Error::from_source(ErrorKind::Invalid, "cannot load the AWS profiles", cause)
        })?;
        let Some(profile) = profiles.get_profile(name) else {
            bail!(
                Invalid,
                "the AWS profile {} in a store URL is in neither the AWS config file nor the credentials file",
                quote_text(name)
            );
        };
        if self.region.is_none() {
            let provider = ProfileFileRegionProvider::builder()
                .profile_name(name)
                .build();
            let region = ProvideRegion::region(&provider).await;
            self.region = region.map(|region| region.to_string());
        }
        if self.endpoint.is_some() {
            return Ok(self);
        }
        // Only the SDK reads a `services` section, and it does so after these variables.
        let is_set = |variable: &&str| std::env::var_os(variable).is_some();
        if profile.get("services").is_none() {
            self.endpoint = profile.get("endpoint_url").map(str::to_owned);
        } else if let Some(variable) = ENDPOINT_VARIABLES.into_iter().find(is_set) {
            bail!(
                Invalid,
                "{variable} would override the services section of the AWS profile {}; unset it, or add endpoint=URL to the store URL",
                quote_text(name)
            );
        }
        Ok(self)
    }

    /// Returns a client, and the checksum that the AWS configuration allows on its uploads.
    pub(super) async fn build_client(&self) -> (aws_sdk_s3::Client, ChecksumKind) {
        let behavior_version = BehaviorVersion::v2026_12_14();
        let mut loader = aws_config::defaults(behavior_version);
        if let Some(profile) = &self.profile {
            loader = loader.profile_name(profile);
        }
        if let Some(region) = &self.region {
            loader = loader.region(Region::new(region.clone()));
        }
        if let Some(endpoint) = &self.endpoint {
            loader = loader.endpoint_url(endpoint);
        }
        let sdk_config = Box::pin(loader.load()).await;
        let has_custom_endpoint = sdk_config.endpoint_url().is_some()
            || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
        let region = sdk_config
            .region()
            .cloned()
            .unwrap_or(Region::from_static("us-east-1"));
        let checksum_kind = match sdk_config.request_checksum_calculation() {
            Some(RequestChecksumCalculation::WhenRequired) => ChecksumKind::Md5,
            _ => ChecksumKind::Crc32,
        };
        let mut builder = aws_sdk_s3::config::Builder::from(&sdk_config);
        if let Some(profile) = &self.profile {
            // The default chain tries AWS_ACCESS_KEY_ID before any profile.
            let provider_config = ProviderConfig::without_region()
                .with_region(Some(region.clone()))
                .with_behavior_version(Some(behavior_version));
            let provider = ProfileFileCredentialsProvider::builder()
                .configure(&provider_config)
                .profile_name(profile)
                .build();
            builder = builder.credentials_provider(provider);
        }
        let client_config = builder
            .region(region)
            .force_path_style(self.path_style.unwrap_or(has_custom_endpoint))
            // This crate implements retries, timeouts and checksums. The SDK's retries would hide a
            // lost response, and some stores save its checksum trailers as object data.
            .retry_config(RetryConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            .build();
        (aws_sdk_s3::Client::from_conf(client_config), checksum_kind)
    }
}

impl FromStr for S3Config {
    type Err = Error;

    fn from_str(query: &str) -> Result<Self> {
        let mut config = Self::default();
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            match parameter.split_once('=').unwrap_or((parameter, "")) {
                ("endpoint", url) => config.endpoint = Some(url.into()),
                ("region", region) => config.region = Some(region.into()),
                ("profile", profile) => config.profile = Some(profile.into()),
                ("path_style", "true") => config.path_style = Some(true),
                ("path_style", "false") => config.path_style = Some(false),
                (name, _) => bail!(
                    Invalid,
                    "invalid parameter {} in a store URL; expected endpoint, region, profile or path_style=true|false",
                    quote_text(name)
                ),
            }
        }
        Ok(config)
    }
}

/// Splits `s3://BUCKET/KEY` into the bucket name and the key, which may be empty.
///
/// # Errors
///
/// Returns `Invalid` if the scheme or bucket name is malformed. The message omits the URL, which
/// may contain credentials.
pub fn split_url(url: &str) -> Result<(&str, &str)> {
    let path = url.strip_prefix("s3://").unwrap_or_default();
    let (bucket_name, key) = path.split_once('/').unwrap_or((path, ""));
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    if bucket_name.is_empty() || !bucket_name.bytes().all(is_name_byte) {
        bail!(
            Invalid,
            "not an S3 URL; expected s3://BUCKET/KEY, with any credentials in the AWS configuration"
        );
    }
    Ok((bucket_name, key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn split_url_returns_bucket_and_key() {
        assert_eq!(split_url("s3://b.1/a/b/"), Ok(("b.1", "a/b/")));
        assert_eq!(split_url("s3://bucket"), Ok(("bucket", "")));
    }

    #[test]
    fn split_url_rejects_malformed_urls_without_printing_them() {
        for url in ["bucket/key", "s3://", "s3:///key", "s3://user:hunter2@b/k"] {
            let error = split_url(url).expect_err(url);
            assert!(!error.message().contains("hunter2"));
        }
    }

    #[test]
    fn query_accepts_only_documented_parameters() -> Result<()> {
        let config: S3Config = "region=eu-west-1&path_style=false&".parse()?;
        assert_eq!(config.region.as_deref(), Some("eu-west-1"));
        assert_eq!(config.path_style, Some(false));
        assert!("path_style=yes".parse::<S3Config>().is_err());
        assert!("secret=x".parse::<S3Config>().is_err());
        Ok(())
    }
}
