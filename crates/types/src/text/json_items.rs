//! Splits a JSON object or array into the text of its items.
//!
//! `NaN`, `Infinity` and `-Infinity` are accepted as numbers, because Python and Jackson write them.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Each literal, and a standard number of the same length.
const NON_FINITE_MASKS: [(&str, &str); 3] = [
    ("NaN", "0e0"),
    ("Infinity", "0.0000e0"),
    ("-Infinity", "-0.0000e0"),
];

/// The members of a JSON object in order, with unparsed values. Duplicate keys are kept.
pub struct ObjectMembers<'a>(pub Vec<(Cow<'a, str>, &'a str)>);

/// A JSON string that is borrowed unless it contains escapes.
#[derive(Deserialize)]
pub(super) struct JsonString<'a>(#[serde(borrow)] pub(super) Cow<'a, str>);

impl<'a> ObjectMembers<'a> {
    /// Parses the object `json`.
    ///
    /// # Errors
    ///
    /// Fails if `json` is not one valid object.
    pub fn parse(json: &'a str) -> serde_json::Result<Self> {
        Self::parse_first(json, usize::MAX)
    }

    /// Parses the object `json`, and keeps only its first `max_count` members.
    ///
    /// # Errors
    ///
    /// Fails if `json` is not one valid object.
    pub fn parse_first(json: &'a str, max_count: usize) -> serde_json::Result<Self> {
        Self::parse_standard(json, max_count).or_else(|cause| {
            let masked = mask_non_finite_numbers(json).ok_or(cause)?;
            let ObjectMembers(members) = ObjectMembers::parse_standard(&masked, max_count)?;
            let unmask_member = |(key, value): (Cow<str>, &str)| {
                (key.into_owned().into(), unmask_item(value, &masked, json))
            };
            Ok(Self(members.into_iter().map(unmask_member).collect()))
        })
    }

    fn parse_standard(json: &'a str, max_count: usize) -> serde_json::Result<Self> {
        let mut deserializer = serde_json::Deserializer::from_str(json);
        let members = deserializer.deserialize_map(ObjectVisitor { max_count })?;
        deserializer.end().map(|()| members)
    }
}

struct ObjectVisitor {
    max_count: usize,
}

impl<'de> Visitor<'de> for ObjectVisitor {
    type Value = ObjectMembers<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::with_capacity(16);
        while members.len() < self.max_count {
            let Some((JsonString(key), value)) = map.next_entry::<_, &RawValue>()? else {
                return Ok(ObjectMembers(members));
            };
            members.push((key, value.get()));
        }
        while map.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
        Ok(ObjectMembers(members))
    }
}

/// Returns the unparsed elements of the array `json`.
///
/// # Errors
///
/// Fails if `json` is not one valid array.
pub fn parse_array_elements(json: &str) -> serde_json::Result<Vec<&str>> {
    parse_standard_elements(json).or_else(|cause| {
        let masked = mask_non_finite_numbers(json).ok_or(cause)?;
        let elements = parse_standard_elements(&masked)?.into_iter();
        Ok(elements
            .map(|element| unmask_item(element, &masked, json))
            .collect())
    })
}

fn parse_standard_elements(json: &str) -> serde_json::Result<Vec<&str>> {
    let elements: Vec<&RawValue> = serde_json::from_str(json)?;
    Ok(elements.into_iter().map(RawValue::get).collect())
}

/// Replaces each non-finite number in `json` with a standard number of the same length, so that
/// `serde_json` can find the offsets of all values. Returns `None` if there is none.
pub fn mask_non_finite_numbers(json: &str) -> Option<String> {
    let bytes = json.as_bytes();
    let mut masked = String::new();
    let mut in_string = false;
    let mut offset = 0;
    while offset < bytes.len() {
        match (bytes[offset], in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => offset += 1,
            (b'N' | b'I' | b'-', false) => {
                let (preceding, rest) = json.split_at(offset);
                let is_whole_value = |(literal, _): &(&str, &str)| {
                    rest.strip_prefix(literal).is_some_and(|following| {
                        preceding.trim_ascii_end().ends_with([':', ',', '['])
                            && following.trim_ascii_start().starts_with([',', ']', '}'])
                    })
                };
                if let Some((_, mask)) = NON_FINITE_MASKS.into_iter().find(is_whole_value) {
                    masked.push_str(&preceding[masked.len()..]);
                    masked.push_str(mask);
                    offset += mask.len() - 1;
                }
            }
            _ => {}
        }
        offset += 1;
    }
    let unmasked_suffix = &json[masked.len()..];
    (!masked.is_empty()).then(|| masked + unmasked_suffix)
}

/// Returns the part of `json` that is at the same offsets as `item` is in `masked`.
fn unmask_item<'a>(item: &str, masked: &str, json: &'a str) -> &'a str {
    let start = item.as_ptr().addr() - masked.as_ptr().addr();
    &json[start..start + item.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn non_finite_numbers_keep_their_text() {
        let json = r#"{"a\":NaN,":NaN, "é": [1, -Infinity ,{"b":Infinity}]}"#;
        let ObjectMembers(members) = ObjectMembers::parse(json).unwrap();
        assert_eq!(members[0], ("a\":NaN,".into(), "NaN"));
        assert_eq!(
            parse_array_elements(members[1].1).unwrap(),
            ["1", "-Infinity", r#"{"b":Infinity}"#]
        );
    }

    #[test]
    fn literal_must_be_a_whole_value() {
        for json in [
            "[1NaN]",
            "[NaN1]",
            "[-NaN]",
            "[nan]",
            "[Inf]",
            "[NaN,]",
            "[{NaN,1}]",
        ] {
            assert!(parse_array_elements(json).is_err(), "{json}");
        }
    }
}
