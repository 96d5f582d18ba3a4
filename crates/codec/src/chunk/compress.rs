//! Selects the compression of a chunk's pages by compressing a sample.
//!
//! Snappy is the default: every engine reads it, and it takes half the CPU time of zstd. Data with
//! few repetitions, such as identifiers and prose, compresses better with zstd's Huffman coding
//! alone, which is faster still. zstd with matches is an upgrade, for callers that trade time for size.

use std::cell::RefCell;
use std::thread::LocalKey;

use tunnel_types::{Error, ErrorKind, Result, error};
use zstd::zstd_safe::{self, CCtx, CParameter, ParamSwitch};

use super::column_chunk::CompressionCodec;
use super::pages::with_scratch_buffer;
use super::snappy_doubles;
use super::zstd_doubles::DoublesEncoder;

// A sample is an eighth of the bytes that it represents, within these bounds.
const MIN_SAMPLE_BYTES: usize = 3 << 10;
const MAX_SAMPLE_BYTES: usize = 16 << 10;
/// A smaller page is assumed to be incompressible.
const MIN_SAMPLED_PAGE_BYTES: usize = 256;
/// Compression is used only if it saves more than this percentage of the chunk.
const MIN_SAVING_PERCENT: usize = 3;

/// A smaller chunk gains too little from an upgrade to pay for its sample.
const MIN_UPGRADED_BYTES: usize = 64 << 10;
/// An upgrade's sample is larger, since much of its saving is from distant matches.
const MAX_UPGRADE_SAMPLE_BYTES: usize = 64 << 10;

thread_local! {
    static ZSTD_COMPRESSOR: RefCell<CCtx<'static>> = RefCell::new(create_zstd_compressor());
    static DOUBLES_ENCODER: RefCell<Option<DoublesEncoder>> = RefCell::new(DoublesEncoder::new());
    static HUFFMAN_COMPRESSOR: RefCell<CCtx<'static>> = RefCell::new(create_huffman_compressor());
    static SNAPPY_ENCODER: RefCell<snap::raw::Encoder> = RefCell::new(snap::raw::Encoder::new());
}

/// Creates a zstd context whose level is so low that it skips almost all match finding.
fn create_huffman_compressor() -> CCtx<'static> {
    create_zstd_context(&[
        CParameter::CompressionLevel(-1000),
        CParameter::LiteralCompressionMode(ParamSwitch::Enable),
    ])
}

/// Creates a zstd context with the fastest search, but over a whole page. On text, it is within about
/// a tenth of the size of zstd's default level, in two thirds of the time.
fn create_zstd_compressor() -> CCtx<'static> {
    create_zstd_context(&[
        CParameter::CompressionLevel(1),
        CParameter::WindowLog(20),
        CParameter::HashLog(16),
        CParameter::MinMatch(7),
        CParameter::TargetLength(2),
        CParameter::LiteralCompressionMode(ParamSwitch::Enable),
    ])
}

fn create_zstd_context(parameters: &[CParameter]) -> CCtx<'static> {
    let mut context = CCtx::default();
    for &parameter in parameters {
        // A rejected parameter only changes the compression ratio, which the sample then shows.
        let _ = context.set_parameter(parameter);
    }
    context
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Compressor {
    None,
    Snappy,
    /// Snappy's format, from an encoder for pages that end with PLAIN doubles.
    SnappyDoubles,
    /// zstd's format, with Huffman coding only.
    Huffman,
    Zstd,
    /// zstd's format, from an encoder for pages that end with PLAIN doubles.
    ZstdDoubles,
}

/// The kind of values in a chunk's data pages.
#[derive(Clone, Copy)]
pub(super) enum ContentKind {
    PlainDoubles,
    ByteArrays,
    Other,
}

/// An uncompressed page that represents a set of similar pages.
pub(super) struct SamplePage<'a> {
    pub(super) body: &'a [u8],
    /// The total size of the pages that it represents.
    pub(super) represented_bytes: usize,
}

/// A compressor, with an estimate of the bytes that it saves on the whole chunk.
#[derive(Clone, Copy)]
pub(super) struct CompressorSelection {
    pub(super) compressor: Compressor,
    pub(super) saved_bytes: usize,
}

pub(super) const NO_COMPRESSION: CompressorSelection = CompressorSelection {
    compressor: Compressor::None,
    saved_bytes: 0,
};

/// Selects the compressor for a chunk among those that are fast.
pub(super) fn select_compressor(
    samples: &[SamplePage],
    content_kind: ContentKind,
) -> Result<CompressorSelection> {
    let total_bytes: usize = samples.iter().map(|page| page.represented_bytes).sum();
    let percent_to_bytes = |percent: usize| total_bytes * percent / 100;
    let mut scratch = Vec::new();
    let snappy = evaluate_compressor(Compressor::Snappy, samples, &mut scratch)?;
    let is_snappy_effective = snappy.saved_bytes > percent_to_bytes(MIN_SAVING_PERCENT);
    match content_kind {
        ContentKind::PlainDoubles if is_snappy_effective => {
            let doubles = evaluate_compressor(Compressor::SnappyDoubles, samples, &mut scratch)?;
            if doubles.saved_bytes > snappy.saved_bytes.saturating_sub(percent_to_bytes(1)) {
                return Ok(doubles);
            }
        }
        ContentKind::ByteArrays => {
            let huffman = evaluate_compressor(Compressor::Huffman, samples, &mut scratch)?;
            // The margin allows for Snappy doing better on whole pages than on a sample.
            if huffman.saved_bytes > snappy.saved_bytes + percent_to_bytes(2)
                && huffman.saved_bytes > percent_to_bytes(MIN_SAVING_PERCENT + 1)
            {
                return Ok(huffman);
            }
        }
        ContentKind::PlainDoubles | ContentKind::Other => {}
    }
    if is_snappy_effective {
        return Ok(snappy);
    }
    Ok(NO_COMPRESSION)
}

/// Returns a slower compressor than `fast`, if its further saving is worth its time.
pub(super) fn select_upgrade(
    samples: &[SamplePage],
    content_kind: ContentKind,
    fast: CompressorSelection,
) -> Result<Option<CompressorSelection>> {
    let total_bytes: usize = samples.iter().map(|page| page.represented_bytes).sum();
    // The percentages are in proportion to the time that each upgrade adds.
    let (compressor, min_saving_percent) = match (content_kind, fast.compressor) {
        (ContentKind::Other, _) => return Ok(None),
        (ContentKind::PlainDoubles, Compressor::None) => (Compressor::ZstdDoubles, 15),
        (ContentKind::PlainDoubles, _) => (Compressor::ZstdDoubles, 10),
        (ContentKind::ByteArrays, Compressor::Snappy) => (Compressor::Zstd, 15),
        (ContentKind::ByteArrays, _) => (Compressor::Zstd, 20),
    };
    let min_saved_bytes = fast.saved_bytes + total_bytes * min_saving_percent / 100;
    if total_bytes < MIN_UPGRADED_BYTES || min_saved_bytes >= total_bytes {
        return Ok(None);
    }
    let choose_sample_bytes = |represented_bytes: usize| {
        let sample_bytes = (represented_bytes / 24).min(MAX_UPGRADE_SAMPLE_BYTES);
        sample_bytes.max(choose_fast_sample_bytes(represented_bytes))
    };
    let upgrade = evaluate_on_samples(compressor, samples, choose_sample_bytes, &mut Vec::new())?;
    Ok((upgrade.saved_bytes >= min_saved_bytes).then_some(upgrade))
}

fn choose_fast_sample_bytes(represented_bytes: usize) -> usize {
    (represented_bytes / 8).clamp(MIN_SAMPLE_BYTES, MAX_SAMPLE_BYTES)
}

fn evaluate_compressor(
    compressor: Compressor,
    samples: &[SamplePage],
    scratch: &mut Vec<u8>,
) -> Result<CompressorSelection> {
    evaluate_on_samples(compressor, samples, choose_fast_sample_bytes, scratch)
}

/// Compresses the end of each sample page, and extrapolates the saving to the whole chunk.
fn evaluate_on_samples(
    compressor: Compressor,
    samples: &[SamplePage],
    choose_sample_bytes: impl Fn(usize) -> usize,
    scratch: &mut Vec<u8>,
) -> Result<CompressorSelection> {
    let mut saved_bytes = 0;
    for page in samples {
        if page.body.len() < MIN_SAMPLED_PAGE_BYTES {
            continue;
        }
        let sample_bytes = choose_sample_bytes(page.represented_bytes);
        let sample = &page.body[page.body.len().saturating_sub(sample_bytes)..];
        let compressed_bytes = compressor.compress(sample, scratch)?.len();
        saved_bytes +=
            sample.len().saturating_sub(compressed_bytes) * page.represented_bytes / sample.len();
    }
    Ok(CompressorSelection {
        compressor,
        saved_bytes,
    })
}

impl CompressionCodec {
    /// Compresses a page with this codec's general-purpose compressor.
    pub(super) fn compress(self, page: &[u8]) -> Result<Vec<u8>> {
        let compressor = match self {
            Self::Uncompressed => Compressor::None,
            Self::Snappy => Compressor::Snappy,
            Self::Zstd => Compressor::Zstd,
        };
        compressor.compress_to_vec(page)
    }
}

impl Compressor {
    pub(super) fn codec(self) -> CompressionCodec {
        match self {
            Self::None => CompressionCodec::Uncompressed,
            Self::Snappy | Self::SnappyDoubles => CompressionCodec::Snappy,
            Self::Huffman | Self::Zstd | Self::ZstdDoubles => CompressionCodec::Zstd,
        }
    }

    pub(super) fn compress_to_vec(self, page: &[u8]) -> Result<Vec<u8>> {
        with_scratch_buffer(|scratch| self.compress(page, scratch).map(<[u8]>::to_vec))
    }

    /// Returns the compressed page, which is in `scratch` unless there is no compression.
    pub(super) fn compress<'a>(self, page: &'a [u8], scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        let compressed_bytes = match self {
            Self::None => return Ok(page),
            Self::Snappy => compress_snappy(page, reserve_output(page, scratch))?,
            Self::SnappyDoubles => snappy_doubles::compress(page, reserve_output(page, scratch)),
            Self::Huffman => {
                compress_zstd(&HUFFMAN_COMPRESSOR, page, reserve_output(page, scratch))?
            }
            Self::Zstd => compress_zstd(&ZSTD_COMPRESSOR, page, reserve_output(page, scratch))?,
            Self::ZstdDoubles => compress_zstd_doubles(page, reserve_output(page, scratch))?,
        };
        Ok(&scratch[..compressed_bytes])
    }
}

/// Makes `scratch` large enough for any compressor's output for `page`.
fn reserve_output<'a>(page: &[u8], scratch: &'a mut Vec<u8>) -> &'a mut [u8] {
    let max_output_bytes = snap::raw::max_compress_len(page.len()) + 128;
    if scratch.len() < max_output_bytes {
        *scratch = vec![0; max_output_bytes];
    }
    scratch
}

fn compress_snappy(page: &[u8], output: &mut [u8]) -> Result<usize> {
    SNAPPY_ENCODER
        .with_borrow_mut(|encoder| encoder.compress(page, output))
        .map_err(|cause| {
            Error::from_source(
                ErrorKind::Internal,
                "cannot compress a page with Snappy",
                cause,
            )
        })
}

fn compress_zstd_doubles(page: &[u8], output: &mut [u8]) -> Result<usize> {
    match DOUBLES_ENCODER.with_borrow_mut(|encoder| encoder.as_mut()?.compress(page, output)) {
        Some(compressed_bytes) => Ok(compressed_bytes),
        None => compress_zstd(&ZSTD_COMPRESSOR, page, output),
    }
}

fn compress_zstd(
    compressor: &'static LocalKey<RefCell<CCtx<'static>>>,
    page: &[u8],
    output: &mut [u8],
) -> Result<usize> {
    compressor
        .with_borrow_mut(|context| context.compress2(output, page))
        .map_err(|code| {
            error!(
                Internal,
                "cannot compress a page with zstd: {}",
                zstd_safe::get_error_name(code)
            )
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressed_doubles_round_trip_through_the_libraries() {
        let mut rng = fastrand::Rng::with_seed(1);
        for iteration in 0..400 {
            let mut page: Vec<u8> = (0..rng.usize(..20)).map(|_| rng.u8(..2)).collect();
            let magnitude = 1 << rng.u32(..40);
            let noise_threshold = rng.u8(..);
            let max_value_count = if iteration % 20 == 0 { 80_000 } else { 300 };
            for _ in 0..rng.usize(..max_value_count) {
                let decimal = rng.i64(-magnitude..magnitude) as f64 / 1000.0;
                let word = if rng.u8(..) < noise_threshold {
                    rng.u64(..)
                } else {
                    decimal.to_bits()
                };
                page.extend(word.to_le_bytes());
            }
            let mut scratch = Vec::new();
            let compressed = Compressor::SnappyDoubles
                .compress(&page, &mut scratch)
                .unwrap();
            let decompressed = snap::raw::Decoder::new().decompress_vec(compressed);
            assert_eq!(decompressed.unwrap(), page);
            let compressed = Compressor::ZstdDoubles
                .compress(&page, &mut scratch)
                .unwrap();
            assert_eq!(
                zstd::bulk::decompress(compressed, page.len()).unwrap(),
                page
            );
        }
    }

    fn select_upgraded_compressor(page: &[u8], content_kind: ContentKind) -> Option<Compressor> {
        let samples = [SamplePage {
            body: page,
            represented_bytes: 4 * page.len(),
        }];
        let fast = select_compressor(&samples, content_kind).unwrap();
        let upgrade = select_upgrade(&samples, content_kind, fast).unwrap();
        upgrade.map(|upgrade| upgrade.compressor)
    }

    #[test]
    fn decimal_doubles_are_upgraded_and_random_bytes_are_not() {
        let mut rng = fastrand::Rng::with_seed(1);
        let decimals = (0..32_768).map(|_| f64::from(rng.i32(0..3_000_000)) / 100.0);
        let page: Vec<_> = decimals.flat_map(f64::to_le_bytes).collect();
        assert!(
            DoublesEncoder::new()
                .unwrap()
                .compress(&page, &mut page.clone())
                .is_some()
        );
        let actual = select_upgraded_compressor(&page, ContentKind::PlainDoubles);
        assert_eq!(actual, Some(Compressor::ZstdDoubles));

        let page: Vec<_> = page.iter().map(|_| rng.u8(..)).collect();
        for content_kind in [ContentKind::PlainDoubles, ContentKind::ByteArrays] {
            assert_eq!(select_upgraded_compressor(&page, content_kind), None);
        }
    }
}
