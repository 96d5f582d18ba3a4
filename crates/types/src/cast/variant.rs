//! Converts Parquet VARIANT arrays to JSON text, and merges the parts of shredded values.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, Field};

use super::error::CastError;
use super::field_type::infer_column_type;
use super::layout::convert_to_plain_layout;
use super::variant_binary::write_variant;
use crate::text::{TextFormat, json};
use crate::{Type, Value, arrays, bail};

type Result<T> = std::result::Result<T, CastError>;
/// Casts the values of a field to a type.
type CastField<'a> = &'a mut dyn FnMut(&Field, &ArrayRef, &Type) -> Result<ArrayRef>;

/// A group that holds each value in the binary encoding, in a typed column, or partly in both.
struct VariantGroup {
    encoded_values: Option<ArrayRef>,
    typed_values: Option<(ArrayRef, Shredding)>,
}

/// What the typed column of a [`VariantGroup`] holds.
enum Shredding {
    Scalar(Type),
    Object(Vec<(String, VariantGroup)>),
    Array(Box<VariantGroup>),
}

/// Formats each value of a VARIANT's struct array as JSON.
pub(super) fn format_variants(array: &ArrayRef, cast_field: CastField) -> Result<ArrayRef> {
    let group = VariantGroup::from_array(array, cast_field)?;
    let Some(metadata) = get_binary_child(array, "metadata")? else {
        bail!(BadData, "a VARIANT has no metadata field");
    };
    let metadata = metadata.as_binary::<i32>();
    let mut offsets = vec![0];
    let mut data = Vec::new();
    for row in 0..array.len() {
        if array.is_valid(row)
            && group
                .write_row(&mut data, metadata.value(row), row)
                .is_none()
        {
            let reason = "is not a valid VARIANT, or is too large or too deeply nested";
            return Err(CastError::from_text(row, None, reason));
        }
        offsets.push(data.len() as i32);
    }
    let nulls = array.nulls().cloned();
    Ok(arrays::from_bytes(&Type::STRING, offsets, data, nulls)?)
}

fn make_plain(array: &ArrayRef) -> Result<ArrayRef> {
    match convert_to_plain_layout(array)? {
        Some(plain_array) => make_plain(&plain_array),
        None => Ok(array.clone()),
    }
}

/// `group` must be a struct array.
fn get_binary_child(group: &ArrayRef, name: &str) -> Result<Option<ArrayRef>> {
    let child = group.as_struct().column_by_name(name);
    let child = child.map(make_plain).transpose()?;
    if child
        .as_ref()
        .is_some_and(|child| *child.data_type() != DataType::Binary)
    {
        bail!(BadData, "the {name} field of a VARIANT is not binary");
    }
    Ok(child)
}

impl VariantGroup {
    fn from_array(array: &ArrayRef, cast_field: CastField) -> Result<Self> {
        let Some(group) = array.as_struct_opt() else {
            bail!(BadData, "a part of a VARIANT is not a group");
        };
        let typed_values = match group.fields().find("typed_value") {
            Some((index, field)) => {
                Some(read_typed_values(field, group.column(index), cast_field)?)
            }
            None => None,
        };
        Ok(Self {
            encoded_values: get_binary_child(array, "value")?,
            typed_values,
        })
    }

    fn get_encoded_value(&self, row: usize) -> Option<&[u8]> {
        let values = self.encoded_values.as_ref()?.as_binary::<i32>();
        values.is_valid(row).then(|| values.value(row))
    }

    fn get_typed_values(&self, row: usize) -> Option<&(ArrayRef, Shredding)> {
        self.typed_values
            .as_ref()
            .filter(|(array, _)| array.is_valid(row))
    }

    fn write_row(&self, output: &mut Vec<u8>, metadata: &[u8], row: usize) -> Option<()> {
        let encoded_value = self.get_encoded_value(row);
        match self.get_typed_values(row) {
            None => match encoded_value {
                Some(value) => write_variant(output, metadata, value, 0)?,
                None => output.extend(b"null"),
            },
            Some((array, Shredding::Scalar(data_type))) => {
                let value = Value::from_array(array, row, data_type);
                json::write_value(output, &value, data_type, &TextFormat::default());
            }
            Some((array, Shredding::Array(elements))) => {
                let offsets = array.as_list::<i32>().offsets();
                output.push(b'[');
                for element_row in offsets[row]..offsets[row + 1] {
                    if element_row > offsets[row] {
                        output.push(b',');
                    }
                    elements.write_row(output, metadata, element_row as usize)?;
                }
                output.push(b']');
            }
            Some((_, Shredding::Object(members))) => {
                // The encoded value is an object of the members that were not shredded.
                let start = output.len();
                match encoded_value {
                    Some(value) => {
                        write_variant(output, metadata, value, 0)?;
                        output.pop_if(|byte| *byte == b'}')?;
                    }
                    None => output.push(b'{'),
                }
                for (key, member) in members.iter().filter(|(_, member)| member.has_value(row)) {
                    if output.len() > start + 1 {
                        output.push(b',');
                    }
                    json::write_string(output, key);
                    output.push(b':');
                    member.write_row(output, metadata, row)?;
                }
                output.push(b'}');
            }
        }
        Some(())
    }

    /// Returns false for a member that the object at `row` lacks.
    fn has_value(&self, row: usize) -> bool {
        self.get_encoded_value(row).is_some() || self.get_typed_values(row).is_some()
    }
}

fn read_typed_values(
    field: &Field,
    array: &ArrayRef,
    cast_field: CastField,
) -> Result<(ArrayRef, Shredding)> {
    let array = make_plain(array)?;
    let shredding = match array.data_type() {
        DataType::Struct(fields) => {
            let mut members = Vec::new();
            for (field, child) in fields.iter().zip(array.as_struct().columns()) {
                members.push((
                    field.name().clone(),
                    VariantGroup::from_array(child, cast_field)?,
                ));
            }
            Shredding::Object(members)
        }
        DataType::List(_) => {
            let elements = array.as_list::<i32>().values();
            Shredding::Array(VariantGroup::from_array(elements, cast_field)?.into())
        }
        arrow_type => {
            let column_type = infer_column_type(field).ok();
            let data_type = column_type.filter(|_| !arrow_type.is_temporal());
            let data_type = data_type.unwrap_or(Type::STRING);
            // The rows of a nested column are not those of the VARIANT.
            let array = cast_field(field, &array, &data_type).map_err(|error| error.error)?;
            return Ok((array, Shredding::Scalar(data_type)));
        }
    };
    Ok((array, shredding))
}
