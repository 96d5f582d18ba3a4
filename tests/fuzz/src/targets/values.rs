//! Fuzzes the text form of values.
//!
//! An input is one byte that selects the type, two bytes that select the format, and the text.

use std::sync::LazyLock;

use tunnel_types::text::{
    self, BinaryEncoding, DecimalSeparator, EpochUnit, RepeatedHour, TextFormat, TimeZone,
};
use tunnel_types::{ColumnBuilder, Type, Value};

/// Each type, with seed texts for it.
const TYPE_SEEDS: [(&str, &[&str]); 19] = [
    ("BOOLEAN", &["true", " No "]),
    ("TINYINT", &["-128", "1.0"]),
    ("INT", &["1,234,567", "12e3"]),
    ("BIGINT", &["-9223372036854775808", "+1 000"]),
    ("FLOAT", &["3.4028235e38", "0.1", "-inf"]),
    (
        "DOUBLE",
        &["1.7976931348623157E308", "1.234,5", "NaN", "5e-324"],
    ),
    ("DECIMAL(1,0)", &["9"]),
    (
        "DECIMAL(18,9)",
        &["-123456789.123456789", ".5e-3", "($1,234.50)"],
    ),
    ("DECIMAL(38,0)", &["99999999999999999999999999999999999999"]),
    (
        "DECIMAL(38,38)",
        &["0.00000000000000000000000000000000000001"],
    ),
    ("VARCHAR(3)", &["北京x"]),
    ("BINARY", &["00ff", "\\xAB", "AP8="]),
    (
        "DATE",
        &["0001-01-01", "Jan 31, 2025", "31.01.2025", "2025年1月31日"],
    ),
    (
        "DATETIME",
        &[
            "9999-12-31 23:59:59.999999",
            "20250131T174500",
            "1738345500.25",
        ],
    ),
    (
        "TIMESTAMP",
        &[
            "2025-10-26 02:30:00",
            "13/01/1890 5:45 PM GMT+8",
            "9999-12-31T23:59:59Z",
        ],
    ),
    (
        "ARRAY<DOUBLE>",
        &["[1.5,null,\"NaN\",1e300]", "[NaN,-Infinity]"],
    ),
    (
        "ARRAY<ARRAY<STRING>>",
        &["[[\"a\\n\\ud83d\\ude00\"],[],null,[1,{}]]"],
    ),
    ("MAP<DATE,DECIMAL(9,2)>", &["{\"2025-01-31\":1.25}"]),
    (
        "STRUCT<a:BOOLEAN,b:MAP<FLOAT,BINARY>,c:TIMESTAMP>",
        &["{\"a\":true,\"b\":{\"1.5\":\"00\"},\"c\":\"2025-01-31T17:45:00Z\"}"],
    ),
];

const DECIMAL_SEPARATORS: [DecimalSeparator; 6] = [
    DecimalSeparator::Point,
    DecimalSeparator::Either,
    DecimalSeparator::Undetermined,
    DecimalSeparator::Comma,
    DecimalSeparator::Explicit(b'.'),
    DecimalSeparator::Explicit(b','),
];

const BINARY_ENCODINGS: [Option<BinaryEncoding>; 4] = [
    None,
    Some(BinaryEncoding::Base64),
    Some(BinaryEncoding::PostgresHex),
    Some(BinaryEncoding::Hex),
];

const EPOCH_UNITS: [Option<EpochUnit>; 4] = [
    None,
    Some(EpochUnit::Seconds),
    Some(EpochUnit::Milliseconds),
    Some(EpochUnit::Nanoseconds),
];

static TYPES: LazyLock<[Type; TYPE_SEEDS.len()]> =
    LazyLock::new(|| TYPE_SEEDS.map(|(name, _)| name.parse().unwrap()));

static TIME_ZONES: LazyLock<[Option<TimeZone>; 4]> = LazyLock::new(|| {
    let parse_zone = |name: &str| Some(name.parse().unwrap());
    [
        None,
        parse_zone("Europe/Berlin"),
        parse_zone("-09:30"),
        parse_zone("Pacific/Apia"),
    ]
});

/// Checks that a parsed value is in range, and round-trips through an array and through text.
pub fn check_input(input: &[u8]) {
    let &[type_index, format_bits, option_bits, ref text @ ..] = input else {
        return;
    };
    let data_type = &TYPES[usize::from(type_index) % TYPES.len()];
    let text = String::from_utf8_lossy(text);
    let is_option_set = |bit_index: u8| option_bits >> bit_index & 1 != 0;
    let format = TextFormat {
        decimal_separator: DECIMAL_SEPARATORS
            [usize::from(format_bits >> 3) % DECIMAL_SEPARATORS.len()],
        time_zone: TIME_ZONES[usize::from(format_bits & 3)].clone(),
        exponential: format_bits & 4 != 0,
        binary_encoding: BINARY_ENCODINGS[usize::from(option_bits & 3)],
        epoch_unit: EPOCH_UNITS[usize::from(option_bits >> 2 & 3)],
        repeated_hour: is_option_set(4).then_some(RepeatedHour::Later),
        truncate_to_microseconds: is_option_set(5),
        accounting_numbers: is_option_set(6),
        lossless_numbers: is_option_set(7),
        ..TextFormat::default()
    };
    let Ok(value) = text::parse_value(&text, data_type, &format) else {
        return;
    };
    if let Some(range) = data_type.integer_range() {
        assert!(range.contains(&value.as_integer().unwrap()), "{value:?}");
    }
    if format.decimal_separator == DecimalSeparator::Point {
        compare_with_standard_library(&text, data_type, &value);
    }
    check_array_round_trip(&value, data_type);
    check_text_round_trip(&value, data_type, format);
}

fn compare_with_standard_library(text: &str, data_type: &Type, actual: &Value) {
    let expected = match data_type {
        Type::TinyInt | Type::Int | Type::BigInt => text.parse().ok().map(Value::Int),
        Type::Float => text.parse::<f32>().ok().map(Value::from),
        Type::Double => text.parse().ok().map(Value::Float),
        _ => None,
    };
    if let Some(expected) = expected {
        assert_identical(actual, &expected);
    }
}

fn check_array_round_trip(value: &Value, data_type: &Type) {
    let mut builder = ColumnBuilder::new(data_type);
    builder.push(value);
    let array = builder.finish().unwrap();
    assert_identical(&Value::from_array(&array, 0, data_type), value);
}

fn check_text_round_trip(value: &Value, data_type: &Type, input_format: TextFormat) {
    // An inferred separator is never used for output.
    let format = match input_format.decimal_separator {
        DecimalSeparator::Either | DecimalSeparator::Undetermined | DecimalSeparator::Comma => {
            TextFormat::default()
        }
        DecimalSeparator::Point | DecimalSeparator::Explicit(_) => input_format,
    };
    let mut output = Vec::new();
    text::write_value(&mut output, value, data_type, &format);
    let text = String::from_utf8(output).unwrap();
    if *value != Value::Null {
        let actual = text::parse_value(&text, data_type, &format)
            .unwrap_or_else(|reason| panic!("{text} {reason}"));
        assert_identical(&actual, value);
    }
}

/// Unlike `==`, this makes NaN equal to itself, and distinguishes -0 from 0.
fn assert_identical(actual: &Value, expected: &Value) {
    assert_eq!(format!("{actual:?}"), format!("{expected:?}"));
}

/// Returns the seed corpus.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (type_index, (_, texts)) in (0..).zip(TYPE_SEEDS) {
        for option_bits in [0, 0b1111_0101] {
            let prefix = [type_index, 1, option_bits];
            seeds.extend(texts.iter().map(|text| [&prefix, text.as_bytes()].concat()));
        }
    }
    seeds
}
