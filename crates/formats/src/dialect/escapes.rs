//! The meaning of an escape character, and the sequences that it starts.

const BACKSPACE: u8 = 0x08;
const VERTICAL_TAB: u8 = 0x0b;
const FORM_FEED: u8 = 0x0c;
const CTRL_Z: u8 = 0x1a;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum EscapeStyle {
    /// It turns a following delimiter, quote or escape into data. Before any other byte it is data
    /// itself, as in `C:\temp`.
    Literal,
    /// Inside quotes, it turns a following quote or escape into data. Anywhere else it is data.
    Quoted,
    /// It starts a sequence such as `\n`, `\101` or `\x41`.
    Postgres,
    /// It starts a sequence such as `\n`, `\0` or `\Z`.
    Mysql,
    /// It starts `\n` or `\r`.
    Hive,
}

impl EscapeStyle {
    /// Returns the letters that stand for another byte after an escape, each with that byte.
    fn list_sequences(self) -> &'static [(u8, u8)] {
        match self {
            Self::Literal | Self::Quoted => &[],
            Self::Postgres => &[
                (b'n', b'\n'),
                (b'r', b'\r'),
                (b't', b'\t'),
                (b'b', BACKSPACE),
                (b'f', FORM_FEED),
                (b'v', VERTICAL_TAB),
            ],
            Self::Mysql => &[
                (b'n', b'\n'),
                (b'r', b'\r'),
                (b't', b'\t'),
                (b'b', BACKSPACE),
                (b'0', 0),
                (b'Z', CTRL_Z),
            ],
            Self::Hive => &[(b'n', b'\n'), (b'r', b'\r')],
        }
    }

    /// Returns whether every escape starts a sequence, and so is never data.
    #[inline]
    pub(crate) fn has_sequences(self) -> bool {
        !self.list_sequences().is_empty()
    }

    /// Returns whether an escape followed by `byte` stands for another byte.
    pub(crate) fn is_sequence_letter(self, byte: u8) -> bool {
        let mut sequences = self.list_sequences().iter();
        sequences.any(|&(letter, _)| letter == byte)
    }

    /// Decodes the sequence at the start of `text`, which follows an escape and is not empty.
    /// Returns its byte and its length in `text`.
    pub(crate) fn decode_sequence(self, text: &[u8]) -> (u8, usize) {
        match (self, text) {
            (Self::Postgres, [b'0'..=b'7', ..]) => decode_digits(text, 8, 3),
            (Self::Postgres, [b'x', digit, ..]) if digit.is_ascii_hexdigit() => {
                let (byte, digit_count) = decode_digits(&text[1..], 16, 2);
                (byte, digit_count + 1)
            }
            _ => {
                let mut sequences = self.list_sequences().iter();
                let sequence = sequences.find(|&&(letter, _)| letter == text[0]);
                (sequence.map_or(text[0], |&(_, byte)| byte), 1)
            }
        }
    }

    /// Appends `escape` and the sequence that stands for `byte`.
    pub(crate) fn append_sequence(self, escape: u8, byte: u8, output: &mut Vec<u8>) {
        output.push(escape);
        if self == Self::Postgres && byte == 0 {
            // With fewer digits, the sequence would absorb a following digit.
            return output.extend_from_slice(b"000");
        }
        let mut sequences = self.list_sequences().iter();
        let sequence = sequences.find(|&&(_, decoded)| decoded == byte);
        output.push(sequence.map_or(byte, |&(letter, _)| letter));
    }
}

/// Returns the low byte of the number at the start of `text`, and its count of digits.
fn decode_digits(text: &[u8], radix: u32, max_digit_count: usize) -> (u8, usize) {
    let (number, digit_count) = text
        .iter()
        .take(max_digit_count)
        .map_while(|&byte| char::from(byte).to_digit(radix))
        .fold((0, 0), |(number, count), digit| {
            (number * radix + digit, count + 1)
        });
    (number as u8, digit_count)
}

/// Appends `text` to `output`, and lets `append_escaped` handle what follows each `escape`. That
/// function returns the number of bytes that it consumed. An escape in the last byte is data.
#[inline]
pub(crate) fn append_unescaped(
    mut text: &[u8],
    escape: u8,
    output: &mut Vec<u8>,
    append_escaped: impl Fn(&[u8], &mut Vec<u8>) -> usize,
) {
    while let Some(offset) = memchr::memchr(escape, &text[..text.len().saturating_sub(1)]) {
        output.extend_from_slice(&text[..offset]);
        let sequence = &text[offset + 1..];
        text = &sequence[append_escaped(sequence, output)..];
    }
    output.extend_from_slice(text);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_depend_on_the_style() {
        for (style, text, expected) in [
            (EscapeStyle::Postgres, "1012", (b'A', 3)),
            (EscapeStyle::Postgres, "08", (0, 1)),
            (EscapeStyle::Postgres, "x411", (b'A', 3)),
            (EscapeStyle::Postgres, "xg", (b'x', 1)),
            (EscapeStyle::Postgres, "Z", (b'Z', 1)),
            (EscapeStyle::Mysql, "01", (0, 1)),
            (EscapeStyle::Mysql, "Z", (CTRL_Z, 1)),
            (EscapeStyle::Mysql, "f", (b'f', 1)),
            (EscapeStyle::Hive, "t", (b't', 1)),
            (EscapeStyle::Hive, "n", (b'\n', 1)),
        ] {
            assert_eq!(style.decode_sequence(text.as_bytes()), expected, "{text}");
        }
    }

    #[test]
    fn every_symbol_decodes_to_itself_before_a_digit() {
        for style in [EscapeStyle::Postgres, EscapeStyle::Mysql, EscapeStyle::Hive] {
            for byte in (0..=u8::MAX).filter(|byte| !byte.is_ascii_alphanumeric()) {
                let mut text = Vec::new();
                style.append_sequence(b'\\', byte, &mut text);
                text.push(b'7');
                assert_eq!(style.decode_sequence(&text[1..]), (byte, text.len() - 2));
            }
        }
    }
}
