//! A single value of any column type.

use std::borrow::Cow;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::*;

use crate::Type;

/// A single value. The [`Type`] of its column determines how it is interpreted.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum Value<'a> {
    /// NULL.
    Null,
    /// A BOOLEAN.
    Bool(bool),
    /// An integer, a DATE in days since 1970, or a timestamp in microseconds since 1970.
    Int(i64),
    /// A FLOAT or a DOUBLE.
    Float(f64),
    /// The unscaled value and the scale of a DECIMAL.
    Decimal(i128, u8),
    /// Text, or the text form of a value of any type, such as `2025-01-31`.
    Text(Cow<'a, str>),
    /// A byte string.
    Binary(Cow<'a, [u8]>),
    /// The elements of an ARRAY, or the fields of a STRUCT in order.
    List(Vec<Value<'a>>),
    /// The keys and values of a MAP.
    Map(Vec<(Value<'a>, Value<'a>)>),
}

impl<'a> Value<'a> {
    /// Reads the value at `row` of `array`.
    ///
    /// # Panics
    ///
    /// Panics if `row` is out of bounds, or if `array` is neither of `data_type` nor a dictionary
    /// of it with `u32` keys.
    pub fn from_array(array: &'a dyn Array, row: usize, data_type: &Type) -> Self {
        if array.is_null(row) {
            return Self::Null;
        }
        if let Some(dictionary) = array.as_dictionary_opt::<UInt32Type>() {
            let key = dictionary.keys().value(row) as usize;
            return Self::from_array(dictionary.values(), key, data_type);
        }
        let get_child_range = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
        match data_type {
            Type::Boolean => Self::Bool(array.as_boolean().value(row)),
            Type::TinyInt => Self::Int(array.as_primitive::<Int8Type>().value(row).into()),
            Type::SmallInt => Self::Int(array.as_primitive::<Int16Type>().value(row).into()),
            Type::Int => Self::Int(array.as_primitive::<Int32Type>().value(row).into()),
            Type::BigInt => Self::Int(array.as_primitive::<Int64Type>().value(row)),
            Type::Date => Self::Int(array.as_primitive::<Date32Type>().value(row).into()),
            Type::Timestamp(_) => {
                Self::Int(array.as_primitive::<TimestampMicrosecondType>().value(row))
            }
            Type::Float => Self::Float(array.as_primitive::<Float32Type>().value(row).into()),
            Type::Double => Self::Float(array.as_primitive::<Float64Type>().value(row)),
            Type::Decimal { scale, .. } => {
                Self::Decimal(array.as_primitive::<Decimal128Type>().value(row), *scale)
            }
            Type::Text(_) => Self::Text(array.as_string::<i32>().value(row).into()),
            Type::Binary => Self::Binary(array.as_binary::<i32>().value(row).into()),
            Type::Array(element_type) => {
                let list = array.as_list::<i32>();
                let elements = get_child_range(list.offsets())
                    .map(|index| Self::from_array(list.values(), index, element_type));
                Self::List(elements.collect())
            }
            Type::Map(key_type, value_type) => {
                let map = array.as_map();
                let entries = get_child_range(map.offsets()).map(|index| {
                    let key = Self::from_array(map.keys(), index, key_type);
                    let value = Self::from_array(map.values(), index, value_type);
                    (key, value)
                });
                Self::Map(entries.collect())
            }
            Type::Struct(fields) => {
                let children = array.as_struct().columns().iter().zip(fields);
                let values = children
                    .map(|(child, (_, field_type))| Self::from_array(child, row, field_type));
                Self::List(values.collect())
            }
        }
    }

    /// Returns the integer of an `Int`, or the unscaled value of a `Decimal`.
    #[inline]
    pub fn as_integer(&self) -> Option<i128> {
        match *self {
            Self::Int(integer) => Some(integer.into()),
            Self::Decimal(unscaled, _) => Some(unscaled),
            _ => None,
        }
    }

    /// Copies any borrowed text or bytes.
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Bool(boolean) => Value::Bool(boolean),
            Self::Int(integer) => Value::Int(integer),
            Self::Float(float) => Value::Float(float),
            Self::Decimal(unscaled, scale) => Value::Decimal(unscaled, scale),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Binary(bytes) => Value::Binary(bytes.into_owned().into()),
            Self::List(values) => Value::List(values.into_iter().map(Self::into_owned).collect()),
            Self::Map(entries) => Value::Map(
                entries
                    .into_iter()
                    .map(|(key, value)| (key.into_owned(), value.into_owned()))
                    .collect(),
            ),
        }
    }
}

macro_rules! impl_from {
    ($($source:ty => $variant:ident,)*) => {$(
        impl<'a> From<$source> for Value<'a> {
            #[inline]
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

impl_from! {
    bool => Bool,
    i32 => Int,
    u32 => Int,
    i64 => Int,
    f32 => Float,
    f64 => Float,
    &'a str => Text,
    String => Text,
    &'a [u8] => Binary,
    Vec<u8> => Binary,
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}
