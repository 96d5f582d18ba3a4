//! Generates random types, values and tables for tests and fuzz targets.

use arrow_array::{ArrayRef, RecordBatch};
use fastrand::Rng;

use crate::{Column, ColumnBuilder, Type, Value, to_arrow_schema};

const SCALAR_TYPES: [&str; 18] = [
    "BOOLEAN",
    "TINYINT",
    "SMALLINT",
    "INT",
    "BIGINT",
    "FLOAT",
    "DOUBLE",
    "DECIMAL(1,0)",
    "DECIMAL(9,2)",
    "DECIMAL(18,9)",
    "DECIMAL(25,5)",
    "DECIMAL(38,38)",
    "STRING",
    "VARCHAR(60)",
    "BINARY",
    "DATE",
    "DATETIME",
    "TIMESTAMP",
];

const EDGE_CASE_FLOATS: [f64; 9] = [
    0.0,
    -0.0,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
    f64::MAX,
    5e-324,
    1e7,
    0.1 + 0.2,
];

const TEXT_ALPHABET: [char; 11] = [
    'a',
    'b',
    ' ',
    ',',
    '"',
    '\n',
    '\\',
    '\0',
    'é',
    '北',
    char::MAX,
];

fn choose_element<T: Copy>(rng: &mut Rng, elements: &[T]) -> T {
    elements[rng.usize(..elements.len())]
}

/// Generates a valid column type that is nested at most `max_depth` deep.
pub fn generate_type(rng: &mut Rng, max_depth: u8) -> Type {
    let generate_child = |rng: &mut Rng| generate_type(rng, max_depth - 1);
    match rng.u8(..if max_depth == 0 { 1 } else { 7 }) {
        4 => Type::Array(generate_child(rng).into()),
        5 => Type::Map(generate_type(rng, 0).into(), generate_child(rng).into()),
        6 => Type::Struct(
            (0..rng.u8(1..4))
                .map(|index| (format!("f{index}"), generate_child(rng)))
                .collect(),
        ),
        _ => choose_element(rng, &SCALAR_TYPES)
            .parse()
            .expect("every scalar type name is valid"),
    }
}

/// Generates a non-NULL value, in which `null_percent` percent of the nested values are NULL.
pub fn generate_value(rng: &mut Rng, data_type: &Type, null_percent: u8) -> Value<'static> {
    if let Some(range) = data_type.integer_range() {
        let integer = match rng.u8(..10) {
            0 => *range.start(),
            1 => *range.end(),
            2..6 => rng.i128(range),
            _ => rng.i128(range) >> rng.u8(..64),
        };
        return match data_type {
            Type::Decimal { scale, .. } => Value::Decimal(integer, *scale),
            _ => Value::Int(integer as i64),
        };
    }
    let generate_child = |rng: &mut Rng, child_type: &Type| {
        if rng.u8(..100) < null_percent {
            Value::Null
        } else {
            generate_value(rng, child_type, null_percent)
        }
    };
    match data_type {
        Type::Boolean => rng.bool().into(),
        Type::Float => (generate_float(rng) as f32).into(),
        Type::Double => generate_float(rng).into(),
        Type::Binary => Value::Binary((0..rng.u8(..20)).map(|_| rng.u8(..)).collect()),
        Type::Array(element_type) => {
            let elements = (0..rng.u8(..4)).map(|_| generate_child(rng, element_type));
            Value::List(elements.collect())
        }
        Type::Map(key_type, value_type) => {
            let mut entries: Vec<_> = (0..rng.u8(..3))
                .map(|_| {
                    let key = generate_value(rng, key_type, null_percent);
                    (key, generate_child(rng, value_type))
                })
                .collect();
            // Unlike `==`, the `Debug` output treats two NaN keys as duplicates.
            entries.dedup_by_key(|(key, _)| format!("{key:?}"));
            Value::Map(entries)
        }
        Type::Struct(fields) => {
            let values = fields
                .iter()
                .map(|(_, field_type)| generate_child(rng, field_type));
            Value::List(values.collect())
        }
        _ => {
            let chars = (0..rng.u8(..50)).map(|_| choose_element(rng, &TEXT_ALPHABET));
            Value::Text(chars.collect())
        }
    }
}

fn generate_float(rng: &mut Rng) -> f64 {
    match rng.u8(..8) {
        0 => choose_element(rng, &EDGE_CASE_FLOATS),
        1 => Some(f64::from_bits(rng.u64(..)))
            .filter(|float| !float.is_nan())
            .unwrap_or(1.0),
        _ => (rng.i64(..) >> rng.u8(10..64)) as f64 / 10_f64.powi(rng.i32(0..10)),
    }
}

/// Generates 1 to 4 columns and a batch of `row_count` rows.
///
/// The columns vary in NULL density, cardinality and run length, to exercise every Parquet encoding.
pub fn generate_table(
    rng: &mut Rng,
    row_count: usize,
    max_depth: u8,
) -> (Vec<Column>, RecordBatch) {
    let columns: Vec<_> = (0..rng.u8(1..5))
        .map(|index| Column {
            nullable: rng.u8(..4) > 0,
            ..Column::new(format!("c{index}"), generate_type(rng, max_depth))
        })
        .collect();
    let arrays = columns
        .iter()
        .map(|column| generate_array(rng, column, row_count))
        .collect();
    let batch = RecordBatch::try_new(to_arrow_schema(&columns), arrays)
        .expect("the arrays match their columns");
    (columns, batch)
}

fn generate_array(rng: &mut Rng, column: &Column, row_count: usize) -> ArrayRef {
    let null_percent = choose_element(rng, &[0, 0, 2, 50, 99, 100]);
    let cardinality = choose_element(rng, &[1, 3, 300, u64::MAX]);
    let run_length = choose_element(rng, &[1, 1, 100]);
    let base_seed = rng.u64(..);
    let mut builder = ColumnBuilder::new(&column.data_type);
    let mut value = Value::Null;
    for row in 0..row_count {
        if row % run_length == 0 {
            value = if column.nullable && rng.u8(..100) < null_percent {
                Value::Null
            } else {
                let mut value_rng = Rng::with_seed(base_seed ^ rng.u64(..cardinality));
                generate_value(&mut value_rng, &column.data_type, null_percent.min(50))
            };
        }
        builder.push(&value);
    }
    builder.finish().expect("the values have the column's type")
}
