//! Throughput of the text formatter on one core, in output bytes, by column type and format.

use std::hint::black_box;

use arrow_array::RecordBatch;
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use tunnel_codec::{Layout, decode_row_group_with_dictionaries, encode_row_group};
use tunnel_formats::output::TextFormatter;
use tunnel_formats::{Format, TextOptions};
use tunnel_types::{Column, ColumnBuilder, Result, Value};

const ROW_COUNT: usize = 8192;
const COLUMN_COUNT: usize = 4;

struct Case {
    name: &'static str,
    type_name: &'static str,
    generate_value: fn(&mut Rng) -> Value<'static>,
}

const CASES: [Case; 8] = [
    Case {
        name: "bigint",
        type_name: "BIGINT",
        generate_value: |rng| Value::Int(rng.i64(0..100_000_000)),
    },
    Case {
        name: "double",
        type_name: "DOUBLE",
        generate_value: |rng| (f64::from(rng.i32(0..10_000_000)) / 100.0).into(),
    },
    Case {
        name: "decimal",
        type_name: "DECIMAL(15,2)",
        generate_value: |rng| Value::Decimal(rng.i128(0..10_000_000), 2),
    },
    Case {
        name: "timestamp",
        type_name: "TIMESTAMP",
        generate_value: |rng| Value::Int(rng.i64(1_600_000_000..1_700_000_000) * 1_000_000),
    },
    Case {
        name: "string",
        type_name: "STRING",
        generate_value: |rng| generate_word(rng).into(),
    },
    Case {
        name: "quoted_string",
        type_name: "STRING",
        generate_value: |rng| format!("{}, \"{}\"", generate_word(rng), generate_word(rng)).into(),
    },
    Case {
        name: "dictionary_string",
        type_name: "STRING",
        generate_value: |rng| ["AIR", "RAIL", "SHIP", "TRUCK"][rng.usize(..4)].into(),
    },
    Case {
        name: "array",
        type_name: "ARRAY<INT>",
        generate_value: |rng| {
            Value::List(
                (0..rng.u8(..8))
                    .map(|_| Value::Int(rng.i64(0..1000)))
                    .collect(),
            )
        },
    },
];

fn generate_word(rng: &mut Rng) -> String {
    (0..rng.usize(8..32)).map(|_| rng.alphanumeric()).collect()
}

/// Returns a case's columns, and a batch that is decoded from a row group as in a download.
fn generate_batch(case: &Case) -> Result<(Vec<Column>, RecordBatch)> {
    let mut rng = Rng::with_seed(0);
    let mut columns = Vec::new();
    let mut arrays = Vec::new();
    for index in 0..COLUMN_COUNT {
        let column = Column::new(format!("c{index}"), case.type_name.parse()?);
        let mut builder = ColumnBuilder::new(&column.data_type);
        for _ in 0..ROW_COUNT {
            builder.push(&(case.generate_value)(&mut rng));
        }
        arrays.push(builder.finish()?);
        columns.push(column);
    }
    let layout = Layout::new(columns.clone(), &[])?;
    let batch = RecordBatch::try_new(layout.arrow_schema().clone(), arrays)?;
    let row_group = encode_row_group(&layout, &[batch], Vec::new())?;
    Ok((
        columns,
        decode_row_group_with_dictionaries(&layout, &row_group)?,
    ))
}

fn benchmark_formatter(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("formatter");
    for case in &CASES {
        let (columns, batch) = generate_batch(case).expect("the case's values fit its type");
        for format in [Format::Csv, Format::JsonLines] {
            let formatter = TextFormatter::new(format, &TextOptions::default(), columns.clone())
                .expect("the default options are valid");
            let format_batch = || {
                let prepared_batch = formatter.prepare_batch(black_box(&batch));
                prepared_batch
                    .and_then(|batch| formatter.format_batch(&batch))
                    .expect("the default options can represent every value")
            };
            group.throughput(Throughput::Bytes(format_batch().len() as u64));
            let id = BenchmarkId::new(format.extension(), case.name);
            group.bench_function(id, |bencher| bencher.iter(format_batch));
        }
    }
    group.finish();
}

criterion_group!(benches, benchmark_formatter);
criterion_main!(benches);
