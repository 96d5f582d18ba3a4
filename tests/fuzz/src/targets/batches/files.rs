//! Uploads a binary file to a table whose schema is inferred from it.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use bytes::Bytes;
use fastrand::Rng;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::{WriterProperties, WriterVersion};
use tunnel_codec::{Chunk, CompressionCodec, get_chunk_byte_range};
use tunnel_formats::Format;
use tunnel_formats::input::ReadContext;
use tunnel_types::testing::generate_table;

use crate::harness::{allow_dependency_panics, ignore_input_error};
use crate::upload::InputFile;

pub(super) const PARQUET_KIND: u8 = 6;
pub(super) const ARROW_KIND: u8 = 7;

pub(super) fn check_file(content: &[u8], format: Format) {
    let file = InputFile::new(content, format);
    let context = Arc::new(ReadContext {
        strict_schema: true,
        max_bad_records: 2,
        allow_passthrough: true,
        allow_partial_passthrough: true,
        ..ReadContext::default()
    });
    let parsed = allow_dependency_panics(|| {
        let inferred = ignore_input_error(file.infer_schema(&context))?;
        ignore_input_error(file.parse_rows(&inferred.schema, &context))
    });
    if let Some(parsed) = parsed {
        parsed.assert_server_accepts();
    }
}

/// Encodes `batch` with the `parquet` crate. `variant` selects the page version and the encodings.
fn encode_parquet_file(batch: &RecordBatch, variant: u8, compression: Compression) -> Bytes {
    let versions = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0];
    let properties = WriterProperties::builder()
        .set_writer_version(versions[usize::from(variant & 1)])
        .set_dictionary_enabled(variant & 2 == 0)
        .set_compression(compression)
        .set_write_batch_size(32)
        .set_data_page_row_count_limit(32)
        .build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap().into()
}

/// Encodes `batch` in the Arrow file format if `variant` is even, and otherwise as a stream.
fn encode_arrow_file(
    batch: &RecordBatch,
    variant: u8,
    compression: Option<CompressionType>,
) -> Vec<u8> {
    let options = IpcWriteOptions::default()
        .try_with_compression(compression)
        .unwrap();
    let schema = batch.schema();
    if variant.is_multiple_of(2) {
        let mut writer = FileWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
        writer.write(batch).unwrap();
        writer.into_inner().unwrap()
    } else {
        let mut writer = StreamWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
        writer.write(batch).unwrap();
        writer.into_inner().unwrap()
    }
}

/// Encodes `batch` with the `parquet` crate, to get page types that Tunnel's encoder never writes.
pub(super) fn encode_external_chunks(batch: &RecordBatch, variant: u8) -> Vec<Chunk> {
    let (codec, compression) = match variant % 5 {
        0 => (CompressionCodec::Snappy, Compression::SNAPPY),
        _ => (CompressionCodec::Uncompressed, Compression::UNCOMPRESSED),
    };
    let file = encode_parquet_file(batch, variant / 4, compression);
    let metadata = ParquetMetaDataReader::new()
        .parse_and_finish(&file)
        .unwrap();
    let columns = metadata.row_group(0).columns();
    columns
        .iter()
        .map(get_chunk_byte_range)
        .map(|range| Chunk::new(codec, file.slice(range.start as usize..range.end as usize)))
        .collect()
}

pub(super) fn generate_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for variant in 0..48 {
        let (_, batch) = generate_table(&mut Rng::with_seed(variant.into()), 9, variant % 3);
        let batch = batch.project(&[0]).unwrap();
        let (parquet_compression, arrow_compression) = match variant / 4 % 6 {
            0 => (Compression::SNAPPY, Some(CompressionType::LZ4_FRAME)),
            1 => (
                Compression::ZSTD(Default::default()),
                Some(CompressionType::ZSTD),
            ),
            2 => (Compression::LZ4_RAW, None),
            _ => (Compression::UNCOMPRESSED, None),
        };
        let parquet_file = encode_parquet_file(&batch, variant, parquet_compression);
        seeds.push([&[PARQUET_KIND], &parquet_file[..]].concat());
        let arrow_file = encode_arrow_file(&batch, variant, arrow_compression);
        seeds.push([&[ARROW_KIND], &arrow_file[..]].concat());
    }
    seeds
}
