//! Indexes a segment of JSON objects: finds the value of each field in each record.

use std::collections::HashMap;
use std::ops::Range;

use tunnel_codec::mapping::format_name_list;
use tunnel_types::limits::MAX_RECORD_FIELDS;
use tunnel_types::text::json::ObjectMembers;
use tunnel_types::{quote_text, sanitize_column_name};

use super::members::{EncodedKey, match_members};
use crate::input::text::dialect::ScanDialect;
use crate::input::text::field_index::{FieldIndex, FieldPositions, INVALID_UTF8_REASON};
use crate::input::text::rejection::{Rejection, RejectionKind};
use crate::input::text::scanner::DelimiterIndex;
use crate::input::text::span::{ABSENT_SPAN, Span};

/// Returns the name of the column for a top-level key.
pub(crate) fn convert_key_to_column_name(key: &str) -> String {
    let name = sanitize_column_name(key);
    if name.is_empty() {
        "column_1".into()
    } else {
        name
    }
}

/// Which spans [`index_json`] stores for a field.
#[derive(Clone, Copy)]
pub(crate) enum SpanLayout {
    /// One for each row, so that memory grows with the product of rows and fields.
    ByRow,
    /// Only those of its non-null values.
    Compact,
}

/// Indexes `text`, in which each record is one object. Unless `is_valid_utf8`, each is validated.
///
/// `resolve_key` returns the field index for a key, `None` to ignore the key, or the reason to
/// reject the record. Once it has succeeded for a key, it is not called for that key again. A
/// record that has keys, all of which are ignored, is rejected.
pub(crate) fn index_json(
    text: &[u8],
    is_valid_utf8: bool,
    dialect: &ScanDialect,
    layout: SpanLayout,
    resolve_key: impl FnMut(&str) -> Result<Option<usize>, Rejection>,
) -> FieldIndex {
    let mut delimiters = DelimiterIndex::new(text, dialect);
    let records = std::mem::take(&mut delimiters.records);
    let record_count = records.len();
    let mut reader = ObjectReader {
        text,
        resolve_key,
        field_index_by_key: HashMap::new(),
        expected_keys: Vec::new(),
        key_index_by_field: Vec::new(),
        values: Vec::new(),
    };
    let mut rows = Vec::with_capacity(record_count);
    let mut rejected_records = Vec::new();
    let mut spans_by_field = Vec::<Vec<Span>>::new();
    for mut record in records {
        let bytes = delimiters.get_record_bytes(&record, text);
        let object_length = bytes.trim_ascii_start().len();
        if object_length == 0 {
            continue;
        }
        record.start += (bytes.len() - object_length) as u32;
        let object_range = record.start as usize..record.start as usize + object_length;
        if !(is_valid_utf8 && reader.read_with_expected_keys(object_range))
            && let Err(rejection) = reader.read_with_any_keys(bytes)
        {
            rejected_records.push((record, rejection));
            continue;
        }
        spans_by_field.resize_with(reader.key_index_by_field.len(), Vec::new);
        match layout {
            SpanLayout::ByRow => {
                for &(field_index, span) in &reader.values {
                    let spans = &mut spans_by_field[field_index];
                    if spans.is_empty() {
                        *spans = vec![ABSENT_SPAN; record_count];
                    }
                    spans[rows.len()] = span;
                }
            }
            SpanLayout::Compact => {
                for &(field_index, span) in &reader.values {
                    spans_by_field[field_index].push(span);
                }
            }
        }
        rows.push(record);
    }
    FieldIndex {
        positions: match layout {
            SpanLayout::ByRow => FieldPositions::Json(spans_by_field),
            SpanLayout::Compact => FieldPositions::CompactJson(spans_by_field),
        },
        rows,
        rejected_records,
        empty_row_count: 0,
        unclosed_record: None,
    }
}

/// Returns the reason for rejecting `record`, which is not a valid object.
fn describe_syntax_error(record: &str, cause: &serde_json::Error) -> String {
    let record = record.trim_ascii();
    let comment_prefix = ["//", "#", "--", "/*"]
        .into_iter()
        .find(|prefix| record.starts_with(prefix));
    // Skipping a block comment's line, or an array element after a comment, could drop an object.
    match comment_prefix {
        Some(prefix) if prefix != "/*" && !record.contains('\n') => {
            format!(
                "it is a comment, which JSON does not allow; set `comment={prefix}` to skip such lines"
            )
        }
        Some(_) => "it starts with a comment, which JSON does not allow; remove the comment".into(),
        None if cause.is_eof() || record.contains("}{") => format!(
            "it is not one JSON object ({cause}); put each object on one line, or all in one array"
        ),
        None => format!("it is not one JSON object ({cause}); correct or remove it"),
    }
}

/// Rejects an object in which `earlier_key` and `key` resolve to the same field.
fn reject_repeated_key(earlier_key: &str, key: &str) -> Rejection {
    if convert_key_to_column_name(earlier_key) == convert_key_to_column_name(key) {
        return format!("it has the key {} twice; remove one", quote_text(key)).into();
    }
    let reason = format!(
        "it has the keys {} and {}, which match the same column; remove or rename one",
        quote_text(earlier_key),
        quote_text(key)
    );
    Rejection::from(reason).with_kind(RejectionKind::KeyCollision)
}

struct ExpectedKey {
    name: String,
    field_index: Option<usize>,
    encoded: EncodedKey,
}

/// Finds the values of one object at a time.
struct ObjectReader<'a, F> {
    text: &'a [u8],
    resolve_key: F,
    field_index_by_key: HashMap<String, Option<usize>>,
    /// The keys of the previous objects, in order. Most objects have the same sequence.
    expected_keys: Vec<ExpectedKey>,
    /// For each field up to the last one seen, its latest index in `expected_keys`, which may be stale.
    key_index_by_field: Vec<usize>,
    /// The field index and span of each non-null value in the current object.
    values: Vec<(usize, Span)>,
}

impl<F: FnMut(&str) -> Result<Option<usize>, Rejection>> ObjectReader<'_, F> {
    /// The fast path. Returns false unless the object has exactly the expected keys, in order.
    #[inline(always)]
    fn read_with_expected_keys(&mut self, object_range: Range<usize>) -> bool {
        let text = self.text;
        let expected_keys = &self.expected_keys;
        let values = &mut self.values;
        values.clear();
        let push_value = |key_index: usize, value: Range<usize>| {
            if let Some(field_index) = expected_keys[key_index].field_index
                && text[value.start] != b'n'
            {
                values.push((field_index, (value.start as u32, value.end as u32)));
            }
        };
        let keys = expected_keys.iter().map(|key| &key.encoded);
        match_members(text, object_range, keys, push_value).is_some()
    }

    /// Parses `record_bytes`, a slice of the text, with `serde_json`, and updates the expected keys.
    fn read_with_any_keys(&mut self, record_bytes: &[u8]) -> Result<(), Rejection> {
        let line =
            simdutf8::basic::from_utf8(record_bytes).map_err(|_| INVALID_UTF8_REASON.to_owned())?;
        let ObjectMembers(members) = ObjectMembers::parse_first(line, MAX_RECORD_FIELDS + 1)
            .map_err(|cause| describe_syntax_error(line, &cause))?;
        if members.len() > MAX_RECORD_FIELDS {
            return Err(format!(
                "it has more than the limit of {MAX_RECORD_FIELDS} keys; split it over several rows"
            )
            .into());
        }
        self.values.clear();
        for (key_index, &(ref key, value)) in members.iter().enumerate() {
            if self
                .expected_keys
                .get(key_index)
                .is_none_or(|expected| expected.name != *key)
            {
                self.replace_expected_keys_from(key_index, key)?;
            }
            if let Some(field_index) = self.expected_keys[key_index].field_index
                && value != "null"
            {
                let start = (value.as_ptr().addr() - self.text.as_ptr().addr()) as u32;
                self.values
                    .push((field_index, (start, start + value.len() as u32)));
            }
        }
        let keys = &self.expected_keys[..members.len()];
        if !keys.is_empty() && keys.iter().all(|key| key.field_index.is_none()) {
            let names = format_name_list(keys.iter().map(|key| &key.name));
            // The fast path must not accept the next object with these keys.
            self.expected_keys.clear();
            return Err(format!(
                "none of its keys ({names}) is a column of the table; check the file and the table"
            )
            .into());
        }
        Ok(())
    }

    /// Makes `key` the last expected key, at `key_index`.
    fn replace_expected_keys_from(&mut self, key_index: usize, key: &str) -> Result<(), Rejection> {
        let field_index = match self.field_index_by_key.get(key) {
            Some(&field_index) => field_index,
            None => {
                let field_index = (self.resolve_key)(key)?;
                self.field_index_by_key.insert(key.to_owned(), field_index);
                field_index
            }
        };
        self.expected_keys.truncate(key_index);
        if let Some(field_index) = field_index {
            let field_count = self.key_index_by_field.len().max(field_index + 1);
            self.key_index_by_field.resize(field_count, 0);
            let earlier_key = self.expected_keys.get(self.key_index_by_field[field_index]);
            if let Some(earlier) =
                earlier_key.filter(|earlier| earlier.field_index == Some(field_index))
            {
                return Err(reject_repeated_key(&earlier.name, key));
            }
            self.key_index_by_field[field_index] = key_index;
        }
        self.expected_keys.push(ExpectedKey {
            name: key.to_owned(),
            field_index,
            encoded: EncodedKey::new(key),
        });
        Ok(())
    }
}
