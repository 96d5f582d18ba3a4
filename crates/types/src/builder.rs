//! Builds an Arrow array from single values.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray};
use arrow_buffer::NullBufferBuilder;

use crate::{Result, Type, Value, arrays};

/// Builds an array of any column type, one [`Value`] at a time.
pub struct ColumnBuilder {
    data_type: Type,
    nulls: NullBufferBuilder,
    // Only the buffers that `data_type` needs are used.
    bools: Vec<bool>,
    ints: Vec<i64>,
    floats: Vec<f64>,
    decimals: Vec<i128>,
    offsets: Vec<i32>,
    bytes: Vec<u8>,
    children: Vec<ColumnBuilder>,
}

impl ColumnBuilder {
    /// Creates an empty builder.
    pub fn new(data_type: &Type) -> Self {
        Self {
            data_type: data_type.clone(),
            nulls: NullBufferBuilder::new(0),
            bools: Vec::new(),
            ints: Vec::new(),
            floats: Vec::new(),
            decimals: Vec::new(),
            offsets: vec![0],
            bytes: Vec::new(),
            children: data_type.children().into_iter().map(Self::new).collect(),
        }
    }

    /// Appends `value`, which must have been parsed as, or cast to, the builder's type.
    pub fn push(&mut self, value: &Value) {
        self.nulls.append(!matches!(value, Value::Null));
        match (value, &self.data_type) {
            (Value::Null, Type::Boolean) => self.bools.push(false),
            (Value::Null, Type::Float | Type::Double) => self.floats.push(0.0),
            (Value::Null, Type::Decimal { .. }) => self.decimals.push(0),
            (Value::Null, Type::Struct(_)) => {
                for child in &mut self.children {
                    child.push(value);
                }
            }
            (Value::Null, Type::Text(_) | Type::Binary | Type::Array(_) | Type::Map(..)) => {}
            (Value::Null, _) => self.ints.push(0),
            (Value::Bool(boolean), _) => self.bools.push(*boolean),
            (Value::Int(integer), _) => self.ints.push(*integer),
            (Value::Float(float), _) => self.floats.push(*float),
            (Value::Decimal(unscaled, _), _) => self.decimals.push(*unscaled),
            (Value::Text(text), _) => self.bytes.extend_from_slice(text.as_bytes()),
            (Value::Binary(bytes), _) => self.bytes.extend_from_slice(bytes),
            (Value::List(fields), Type::Struct(_)) => {
                for (child, field) in self.children.iter_mut().zip(fields) {
                    child.push(field);
                }
            }
            (Value::List(elements), _) => {
                for element in elements {
                    self.children[0].push(element);
                }
            }
            (Value::Map(entries), _) => {
                for (key, value) in entries {
                    self.children[0].push(key);
                    self.children[1].push(value);
                }
            }
        }
        match self.data_type {
            Type::Text(_) | Type::Binary => self.offsets.push(self.bytes.len() as i32),
            Type::Array(_) | Type::Map(..) => {
                self.offsets.push(self.children[0].nulls.len() as i32)
            }
            _ => {}
        }
    }

    /// Returns the approximate memory size of the values, as 8 bytes per value plus variable-length data.
    pub fn estimate_size_bytes(&self) -> usize {
        let child_bytes: usize = self.children.iter().map(Self::estimate_size_bytes).sum();
        8 * self.nulls.len() + self.bytes.len() + child_bytes
    }

    /// Builds the array.
    ///
    /// # Errors
    ///
    /// Returns `BadData` if a map has a NULL key, or if a value was not of the builder's type.
    pub fn finish(mut self) -> Result<ArrayRef> {
        let data_type = &self.data_type;
        let nulls = self.nulls.finish();
        match data_type {
            Type::Boolean => Ok(Arc::new(BooleanArray::new(self.bools.into(), nulls))),
            Type::TinyInt
            | Type::SmallInt
            | Type::Int
            | Type::BigInt
            | Type::Date
            | Type::Timestamp(_) => arrays::from_ints(data_type, self.ints, nulls),
            Type::Float | Type::Double => arrays::from_floats(data_type, self.floats, nulls),
            Type::Decimal { .. } => arrays::from_native_values(data_type, self.decimals, nulls),
            Type::Text(_) | Type::Binary => {
                arrays::from_bytes(data_type, self.offsets, self.bytes, nulls)
            }
            Type::Array(_) | Type::Map(..) | Type::Struct(_) => {
                let children = self
                    .children
                    .into_iter()
                    .map(Self::finish)
                    .collect::<Result<_>>()?;
                arrays::from_children(data_type, self.offsets, children, nulls)
            }
        }
    }
}
