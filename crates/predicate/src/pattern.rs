//! The patterns of `LIKE` and `ILIKE`.

use arrow_array::cast::AsArray;
use arrow_array::{Array, BooleanArray, StringArray};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use arrow_string::like::{ilike, like};
use memchr::memmem::Finder;
use tunnel_types::{Result, bail, quote_text};

use crate::limits::MAX_PATTERN_BYTES;

#[derive(Clone, Debug)]
pub(crate) struct LikePattern {
    /// The pattern in the syntax of Arrow's kernels, whose escape character is the backslash.
    kernel_pattern: String,
    is_case_insensitive: bool,
    /// Text with which every match starts.
    pub(crate) prefix: String,
    /// Whether every text that starts with `prefix` matches.
    pub(crate) is_prefix_sufficient: bool,
}

impl LikePattern {
    /// Parses `pattern`. `escape` is the text of the `ESCAPE` clause, and defaults to a backslash.
    pub(crate) fn parse(
        pattern: &str,
        escape: Option<&str>,
        is_case_insensitive: bool,
    ) -> Result<Self> {
        if pattern.len() > MAX_PATTERN_BYTES {
            bail!(
                Limit,
                "a LIKE pattern has {} bytes, and the limit is {MAX_PATTERN_BYTES}; shorten it",
                pattern.len()
            );
        }
        let escape = escape.unwrap_or("\\");
        if escape.chars().count() > 1 {
            bail!(
                Invalid,
                "ESCAPE must be one character or empty, found {}",
                quote_text(escape)
            );
        }
        let mut kernel_pattern = String::new();
        let mut prefix = String::new();
        let mut is_in_prefix = !is_case_insensitive;
        let mut is_prefix_sufficient = false;
        let mut characters = pattern.chars();
        while let Some(character) = characters.next() {
            let literal = match character {
                _ if escape.starts_with(character) => match characters.next() {
                    Some(next) if next == character || next == '%' || next == '_' => next,
                    _ => bail!(
                        Invalid,
                        "in the LIKE pattern {}, the escape character {character} must be followed by %, _ or \
                         itself; double it to match it",
                        quote_text(pattern)
                    ),
                },
                '%' | '_' => {
                    is_prefix_sufficient =
                        character == '%' && (is_in_prefix || is_prefix_sufficient);
                    is_in_prefix = false;
                    kernel_pattern.push(character);
                    continue;
                }
                _ => character,
            };
            is_prefix_sufficient = false;
            if is_in_prefix {
                prefix.push(literal);
            }
            match literal {
                '%' | '_' | '\\' => kernel_pattern.extend(['\\', literal]),
                _ => kernel_pattern.push(literal),
            }
        }
        Ok(Self {
            kernel_pattern,
            is_case_insensitive,
            prefix,
            is_prefix_sufficient,
        })
    }

    /// Matches each string of `array`.
    pub(crate) fn match_array(&self, array: &dyn Array) -> Result<BooleanArray> {
        if let Some(substring) = self.get_substring()
            && let Some(texts) = array.as_string_opt()
        {
            let matches = find_substring(texts, substring);
            return Ok(BooleanArray::new(matches, array.nulls().cloned()));
        }
        let kernel = if self.is_case_insensitive {
            ilike
        } else {
            like
        };
        Ok(kernel(
            &array,
            &StringArray::new_scalar(&self.kernel_pattern),
        )?)
    }

    pub(crate) fn match_text(&self, text: &str) -> Result<bool> {
        Ok(self.match_array(&StringArray::from(vec![text]))?.value(0))
    }

    /// Returns the non-empty `text` of a case-sensitive pattern `%text%` that has no escape.
    fn get_substring(&self) -> Option<&str> {
        let text = self.kernel_pattern.strip_prefix('%')?.strip_suffix('%')?;
        let is_literal = !self.is_case_insensitive && !text.contains(['%', '_', '\\']);
        (is_literal && !text.is_empty()).then_some(text)
    }
}

/// Returns one bit for each of `texts`, which is set if it contains the non-empty `substring`.
///
/// It searches their concatenation, since starting a search for each short text costs several times
/// as much as scanning it.
fn find_substring(texts: &StringArray, substring: &str) -> BooleanBuffer {
    let finder = Finder::new(substring);
    let offsets = texts.value_offsets();
    let data = &texts.value_data()[..offsets[texts.len()] as usize];
    let mut matches = BooleanBufferBuilder::new(texts.len());
    matches.append_n(texts.len(), false);
    let mut row = 0;
    while let Some(distance) = finder.find(&data[offsets[row] as usize..]) {
        let start = offsets[row] as usize + distance;
        while offsets[row + 1] as usize <= start {
            row += 1;
        }
        // If the first occurrence extends past its row, so does each later one in that row.
        matches.set_bit(row, start + substring.len() <= offsets[row + 1] as usize);
        row += 1;
    }
    matches.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn substring_matches_as_in_arrow_and_never_across_rows() {
        let mut rng = fastrand::Rng::with_seed(0);
        let generate_text = |_| {
            let characters = (0..rng.usize(..7)).map(|_| ['a', 'b', 'é'][rng.usize(..3)]);
            Some(String::from_iter(characters)).filter(|text| text != "b")
        };
        let texts = StringArray::from_iter((0..500).map(generate_text)).slice(7, 480);
        for pattern in ["%a%", "%ab%", "%aéa%", "%aaaa%", "%c%", "%%", "%", "%a_b%"] {
            let expected = like(&texts, &StringArray::new_scalar(pattern)).unwrap();
            let parsed = LikePattern::parse(pattern, None, false).unwrap();
            assert_eq!(parsed.match_array(&texts).unwrap(), expected, "{pattern}");
        }
    }
}
