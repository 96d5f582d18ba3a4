//! The text form of BINARY values.

use std::fmt::{self, Display};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::{
    STANDARD, STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT,
};

use crate::{Error, Result, bail, quote_text};

/// How the bytes of a BINARY value are written as text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BinaryEncoding {
    /// Two hexadecimal digits for each byte: `00ff`. Input may start with `0x` or `\x`.
    #[default]
    Hex,
    /// Base64: `AP8=`. Input may lack padding, have line breaks, or use the URL-safe alphabet.
    Base64,
    /// PostgreSQL's `bytea` format: `\x00ff`. Input is read as for [`Self::Hex`].
    PostgresHex,
}

impl BinaryEncoding {
    /// Returns the bytes that `text` encodes, or `None` if it is malformed.
    pub fn decode(self, text: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Hex | Self::PostgresHex => decode_hex(text.trim_ascii()),
            Self::Base64 => decode_base64(text),
        }
    }

    /// Appends the encoding of `bytes` to `output`.
    pub fn encode(self, output: &mut Vec<u8>, bytes: &[u8]) {
        match self {
            Self::Hex => write_hex(output, bytes),
            Self::Base64 => output.extend_from_slice(STANDARD.encode(bytes).as_bytes()),
            Self::PostgresHex => {
                output.extend_from_slice(b"\\x");
                write_hex(output, bytes);
            }
        }
    }

    /// Decodes `text`, or returns the [reason](super#reasons) why it is malformed.
    pub(super) fn parse_binary(self, text: &str) -> Result<Vec<u8>, String> {
        self.decode(text.as_bytes()).ok_or_else(|| {
            if self == Self::Base64 {
                return "is not BINARY; expected base64".into();
            }
            let advice = match decode_base64(text.as_bytes()) {
                Some(_) => "; if it is base64, set `binary_encoding=base64`",
                None => "",
            };
            format!("is not BINARY; expected two hexadecimal digits for each byte{advice}")
        })
    }
}

impl Display for BinaryEncoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hex => "hex",
            Self::Base64 => "base64",
            Self::PostgresHex => "postgres-hex",
        })
    }
}

/// Parses `hex` or `base64`. Only dialects select [`BinaryEncoding::PostgresHex`].
impl FromStr for BinaryEncoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "hex" => Ok(Self::Hex),
            "base64" => Ok(Self::Base64),
            _ => bail!(
                Invalid,
                "expected hex or base64, but got {}",
                quote_text(text)
            ),
        }
    }
}

fn decode_hex(text: &[u8]) -> Option<Vec<u8>> {
    let digits = text
        .strip_prefix(b"\\x")
        .or(text.strip_prefix(b"0x"))
        .unwrap_or(text);
    let decode_digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    digits
        .chunks(2)
        .map(|pair| Some(decode_digit(pair[0])? << 4 | decode_digit(*pair.get(1)?)?))
        .collect()
}

fn write_hex(output: &mut Vec<u8>, bytes: &[u8]) {
    let encode_digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    let digits = bytes
        .iter()
        .flat_map(|byte| [encode_digit(byte >> 4), encode_digit(byte & 15)]);
    output.extend(digits);
}

fn decode_base64(text: &[u8]) -> Option<Vec<u8>> {
    if let Ok(bytes) = STANDARD_PAD_INDIFFERENT.decode(text) {
        return Some(bytes);
    }
    // MySQL and PostgreSQL break their output into lines of 76 characters.
    let mut symbols = text.trim_ascii().to_vec();
    symbols.retain(|byte| !matches!(byte, b'\r' | b'\n'));
    STANDARD_PAD_INDIFFERENT
        .decode(&symbols)
        .or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(&symbols))
        .ok()
}

#[cfg(test)]
mod tests {
    use super::BinaryEncoding::{Base64, Hex, PostgresHex};

    #[test]
    fn every_encoding_round_trips() {
        let bytes = b"\0\xff\xfe ";
        for (encoding, expected) in [
            (Hex, &b"00fffe20"[..]),
            (PostgresHex, b"\\x00fffe20"),
            (Base64, b"AP/+IA=="),
        ] {
            let mut text = Vec::new();
            encoding.encode(&mut text, bytes);
            assert_eq!(text, expected);
            assert_eq!(encoding.decode(&text).unwrap(), bytes);
        }
    }

    #[test]
    fn base64_variants_are_decoded() {
        for text in ["AP/+IA", "AP_-IA==", "AP/+\r\nIA== "] {
            assert_eq!(Base64.parse_binary(text).unwrap(), b"\0\xff\xfe ");
        }
        assert!(Base64.parse_binary("AP/+ IA").is_err());
    }

    #[test]
    fn only_base64_text_gets_advice_about_the_encoding() {
        let has_advice = |text| {
            Hex.parse_binary(text)
                .unwrap_err()
                .contains("`binary_encoding")
        };
        assert!(has_advice("aGk="));
        assert!(!has_advice("0g!"));
    }
}
