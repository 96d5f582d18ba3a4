//! Fuzzes the Snappy decoder against the `snap` crate.
//!
//! An input is a stream in Snappy's raw format.

use tunnel_codec::decompress_snappy;

const MAX_CONTENT_BYTES: usize = 1 << 20;

/// Checks that both decoders return the same content, or that both fail.
pub fn check_input(input: &[u8]) {
    let Ok(length @ ..=MAX_CONTENT_BYTES) = snap::raw::decompress_len(input) else {
        return;
    };
    let mut output = vec![0xaa; length];
    let actual = decompress_snappy(input, &mut output).map(|()| output);
    assert_eq!(actual, snap::raw::Decoder::new().decompress_vec(input).ok());
}

/// Returns the seed corpus, which has elements for each width of the decoder's moves.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let generate_seed = |separator_bytes: usize| {
        let numbers = Vec::from_iter((0..300).map(|index| (index * 7919).to_string()));
        let content = numbers.join(&"abc".repeat(separator_bytes)[..separator_bytes]);
        let mut encoder = snap::raw::Encoder::new();
        encoder.compress_vec(content.as_bytes()).unwrap()
    };
    [0, 5, 20, 100].map(generate_seed).into()
}
