//! Verifies the V2 and V4 signatures of requests. Neither covers the body.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use http::header::{AUTHORIZATION, CONTENT_TYPE, DATE};
use http::request::Parts;
use percent_encoding::percent_decode_str;
use sha1::Sha1;
use tunnel_types::{Result, bail, error, quote_text};

use super::error::{ApiError, ApiResult};
use super::parameters::Parameters;
use super::resource::decode_path;
use crate::auth::compute_hmac_sha256;

/// How far a request's `Date` may be from the server's clock, and so how long it can be replayed.
const MAX_CLOCK_SKEW_MINUTES: u64 = 15;
const SIGNED_PREFIX: &str = "x-odps-";
const V4_KEY_PREFIX: &str = "aliyun_v4";
/// Java's HTTP client adds this type to a signed `POST` that has none.
const DEFAULT_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

/// The content of an `Authorization` header.
pub(super) struct Signature<'a> {
    pub(super) access_id: &'a str,
    /// V4's `DATE/REGION/odps/aliyun_v4_request`, or `None` in V2.
    scope: Option<&'a str>,
    digest: Vec<u8>,
}

impl<'a> Signature<'a> {
    /// Fails with `Unauthenticated` unless the header is `ODPS ID[/SCOPE]:SIGNATURE`.
    pub(super) fn parse(headers: &'a HeaderMap) -> Result<Self> {
        let value = get_header(headers, AUTHORIZATION.as_str()).unwrap_or_default();
        Self::parse_value(value).ok_or_else(|| {
            error!(
                Unauthenticated,
                "this server needs a request that is signed with an access key; create a token with `access_key`, and give its access id and key to the client"
            )
        })
    }

    fn parse_value(value: &'a str) -> Option<Self> {
        let (credential, digest) = value.strip_prefix("ODPS ")?.rsplit_once(':')?;
        let (access_id, scope) = match credential.split_once('/') {
            Some((_, scope)) if scope.split('/').count() != 4 => return None,
            Some((access_id, scope)) => (access_id, Some(scope)),
            None => (credential, None),
        };
        Some(Self {
            access_id,
            scope,
            digest: BASE64_STANDARD.decode(digest).ok()?,
        })
    }

    /// Checks in constant time that `secret` signed `request`, and then that it did so recently.
    pub(super) fn verify(&self, request: &Parts, secret: &str, now_millis: i64) -> ApiResult<()> {
        let key = match self.scope {
            Some(scope) => {
                let initial_key = [V4_KEY_PREFIX, secret].concat().into_bytes();
                let derive_key = |key: Vec<u8>, part| compute_hmac_sha256(&key, part);
                scope.split('/').fold(initial_key, derive_key)
            }
            None => secret.into(),
        };
        let mac = Hmac::<Sha1>::new_from_slice(&key).expect("HMAC accepts a key of any length");
        let is_signed = |text: String| {
            let mac = mac.clone().chain_update(text);
            mac.verify_slice(&self.digest).is_ok()
        };
        if !list_canonical_forms(request).any(is_signed) {
            let error = error!(
                Unauthenticated,
                "the signature does not match; check the access key of {}, and that no proxy changes the request",
                quote_text(self.access_id)
            );
            return Err(ApiError::new("SignatureNotMatch", error));
        }
        check_date(&request.headers, now_millis)
            .map_err(|error| ApiError::new("RequestTimeTooSkewed", error))
    }
}

fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}

fn check_date(headers: &HeaderMap, now_millis: i64) -> Result<()> {
    let text = get_header(headers, DATE.as_str()).unwrap_or_default();
    let time = httpdate::parse_http_date(text).ok();
    let Some(age) = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()) else {
        bail!(
            Unauthenticated,
            "the Date header is {}; expected a time in GMT, as in RFC 7231",
            quote_text(text)
        );
    };
    let skew_seconds = age.as_secs().abs_diff(now_millis.unsigned_abs() / 1000);
    if skew_seconds > MAX_CLOCK_SKEW_MINUTES * 60 {
        bail!(
            Unauthenticated,
            "the request's Date is {skew_seconds} s from the server's clock, but the limit is {MAX_CLOCK_SKEW_MINUTES} minutes; correct the clock"
        );
    }
    Ok(())
}

/// Returns the texts that clients sign for `request`, which differ only in rare cases.
fn list_canonical_forms(request: &Parts) -> impl Iterator<Item = String> {
    let query = request.uri.query().unwrap_or_default();
    let content_type = get_header(&request.headers, CONTENT_TYPE.as_str()).unwrap_or_default();
    // PyODPS decodes the query twice, which changes a value that has `+`, `%` or `&`.
    let decoded_query = percent_decode_str(query).decode_utf8_lossy();
    let forms = [
        Some((query.into(), content_type)),
        Some((decoded_query, content_type)),
        (content_type == DEFAULT_CONTENT_TYPE).then(|| (query.into(), "")),
    ];
    forms.into_iter().flatten().map(|(query, content_type)| {
        build_canonical_form(request, &Parameters::parse(&query), content_type)
    })
}

fn build_canonical_form(request: &Parts, parameters: &Parameters, content_type: &str) -> String {
    let get_value = |name| get_header(&request.headers, name).unwrap_or_default();
    let mut text = format!(
        "{}\n{}\n{content_type}\n{}\n",
        request.method,
        get_value("content-md5"),
        get_value("date")
    );
    let header_names = request.headers.keys().map(|name| name.as_str());
    let signed_values: BTreeMap<_, _> = header_names
        .map(|name| (name, get_value(name)))
        .chain(parameters.iter())
        .filter(|(name, _)| name.starts_with(SIGNED_PREFIX))
        .collect();
    for (name, value) in signed_values {
        text.extend([name, ":", value, "\n"]);
    }
    text += &decode_path(request.uri.path());
    for (index, (name, value)) in parameters.iter().enumerate() {
        text.extend([if index == 0 { "?" } else { "&" }, name]);
        if !value.is_empty() {
            text.extend(["=", value]);
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use http::Request;

    use super::*;

    #[test]
    fn canonical_form_has_sorted_decoded_values_and_no_prefix() {
        let request =
            Request::post("/api/projects/p/tables/t?uploads&partition=a%3Db%2B&x-odps-a=1")
                .header("Date", "today")
                .header("X-Odps-B", "2")
                .header("odps-tunnel-unsigned", "3");
        let (head, ()) = request.body(()).unwrap().into_parts();
        let forms: Vec<_> = list_canonical_forms(&head).collect();
        let expected = "POST\n\n\ntoday\nx-odps-a:1\nx-odps-b:2\n\
            /projects/p/tables/t?partition=a=b+&uploads&x-odps-a=1";
        assert_eq!(forms, [expected, &expected.replace('+', " ")]);
    }

    #[test]
    fn clock_skew_is_limited_in_both_directions() {
        let date = "Thu, 01 Jan 1970 01:00:00 GMT".parse().unwrap();
        let headers = HeaderMap::from_iter([(DATE, date)]);
        for (now_seconds, is_accepted) in [(2699, false), (2700, true), (4500, true), (4501, false)]
        {
            assert_eq!(
                check_date(&headers, now_seconds * 1000).is_ok(),
                is_accepted
            );
        }
        assert!(check_date(&HeaderMap::new(), 0).is_err());
    }
}
