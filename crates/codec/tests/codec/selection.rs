//! Checks selective decoding and re-encoding against Arrow's filter kernel.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BinaryArray, BooleanArray, RecordBatch};
use arrow_buffer::BooleanBuffer;
use arrow_select::filter::filter_record_batch;
use fastrand::Rng;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::properties::WriterProperties;
use tunnel_codec::{
    Layout, RowGroup, decode_columns, decode_row_group, encode_row_group, refine_selection,
    select_rows, select_rows_with_arrays, verify_stored_row_group,
};
use tunnel_types::limits::MIB;
use tunnel_types::testing::generate_table;
use tunnel_types::{Column, ErrorKind, Value};

use crate::chunks::{
    build_file, build_single_column_batch, choose_row_count, corrupt_chunk,
    create_single_column_layout, encode_batch, encode_texts, encode_with_parquet_crate,
    expand_batch, generate_writer_properties,
};

/// Generates a selection of any density, in a range of rows, and at any bit offset in its buffer.
fn generate_selection(rng: &mut Rng, row_count: usize) -> BooleanBuffer {
    let density = rng
        .choice([0.0, 0.001, 0.06, 0.5, 0.5, 0.99, 1.0, 1.0])
        .unwrap();
    let offset = rng.usize(..70);
    let mut range = 0..offset + row_count;
    if rng.bool() {
        range.start = rng.usize(range.clone());
        range.end = rng.usize(range.clone()) + 1;
    }
    let is_selected = |index| range.contains(&index) && rng.f64() < density;
    BooleanBuffer::collect_bool(offset + row_count + 9, is_selected).slice(offset, row_count)
}

fn filter_rows(table: &RecordBatch, selection: &BooleanBuffer) -> RecordBatch {
    filter_record_batch(table, &BooleanArray::new(selection.clone(), None)).unwrap()
}

/// Checks `decode_columns` and `select_rows` on `row_group`, which has the rows of `table`.
fn check_selection(
    layout: &Arc<Layout>,
    row_group: &RowGroup,
    table: &RecordBatch,
    rng: &mut Rng,
    seed: u64,
) {
    let selection = generate_selection(rng, table.num_rows());
    let expected = filter_rows(table, &selection);

    let column_indexes: Vec<_> = (0..table.num_columns()).collect();
    let decoded = decode_columns(layout, row_group, &column_indexes, Some(&selection)).unwrap();
    assert_eq!(expand_batch(layout, decoded), expected, "seed {seed}");

    let selected = select_rows(layout, row_group, &selection).unwrap();
    assert_eq!(selected.row_count, expected.num_rows(), "seed {seed}");
    let mut reencoded = encode_batch(layout, &expected);
    verify_stored_row_group(layout, &mut reencoded).unwrap();
    for (chunk, expected_chunk) in selected.chunks.iter().zip(&reencoded.chunks) {
        assert_eq!(chunk.statistics, expected_chunk.statistics, "seed {seed}");
        assert_eq!(chunk.crc, crc32fast::hash(&chunk.data), "seed {seed}");
    }
    let decoded = decode_row_group(layout, &selected).unwrap();
    assert_eq!(expand_batch(layout, decoded), expected, "seed {seed}");

    let stored_columns = layout.stored_columns().iter().enumerate();
    let arrays = Vec::from_iter(stored_columns.map(|(stored_index, column)| {
        let array = expected.column(column.column_index);
        (stored_index % 2 == 0 && !array.is_empty()).then_some(array)
    }));
    let combined = select_rows_with_arrays(layout, row_group, &selection, &arrays).unwrap();
    for (chunk, expected_chunk) in combined.chunks.iter().zip(&selected.chunks) {
        assert_eq!(chunk.statistics, expected_chunk.statistics, "seed {seed}");
    }
    let decoded = decode_row_group(layout, &combined).unwrap();
    assert_eq!(expand_batch(layout, decoded), expected, "seed {seed}");

    if expected.num_rows() > 0 {
        let file = build_file(layout, selected);
        let builder = ParquetRecordBatchReaderBuilder::try_new(file).unwrap();
        let mut reader = builder
            .with_batch_size(expected.num_rows())
            .build()
            .unwrap();
        let actual = reader.next().unwrap().unwrap();
        assert_eq!(actual.columns(), expected.columns(), "seed {seed}");
    }
}

#[test]
fn selection_from_encoded_chunks_equals_the_filtered_table() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let row_count = choose_row_count(&mut rng, seed);
        let (columns, table) = generate_table(&mut rng, row_count, (seed % 3) as u8);
        let layout = Layout::new(columns, &[]).unwrap();
        let mut row_group = encode_batch(&layout, &table);
        check_selection(&layout, &row_group, &table, &mut rng, seed);
        verify_stored_row_group(&layout, &mut row_group).unwrap();
        check_selection(&layout, &row_group, &table, &mut rng, seed);
    }
}

#[test]
fn selection_from_chunks_of_the_parquet_crate_equals_the_filtered_table() {
    let mut checked_count = 0;
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let row_count = rng.choice([9, 700, 2500]).unwrap();
        let (columns, table) = generate_table(&mut rng, row_count, (seed % 3) as u8);
        let layout = Layout::new(columns, &[]).unwrap();
        let properties = generate_writer_properties(&mut rng);
        let row_group = encode_with_parquet_crate(&layout, &table, properties);
        // A version 2 writer also uses DELTA_BYTE_ARRAY, which the decoder does not support.
        if row_group.estimate_decoded_size().is_ok() {
            check_selection(&layout, &row_group, &table, &mut rng, seed);
            checked_count += 1;
        }
    }
    assert!(
        checked_count > 120,
        "only {checked_count} tables were checked"
    );
}

#[test]
fn dictionary_has_each_selected_value_once_and_no_other() {
    let layout = create_single_column_layout("STRING");
    let values: Vec<Value> = (0..3000)
        .map(|row| format!("category {}", row % 50).into())
        .collect();
    let table = build_single_column_batch(&layout, &values);
    // This writer falls back to PLAIN pages, which repeat the values of its dictionary.
    let properties = WriterProperties::builder()
        .set_dictionary_page_size_limit(200)
        .set_write_batch_size(100)
        .build();
    let selection = BooleanBuffer::collect_bool(values.len(), |row| row % 25 == 3);
    for row_group in [
        encode_batch(&layout, &table),
        encode_with_parquet_crate(&layout, &table, properties),
    ] {
        let selected = select_rows(&layout, &row_group, &selection).unwrap();
        let decoded = decode_row_group(&layout, &selected).unwrap();
        let entries = decoded.column(0).as_any_dictionary().values();
        assert_eq!(entries.len(), 2);
        let actual: HashSet<_> = entries.as_string::<i32>().iter().flatten().collect();
        assert_eq!(actual, HashSet::from(["category 3", "category 28"]));
    }
}

#[test]
fn repeated_long_value_stays_in_a_dictionary() {
    const VALUE_BYTES: usize = 5 * MIB;
    let layout = create_single_column_layout("BINARY");
    let mut value = vec![0; VALUE_BYTES];
    Rng::with_seed(1).fill(&mut value);
    let array: ArrayRef = Arc::new(BinaryArray::from_iter_values([&value; 4]));
    let table = RecordBatch::try_new(layout.arrow_schema().clone(), vec![array]).unwrap();
    let properties = WriterProperties::builder()
        .set_dictionary_page_size_limit(2 * VALUE_BYTES)
        .build();
    let row_group = encode_with_parquet_crate(&layout, &table, properties);
    let selection = BooleanBuffer::from(vec![true, true, false, true]);
    let selected = select_rows(&layout, &row_group, &selection).unwrap();
    assert!(selected.estimate_decoded_size().unwrap() < 2 * VALUE_BYTES);
}

#[test]
fn rows_are_selected_from_a_row_group_without_chunks() {
    let layout = Layout::new(
        vec![Column::new("day", "INT".parse().unwrap())],
        &["day".into()],
    )
    .unwrap();
    let row_group = RowGroup {
        row_count: 3,
        partition_values: vec![Some("7".into())],
        chunks: Vec::new(),
    };
    let selection = BooleanBuffer::from(vec![true, false, true]);
    let selected = select_rows(&layout, &row_group, &selection).unwrap();
    assert_eq!(decode_row_group(&layout, &selected).unwrap().num_rows(), 2);
}

#[test]
fn page_without_a_selected_row_is_not_decoded() {
    let layout = create_single_column_layout("STRING");
    let values: Vec<Value> = (0..1000).map(|row| format!("{row:04}").into()).collect();
    let table = build_single_column_batch(&layout, &values);
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_write_batch_size(100)
        .set_data_page_row_count_limit(100)
        .build();
    let mut row_group = encode_with_parquet_crate(&layout, &table, properties);
    // Overwrites the length of the last value.
    let mut data = row_group.chunks[0].data.to_vec();
    let length_offset = data.len() - 8;
    data[length_offset] = 0xff;
    row_group.chunks[0].data = data.into();

    let select_row = |selected_row| {
        let selection = BooleanBuffer::collect_bool(values.len(), |row| row == selected_row);
        decode_columns(&layout, &row_group, &[0], Some(&selection))
    };
    assert_eq!(
        select_row(899).unwrap().columns(),
        table.slice(899, 1).columns()
    );
    assert_eq!(select_row(900).unwrap_err().kind(), ErrorKind::BadData);
}

#[test]
fn columns_are_decoded_in_the_requested_order_with_partition_columns() {
    let columns = ["a", "day", "b", "hour"].map(|name| Column::new(name, "INT".parse().unwrap()));
    let layout = Layout::new(columns.to_vec(), &["day".into(), "hour".into()]).unwrap();
    let column_layout = create_single_column_layout("INT");
    let build_array = |values: &[i64]| {
        let values: Vec<_> = values.iter().copied().map(Value::Int).collect();
        build_single_column_batch(&column_layout, &values)
            .column(0)
            .clone()
    };
    let stored_arrays = [
        ("a", build_array(&[1, 2, 3])),
        ("b", build_array(&[4, 5, 6])),
    ];
    let batches = [RecordBatch::try_from_iter(stored_arrays).unwrap()];
    let partition_values = vec![Some("7".into()), Some("8".into())];
    let row_group = encode_row_group(&layout, &batches, partition_values).unwrap();
    let selection = BooleanBuffer::from(vec![true, false, true]);

    let decoded = decode_columns(&layout, &row_group, &[3, 2, 1, 0], Some(&selection)).unwrap();
    let expected = [[8, 8], [4, 6], [7, 7], [1, 3]].map(|values| build_array(&values));
    assert_eq!(decoded.columns(), expected);
    assert_eq!(decoded.schema().field(0).name(), "hour");

    let empty_projection = decode_columns(&layout, &row_group, &[], Some(&selection)).unwrap();
    assert_eq!(empty_projection.num_rows(), 2);
    let selected = select_rows(&layout, &row_group, &selection).unwrap();
    assert_eq!(selected.partition_values, row_group.partition_values);
}

#[test]
fn stored_value_outside_the_limits_of_its_type_is_selected() {
    let selection = BooleanBuffer::from(vec![false, true]);
    for (encoded_type, texts, column_type) in [
        ("STRING", ["ab", "abc"], "VARCHAR(2)"),
        ("INT", ["1", "99999999"], "DATE"),
    ] {
        let row_group = encode_texts(encoded_type, texts);
        let select_as = |type_name| {
            let layout = create_single_column_layout(type_name);
            let mut selected = select_rows(&layout, &row_group, &selection).unwrap();
            let chunk = selected.chunks.remove(0);
            (chunk.data, chunk.statistics)
        };
        assert_eq!(select_as(column_type), select_as(encoded_type));
    }
}

#[test]
fn row_count_that_differs_from_the_chunks_or_the_selection_is_rejected() {
    for (type_name, texts) in [("INT", ["1", "2"]), ("ARRAY<INT>", ["[1,2]", "[3]"])] {
        let layout = create_single_column_layout(type_name);
        let row_group = encode_texts(type_name, texts);
        for row_count in [1, 3] {
            for selection in [
                BooleanBuffer::new_set(row_count),
                BooleanBuffer::new_unset(row_count),
            ] {
                let error = select_rows(&layout, &row_group, &selection).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Internal, "{error}");
                let mislabeled = RowGroup {
                    row_count,
                    ..row_group.clone()
                };
                let error = select_rows(&layout, &mislabeled, &selection).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::BadData, "{error}");
                assert!(error.message().starts_with("column c"), "{error}");
            }
        }
    }
}

#[test]
fn selection_from_a_corrupted_chunk_fails_or_succeeds_without_panic() {
    let mut rejected_count = 0;
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let (columns, table) = generate_table(&mut rng, 40, 2);
        let column_indexes: Vec<_> = (0..columns.len()).collect();
        let layout = Layout::new(columns, &[]).unwrap();
        let row_group = encode_batch(&layout, &table);
        for _ in 0..30 {
            let corrupted = corrupt_chunk(&mut rng, &row_group);
            let selection = generate_selection(&mut rng, 40);
            match decode_columns(&layout, &corrupted, &column_indexes, Some(&selection)) {
                Ok(decoded) => assert_eq!(decoded.num_rows(), selection.count_set_bits()),
                Err(_) => rejected_count += 1,
            }
            if let Err(error) = select_rows(&layout, &corrupted, &selection) {
                assert_ne!(error.kind(), ErrorKind::Internal, "seed {seed}: {error}");
            }
        }
    }
    assert!(
        rejected_count > 1000,
        "only {rejected_count} chunks were rejected"
    );
}

#[test]
fn refined_selection_has_the_rows_that_the_mask_retains() {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let row_count = rng.choice([1, 63, 64, 65, 128, 1000]).unwrap();
        let selection = generate_selection(&mut rng, row_count);
        let selected_count = selection.count_set_bits();
        let mask = generate_selection(&mut rng, selected_count + 1).slice(0, selected_count);
        let expected: Vec<_> = selection
            .set_indices()
            .zip(&mask)
            .filter_map(|(row, is_retained)| is_retained.then_some(row))
            .collect();
        let refined = refine_selection(&selection, &mask);
        assert_eq!(refined.len(), row_count);
        assert_eq!(
            refined.set_indices().collect::<Vec<_>>(),
            expected,
            "seed {seed}"
        );
    }
}
