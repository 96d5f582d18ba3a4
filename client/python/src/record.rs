//! Converts Python records to SDK values. The SDK then checks that each column holds its value
//! exactly.

use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple,
};
use tunnel_client::{Column, Type, Value};
use tunnel_types::{error, format_name, quote_text};

use crate::errors::to_py_err;

/// The error is a reason that follows a subject, such as "is not a tuple".
type ConversionResult<T> = Result<T, String>;

/// Converts a tuple, list or dict to one value for each column.
pub(crate) fn convert_record(
    record: &Bound<PyAny>,
    columns: &[Column],
) -> PyResult<Vec<Value<'static>>> {
    let fields = extract_fields(record, columns.iter().map(|column| &column.name))
        .map_err(|reason| to_py_err(error!(BadData, "the record {reason}")))?;
    let convert_field = |(field, column): (&Bound<PyAny>, &Column)| {
        convert_value(field, &column.data_type).map_err(|reason| {
            let name = &column.name;
            to_py_err(error!(
                BadData,
                "column {}: the value {reason}",
                format_name(name)
            ))
        })
    };
    fields.iter().zip(columns).map(convert_field).collect()
}

/// Returns the items of a tuple or a list.
fn extract_items<'py>(object: &Bound<'py, PyAny>) -> Option<Vec<Bound<'py, PyAny>>> {
    if let Ok(tuple) = object.cast::<PyTuple>() {
        Some(tuple.iter().collect())
    } else if let Ok(list) = object.cast::<PyList>() {
        Some(list.iter().collect())
    } else {
        None
    }
}

/// Returns one item for each name: from a sequence by position, or from a dict by key, with `None`
/// for a missing key.
fn extract_fields<'a, 'py>(
    object: &Bound<'py, PyAny>,
    names: impl Iterator<Item = &'a String> + Clone,
) -> ConversionResult<Vec<Bound<'py, PyAny>>> {
    let field_count = names.clone().count();
    let Ok(dictionary) = object.cast::<PyDict>() else {
        let items = extract_items(object).ok_or("is not a tuple, a list or a dict")?;
        if items.len() != field_count {
            let item_count = items.len();
            return Err(format!("has {item_count} values, but needs {field_count}"));
        }
        return Ok(items);
    };
    let mut fields = vec![None; field_count];
    for (key, value) in dictionary.iter() {
        let key = key.to_string();
        let index = find_field_index(names.clone(), &key)
            .ok_or_else(|| format!("has the key {}, which names no field", quote_text(&key)))?;
        if fields[index].replace(value).is_some() {
            return Err(format!(
                "has the key {} twice, in different letter case",
                quote_text(&key)
            ));
        }
    }
    let py = object.py();
    let fill_missing = |field: Option<_>| field.unwrap_or_else(|| py.None().into_bound(py));
    Ok(fields.into_iter().map(fill_missing).collect())
}

/// Prefers an exact match to a case-insensitive one.
fn find_field_index<'a>(
    mut names: impl Iterator<Item = &'a String> + Clone,
    key: &str,
) -> Option<usize> {
    let exact_match = names.clone().position(|name| name == key);
    exact_match.or_else(|| {
        let lowercase_key = key.to_lowercase();
        names.position(|name| name.to_lowercase() == lowercase_key)
    })
}

fn convert_value(object: &Bound<PyAny>, data_type: &Type) -> ConversionResult<Value<'static>> {
    if object.is_none() {
        return Ok(Value::Null);
    }
    let describe_mismatch = || {
        let type_name = object.get_type().name();
        let type_name = type_name.map_or(String::new(), |name| name.to_string());
        format!("is a Python {type_name}, which {data_type} cannot hold")
    };
    match data_type {
        Type::Array(item_type) => {
            let items = extract_items(object).ok_or_else(describe_mismatch)?;
            let values = items.iter().map(|item| convert_value(item, item_type));
            values.collect::<Result<_, _>>().map(Value::List)
        }
        Type::Map(key_type, value_type) => {
            let entries = match object.cast::<PyDict>() {
                Ok(dictionary) => dictionary.items().iter().collect(),
                Err(_) => extract_items(object).ok_or_else(describe_mismatch)?,
            };
            let convert_entry = |entry| match extract_items(entry).as_deref() {
                Some([key, value]) => Ok((
                    convert_value(key, key_type)?,
                    convert_value(value, value_type)?,
                )),
                _ => Err("has an entry that is not a key and a value".to_owned()),
            };
            let values = entries.iter().map(convert_entry);
            values.collect::<Result<_, _>>().map(Value::Map)
        }
        Type::Struct(members) => {
            let fields = extract_fields(object, members.iter().map(|(name, _)| name))?;
            let values = fields
                .iter()
                .zip(members)
                .map(|(field, (_, member_type))| convert_value(field, member_type));
            values.collect::<Result<_, _>>().map(Value::List)
        }
        _ => convert_scalar(object, data_type)
            .map_err(|cause| format!("cannot be read ({cause})"))?
            .ok_or_else(describe_mismatch),
    }
}

/// Returns `None` if the object's type does not fit `data_type`. Dates, times, decimals and large
/// integers are passed as text, which the SDK parses exactly or rejects.
fn convert_scalar(object: &Bound<PyAny>, data_type: &Type) -> PyResult<Option<Value<'static>>> {
    let to_text = |text: &Bound<PyAny>| Ok(Some(Value::Text(text.extract::<String>()?.into())));
    if object.is_instance_of::<PyString>() {
        return to_text(object);
    }
    if object.is_instance_of::<PyBool>() {
        return Ok(Some(Value::Bool(object.extract()?)));
    }
    if object.is_instance_of::<PyFloat>() {
        return Ok(Some(Value::Float(object.extract()?)));
    }
    if object.is_instance_of::<PyInt>() || object.hasattr("__index__")? {
        return match object.extract() {
            // The SDK would interpret it as days or microseconds, which may not be intended.
            _ if !data_type.is_numeric() => Ok(None),
            Ok(number) => Ok(Some(Value::Int(number))),
            Err(_) if matches!(data_type, Type::Float | Type::Double) => Ok(None),
            Err(_) => to_text(object.str()?.as_any()),
        };
    }
    if let Ok(bytes) = object.cast::<PyBytes>() {
        return Ok(Some(Value::Binary(bytes.as_bytes().to_vec().into())));
    }
    if let Ok(bytes) = object.cast::<PyByteArray>() {
        return Ok(Some(Value::Binary(bytes.to_vec().into())));
    }
    match data_type {
        Type::Date | Type::Timestamp(_) if object.hasattr("isoformat")? => {
            to_text(&object.call_method0("isoformat")?)
        }
        // The next two arms accept NumPy scalars.
        Type::Boolean => Ok(object.extract().ok().map(Value::Bool)),
        Type::Float | Type::Double if object.get_type().name()? == "float32" => {
            Ok(Some(Value::Float(object.extract()?)))
        }
        Type::Float | Type::Double => Ok(None),
        _ if data_type.is_numeric() && object.get_type().name()? == "Decimal" => {
            to_text(&object.call_method1("__format__", ("f",))?)
        }
        _ => Ok(None),
    }
}
