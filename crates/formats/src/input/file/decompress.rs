//! The decoders for files that are compressed as one stream.

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use liblzma::stream::{CONCATENATED, Stream};

use super::expansion::ExpansionLimiter;
use super::readers::{ByteCounter, ByteReader, CountingReader};

const INPUT_BUFFER_BYTES: usize = 256 << 10;
/// Four times what the highest preset of xz needs.
const MAX_XZ_MEMORY_BYTES: u64 = 256 << 20;

pub(super) fn open_gzip(stored: impl Read + Send + 'static) -> ByteReader {
    let input = BufReader::with_capacity(INPUT_BUFFER_BYTES, stored);
    Box::new(flate2::bufread::MultiGzDecoder::new(input))
}

pub(super) fn open_bzip2(file_name: &Arc<str>, stored: impl Read + Send + 'static) -> ByteReader {
    let counter = ByteCounter::default();
    let input = CountingReader::new(stored, counter.clone());
    let decoder = Box::new(bzip2::read::MultiBzDecoder::new(input));
    Box::new(ExpansionLimiter::new(file_name.clone(), decoder, counter))
}

pub(super) fn open_xz(
    file_name: &Arc<str>,
    stored: impl Read + Send + 'static,
) -> io::Result<ByteReader> {
    let counter = ByteCounter::default();
    let decoder = build_xz_decoder(CountingReader::new(stored, counter.clone()))?;
    let limiter = ExpansionLimiter::new(file_name.clone(), Box::new(decoder), counter);
    Ok(Box::new(limiter))
}

/// Returns a decoder of one or more xz streams, whose memory is bounded.
pub(in crate::input) fn build_xz_decoder<R: Read>(
    stored: R,
) -> io::Result<liblzma::read::XzDecoder<R>> {
    let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY_BYTES, CONCATENATED)?;
    Ok(liblzma::read::XzDecoder::new_stream(stored, stream))
}
