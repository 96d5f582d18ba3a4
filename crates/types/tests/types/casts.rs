//! Exact casts of Arrow arrays.

use std::sync::Arc;

use arrow_array::types::{Int8Type, Int64Type};
use arrow_array::*;
use tunnel_types::cast::cast_exact;
use tunnel_types::text::{self, TextFormat};
use tunnel_types::{Column, Value};

/// Casts `array`, and returns the text of each value, or the row of the error.
fn cast_and_format(
    array: impl Array + 'static,
    data_type: &str,
) -> Result<Vec<String>, Option<usize>> {
    let column = Column::new("c", data_type.parse().unwrap());
    let array: ArrayRef = Arc::new(array);
    let array =
        cast_exact(&array, &column, false, &TextFormat::default()).map_err(|error| error.row)?;
    assert_eq!(*array.data_type(), column.data_type.to_arrow());
    let format_row = |row| {
        let value = Value::from_array(&array, row, &column.data_type);
        text::format_value(&value, &column.data_type)
    };
    Ok((0..array.len()).map(format_row).collect())
}

#[track_caller]
fn assert_cast(array: impl Array + 'static, data_type: &str, expected: &[&str]) {
    assert_eq!(cast_and_format(array, data_type).unwrap(), expected);
}

#[track_caller]
fn assert_rejected_at(array: impl Array + 'static, data_type: &str, expected_row: usize) {
    assert_eq!(cast_and_format(array, data_type), Err(Some(expected_row)));
}

#[test]
fn representable_values_are_cast() {
    assert_cast(
        UInt64Array::from(vec![u64::MAX]),
        "DECIMAL(20,0)",
        &[&u64::MAX.to_string()],
    );
    assert_cast(Float64Array::from(vec![3.0]), "TINYINT", &["3"]);
    assert_cast(
        StringViewArray::from(vec!["2025-01-31"]),
        "DATE",
        &["2025-01-31"],
    );
    let dictionary = DictionaryArray::<Int8Type>::from_iter(["b", "a", "b"]);
    assert_cast(dictionary, "CHAR(1)", &["b", "a", "b"]);
    let nanos = TimestampNanosecondArray::from(vec![1_000]).with_timezone("Europe/Berlin");
    assert_cast(nanos, "TIMESTAMP", &["1970-01-01 00:00:00.000001Z"]);
    let lists =
        LargeListArray::from_iter_primitive::<Int64Type, _, _>([Some(vec![Some(1), None]), None]);
    assert_cast(lists, "ARRAY<INT>", &["[1,null]", ""]);
}

#[test]
fn lossy_cast_fails_with_the_first_affected_row() {
    assert_rejected_at(UInt64Array::from(vec![1, u64::MAX]), "BIGINT", 1);
    assert_rejected_at(Int64Array::from(vec![1, (1 << 53) + 1]), "DOUBLE", 1);
    assert_rejected_at(Float64Array::from(vec![0.5, 0.1]), "FLOAT", 1);
    assert_rejected_at(Float64Array::from(vec![0.5, 0.125]), "DECIMAL(5,2)", 1);
    assert_rejected_at(Float64Array::from(vec![1.0, f64::NAN]), "INT", 1);
    assert_rejected_at(TimestampNanosecondArray::from(vec![0, 1]), "DATETIME", 1);
    assert_rejected_at(TimestampSecondArray::from(vec![0, 1]), "DATE", 1);
    assert_rejected_at(TimestampSecondArray::from(vec![0, i64::MAX]), "DATETIME", 1);
    assert_rejected_at(BinaryArray::from(vec![&b"a"[..], b"\xff"]), "STRING", 1);
    let lists = ListArray::from_iter_primitive::<Int64Type, _, _>([
        Some(vec![Some(1)]),
        Some(vec![]),
        Some(vec![Some(999)]),
    ]);
    assert_rejected_at(lists, "ARRAY<TINYINT>", 2);
}

#[test]
fn type_without_a_column_type_is_cast_to_its_text() {
    let durations = DurationMillisecondArray::from(vec![90_000, -1500, 0]);
    assert_cast(durations, "STRING", &["PT90S", "-PT1.5S", "PT0S"]);
    assert_cast(
        Time32SecondArray::from(vec![63_900]),
        "STRING",
        &["17:45:00"],
    );
    assert_cast(
        IntervalYearMonthArray::from(vec![-14, 0]),
        "STRING",
        &["P-14M", "PT0S"],
    );
    assert_cast(
        TimestampNanosecondArray::from(vec![-1]).with_timezone("Europe/Berlin"),
        "STRING",
        &["1969-12-31 23:59:59.999999999Z"],
    );
    assert_cast(
        Date32Array::from(vec![i32::MAX, 2_932_897, -719_529]),
        "STRING",
        &["infinity", "+10000-01-01", "-0001-12-31"],
    );
    assert_rejected_at(DurationSecondArray::from(vec![1, 100]), "VARCHAR(4)", 1);
}

#[test]
fn each_value_of_a_union_is_cast_from_its_own_type() {
    let build_union = || {
        let mut builder = builder::UnionBuilder::new_dense();
        builder.append::<Int64Type>("long", 1).unwrap();
        builder.append::<Int8Type>("byte", 2).unwrap();
        builder.append::<Int64Type>("long", 999).unwrap();
        builder.build().unwrap()
    };
    assert_cast(build_union(), "INT", &["1", "2", "999"]);
    assert_rejected_at(build_union(), "TINYINT", 2);
    assert_cast(build_union().slice(0, 2), "TINYINT", &["1", "2"]);
}

#[test]
fn incompatible_type_fails_without_a_row() {
    assert_eq!(
        cast_and_format(BooleanArray::from(vec![true]), "DATE"),
        Err(None)
    );
}
