//! The names of the content encodings in HTTP headers.

use tunnel_types::{Result, bail, quote_text};

/// The compression of a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContentEncoding {
    /// No compression.
    Identity,
    /// A zlib stream.
    Deflate,
    /// Zstandard frames.
    Zstd,
    /// The Snappy framing format.
    Snappy,
    /// LZ4 frames.
    Lz4,
    /// LZ4 frames, under the name that clients use with the Arrow format.
    ArrowLz4,
}

impl ContentEncoding {
    /// Every encoding.
    pub const ALL: [Self; 6] = [
        Self::Identity,
        Self::Deflate,
        Self::Zstd,
        Self::Snappy,
        Self::Lz4,
        Self::ArrowLz4,
    ];

    /// Returns the value of the `Content-Encoding` header, if the encoding needs one.
    pub fn header_value(self) -> Option<&'static str> {
        match self {
            Self::Identity => None,
            Self::Deflate => Some("deflate"),
            Self::Zstd => Some("zstd"),
            Self::Snappy => Some("x-snappy-framed"),
            Self::Lz4 => Some("x-lz4-frame"),
            Self::ArrowLz4 => Some("x-odps-lz4-frame"),
        }
    }

    /// Parses the `Content-Encoding` header of a request.
    ///
    /// # Errors
    ///
    /// Returns `Unsupported` for an unknown encoding.
    pub fn from_content_encoding(header: Option<&str>) -> Result<Self> {
        let name = header.unwrap_or_default().trim().to_ascii_lowercase();
        let name = Some(name.as_str()).filter(|name| !matches!(*name, "" | "identity"));
        let has_name = |encoding: &Self| encoding.header_value() == name;
        if let Some(encoding) = Self::ALL.into_iter().find(has_name) {
            return Ok(encoding);
        }
        let names: Vec<_> = Self::ALL
            .into_iter()
            .filter_map(Self::header_value)
            .collect();
        bail!(
            Unsupported,
            "the Content-Encoding {} is not supported; use one of {}",
            quote_text(header.unwrap_or_default()),
            names.join(", ")
        )
    }

    /// Chooses the encoding of a response by the request's `Accept-Encoding` header.
    ///
    /// An SDK that is set to compress names exactly one encoding. A list is the default of its HTTP
    /// library, and gets no compression.
    pub fn from_accept_encoding(header: Option<&str>) -> Self {
        Self::from_content_encoding(header).unwrap_or(Self::Identity)
    }
}
