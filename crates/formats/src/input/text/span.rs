//! The position of a field in a segment's text.

/// The start and end offsets of a field, including any quotes.
pub(crate) type Span = (u32, u32);

/// The span of a field that its record lacks. It is the only span that starts after it ends.
pub(crate) const ABSENT_SPAN: Span = (1, 0);

/// Returns the start and length of a field without the `quote` at each end, or unchanged if it does
/// not have both. Inner quotes and escapes remain, and the fast parsers decline such a field.
#[inline(always)]
pub(crate) fn strip_quotes(
    text: &[u8],
    start: usize,
    length: usize,
    quote: Option<u8>,
) -> (usize, usize) {
    let is_quote_at = |offset: usize| text.get(offset).is_some_and(|&byte| Some(byte) == quote);
    if is_quote_at(start) && length >= 2 && is_quote_at(start + length - 1) {
        (start + 1, length - 2)
    } else {
        (start, length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pair_of_enclosing_quotes_is_stripped() {
        let text = br#""12","3,""#;
        assert_eq!(strip_quotes(text, 0, 4, Some(b'"')), (1, 2));
        assert_eq!(strip_quotes(text, 0, 4, None), (0, 4));
        assert_eq!(strip_quotes(text, 5, 2, Some(b'"')), (5, 2));
        assert_eq!(strip_quotes(text, 8, 1, Some(b'"')), (8, 1));
        assert_eq!(
            strip_quotes(text, text.len(), 0, Some(b'"')),
            (text.len(), 0)
        );
    }
}
