//! Checks the chunk encoder and decoder against the `parquet` crate's, in both directions.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use bytes::Bytes;
use fastrand::Rng;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::{ColumnOrder, Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterVersion};
use tunnel_codec::{
    Chunk, FileBuilder, Layout, RowGroup, decode_row_group, encode_row_group,
    encode_verified_row_groups, expand_dictionaries, get_chunk_byte_range,
    verify_and_pack_row_group, verify_row_group, verify_stored_row_group,
};
use tunnel_types::cast::cast_value;
use tunnel_types::testing::generate_table;
use tunnel_types::{Column, ColumnBuilder, ErrorKind, Value};

/// Converts a decoded batch to one batch with the layout's own schema.
pub(crate) fn expand_batch(layout: &Layout, batch: RecordBatch) -> RecordBatch {
    let batches: Vec<_> = expand_dictionaries(batch, layout.arrow_schema().clone())
        .map(Result::unwrap)
        .collect();
    concat_batches(layout.arrow_schema(), &batches).unwrap()
}

/// Creates the layout of a single column named `c`.
pub(crate) fn create_single_column_layout(type_name: &str) -> Arc<Layout> {
    Layout::new(vec![Column::new("c", type_name.parse().unwrap())], &[]).unwrap()
}

pub(crate) fn encode_batch(layout: &Layout, batch: &RecordBatch) -> RowGroup {
    encode_row_group(layout, std::slice::from_ref(batch), Vec::new()).unwrap()
}

/// Returns a Parquet file with one row group.
pub(crate) fn build_file(layout: &Arc<Layout>, row_group: RowGroup) -> Bytes {
    let mut builder = FileBuilder::new(layout.clone());
    let mut buffers = builder.push(row_group).unwrap();
    buffers.extend(builder.finish().unwrap());
    Bytes::from(buffers.concat())
}

fn verify_and_decode(layout: &Layout, row_group: &mut RowGroup) -> RecordBatch {
    verify_row_group(layout, row_group).unwrap();
    expand_batch(layout, decode_row_group(layout, row_group).unwrap())
}

/// Returns a row count around a group or block boundary, or occasionally one that spans pages.
pub(crate) fn choose_row_count(rng: &mut Rng, seed: u64) -> usize {
    if seed.is_multiple_of(40) {
        40_000
    } else {
        rng.choice([1, 2, 7, 8, 65, 257, 1500]).unwrap()
    }
}

#[test]
fn layout_without_compression_encodes_the_same_rows_in_more_bytes() {
    let layout = create_single_column_layout("STRING");
    let values = (0..5000).map(|number| format!("a compressible value {number}"));
    let column = Arc::new(arrow_array::StringArray::from_iter_values(values));
    let batch = RecordBatch::try_new(layout.arrow_schema().clone(), vec![column]).unwrap();
    let mut row_group = encode_batch(&layout.without_compression(), &batch);
    assert!(2 * row_group.size_bytes() > 3 * encode_batch(&layout, &batch).size_bytes());
    assert_eq!(verify_and_decode(&layout, &mut row_group), batch);
}

#[test]
fn encoded_chunks_decode_here_and_in_the_parquet_crate() {
    for seed in 0..240 {
        let mut rng = Rng::with_seed(seed);
        let row_count = choose_row_count(&mut rng, seed);
        let (columns, table) = generate_table(&mut rng, row_count, 3);
        let layout = Layout::new(columns, &[]).unwrap();
        let split_index = rng.usize(..row_count);
        let batches = [
            table.slice(0, split_index),
            table.slice(split_index, row_count - split_index),
        ];
        let mut row_group = encode_row_group(&layout, &batches, Vec::new()).unwrap();
        assert_eq!(
            verify_and_decode(&layout, &mut row_group),
            table,
            "seed {seed}"
        );

        let file = build_file(&layout, row_group);
        let reader_builder = ParquetRecordBatchReaderBuilder::try_new(file).unwrap();
        let file_metadata = reader_builder.metadata().file_metadata();
        for order in file_metadata.column_orders().unwrap() {
            assert!(
                matches!(order, ColumnOrder::TYPE_DEFINED_ORDER(_)),
                "seed {seed}"
            );
        }
        let mut reader = reader_builder.with_batch_size(row_count).build().unwrap();
        let actual = reader.next().unwrap().unwrap();
        assert_eq!(actual.columns(), table.columns(), "seed {seed}");
    }
}

pub(crate) fn generate_writer_properties(rng: &mut Rng) -> WriterProperties {
    let compressions = [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::ZSTD(Default::default()),
    ];
    let versions = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0];
    WriterProperties::builder()
        .set_compression(rng.choice(compressions).unwrap())
        .set_writer_version(rng.choice(versions).unwrap())
        .set_dictionary_enabled(rng.bool())
        .set_dictionary_page_size_limit(rng.choice([200, 1 << 20]).unwrap())
        .set_write_batch_size(100)
        .set_data_page_row_count_limit(500)
        .build()
}

pub(crate) fn encode_with_parquet_crate(
    layout: &Layout,
    table: &RecordBatch,
    properties: WriterProperties,
) -> RowGroup {
    let mut writer = ArrowWriter::try_new(Vec::new(), table.schema(), Some(properties)).unwrap();
    writer.write(table).unwrap();
    let metadata = writer.finish().unwrap();
    let mut chunks = Vec::new();
    for (leaf_type, column) in layout.leaves().iter().zip(metadata.row_group(0).columns()) {
        let range = get_chunk_byte_range(column);
        let data = &writer.inner()[range.start as usize..range.end as usize];
        let codec = leaf_type.get_passthrough_codec(column).unwrap();
        chunks.push(Chunk::new(codec, Bytes::copy_from_slice(data)));
    }
    RowGroup {
        row_count: table.num_rows(),
        partition_values: Vec::new(),
        chunks,
    }
}

#[test]
fn chunks_from_the_parquet_crate_decode_to_the_same_rows() {
    let mut passthrough_count = 0;
    for seed in 0..160 {
        let mut rng = Rng::with_seed(seed);
        let row_count = choose_row_count(&mut rng, seed);
        let (columns, table) = generate_table(&mut rng, row_count, 2);
        let properties = generate_writer_properties(&mut rng);
        let layout = Layout::new(columns, &[]).unwrap();
        let mut row_group = encode_with_parquet_crate(&layout, &table, properties);
        // A version 2 writer also uses DELTA_BYTE_ARRAY, which the decoder does not support.
        if row_group.estimate_decoded_size().is_ok() {
            assert_eq!(
                verify_and_decode(&layout, &mut row_group),
                table,
                "seed {seed}"
            );
            passthrough_count += 1;
        }
    }
    assert!(
        passthrough_count > 100,
        "only {passthrough_count} tables passed through"
    );
}

#[test]
fn statistics_do_not_depend_on_how_values_are_verified() {
    let list_statistics = |row_group: &RowGroup| {
        let chunks = row_group.chunks.iter();
        Vec::from_iter(chunks.map(|chunk| chunk.statistics.clone().unwrap()))
    };
    for seed in 1..120 {
        let mut rng = Rng::with_seed(seed);
        let row_count = choose_row_count(&mut rng, seed);
        let (columns, table) = generate_table(&mut rng, row_count, 1);
        let layout = Layout::new(columns, &[]).unwrap();
        let verified = encode_verified_row_groups(&layout, vec![table.clone()]).unwrap();
        let expected = list_statistics(&verified[0]);
        let properties = generate_writer_properties(&mut rng);
        let row_groups = [
            encode_batch(&layout, &table),
            encode_with_parquet_crate(&layout, &table, properties),
        ];
        for mut row_group in row_groups {
            if row_group.estimate_decoded_size().is_err() {
                continue;
            }
            // The first reads only the extremes of a page, and the second decodes all values.
            for verify in [verify_row_group, verify_and_pack_row_group] {
                verify(&layout, &mut row_group).unwrap();
                assert_eq!(list_statistics(&row_group), expected, "seed {seed}");
            }
        }
    }
}

#[test]
fn plain_integers_are_packed_only_on_request() {
    let layout = create_single_column_layout("BIGINT");
    let values = (0..5000).map(|number| match number % 7 {
        0 => Value::Null,
        _ => Value::Int(number * 7919 % 100_000),
    });
    let batch = build_single_column_batch(&layout, &Vec::from_iter(values));
    for has_dictionary_fallback in [false, true] {
        let properties = WriterProperties::builder()
            .set_dictionary_enabled(has_dictionary_fallback)
            .set_dictionary_page_size_limit(1024)
            .build();
        let mut row_group = encode_with_parquet_crate(&layout, &batch, properties);
        let plain_data = row_group.chunks[0].data.clone();
        verify_stored_row_group(&layout, &mut row_group).unwrap();
        verify_row_group(&layout, &mut row_group).unwrap();
        assert_eq!(row_group.chunks[0].data, plain_data);
        let statistics = row_group.chunks[0].statistics.clone();

        verify_and_pack_row_group(&layout, &mut row_group).unwrap();
        assert_eq!(verify_and_decode(&layout, &mut row_group), batch);
        let chunk = &row_group.chunks[0];
        assert!(chunk.data.len() < plain_data.len() / 2);
        assert_eq!(chunk.crc, crc32fast::hash(&chunk.data));
        assert_eq!(chunk.statistics, statistics);
    }
}

#[test]
fn statistics_bound_every_value_and_count_nulls() {
    const ROW_COUNT: usize = 200;
    for seed in 0..300 {
        let (columns, table) = generate_table(&mut Rng::with_seed(seed), ROW_COUNT, 0);
        let layout = Layout::new(columns, &[]).unwrap();
        let mut row_group = encode_batch(&layout, &table);
        verify_row_group(&layout, &mut row_group).unwrap();
        for (index, chunk) in row_group.chunks.into_iter().enumerate() {
            let leaf_type = &layout.leaves()[index];
            let array = table.column(index);
            let statistics = chunk.statistics.unwrap();
            assert_eq!(statistics.null_count, array.null_count() as u64);
            let Some((min, max)) = statistics.min.zip(statistics.max) else {
                continue;
            };
            let min = leaf_type.decode_bound(&min).unwrap();
            let max = leaf_type.decode_bound(&max).unwrap();
            let values: Vec<_> = (0..ROW_COUNT)
                .map(|row| Value::from_array(array, row, &leaf_type.data_type))
                .filter(|value| *value != Value::Null)
                .collect();
            assert!(
                values.iter().all(|value| min <= *value && *value <= max),
                "seed {seed}"
            );
            assert!(
                statistics.is_truncated || values.contains(&min) && values.contains(&max),
                "seed {seed}"
            );
        }
    }
}

/// Returns a copy of `row_group` in which the start of one chunk is corrupted.
pub(crate) fn corrupt_chunk(rng: &mut Rng, row_group: &RowGroup) -> RowGroup {
    let mut corrupted = row_group.clone();
    let chunk = &mut corrupted.chunks[rng.usize(..row_group.chunks.len())];
    let mut data = chunk.data.to_vec();
    let offset = rng.usize(..data.len().min(80));
    match rng.u8(..3) {
        0 => data[offset] ^= 1 << rng.u8(..8),
        1 => data.truncate(offset),
        _ => drop(data.splice(offset..offset, [0xff; 4])),
    }
    chunk.data = data.into();
    corrupted
}

#[test]
fn corrupted_chunk_is_rejected_or_decodes_without_panic() {
    let mut rejected_count = 0;
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let (columns, table) = generate_table(&mut rng, 40, 2);
        let layout = Layout::new(columns, &[]).unwrap();
        let row_group = encode_batch(&layout, &table);
        for _ in 0..40 {
            let mut corrupted = corrupt_chunk(&mut rng, &row_group);
            match verify_row_group(&layout, &mut corrupted) {
                Ok(()) => assert_eq!(
                    decode_row_group(&layout, &corrupted).unwrap().num_rows(),
                    40
                ),
                Err(_) => rejected_count += 1,
            }
        }
    }
    assert!(rejected_count > 3000);
}

pub(crate) fn build_single_column_batch(layout: &Layout, values: &[Value]) -> RecordBatch {
    let mut builder = ColumnBuilder::new(&layout.columns()[0].data_type);
    values.iter().for_each(|value| builder.push(value));
    let arrays = vec![builder.finish().unwrap()];
    RecordBatch::try_new(layout.arrow_schema().clone(), arrays).unwrap()
}

/// Encodes a single column of `type_name` from the text of its values.
pub(crate) fn encode_texts(type_name: &str, texts: [&str; 2]) -> RowGroup {
    let layout = create_single_column_layout(type_name);
    let data_type = &layout.columns()[0].data_type;
    let values = texts.map(|text| cast_value(text.into(), data_type).unwrap());
    encode_batch(&layout, &build_single_column_batch(&layout, &values))
}

#[test]
fn page_header_with_a_flipped_bit_is_accepted_only_if_the_parquet_crate_reads_it() {
    let layout = create_single_column_layout("BIGINT");
    let column = Arc::new(arrow_array::Int64Array::from_iter_values(0..100));
    let table = RecordBatch::try_new(layout.arrow_schema().clone(), vec![column]).unwrap();
    for version in [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0] {
        let properties = WriterProperties::builder()
            .set_writer_version(version)
            .set_dictionary_enabled(false)
            .set_encoding(Encoding::PLAIN);
        let mut row_group = encode_with_parquet_crate(&layout, &table, properties.build());
        let original = row_group.chunks[0].clone();
        // The values take the last 800 bytes.
        for bit_index in 0..8 * (original.data.len() - 800) {
            let mut data = original.data.to_vec();
            data[bit_index / 8] ^= 1 << (bit_index % 8);
            row_group.chunks[0] = Chunk::new(original.codec, data.into());
            if verify_row_group(&layout, &mut row_group).is_ok() {
                let expected = verify_and_decode(&layout, &mut row_group);
                let builder = ParquetRecordBatchReaderBuilder::try_new(build_file(
                    &layout,
                    row_group.clone(),
                ));
                let actual = builder.unwrap().build().unwrap().next().unwrap();
                assert!(
                    actual.is_ok_and(|actual| actual.columns() == expected.columns()),
                    "{version:?}, bit {bit_index}"
                );
            }
        }
    }
}

#[test]
fn chunk_with_invalid_values_is_rejected_with_the_column_name() {
    for (encoded_type, texts, column_type, expected_message) in [
        ("STRING", ["one", "two"], "BIGINT", "another type"),
        ("DOUBLE", ["1.5", "2.5"], "FLOAT", "another type"),
        ("BIGINT", ["1", "2"], "DOUBLE", "another type"),
        ("INT", ["1", "300"], "TINYINT", "outside the range"),
        ("INT", ["1", "99999999"], "DATE", "years 1 to 9999"),
        (
            "BIGINT",
            ["1", "1000000000000"],
            "DECIMAL(12,2)",
            "too many digits",
        ),
        ("STRING", ["ab", "abc"], "VARCHAR(2)", "longer than"),
        ("BINARY", ["c3", "a9"], "STRING", "not UTF-8"),
    ] {
        let layout = create_single_column_layout(column_type);
        let error = verify_row_group(&layout, &mut encode_texts(encoded_type, texts)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadData, "{error}");
        assert!(error.message().starts_with("column c"), "{error}");
        assert!(error.message().contains(expected_message), "{error}");
    }
}

#[test]
fn row_count_that_differs_from_the_chunks_is_rejected() {
    let layout = create_single_column_layout("INT");
    for row_count in [1, 3] {
        let mut row_group = RowGroup {
            row_count,
            ..encode_texts("INT", ["1", "2"])
        };
        let error = verify_row_group(&layout, &mut row_group).unwrap_err();
        assert!(error.message().contains("its chunk has 2"), "{error}");
    }
}

#[test]
fn duplicate_map_key_is_rejected_in_new_rows_and_accepted_in_stored_rows() {
    let layout = create_single_column_layout("MAP<STRING,INT>");
    let map = Value::Map(vec![("k".into(), 1.into()); 2]);
    let batch = build_single_column_batch(&layout, &[map]);
    let mut row_group = encode_batch(&layout, &batch);
    let error = verify_row_group(&layout, &mut row_group).unwrap_err();
    assert!(error.message().contains("same key twice"), "{error}");
    verify_stored_row_group(&layout, &mut row_group).unwrap();
    assert_eq!(
        decode_row_group(&layout, &row_group).unwrap().columns(),
        batch.columns()
    );
}
