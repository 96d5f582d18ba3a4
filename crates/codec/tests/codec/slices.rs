//! Checks that the slices of another writer's chunks have the same rows as the chunks.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use bytes::Bytes;
use fastrand::Rng;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::WriterProperties;
use tunnel_codec::{ChunkSlicer, Layout, RowGroup, RowGroupPart, verify_stored_row_group};
use tunnel_types::testing::generate_table;
use tunnel_types::{ErrorKind, Result};

use crate::chunks::{
    build_file, choose_row_count, create_single_column_layout, encode_with_parquet_crate,
    generate_writer_properties,
};

fn create_slicers(layout: &Layout, row_group: &RowGroup) -> Vec<ChunkSlicer<Bytes>> {
    let chunks = row_group.chunks.iter().zip(layout.leaves());
    chunks
        .map(|(chunk, leaf_type)| {
            let range = 0..chunk.data.len() as u64;
            ChunkSlicer::new(chunk.data.clone(), range, chunk.codec, leaf_type)
        })
        .collect()
}

fn take_slice(slicers: &mut [ChunkSlicer<Bytes>], row_count: usize) -> Result<RowGroup> {
    let chunks = slicers.iter_mut().map(|slicer| slicer.take_rows(row_count));
    Ok(RowGroup {
        row_count,
        partition_values: Vec::new(),
        chunks: chunks.collect::<Result<_>>()?,
    })
}

/// Cuts `row_group` at random rows, and compares what the `parquet` crate reads with `table`.
fn assert_slices_match(
    layout: &Arc<Layout>,
    row_group: &RowGroup,
    table: &RecordBatch,
    rng: &mut Rng,
) {
    let mut slicers = create_slicers(layout, row_group);
    let mut start = 0;
    while start < table.num_rows() {
        // The second choice ends a slice where a page ends.
        let choices = [
            rng.usize(1..=table.num_rows().div_ceil(2)),
            500 - start % 500,
        ];
        let row_count = rng.choice(choices).unwrap().min(table.num_rows() - start);
        let mut slice = take_slice(&mut slicers, row_count).unwrap();
        verify_stored_row_group(layout, &mut slice).unwrap();
        let builder = ParquetRecordBatchReaderBuilder::try_new(build_file(layout, slice)).unwrap();
        let mut reader = builder.with_batch_size(row_count).build().unwrap();
        let actual = reader.next().unwrap().unwrap();
        assert!(actual.columns() == table.slice(start, row_count).columns());
        start += row_count;
    }
    slicers
        .into_iter()
        .try_for_each(ChunkSlicer::finish)
        .unwrap();
}

#[test]
fn missing_and_surplus_rows_are_errors() {
    let (layout, table, row_group) = build_large_page(Compression::UNCOMPRESSED);
    let error = take_slice(
        &mut create_slicers(&layout, &row_group),
        table.num_rows() + 1,
    )
    .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadData);
    let mut slicers = create_slicers(&layout, &row_group);
    take_slice(&mut slicers, table.num_rows() - 1).unwrap();
    assert_eq!(
        slicers.remove(0).finish().unwrap_err().kind(),
        ErrorKind::BadData
    );
}

#[test]
fn slices_of_any_type_have_the_same_rows() {
    for seed in 0..200 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let row_count = choose_row_count(&mut rng, seed).min(6000);
        let (columns, table) = generate_table(&mut rng, row_count, 3);
        let layout = Layout::new(columns, &[]).unwrap();
        let properties = generate_writer_properties(&mut rng)
            .into_builder()
            .set_encoding(Encoding::PLAIN)
            .set_data_page_row_count_limit(rng.choice([500, usize::MAX]).unwrap());
        let row_group = encode_with_parquet_crate(&layout, &table, properties.build());
        assert_slices_match(&layout, &row_group, &table, &mut rng);
    }
}

/// Returns a column of about 3 MB, and its encoding as one page.
fn build_large_page(compression: Compression) -> (Arc<Layout>, RecordBatch, RowGroup) {
    let mut rng = Rng::with_seed(0);
    let generate_text = |row: usize| {
        let word_count = if row == 700 { 40_000 } else { rng.usize(..300) };
        let words = (0..word_count).map(|_| format!("word{} ", rng.u8(..)));
        (!row.is_multiple_of(7)).then(|| words.collect::<String>())
    };
    let texts: ArrayRef = Arc::new(StringArray::from_iter((1..3000).map(generate_text)));
    let layout = create_single_column_layout("STRING");
    let table = RecordBatch::try_new(layout.arrow_schema().clone(), vec![texts]).unwrap();
    let properties = WriterProperties::builder()
        .set_compression(compression)
        .set_dictionary_enabled(false)
        .set_data_page_size_limit(usize::MAX);
    let row_group = encode_with_parquet_crate(&layout, &table, properties.build());
    (layout, table, row_group)
}

#[test]
fn large_page_is_cut_into_smaller_pages() {
    for compression in [Compression::SNAPPY, Compression::ZSTD(Default::default())] {
        let (layout, table, row_group) = build_large_page(compression);
        assert_slices_match(&layout, &row_group, &table, &mut Rng::with_seed(1));

        let has_several_pages = |row_group| {
            let parts = RowGroupPart::split_row_group(&layout, row_group, 1, 1);
            parts.unwrap().is_some()
        };
        let slice = take_slice(&mut create_slicers(&layout, &row_group), table.num_rows()).unwrap();
        assert!(!has_several_pages(&row_group) && has_several_pages(&slice));
        assert!(slice.size_bytes() < row_group.size_bytes() * 21 / 20);
    }
}

#[test]
fn slice_whose_snappy_blocks_are_unaligned_can_be_cut_again() {
    let (layout, table, row_group) = build_large_page(Compression::SNAPPY);
    let mut slicers = create_slicers(&layout, &row_group);
    take_slice(&mut slicers, 100).unwrap();
    let slice = take_slice(&mut slicers, 2000).unwrap();
    let rows = table.slice(100, 2000);
    assert_slices_match(&layout, &slice, &rows, &mut Rng::with_seed(2));
}
