//! The headers that describe a body, and those that negotiate one.

use http::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_TYPE, IF_MATCH,
    IF_NONE_MATCH, IF_UNMODIFIED_SINCE, USER_AGENT,
};
use http::{HeaderMap, HeaderName};
use tunnel_client::Format;
use tunnel_formats::Compression;
use tunnel_types::{Result, bail, quote_text};

const FORM_MEDIA_TYPE: &str = "application/x-www-form-urlencoded";
const TEXT_MEDIA_TYPE: &str = "text/plain";

/// The media types that clients send by default or for a compressed file, which imply no format.
const GENERIC_MEDIA_TYPES: [&str; 11] = [
    "",
    FORM_MEDIA_TYPE,
    TEXT_MEDIA_TYPE,
    "application/octet-stream",
    "application/gzip",
    "application/x-gzip",
    "application/zstd",
    "application/x-bzip2",
    "application/x-xz",
    "application/zip",
    // Windows gives this type to CSV files too.
    "application/vnd.ms-excel",
];

/// The media types of each format, other than the one that [`get_content_type`] returns.
const MEDIA_TYPE_ALIASES: [(&str, Format); 9] = [
    ("application/csv", Format::Csv),
    ("text/tsv", Format::Tsv),
    ("application/jsonl", Format::JsonLines),
    ("application/jsonlines", Format::JsonLines),
    ("application/x-jsonlines", Format::JsonLines),
    ("application/ndjson", Format::JsonLines),
    ("application/parquet", Format::Parquet),
    ("application/x-parquet", Format::Parquet),
    ("avro/binary", Format::Avro),
];

/// Returns the `Content-Type` of a response in `format`.
pub(crate) fn get_content_type(format: Format) -> &'static str {
    match format {
        Format::Csv => "text/csv; charset=utf-8",
        Format::Tsv => "text/tab-separated-values; charset=utf-8",
        Format::Text => "text/plain; charset=utf-8",
        Format::JsonLines => "application/x-ndjson",
        Format::Parquet => "application/vnd.apache.parquet",
        Format::Arrow => "application/vnd.apache.arrow.file",
        Format::ArrowStream => "application/vnd.apache.arrow.stream",
        Format::Avro => "application/avro",
        Format::Xlsx => "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    }
}

/// `text/plain` and `application/json` name no format here: clients accept both by default, and a
/// download is not one JSON document.
fn find_format(media_type: &str) -> Option<Format> {
    let formats = [
        Format::Csv,
        Format::Tsv,
        Format::JsonLines,
        Format::Parquet,
        Format::Arrow,
        Format::ArrowStream,
        Format::Avro,
        Format::Xlsx,
    ];
    let content_types = formats.map(|format| (get_content_type(format), format));
    let mut candidates = content_types.into_iter().chain(MEDIA_TYPE_ALIASES);
    candidates.find_map(|(content_type, format)| {
        (content_type.split(';').next() == Some(media_type)).then_some(format)
    })
}

/// An element of a header, such as `text/csv; charset=utf-8` or `gzip;q=0.5`, in lower case.
#[derive(Default)]
struct Element {
    name: String,
    parameters: Vec<(String, String)>,
}

impl Element {
    fn parse(text: &str) -> Self {
        let text = text.to_ascii_lowercase();
        let mut parts = text.split(';');
        let name = parts.next().unwrap_or_default().trim().to_owned();
        let parameters = parts
            .filter_map(|part| part.split_once('='))
            .map(|(key, value)| (key.trim().into(), value.trim().trim_matches('"').into()))
            .collect();
        Self { name, parameters }
    }

    fn find_parameter(&self, name: &str) -> Option<&str> {
        let mut parameters = self.parameters.iter();
        parameters.find_map(|(key, value)| (key == name).then_some(value.as_str()))
    }

    /// Returns the `q` parameter, in thousandths.
    fn get_quality(&self) -> u32 {
        let quality = self.find_parameter("q").map_or(Ok(1.0), str::parse::<f64>);
        (quality.unwrap_or(0.0) * 1000.0) as u32
    }
}

fn list_elements(headers: &HeaderMap, name: HeaderName) -> Vec<Element> {
    let mut elements = Vec::new();
    for value in headers.get_all(name) {
        let text = String::from_utf8_lossy(value.as_bytes());
        elements.extend(text.split(',').map(Element::parse));
    }
    elements
}

/// The `Content-Type` of a request.
pub(super) struct ContentType(Element);

impl ContentType {
    pub(super) fn parse(headers: &HeaderMap) -> Self {
        let value = headers.get(CONTENT_TYPE);
        let text = value.map(|value| String::from_utf8_lossy(value.as_bytes()));
        Self(text.as_deref().map(Element::parse).unwrap_or_default())
    }

    /// Returns `explicit_format`, or else the media type's, or `None` if it is to be detected.
    pub(super) fn resolve_format(&self, explicit_format: Option<Format>) -> Result<Option<Format>> {
        let media_type = self.0.name.as_str();
        if media_type.starts_with("multipart/") {
            bail!(
                Unsupported,
                "a multipart body is not supported; send the file itself as the body, as curl does with -T"
            );
        }
        if explicit_format.is_some() || GENERIC_MEDIA_TYPES.contains(&media_type) {
            return Ok(explicit_format);
        }
        if media_type == "application/json" || media_type.ends_with("+json") {
            return Ok(Some(Format::JsonLines));
        }
        let Some(format) = find_format(media_type) else {
            bail!(
                Unsupported,
                "the Content-Type {} names no format that Tunnel reads; send one such as text/csv or application/x-ndjson, or set `format`",
                quote_text(media_type)
            );
        };
        Ok(Some(format))
    }

    pub(super) fn get_default_text_format(&self) -> Format {
        if self.0.name == TEXT_MEDIA_TYPE {
            Format::Text
        } else {
            Format::Csv
        }
    }

    pub(super) fn is_form(&self) -> bool {
        self.0.name == FORM_MEDIA_TYPE
    }

    pub(super) fn get_charset(&self) -> Option<String> {
        self.0.find_parameter("charset").map(Into::into)
    }

    /// Returns the `header` parameter that RFC 4180 defines for `text/csv`.
    pub(super) fn has_header(&self) -> Option<bool> {
        match self.0.find_parameter("header")? {
            "present" => Some(true),
            "absent" => Some(false),
            _ => None,
        }
    }
}

fn find_compression(coding: &str) -> Option<Compression> {
    match coding {
        "gzip" | "x-gzip" => Some(Compression::Gzip),
        "zstd" => Some(Compression::Zstd),
        _ => None,
    }
}

pub(super) fn parse_content_encoding(headers: &HeaderMap) -> Result<Option<Compression>> {
    let elements = list_elements(headers, CONTENT_ENCODING).into_iter();
    let mut codings: Vec<_> = elements.map(|element| element.name).collect();
    codings.retain(|coding| !coding.is_empty() && coding != "identity");
    match codings.as_slice() {
        [] => Ok(None),
        [coding] if let Some(compression) = find_compression(coding) => Ok(Some(compression)),
        _ => bail!(
            Unsupported,
            "the Content-Encoding {} is not supported; use gzip, zstd or none",
            quote_text(&codings.join(", "))
        ),
    }
}

pub(super) fn is_from_curl(headers: &HeaderMap) -> bool {
    let user_agent = headers.get(USER_AGENT);
    user_agent.is_some_and(|value| value.as_bytes().starts_with(b"curl/"))
}

/// Fails if a header restricts the write, since ignoring it would commit what the client excluded.
pub(super) fn reject_unsupported_upload_headers(headers: &HeaderMap) -> Result<()> {
    for (name, hint) in [
        (CONTENT_RANGE, "send the whole body"),
        (IF_MATCH, "set `if_version` instead"),
        (IF_UNMODIFIED_SINCE, "set `if_version` instead"),
        (IF_NONE_MATCH, "send an Idempotency-Key instead"),
    ] {
        if headers.contains_key(&name) {
            bail!(Invalid, "an upload cannot have the header {name}; {hint}");
        }
    }
    Ok(())
}

/// Returns the key without the quotes that its specification asks for, and that most clients omit.
pub(super) fn parse_idempotency_key(headers: &HeaderMap) -> Result<Option<String>> {
    let mut values = headers.get_all("idempotency-key").into_iter();
    let Some(value) = values.next() else {
        return Ok(None);
    };
    let text = str::from_utf8(value.as_bytes()).unwrap_or_default();
    let key = text.strip_circumfix('"', '"').unwrap_or(text);
    if key.is_empty() || values.next().is_some() {
        bail!(
            Invalid,
            "the Idempotency-Key header must occur once, with a non-empty UTF-8 value"
        );
    }
    Ok(Some(key.into()))
}

/// Returns the format that `Accept` prefers, or CSV.
pub(super) fn negotiate_format(headers: &HeaderMap) -> Format {
    let elements = list_elements(headers, ACCEPT);
    let candidates = elements
        .iter()
        .rev()
        .filter_map(|element| Some((element.get_quality(), find_format(&element.name)?)));
    candidates
        // Avro is an input format only.
        .filter(|&(quality, format)| quality > 0 && format != Format::Avro)
        .max_by_key(|&(quality, _)| quality)
        .map_or(Format::Csv, |(_, format)| format)
}

/// Returns the compression that `Accept-Encoding` prefers. Among equals, zstd is the faster.
pub(super) fn negotiate_compression(headers: &HeaderMap) -> Option<Compression> {
    let elements = list_elements(headers, ACCEPT_ENCODING);
    let candidates = elements
        .iter()
        .filter_map(|element| Some((element.get_quality(), find_compression(&element.name)?)));
    candidates
        .filter(|&(quality, _)| quality > 0)
        .max_by_key(|&(quality, compression)| (quality, compression == Compression::Zstd))
        .map(|(_, compression)| compression)
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;

    use super::*;

    fn build_headers(name: HeaderName, value: &'static str) -> HeaderMap {
        HeaderMap::from_iter([(name, HeaderValue::from_static(value))])
    }

    #[test]
    fn content_type_supplies_format_charset_and_header() {
        let headers = build_headers(CONTENT_TYPE, r#"Text/CSV; charset="GBK";header=absent"#);
        let content_type = ContentType::parse(&headers);
        assert_eq!(content_type.resolve_format(None), Ok(Some(Format::Csv)));
        assert_eq!(
            content_type.resolve_format(Some(Format::Tsv)),
            Ok(Some(Format::Tsv))
        );
        assert_eq!(content_type.get_charset().unwrap(), "gbk");
        assert_eq!(content_type.has_header(), Some(false));
    }

    #[test]
    fn negotiation_follows_quality_values() {
        for (value, expected) in [
            ("application/json, text/plain, */*", Format::Csv),
            ("application/avro, text/csv;q=0.1", Format::Csv),
            ("application/x-ndjson, text/csv", Format::JsonLines),
            ("text/csv;q=0.5, application/parquet", Format::Parquet),
        ] {
            assert_eq!(negotiate_format(&build_headers(ACCEPT, value)), expected);
        }
        for (value, expected) in [
            ("br, gzip;q=0", None),
            ("zstd, gzip", Some(Compression::Zstd)),
            ("zstd;q=0.1, gzip", Some(Compression::Gzip)),
        ] {
            assert_eq!(
                negotiate_compression(&build_headers(ACCEPT_ENCODING, value)),
                expected
            );
        }
    }
}
