//! Fuzzes the decoder of MaxCompute's upload bodies.
//!
//! An input has a byte for each of the columns' seed, the format, the content encoding and the size
//! of a slice. The rest is the body.

use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use bytes::Bytes;
use fastrand::Rng;
use tunnel_maxcompute::{
    BodyDecoder, BodyEncoder, ClientKind, ContentEncoding, DecodeStep, WireFormat,
};
use tunnel_types::testing::generate_table;
use tunnel_types::{Column, Result, to_arrow_schema};

use crate::harness::{allow_dependency_panics, ignore_input_error};

const FORMATS: [WireFormat; 3] = [
    WireFormat::Records,
    WireFormat::Arrow(ClientKind::Java),
    WireFormat::Arrow(ClientKind::PyOdps),
];
/// The Arrow chunk size that the encoder writes, which exceeds the size of any input.
const CHUNK_SIZE_PREFIX: [u8; 4] = 65_536_u32.to_be_bytes();

struct Scenario {
    columns: Vec<Column>,
    batch: RecordBatch,
    format: WireFormat,
    encoding: ContentEncoding,
}

impl Scenario {
    fn new([seed, format_index, encoding_index]: [u8; 3]) -> Self {
        let (columns, batch) = generate_table(&mut Rng::with_seed(seed.into()), 3, 3);
        Self {
            columns,
            batch,
            format: FORMATS[usize::from(format_index) % FORMATS.len()],
            encoding: ContentEncoding::ALL
                [usize::from(encoding_index) % ContentEncoding::ALL.len()],
        }
    }

    fn encode_body(&self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let mut encoder = BodyEncoder::new(&self.columns, self.format, self.encoding)?;
        Ok([encoder.encode_batch(batch)?, encoder.finish()?].concat())
    }

    fn decode_body(&self, body: &[u8], slice_bytes: usize) -> Result<RecordBatch> {
        let mut decoder = BodyDecoder::new(&self.columns, self.format, self.encoding)?;
        let mut slices = body.chunks(slice_bytes);
        let mut batches = Vec::new();
        loop {
            let step = match self.format {
                WireFormat::Records => decoder.decode(),
                _ => allow_dependency_panics(|| decoder.decode()),
            };
            match step? {
                DecodeStep::Batch(batch) => batches.push(batch),
                DecodeStep::Pending => {}
                DecodeStep::NeedsInput => match slices.next() {
                    Some(slice) => decoder.push(Bytes::copy_from_slice(slice)),
                    None => decoder.end_input(),
                },
                DecodeStep::End => {
                    return Ok(concat_batches(&to_arrow_schema(&self.columns), &batches)?);
                }
            }
        }
    }
}

/// Panics if the rows depend on the slice boundaries, or change when they are encoded again.
pub fn check_input(input: &[u8]) {
    let Some((&[seed, format_index, encoding_index, slice_bytes], body)) =
        input.split_first_chunk()
    else {
        return;
    };
    let scenario = Scenario::new([seed, format_index, encoding_index]);
    let mut body = body.to_vec();
    repair_arrow_crc(&mut body);
    let decode =
        |body: &[u8], slice_bytes| ignore_input_error(scenario.decode_body(body, slice_bytes));
    let batch = decode(&body, usize::MAX);
    assert_eq!(batch, decode(&body, usize::from(slice_bytes) + 1));
    if let Some(batch) = batch {
        let body = scenario.encode_body(&batch).unwrap();
        assert_eq!(decode(&body, usize::MAX), Some(batch));
    }
}

/// Corrects the CRC of an uncompressed Arrow body, so that mutations reach its messages.
fn repair_arrow_crc(body: &mut [u8]) {
    if body.starts_with(&CHUNK_SIZE_PREFIX)
        && let Some((payload, crc)) = body[CHUNK_SIZE_PREFIX.len()..].split_last_chunk_mut()
    {
        *crc = crc_fast::crc32_iscsi(payload).to_be_bytes();
    }
}

/// Returns the seed corpus: a valid body for each scenario whose values the format can hold.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let generate_seed = |seed: u8| {
        // Half of the bodies are not compressed.
        let header = [seed, seed / 2, (seed % 2) * (seed / 6)];
        let scenario = Scenario::new(header);
        let body = scenario.encode_body(&scenario.batch).ok()?;
        Some([&header[..], &[seed], &body].concat())
    };
    (0..=u8::MAX).filter_map(generate_seed).collect()
}
