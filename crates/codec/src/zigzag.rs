//! Zigzag encoding, which maps signed integers of small magnitude to short varints.

/// Maps 0, -1, 1, -2, ... to 0, 1, 2, 3, ...
#[inline(always)]
pub fn encode_zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

/// The inverse of [`encode_zigzag`].
#[inline(always)]
pub fn decode_zigzag(encoded: u64) -> i64 {
    (encoded >> 1) as i64 ^ -((encoded & 1) as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signs_alternate_up_to_both_extremes() {
        for (value, encoded) in [
            (0, 0),
            (-1, 1),
            (1, 2),
            (-2, 3),
            (i64::MAX, u64::MAX - 1),
            (i64::MIN, u64::MAX),
        ] {
            assert_eq!(encode_zigzag(value), encoded);
            assert_eq!(decode_zigzag(encoded), value);
        }
    }
}
