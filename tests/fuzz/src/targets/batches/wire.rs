//! Passes a block's stream through the decoders that a server uses.
//!
//! An input is one byte that selects the table, two bytes for the row count, and a body. Except for
//! raw messages, the body is sent with valid checksums, so that mutations reach the decoders.

use std::sync::{Arc, LazyLock};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::concat::concat_batches;
use arrow_select::filter::filter_record_batch;
use bytes::Bytes;
use fastrand::Rng;
use parquet::file::metadata::ParquetMetaDataReader;
use prost::Message;
use tunnel_codec::stream::{DecodeEvent, StreamDecoder, StreamEncoder, StreamMessage};
use tunnel_codec::{
    BatchEncoding, Chunk, ChunkSlicer, CompressionCodec, EncodedBatch, FileBuilder, Layout,
    PlainBatch, RowGroup, decode_row_group, decode_uploaded_batch, encode_batches,
    encode_row_groups, estimate_batch_size, expand_dictionaries, read_chunk_crcs, select_rows,
    verify_row_group,
};
use tunnel_proto::v1::WriteBlockRequest;
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MIB};
use tunnel_types::testing::generate_table;

use super::files::encode_external_chunks;
use crate::allocator::run_with_memory_limit;
use crate::harness::ignore_input_error;

/// The body is a sequence of length-delimited `WriteBlockRequest` messages.
const MESSAGES_KIND: u8 = 0;
const PLAIN_KIND: u8 = 1;
const ZSTD_KIND: u8 = 2;
/// For this and any other kind, the body is a row group: each chunk's codec, two-byte length and pages.
const ROW_GROUP_KIND: u8 = 3;

/// Indexed by [`CompressionCodec::id`].
const CODECS: [CompressionCodec; 3] = [
    CompressionCodec::Uncompressed,
    CompressionCodec::Snappy,
    CompressionCodec::Zstd,
];

/// A batch that declares a larger decoded size is skipped, to keep each iteration fast.
const MAX_DECODED_BYTES: usize = MIB;

static TABLES: LazyLock<Vec<(Arc<Layout>, RecordBatch)>> = LazyLock::new(|| {
    let build_table = |seed: u64| {
        let row_count = [3, 40, 300][seed as usize % 3];
        let max_depth = seed as u8 % 4;
        let (mut columns, batch) = generate_table(&mut Rng::with_seed(seed), row_count, max_depth);
        columns.truncate(1 + usize::from(seed.is_multiple_of(8)));
        let batch = batch.project(&Vec::from_iter(0..columns.len())).unwrap();
        (Layout::new(columns, &[]).unwrap(), batch)
    };
    (0..128).map(build_table).collect()
});

pub(super) fn check_stream(kind: u8, input: &[u8]) {
    let &[table_index, row_count_low, row_count_high, ref body @ ..] = input else {
        return;
    };
    let (layout, _) = &TABLES[usize::from(table_index) % TABLES.len()];
    let row_count = u16::from_le_bytes([row_count_low, row_count_high]).into();
    let messages = match kind {
        MESSAGES_KIND => parse_messages(body),
        PLAIN_KIND | ZSTD_KIND => encode_stream(EncodedBatch::Plain(PlainBatch {
            row_count,
            data: Bytes::copy_from_slice(body),
            is_compressed: kind == ZSTD_KIND,
        })),
        _ => encode_stream(EncodedBatch::RowGroup(RowGroup {
            row_count,
            partition_values: Vec::new(),
            chunks: parse_chunks(body),
        })),
    };
    let mut decoder = StreamDecoder::default();
    let mut total_row_count = 0;
    for message in messages {
        match ignore_input_error(decoder.push(message)) {
            None => return,
            Some(DecodeEvent::Pending) => {}
            Some(DecodeEvent::End(trailer)) => {
                return assert_eq!(trailer.row_count, total_row_count);
            }
            Some(DecodeEvent::Batch(batch)) => {
                total_row_count += batch.row_count() as u64;
                check_batch(layout, batch);
            }
        }
    }
}

fn parse_messages(mut body: &[u8]) -> Vec<StreamMessage> {
    let parse_next = || {
        let request = WriteBlockRequest::decode_length_delimited(&mut body).ok()?;
        ignore_input_error(request.try_into())
    };
    std::iter::from_fn(parse_next).collect()
}

fn serialize_messages(messages: Vec<StreamMessage>) -> Vec<u8> {
    messages
        .into_iter()
        .flat_map(|message| WriteBlockRequest::from(message).encode_length_delimited_to_vec())
        .collect()
}

fn parse_chunks(mut body: &[u8]) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    while let &[codec_id, length_low, length_high, ref rest @ ..] = body {
        let codec = CODECS[usize::from(codec_id) % CODECS.len()];
        let length = rest
            .len()
            .min(u16::from_le_bytes([length_low, length_high]).into());
        chunks.push(Chunk::new(codec, Bytes::copy_from_slice(&rest[..length])));
        body = &rest[length..];
    }
    chunks
}

fn serialize_chunks(chunks: &[Chunk]) -> Vec<u8> {
    let mut body = Vec::new();
    for chunk in chunks {
        body.push(chunk.codec.id() as u8);
        body.extend((chunk.data.len() as u16).to_le_bytes());
        body.extend_from_slice(&chunk.data);
    }
    body
}

fn encode_stream(batch: EncodedBatch) -> Vec<StreamMessage> {
    let mut encoder = StreamEncoder::default();
    let mut messages = encoder.encode(batch);
    messages.push(StreamMessage::Trailer(encoder.trailer()));
    messages
}

/// Validates, decodes and stores `batch` as a server does, within a memory limit.
fn check_batch(layout: &Arc<Layout>, batch: EncodedBatch) {
    let estimate = ignore_input_error(batch.estimate_decoded_size_with_layout(layout));
    let Some(decoded_bytes) = estimate.filter(|&bytes| bytes <= MAX_DECODED_BYTES) else {
        return;
    };
    match batch {
        EncodedBatch::RowGroup(row_group) => {
            run_with_memory_limit(3 * MAX_ROW_GROUP_BYTES, || {
                check_row_group(layout, row_group)
            });
        }
        EncodedBatch::Plain(plain_batch) => {
            let decoded = run_with_memory_limit(2 * decoded_bytes + MIB, || {
                ignore_input_error(decode_uploaded_batch(layout, &plain_batch))
            });
            if let Some(decoded) = decoded.filter(|decoded| decoded.num_rows() > 0) {
                check_encoder_round_trip(layout, &decoded);
            }
        }
    }
}

fn check_row_group(layout: &Arc<Layout>, mut row_group: RowGroup) {
    let slices = cut_in_two(layout, &row_group);
    if ignore_input_error(verify_row_group(layout, &mut row_group)).is_none() {
        return;
    }
    let batch = decode_row_group(layout, &row_group).expect("a verified row group must decode");
    assert_eq!(batch.num_rows(), row_group.row_count);
    if estimate_batch_size(&batch) <= MAX_DECODED_BYTES / 16 {
        let batch = materialize_batch(layout, batch);
        check_encoder_round_trip(layout, &batch);
        check_row_selection(layout, &row_group, &batch);
        let mut start = 0;
        for slice in slices.iter().flatten() {
            let decoded = decode_row_group(layout, slice).unwrap();
            let expected = batch.slice(start, slice.row_count);
            assert_eq!(materialize_batch(layout, decoded), expected);
            start += slice.row_count;
        }
    }
    check_file_checksums(layout, row_group);
}

/// Cuts the chunks, which are not verified, as a client cuts those of a large row group.
fn cut_in_two(layout: &Layout, row_group: &RowGroup) -> Option<[RowGroup; 2]> {
    let first_count = (row_group.row_count > 1).then(|| row_group.row_count.div_ceil(3))?;
    let mut slices = [first_count, row_group.row_count - first_count].map(|row_count| RowGroup {
        row_count,
        partition_values: Vec::new(),
        chunks: Vec::new(),
    });
    for (chunk, leaf_type) in row_group.chunks.iter().zip(layout.leaves()) {
        let range = 0..chunk.data.len() as u64;
        let mut slicer = ChunkSlicer::new(chunk.data.clone(), range, chunk.codec, leaf_type);
        for slice in &mut slices {
            let chunk = ignore_input_error(slicer.take_rows(slice.row_count))?;
            slice.chunks.push(chunk);
        }
    }
    Some(slices)
}

/// Selecting rows from `row_group` is equivalent to filtering its decoded `batch`.
fn check_row_selection(layout: &Layout, row_group: &RowGroup, batch: &RecordBatch) {
    let mut rng = Rng::with_seed(row_group.size_bytes() as u64);
    let selection: BooleanArray = (0..batch.num_rows()).map(|_| Some(rng.bool())).collect();
    let selected = select_rows(layout, row_group, selection.values()).unwrap();
    let decoded = decode_row_group(layout, &selected).unwrap();
    let expected = filter_record_batch(batch, &selection).unwrap();
    assert_eq!(materialize_batch(layout, decoded), expected);
}

/// Replaces dictionary arrays with plain ones, so that batches can be compared.
fn materialize_batch(layout: &Layout, batch: RecordBatch) -> RecordBatch {
    let schema = layout.arrow_schema();
    let batches: Vec<_> = expand_dictionaries(batch, schema.clone())
        .map(Result::unwrap)
        .collect();
    concat_batches(schema, &batches).unwrap()
}

/// Decoded rows round-trip through Tunnel's Parquet encoder.
fn check_encoder_round_trip(layout: &Layout, batch: &RecordBatch) {
    for mut row_group in encode_row_groups(layout, vec![batch.clone()]).unwrap() {
        // Verification may fail, because it is the first check of a plain batch's text lengths.
        if ignore_input_error(verify_row_group(layout, &mut row_group)).is_some() {
            let decoded = decode_row_group(layout, &row_group).unwrap();
            assert_eq!(materialize_batch(layout, decoded), *batch);
        }
    }
}

/// A file that is built from `row_group` has a valid footer, which records the chunks' checksums.
fn check_file_checksums(layout: &Arc<Layout>, row_group: RowGroup) {
    let expected_crcs = row_group.chunks.iter().map(|chunk| chunk.crc).collect();
    let mut builder = FileBuilder::new(layout.clone());
    let mut buffers = builder.push(row_group).unwrap();
    buffers.extend(builder.finish().unwrap());
    let file = Bytes::from(buffers.concat());
    let metadata = ParquetMetaDataReader::new()
        .parse_and_finish(&file)
        .unwrap();
    assert_eq!(read_chunk_crcs(&metadata), Some(expected_crcs));
}

pub(super) fn generate_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (table_index, (layout, batch)) in (0..).zip(&*TABLES) {
        let row_count = (batch.num_rows() as u16).to_le_bytes();
        let mut add_seed = |kind: u8, body: &[u8]| {
            seeds.push([&[kind, table_index], &row_count, body].concat());
        };
        let encode_batch = |encoding| {
            encode_batches(layout, vec![batch.clone()], encoding)
                .unwrap()
                .remove(0)
        };

        if let EncodedBatch::RowGroup(row_group) = encode_batch(BatchEncoding::Parquet) {
            add_seed(ROW_GROUP_KIND, &serialize_chunks(&row_group.chunks));
        }
        let external_chunks = encode_external_chunks(batch, table_index);
        add_seed(ROW_GROUP_KIND, &serialize_chunks(&external_chunks));
        for (kind, encoding) in [
            (PLAIN_KIND, BatchEncoding::Plain),
            (ZSTD_KIND, BatchEncoding::Zstd),
        ] {
            if let EncodedBatch::Plain(plain_batch) = encode_batch(encoding) {
                add_seed(kind, &plain_batch.data);
            }
        }
        let encoding = [BatchEncoding::Plain, BatchEncoding::Parquet][usize::from(table_index % 2)];
        let messages = encode_stream(encode_batch(encoding));
        add_seed(MESSAGES_KIND, &serialize_messages(messages));
    }
    seeds
}
