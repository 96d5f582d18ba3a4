//! Finds the least and the greatest value of a page where it lies, which is all that verifying a
//! flat leaf needs. Decoding the page would copy every value.

use parquet::basic::{Encoding, Type as PhysicalType};
use tunnel_types::Type;
use tunnel_types::arrays::validate_utf8;

use super::leaf::{ByteArrays, Values};
use super::leaf_type::LeafType;
use super::page_values::{PageValues, read_delta_lengths};
use super::statistics::{TextExtremes, find_extreme_words, truncate_for_bound};

/// The bits of a 4-byte length that are clear if its bytes are ASCII.
const NON_ASCII_BITS: u32 = 0x8080_8080;

/// Appends values that give the same statistics as those of `page`, and that are valid only if all
/// of those are. Returns `None`, with `values` unchanged, if the page must be decoded instead, which
/// includes every malformed page.
pub(super) fn append_extremes(
    page: &PageValues,
    leaf_type: &LeafType,
    values: &mut Values,
) -> Option<()> {
    match (values, &leaf_type.data_type) {
        (Values::Words(words), _) if page.encoding == Encoding::PLAIN => {
            words.extend(find_plain_word_extremes(page, leaf_type)?);
        }
        (Values::Bytes(arrays), Type::Text(length)) if length.max_chars().is_none() => {
            let extremes = match page.encoding {
                Encoding::PLAIN => find_plain_text_extremes(page)?,
                Encoding::DELTA_LENGTH_BYTE_ARRAY => find_delta_text_extremes(page)?,
                _ => return None,
            };
            append_texts(extremes, arrays);
        }
        _ => return None,
    }
    Some(())
}

fn append_texts(extremes: TextExtremes, arrays: &mut ByteArrays) {
    for text in extremes.into_texts().into_iter().flatten() {
        arrays.push(truncate_for_bound(text));
    }
}

fn find_plain_word_extremes(page: &PageValues, leaf_type: &LeafType) -> Option<[i64; 2]> {
    if page.content.len() != page.value_count * leaf_type.byte_width()? {
        return None;
    }
    match leaf_type.physical_type() {
        PhysicalType::INT32 | PhysicalType::FLOAT => {
            let decode_word = |bytes| i64::from(i32::from_le_bytes(bytes));
            find_extreme_words(leaf_type, page.content.as_chunks().0, decode_word)
        }
        PhysicalType::INT64 | PhysicalType::DOUBLE => {
            find_extreme_words(leaf_type, page.content.as_chunks().0, i64::from_le_bytes)
        }
        _ => None,
    }
}

/// Values with only ASCII between them are all UTF-8 exactly if the whole run is. So validation is
/// interrupted only at a length that has another byte.
fn find_plain_text_extremes<'a>(page: &PageValues<'a>) -> Option<TextExtremes<'a>> {
    let validate_run = |run: &[u8]| validate_utf8(&[0_i32], run).ok();
    let mut extremes = TextExtremes::default();
    let mut remaining = page.content;
    let mut unvalidated = remaining;
    for _ in 0..page.value_count {
        let (&length_bytes, text_and_rest) = remaining.split_first_chunk()?;
        let length = u32::from_le_bytes(length_bytes);
        if length & NON_ASCII_BITS != 0 {
            validate_run(&unvalidated[..unvalidated.len() - remaining.len()])?;
            unvalidated = text_and_rest;
        }
        remaining = text_and_rest.get(length as usize..)?;
        extremes.add_text(text_and_rest, length as usize);
    }
    validate_run(unvalidated)?;
    remaining.is_empty().then_some(extremes)
}

fn find_delta_text_extremes<'a>(page: &PageValues<'a>) -> Option<TextExtremes<'a>> {
    let mut remaining = page.content;
    let mut offsets = Vec::with_capacity(page.value_count + 1);
    offsets.push(0);
    let data = read_delta_lengths(&mut remaining, page.value_count, &mut offsets).ok()?;
    validate_utf8(&offsets, data).ok()?;
    remaining
        .is_empty()
        .then(|| TextExtremes::from_offsets(&offsets, data))
}

#[cfg(test)]
mod tests {
    use super::super::selection::ValueSelection;
    use super::*;

    fn find_extremes(texts: &[&[u8]]) -> Option<[Vec<u8>; 2]> {
        let mut content = Vec::new();
        for text in texts {
            content.extend((text.len() as u32).to_le_bytes());
            content.extend_from_slice(text);
        }
        let page = PageValues {
            encoding: Encoding::PLAIN,
            content: &content,
            value_count: texts.len(),
            selection: ValueSelection::All,
        };
        let extremes = find_plain_text_extremes(&page)?.into_texts()?;
        Some(extremes.map(<[u8]>::to_vec))
    }

    #[test]
    fn length_that_is_not_ascii_is_not_validated_as_text() {
        let long_text = "é".repeat(100);
        let extremes = find_extremes(&[b"b", long_text.as_bytes(), b"", b"a"]);
        assert_eq!(extremes, Some([Vec::new(), long_text.into_bytes()]));
    }

    #[test]
    fn character_cannot_span_a_value_and_a_length() {
        // 0xc3 0xa9 is a character, and 0xa9 is the first byte of the next length.
        assert_eq!(find_extremes(&[b"a\xc3", &[b'x'; 0xa9]]), None);
        assert_eq!(find_extremes(&[b"a\xc3", b"\xa9"]), None);
    }
}
