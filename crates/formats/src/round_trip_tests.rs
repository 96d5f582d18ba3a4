//! What the formatter writes in a dialect, the reader loads unchanged.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow_array::RecordBatch;
use fastrand::Rng;
use tunnel_codec::mapping::Destination;
use tunnel_types::testing::generate_table;
use tunnel_types::{Column, ColumnBuilder, Result, Schema, Type, Value, to_arrow_schema};

use crate::input::{FileSource, ReadContext, Source};
use crate::output::TextFormatter;
use crate::{Dialect, Format, TextOptions};

/// Fragments of text that some dialect treats specially.
const FRAGMENTS: [&str; 26] = [
    "a",
    "n",
    "7",
    "é",
    " ",
    ",",
    ";",
    "\t",
    "\n",
    "\r",
    "\0",
    "\u{1}",
    "\u{2}",
    "\u{feff}",
    "\"",
    "'",
    "\\",
    "\\N",
    "\\.",
    "NULL",
    "=",
    "=\"7\"",
    "-",
    "{",
    ")",
    "1\t2\n3\t",
];

/// Returns a format and options for each dialect, and for the combinations that change escaping.
fn list_variants() -> Vec<(Format, TextOptions)> {
    let build_options = |dialect| TextOptions {
        dialect: Some(dialect),
        // Without an escape, Hive's text cannot hold a line break.
        escape: (dialect == Dialect::Hive).then_some(Some(b'\\')),
        ..TextOptions::default()
    };
    let escaped = TextOptions {
        quote: Some(None),
        escape: Some(Some(b'\\')),
        null_indicators: vec!["\\N".into()],
        ..TextOptions::default()
    };
    let enclosed_mysql = TextOptions {
        field_delimiter: Some(",".into()),
        quote: Some(Some(b'"')),
        ..build_options(Dialect::Mysql)
    };
    let named_variants = Dialect::ALL.map(|dialect| (Format::Csv, build_options(dialect)));
    let other_variants = [
        (Format::Csv, TextOptions::default()),
        (Format::Tsv, TextOptions::default()),
        (Format::Tsv, escaped),
        (Format::Csv, enclosed_mysql),
    ];
    named_variants.into_iter().chain(other_variants).collect()
}

fn format_file(
    format: Format,
    options: &TextOptions,
    columns: &[Column],
    batch: &RecordBatch,
) -> Result<Vec<u8>> {
    let formatter = TextFormatter::new(format, options, columns.into())?;
    let rows = formatter.format_batch(&formatter.prepare_batch(batch)?)?;
    Ok([formatter.header(), &rows].concat())
}

/// Returns the rows of `content`, or the first error or bad record.
fn parse_file(
    content: &[u8],
    format: Format,
    options: &TextOptions,
    columns: &[Column],
) -> Result<Vec<RecordBatch>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    let schema = Schema {
        columns: columns.into(),
        ..Schema::default()
    };
    let destination = Destination::new(&"t".parse().unwrap(), &schema).unwrap();
    let context = Arc::new(ReadContext {
        text_options: options.clone(),
        strict_schema: true,
        ..ReadContext::default()
    });
    let mut outputs = Vec::new();
    FileSource::from_path(file.path(), Some(format))
        .unwrap()
        .split_into_tasks(&destination, &context, &mut |task| {
            outputs.push((task.parse)());
            ControlFlow::Continue(())
        })
        .map_err(|error| error.to_string())?;
    let mut batches = Vec::new();
    for output in outputs {
        let output = output.map_err(|error| error.to_string())?;
        if let Some(record) = output.bad_records.first() {
            return Err(record.reason.clone());
        }
        batches.extend(output.batches);
    }
    Ok(batches)
}

/// Describes each row. Unlike `==`, the `Debug` output treats NaN as equal to itself.
fn describe_rows(columns: &[Column], batches: &[RecordBatch]) -> Vec<String> {
    let describe_row = |batch: &RecordBatch, row| {
        let arrays = batch.columns().iter().zip(columns);
        let values = arrays.map(|(array, column)| Value::from_array(array, row, &column.data_type));
        format!("{:?}", values.collect::<Vec<_>>())
    };
    batches
        .iter()
        .flat_map(|batch| (0..batch.num_rows()).map(move |row| describe_row(batch, row)))
        .collect()
}

fn assert_round_trips(seed: u64, columns: &[Column], batch: &RecordBatch) {
    let expected = describe_rows(columns, std::slice::from_ref(batch));
    for (format, options) in list_variants() {
        let case = format!("seed {seed}, {format:?}, {:?}", options.dialect);
        let content = match format_file(format, &options, columns, batch) {
            Ok(content) => content,
            // Hive has the same text for [] and [""], and for NULL and [NULL].
            Err(error) if error.message().contains("Hive's text is the same") => continue,
            Err(error) => panic!("{case}: {error}"),
        };
        let batches = parse_file(&content, format, &options, columns)
            .unwrap_or_else(|reason| panic!("{case}: {reason}"));
        let actual = describe_rows(columns, &batches);
        assert_eq!(actual.len(), expected.len(), "{case}");
        for (actual_row, expected_row) in actual.iter().zip(&expected) {
            assert_eq!(actual_row, expected_row, "{case}");
        }
    }
}

#[test]
fn random_tables_round_trip_through_every_dialect() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let row_count = rng.usize(1..80);
        let (columns, batch) = generate_table(&mut rng, row_count, 2);
        assert_round_trips(seed, &columns, &batch);
    }
}

#[test]
fn special_text_round_trips_through_every_dialect() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let type_names = ["STRING", "STRING", "STRING", "BINARY", "ARRAY<STRING>"];
        let columns: Vec<_> = (0..rng.u8(1..4))
            .map(|index| {
                let data_type = rng.choice(type_names).unwrap().parse().unwrap();
                Column::new(format!("c{index}"), data_type)
            })
            .collect();
        let generate_array = |column: &Column| {
            let mut builder = ColumnBuilder::new(&column.data_type);
            for _ in 0..40 {
                builder.push(&generate_special_value(&mut rng, &column.data_type));
            }
            builder.finish().unwrap()
        };
        let arrays = columns.iter().map(generate_array).collect();
        let batch = RecordBatch::try_new(to_arrow_schema(&columns), arrays).unwrap();
        assert_round_trips(seed, &columns, &batch);
    }
}

fn generate_special_value(rng: &mut Rng, data_type: &Type) -> Value<'static> {
    let text: String = (0..rng.u8(..4))
        .filter_map(|_| rng.choice(FRAGMENTS))
        .collect();
    match data_type {
        _ if rng.u8(..8) == 0 => Value::Null,
        Type::Binary => text.into_bytes().into(),
        Type::Array(element_type) => {
            Value::List(vec![text.into(), generate_special_value(rng, element_type)])
        }
        _ => text.into(),
    }
}
