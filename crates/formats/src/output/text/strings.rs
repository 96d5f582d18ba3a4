//! Decides how each value of a string array is quoted, with one SIMD scan of the array's buffer.

use super::quoting::QuotingRules;

/// What a string needs in order to become a delimited field.
pub(super) enum Quoting {
    /// The value is copied unchanged.
    Unquoted,
    /// The value is enclosed in the first byte, and the second escapes both within it.
    Quoted([u8; 2]),
    /// The value takes the slow path, which may quote and escape it.
    Undecided { has_special_byte: bool },
}

/// Classifies the values of a string array, in ascending order of their offsets.
pub(super) struct StringScanner<'a> {
    rules: &'a QuotingRules,
    /// The array's buffer, up to the end of the last value to classify.
    data: &'a [u8],
    reserved_text: &'a [u8],
    /// The result of the latest search, which serves every value that starts at or before it.
    special_offset: Option<usize>,
}

impl<'a> StringScanner<'a> {
    /// Creates a scanner for the values that `offsets` delimits in `data`.
    #[inline(always)]
    pub(super) fn new(
        rules: &'a QuotingRules,
        offsets: &[i32],
        data: &'a [u8],
        reserved_text: &'a [u8],
    ) -> Self {
        let data = &data[..offsets[offsets.len() - 1] as usize];
        Self {
            rules,
            data,
            reserved_text,
            special_offset: None,
        }
    }

    /// Classifies the value at `data[start..end]`.
    #[inline(always)]
    pub(super) fn classify_value(&mut self, start: usize, end: usize) -> Quoting {
        let rules = self.rules;
        let special_offset = match self.special_offset {
            Some(offset) if offset >= start => offset,
            _ => start + rules.find_special_byte(&self.data[start..]),
        };
        self.special_offset = Some(special_offset);
        let has_special_byte = special_offset < end;
        if has_special_byte {
            if let Some(quote_and_escape) = rules.get_forced_quote(self.data[special_offset])
                && !rules.has_special_start(&self.data[start..])
            {
                return Quoting::Quoted(quote_and_escape);
            }
        } else if rules.is_safe_unquoted(&self.data[start..end], self.reserved_text) {
            return Quoting::Unquoted;
        }
        Quoting::Undecided { has_special_byte }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::super::escaping::write_quoted_field;
    use super::*;
    use crate::format::Format;
    use crate::text_options::TextOptions;

    #[test]
    fn fast_paths_agree_with_write_field() {
        for (field_delimiter, escape) in [(",", None), (",", Some(b'\\')), (",x", None)] {
            let options = TextOptions {
                field_delimiter: Some(field_delimiter.into()),
                escape: Some(escape),
                ..TextOptions::default()
            };
            compare_with_write_field(&QuotingRules::new(Format::Csv, &options, 2));
        }
    }

    fn compare_with_write_field(rules: &QuotingRules) {
        let mut rng = Rng::with_seed(0);
        let mut data = Vec::new();
        let mut offsets = vec![0];
        for _ in 0..5000 {
            data.extend((0..rng.usize(..6)).map(|_| rng.choice(*b"iidddxxx,\"\n\0\\N").unwrap()));
            offsets.push(data.len() as i32);
        }
        let mut scanner = StringScanner::new(rules, &offsets, &data, b"id");
        for bounds in offsets.windows(2) {
            let start = bounds[0] as usize;
            let end = bounds[1] as usize;
            let value = &data[start..end];
            let format_field = |has_special_byte| {
                let mut field = Vec::new();
                rules
                    .write_field(value, has_special_byte, b"id", &mut field)
                    .unwrap();
                field
            };
            let field = match scanner.classify_value(start, end) {
                Quoting::Unquoted => value.to_vec(),
                Quoting::Quoted(quote_and_escape) => {
                    let mut field = [0; 64];
                    let length =
                        write_quoted_field(value, value.len(), quote_and_escape, &mut field);
                    field[..length].to_vec()
                }
                Quoting::Undecided { has_special_byte } => format_field(has_special_byte),
            };
            assert_eq!(field, format_field(true));
        }
    }
}
