//! Single-threaded throughput of the text reader: segmenting, scanning and parsing.

use std::hint::black_box;
use std::ops::ControlFlow;
use std::sync::Arc;

use criterion::{Criterion, Throughput};
use fastrand::Rng;
use tunnel_codec::mapping::Destination;
use tunnel_formats::Format;
use tunnel_formats::input::{FileSource, ParseTask, ReadContext, Source};
use tunnel_types::{Column, Schema};

const ROW_COUNT: usize = 100_000;
const COLUMNS: [(&str, &str); 7] = [
    ("is_paid", "BOOLEAN"),
    ("id", "BIGINT"),
    ("price", "DECIMAL(12,2)"),
    ("ratio", "DOUBLE"),
    ("day", "DATE"),
    ("created", "DATETIME"),
    ("comment", "STRING"),
];
/// The index of the first column whose values are strings in JSON.
const FIRST_STRING_COLUMN: usize = 4;

fn generate_row(rng: &mut Rng) -> [String; COLUMNS.len()] {
    let day = format!("2025-{:02}-{:02}", rng.u8(1..=12), rng.u8(1..=28));
    [
        rng.bool().to_string(),
        rng.u32(..).to_string(),
        format!("{}.{:02}", rng.u16(..), rng.u8(..100)),
        format!("{:.6}", rng.f64()),
        day.clone(),
        format!("{day} {:02}:{:02}:00", rng.u8(..24), rng.u8(..60)),
        (0..rng.u8(5..40)).map(|_| rng.lowercase()).collect(),
    ]
}

fn generate_lines(format_row: impl Fn(&[String]) -> String) -> String {
    let mut rng = Rng::with_seed(0);
    (0..ROW_COUNT)
        .map(|_| format_row(&generate_row(&mut rng)) + "\n")
        .collect()
}

fn generate_delimited(delimiter: &str, quote: &str) -> String {
    let header = COLUMNS.map(|(name, _)| name).join(delimiter);
    let separator = format!("{quote}{delimiter}{quote}");
    let rows = generate_lines(|values| format!("{quote}{}{quote}", values.join(&separator)));
    format!("{header}\n{rows}")
}

fn generate_json_lines() -> String {
    generate_lines(|values| {
        let format_member = |(index, value): (usize, &String)| {
            let (name, _) = COLUMNS[index];
            let quote = if index >= FIRST_STRING_COLUMN {
                "\""
            } else {
                ""
            };
            format!("\"{name}\":{quote}{value}{quote}")
        };
        let members: Vec<_> = values.iter().enumerate().map(format_member).collect();
        format!("{{{}}}", members.join(","))
    })
}

fn build_destination(columns: &[(&str, &str)]) -> Arc<Destination> {
    let build_column = |(name, type_name): &(&str, &str)| {
        Column::new(*name, type_name.parse().expect("the type is valid"))
    };
    let schema = Schema {
        columns: columns.iter().map(build_column).collect(),
        ..Schema::default()
    };
    let target = "bench".parse().expect("the table name is valid");
    Destination::new(&target, &schema).expect("the schema is valid")
}

fn run_task(task: ParseTask) {
    let output = (task.parse)().expect("the segment is valid");
    assert!(output.bad_records.is_empty());
    black_box(output);
}

/// Measures three stages, each of which includes the previous one:
/// - `segment` reads the file and finds the last record boundary of each segment;
/// - `scan` also indexes every field, but parses only one BOOLEAN column;
/// - `parse` parses all columns.
fn benchmark_input(
    criterion: &mut Criterion,
    name: &str,
    format: Format,
    delimiter: &str,
    text: &str,
) {
    let file = tempfile::NamedTempFile::new().expect("a temporary file can be created");
    std::fs::write(file.path(), text).expect("the temporary file is writable");
    let source =
        FileSource::from_path(file.path(), Some(format)).expect("the temporary file exists");
    let mut context = ReadContext::default();
    context.text_options.field_delimiter = Some(delimiter.into());
    let context = Arc::new(context);

    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Bytes(text.len() as u64));
    let stages = [
        ("segment", &COLUMNS[..], drop as fn(ParseTask)),
        ("scan", &COLUMNS[..1], run_task),
        ("parse", &COLUMNS[..], run_task),
    ];
    for (stage_name, columns, handle_task) in stages {
        let destination = build_destination(columns);
        let mut emit_task = |task| {
            handle_task(task);
            ControlFlow::Continue(())
        };
        group.bench_function(stage_name, |bencher| {
            bencher.iter(|| {
                source
                    .split_into_tasks(&destination, &context, &mut emit_task)
                    .expect("the input is valid");
            });
        });
    }
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    // A delimiter of two different bytes is scanned by the state machine, and the others by masks.
    for (name, delimiter, quote) in [
        ("csv", ",", ""),
        ("quoted_csv", ",", "\""),
        ("doubled_delimiter", "||", ""),
        ("multi_byte_delimiter", "|~", ""),
    ] {
        benchmark_input(
            &mut criterion,
            name,
            Format::Csv,
            delimiter,
            &generate_delimited(delimiter, quote),
        );
    }
    benchmark_input(
        &mut criterion,
        "json_lines",
        Format::JsonLines,
        ",",
        &generate_json_lines(),
    );
    criterion.final_summary();
}
