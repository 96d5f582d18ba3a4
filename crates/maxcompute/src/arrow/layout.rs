//! Converts scalar arrays between their stored types and those that a client derives from a schema.

use std::sync::Arc;

use arrow_array::builder::BinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    Decimal128Type, TimestampMicrosecondType, TimestampMillisecondType, TimestampNanosecondType,
};
use arrow_array::{Array, ArrayRef, Int32Array, Int64Array, StringArray, StructArray};
use arrow_schema::{DataType, Field, TimeUnit};
use tunnel_types::cast::CastError;
use tunnel_types::{Result, TextLength, TimestampKind, Type, arrays, bail, error};

use crate::conversion::{CastResult, convert_values, encode_common_leaf};
use crate::format::ClientKind;
use crate::scalar::{
    NANOS_PER_SECOND, decode_datetime, decode_text, decode_timestamp, encode_timestamp_nanos,
};

/// The scale that PyODPS uses for a DECIMAL whose scale is 0.
const PYODPS_DEFAULT_SCALE: u8 = 18;
const PYODPS_SCALE_FACTOR: i128 = 10_i128.pow(PYODPS_DEFAULT_SCALE as u32);

/// How the wire represents a `DECIMAL(p,0)`.
#[derive(Clone, Copy)]
pub(super) enum IntegralDecimals {
    /// With the scale 0.
    Exact,
    /// With PyODPS's default scale.
    Scaled,
    /// In either way. A wrong guess would change each value by a factor of 10^18.
    Unknown,
}

impl IntegralDecimals {
    pub(super) fn for_client(client: ClientKind) -> Self {
        match client {
            ClientKind::PyOdps => Self::Scaled,
            ClientKind::Java => Self::Exact,
            ClientKind::Other => Self::Unknown,
        }
    }

    /// Returns whether the wire multiplies the values of `data_type` by [`PYODPS_SCALE_FACTOR`].
    fn is_scaled(self, data_type: &Type) -> Result<bool> {
        match (data_type, self) {
            (Type::Decimal { scale: 0, .. }, Self::Scaled) => Ok(true),
            (Type::Decimal { scale: 0, .. }, Self::Unknown) => bail!(
                Unsupported,
                "clients disagree on the scale of {data_type} in the Arrow format, and the User-Agent \
                 header names neither pyodps nor JavaSDK; use the record format"
            ),
            _ => Ok(false),
        }
    }
}

/// Returns the Arrow type with which a leaf is read. Text is read as bytes and validated later, so
/// that an error can name its record.
pub(super) fn get_upload_type(data_type: &Type, decimals: IntegralDecimals) -> Result<DataType> {
    decimals.is_scaled(data_type)?;
    Ok(match data_type {
        Type::Text(_) => DataType::Binary,
        Type::Timestamp(TimestampKind::DateTime) => {
            DataType::Timestamp(TimeUnit::Millisecond, None)
        }
        Type::Timestamp(_) => DataType::Timestamp(TimeUnit::Nanosecond, None),
        _ => data_type.to_arrow(),
    })
}

/// Converts an array of [`get_upload_type`] to the Arrow type of `data_type`.
pub(super) fn decode_leaf(
    array: &ArrayRef,
    data_type: &Type,
    decimals: IntegralDecimals,
) -> CastResult<ArrayRef> {
    let decode_nanos = |nanos: i64| {
        let seconds = nanos.div_euclid(NANOS_PER_SECOND);
        decode_timestamp(seconds, nanos.rem_euclid(NANOS_PER_SECOND))
    };
    match data_type {
        Type::Text(length) => decode_strings(array, *length),
        Type::Timestamp(kind) => {
            let micros = match kind {
                TimestampKind::DateTime => {
                    convert_values::<TimestampMicrosecondType>(array, decode_datetime)
                }
                TimestampKind::Ntz | TimestampKind::Instant => convert_values(array, decode_nanos),
            };
            Ok(Arc::new(micros?.with_data_type(data_type.to_arrow())))
        }
        _ if decimals.is_scaled(data_type)? => {
            let integers = convert_values::<Decimal128Type>(array, |unscaled| {
                if unscaled % PYODPS_SCALE_FACTOR != 0 {
                    bail!(
                        BadData,
                        "{unscaled}E-{PYODPS_DEFAULT_SCALE} has a fraction, which {data_type} cannot hold"
                    );
                }
                Ok(unscaled / PYODPS_SCALE_FACTOR)
            })?;
            Ok(Arc::new(integers.with_data_type(data_type.to_arrow())))
        }
        _ => Ok(array.clone()),
    }
}

fn decode_strings(array: &dyn Array, length: TextLength) -> CastResult<ArrayRef> {
    let binary = array.as_binary::<i32>();
    if length == TextLength::Unbounded
        && let Ok(strings) = StringArray::try_from_binary(binary.clone())
    {
        return Ok(Arc::new(strings));
    }
    let mut builder = BinaryBuilder::with_capacity(binary.len(), binary.value_data().len());
    for (row, bytes) in binary.iter().enumerate() {
        let text = bytes.map(|bytes| decode_text(bytes, length)).transpose();
        builder.append_option(text.map_err(|error| CastError {
            row: Some(row),
            error,
        })?);
    }
    Ok(Arc::new(StringArray::try_from_binary(builder.finish())?))
}

/// Converts a stored array of `data_type` to the layout of the wire.
pub(super) fn encode_leaf(
    array: &ArrayRef,
    data_type: &Type,
    decimals: IntegralDecimals,
) -> CastResult<ArrayRef> {
    match data_type {
        Type::Timestamp(TimestampKind::Ntz | TimestampKind::Instant) => {
            let nanos = convert_values::<TimestampNanosecondType>(array, encode_timestamp_nanos)?;
            Ok(Arc::new(nanos))
        }
        _ if decimals.is_scaled(data_type)? => {
            let scaled = convert_values::<Decimal128Type>(array, |integer| {
                integer.checked_mul(PYODPS_SCALE_FACTOR).ok_or_else(|| {
                    error!(
                        BadData,
                        "{integer} has too many digits for PyODPS's Arrow form of {data_type}; read records instead"
                    )
                })
            })?;
            Ok(Arc::new(scaled))
        }
        _ => encode_common_leaf(array, data_type),
    }
}

/// Adds the zone UTC to the type of an array of milliseconds.
pub(super) fn mark_datetimes_as_utc(array: &dyn Array) -> ArrayRef {
    let millis = array.as_primitive::<TimestampMillisecondType>();
    Arc::new(millis.clone().with_timezone_utc())
}

/// Converts an array of nanoseconds to a struct of the seconds and the nanoseconds after them.
pub(super) fn split_timestamps(array: &dyn Array) -> Result<ArrayRef> {
    let times = arrays::get_native_values::<i64>(array);
    let seconds = times.iter().map(|time| time.div_euclid(NANOS_PER_SECOND));
    let nanos = times
        .iter()
        .map(|time| time.rem_euclid(NANOS_PER_SECOND) as i32);
    let fields = [
        Field::new("sec", DataType::Int64, true),
        Field::new("nano", DataType::Int32, true),
    ];
    // PyODPS reads the children without the NULLs of the struct.
    let nulls = array.nulls().cloned();
    let children: Vec<ArrayRef> = vec![
        Arc::new(Int64Array::new(seconds.collect(), nulls.clone())),
        Arc::new(Int32Array::new(nanos.collect(), nulls.clone())),
    ];
    let structs = StructArray::try_new(fields.into_iter().collect(), children, nulls)?;
    Ok(Arc::new(structs))
}
