//! Decodes the escape sequences of JSON strings.

/// Returns the character of the escape sequence at the start of `text`, and the length of that
/// sequence. Returns `None` if it is invalid, or is a surrogate with no pair.
#[inline(always)]
pub(crate) fn decode_escape(text: &[u8]) -> Option<(char, usize)> {
    // A lookup has no branch to mispredict.
    const BYTES_BY_LETTER: [u8; 256] = {
        let letters = br#""\/bfnrt"#;
        let bytes = b"\"\\/\x08\x0c\n\r\t";
        let mut table = [0; 256];
        let mut index = 0;
        while index < letters.len() {
            table[letters[index] as usize] = bytes[index];
            index += 1;
        }
        table
    };
    match BYTES_BY_LETTER[usize::from(*text.get(1)?)] {
        0 => decode_unicode_escape(text),
        byte => Some((char::from(byte), 2)),
    }
}

#[inline]
fn decode_unicode_escape(text: &[u8]) -> Option<(char, usize)> {
    let unit = parse_code_unit(text)?;
    if let Some(character) = char::from_u32(unit.into()) {
        return Some((character, 6));
    }
    let units = [unit, parse_code_unit(&text[6..])?];
    Some((char::decode_utf16(units).next()?.ok()?, 12))
}

/// Parses the `\uXXXX` at the start of `text`.
#[inline(always)]
fn parse_code_unit(text: &[u8]) -> Option<u16> {
    // A lookup has no branch to mispredict. Any other byte is negative.
    const DIGITS_BY_BYTE: [i8; 256] = {
        let mut table = [-1; 256];
        let mut byte = 0;
        while byte < table.len() {
            if let Some(digit) = (byte as u8 as char).to_digit(16) {
                table[byte] = digit as i8;
            }
            byte += 1;
        }
        table
    };
    let digits: &[u8; 4] = text.strip_prefix(br"\u")?.first_chunk()?;
    let append_digit =
        |unit: i32, &byte: &u8| unit << 4 | i32::from(DIGITS_BY_BYTE[usize::from(byte)]);
    digits.iter().fold(0, append_digit).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_decoded_as_serde_json_does() {
        let letters = (0..128).map(|letter| format!("\\{}", char::from(letter)));
        let units = [
            r"\u0000",
            r"\u00e9",
            r"\u6570",
            r"\uFFFF",
            r"\ud83d\uDE00",
            r"\ud83d",
            r"\ude00",
            r"\ud83d\u0041",
            r"\ud83d\n",
            r"\ude00\ud83d",
            r"\u12",
            r"\ug000",
            r"\u000g",
            r"\u+123",
        ];
        for escape in letters.chain(units.map(String::from)) {
            let expected = serde_json::from_str::<char>(&format!("\"{escape}\"")).ok();
            let actual = decode_escape(escape.as_bytes());
            assert_eq!(
                actual,
                expected.map(|character| (character, escape.len())),
                "{escape}"
            );
        }
    }
}
