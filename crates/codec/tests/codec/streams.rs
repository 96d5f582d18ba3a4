//! Sends batches as messages in each encoding.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use bytes::Bytes;
use fastrand::Rng;
use tunnel_codec::stream::{DecodeEvent, StreamDecoder, StreamEncoder, StreamMessage};
use tunnel_codec::{
    BatchEncoding, Chunk, CompressionCodec, EncodedBatch, Layout, PlainBatch, RowGroup,
    decode_batch, encode_batches,
};
use tunnel_proto::v1::WriteBlockRequest;
use tunnel_types::limits::MIB;
use tunnel_types::testing::generate_table;
use tunnel_types::{ErrorKind, Result};

use crate::chunks::{create_single_column_layout, expand_batch};

const ENCODINGS: [BatchEncoding; 3] = [
    BatchEncoding::Plain,
    BatchEncoding::Zstd,
    BatchEncoding::Parquet,
];

struct TestStream {
    layout: Arc<Layout>,
    table: RecordBatch,
    messages: Vec<StreamMessage>,
}

/// Encodes a random table as a stream of three batches.
fn generate_stream(seed: u64, encoding: BatchEncoding) -> TestStream {
    let (columns, table) = generate_table(&mut Rng::with_seed(seed), 90, 3);
    let layout = Layout::new(columns, &[]).unwrap();
    let mut encoder = StreamEncoder::default();
    let mut messages = Vec::new();
    for start in [0, 30, 60] {
        for batch in encode_batches(&layout, vec![table.slice(start, 30)], encoding).unwrap() {
            messages.extend(encoder.encode(batch));
        }
    }
    messages.push(StreamMessage::Trailer(encoder.trailer()));
    TestStream {
        layout,
        table,
        messages,
    }
}

fn round_trip_through_wire(message: StreamMessage) -> StreamMessage {
    WriteBlockRequest::from(message).try_into().unwrap()
}

/// Returns the rows of a stream, or `None` if it has no trailer.
fn decode_stream(layout: &Layout, messages: Vec<StreamMessage>) -> Result<Option<RecordBatch>> {
    let mut decoder = StreamDecoder::default();
    let mut batches = Vec::new();
    for message in messages {
        match decoder.push(round_trip_through_wire(message))? {
            DecodeEvent::Pending => {}
            DecodeEvent::Batch(batch) => {
                batches.push(expand_batch(layout, decode_batch(layout, &batch)?));
            }
            DecodeEvent::End(_) => {
                return Ok(Some(concat_batches(layout.arrow_schema(), &batches)?));
            }
        }
    }
    Ok(None)
}

#[test]
fn batches_round_trip_in_every_encoding() {
    for seed in 0..100 {
        for encoding in ENCODINGS {
            let stream = generate_stream(seed, encoding);
            let actual = decode_stream(&stream.layout, stream.messages).unwrap();
            assert_eq!(actual, Some(stream.table), "seed {seed}, {encoding:?}");
        }
    }
}

fn flip_bit(message: &mut StreamMessage) {
    let flip_in_bytes = |data: &mut Bytes| *data = [&[data[0] ^ 4], &data[1..]].concat().into();
    match message {
        StreamMessage::PlainBatch { batch, .. } => flip_in_bytes(&mut batch.data),
        StreamMessage::RowGroupHeader(header) => header.chunks[0].crc ^= 4,
        StreamMessage::ChunkData(data) => flip_in_bytes(data),
        StreamMessage::Trailer(trailer) => trailer.crc ^= 4,
    }
}

#[test]
fn missing_message_or_flipped_bit_fails_the_stream() {
    for seed in 0..20 {
        for encoding in ENCODINGS {
            let stream = generate_stream(seed, encoding);
            for index in 0..stream.messages.len() {
                let mut incomplete = stream.messages.clone();
                incomplete.remove(index);
                assert!(
                    !matches!(decode_stream(&stream.layout, incomplete), Ok(Some(_))),
                    "seed {seed} without message {index}"
                );

                let mut corrupted = stream.messages.clone();
                flip_bit(&mut corrupted[index]);
                let error = decode_stream(&stream.layout, corrupted).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Checksum);
            }
        }
    }
}

#[test]
fn chunks_of_any_size_round_trip_and_medium_ones_are_not_copied() {
    let chunks: Vec<_> = [0, 10, 100_000, 20, 3 * MIB, 0]
        .into_iter()
        .zip(1..)
        .map(|(size_bytes, byte)| {
            Chunk::new(CompressionCodec::Snappy, vec![byte; size_bytes].into())
        })
        .collect();
    let row_group = RowGroup {
        row_count: 1,
        partition_values: vec![Some("a".to_owned()), None],
        chunks,
    };
    let mut decoder = StreamDecoder::default();
    let mut last_event = DecodeEvent::Pending;
    for message in StreamEncoder::default().encode(EncodedBatch::RowGroup(row_group.clone())) {
        last_event = decoder.push(round_trip_through_wire(message)).unwrap();
    }
    let DecodeEvent::Batch(EncodedBatch::RowGroup(actual)) = last_event else {
        panic!("expected a row group, found {last_event:?}");
    };
    assert_eq!(actual.partition_values, row_group.partition_values);
    assert_eq!(actual.chunks.len(), row_group.chunks.len());
    for (actual_chunk, expected_chunk) in actual.chunks.iter().zip(&row_group.chunks) {
        assert_eq!(actual_chunk.data, expected_chunk.data);
    }
    assert_eq!(
        actual.chunks[2].data.as_ptr(),
        row_group.chunks[2].data.as_ptr()
    );
}

#[test]
fn plain_batch_size_estimate_bounds_decoded_size() {
    let estimate_size = |type_name: &str, data: Vec<u8>, is_compressed| {
        let batch = EncodedBatch::Plain(PlainBatch {
            row_count: 1,
            data: data.into(),
            is_compressed,
        });
        let layout = create_single_column_layout(type_name);
        batch.estimate_decoded_size_with_layout(&layout).unwrap()
    };
    let zeros = vec![0; MIB];
    assert_eq!(estimate_size("BIGINT", zeros.clone(), false), 2 * MIB);
    assert_eq!(
        estimate_size("ARRAY<BIGINT>", zeros.clone(), false),
        8 * MIB
    );

    let frame_with_size = zstd::bulk::compress(&zeros, 1).unwrap();
    let frame_without_size = zstd::encode_all(&zeros[..], 1).unwrap();
    assert_eq!(estimate_size("BIGINT", frame_without_size, true), 2 * MIB);
    assert_eq!(
        estimate_size("BIGINT", frame_with_size.repeat(3), true),
        6 * MIB
    );
}
