//! The seeds for Avro files, and for text in bzip2, xz and zip.

use std::io::{Cursor, Read, Write};
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, Int64Array, ListArray, RecordBatch, StringArray};
use arrow_avro::compression::CompressionCodec;
use arrow_avro::writer::WriterBuilder;
use arrow_avro::writer::format::AvroOcfFormat;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

pub(super) const AVRO_KIND: u8 = 4;
pub(super) const ARCHIVE_KIND: u8 = 5;

const TEXT: &[u8] = b"id,name\n1,pen\n2,ink\n";

fn encode_avro_file(codec: Option<CompressionCodec>) -> Vec<u8> {
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1), None]), None]);
    let columns: [(_, ArrayRef); _] = [
        ("id", Arc::new(Int64Array::from(vec![1, 2]))),
        ("name", Arc::new(StringArray::from(vec![Some("pen"), None]))),
        ("sizes", Arc::new(lists)),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer = WriterBuilder::new(batch.schema().as_ref().clone())
        .with_compression(codec)
        .build::<_, AvroOcfFormat>(Vec::new())
        .unwrap();
    writer.write(&batch).unwrap();
    writer.finish().unwrap();
    writer.into_inner()
}

fn encode_zip_archive() -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    writer
        .start_file("a.csv", SimpleFileOptions::default())
        .unwrap();
    writer.write_all(TEXT).unwrap();
    writer.finish().unwrap().into_inner()
}

fn read_all(mut encoder: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.read_to_end(&mut bytes).unwrap();
    bytes
}

pub(super) fn generate_seeds() -> Vec<Vec<u8>> {
    let codecs = [
        None,
        Some(CompressionCodec::Deflate),
        Some(CompressionCodec::Snappy),
        Some(CompressionCodec::ZStandard),
    ];
    let archives = [
        encode_zip_archive(),
        read_all(bzip2::read::BzEncoder::new(
            TEXT,
            bzip2::Compression::fast(),
        )),
        read_all(liblzma::read::XzEncoder::new(TEXT, 0)),
    ];
    let avro_seeds = codecs.map(|codec| [vec![AVRO_KIND], encode_avro_file(codec)].concat());
    let archive_seeds = archives.map(|archive| [vec![ARCHIVE_KIND], archive].concat());
    avro_seeds.into_iter().chain(archive_seeds).collect()
}
