//! Compares the tiled formatter with the slow path, which formats one value at a time.

use arrow_array::{ArrayRef, RecordBatch};
use fastrand::Rng;
use tunnel_codec::{Layout, decode_row_group_with_dictionaries, encode_row_group};
use tunnel_types::testing::generate_table;
use tunnel_types::{Column, arrays};

use super::column::format_column;
use super::formatter::TextFormatter;
use super::quoting::QuotingRules;
use crate::format::Format;
use crate::text_options::TextOptions;

/// Returns each row's line, from the slow path.
fn format_expected_lines(
    rules: &QuotingRules,
    columns: &[Column],
    batch: &RecordBatch,
) -> Vec<String> {
    let formatted_arrays: Vec<_> = columns
        .iter()
        .zip(batch.columns())
        .map(|(column, array)| format_column(rules, array, column, &[]).unwrap())
        .collect();
    let format_field = |column: &Column, array: &ArrayRef, row: usize| {
        let (offsets, data) = arrays::get_offsets_and_bytes(array).unwrap();
        let field =
            str::from_utf8(&data[offsets[row] as usize..offsets[row + 1] as usize]).unwrap();
        if rules.is_json {
            format!("{}:{field}", serde_json::Value::from(&*column.name))
        } else {
            field.into()
        }
    };
    let format_line = |row| {
        let fields: Vec<_> = columns
            .iter()
            .zip(&formatted_arrays)
            .map(|(column, array)| format_field(column, array, row))
            .collect();
        if rules.is_json {
            format!("{{{}}}\n", fields.join(","))
        } else {
            format!("{}\n", fields.join(","))
        }
    };
    (0..batch.num_rows()).map(format_line).collect()
}

#[test]
fn tiled_output_matches_the_slow_path_for_random_tables() {
    let options = TextOptions {
        header: Some(false),
        ..TextOptions::default()
    };
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let row_count = rng.usize(2..400);
        let format = [Format::Csv, Format::JsonLines][seed as usize % 2];
        let (columns, batch) = generate_table(&mut rng, row_count, 2);
        let rules = QuotingRules::new(format, &options, columns.len());
        let expected_lines = format_expected_lines(&rules, &columns, &batch);

        // The round trip through a row group produces dictionaries, as a download does.
        let layout = Layout::new(columns.clone(), &[]).unwrap();
        let row_group = encode_row_group(&layout, &[batch], Vec::new()).unwrap();
        let decoded_batch = decode_row_group_with_dictionaries(&layout, &row_group).unwrap();
        let formatter = TextFormatter::new(format, &options, columns).unwrap();
        let prepared_batch = formatter.prepare_batch(&decoded_batch).unwrap();
        let text = formatter
            .format_batch(&prepared_batch.slice(1, row_count - 1))
            .unwrap();
        assert_eq!(
            String::from_utf8(text).unwrap(),
            expected_lines[1..].concat(),
            "seed {seed}"
        );
    }
}
