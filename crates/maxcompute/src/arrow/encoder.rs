//! Encodes batches as a body in one of the Arrow formats.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::writer::StreamEncoder;
use arrow_schema::{Field, Schema};
use tunnel_types::{Column, Result, TimestampKind, Type, to_arrow_schema};

use super::chunks::ChunkWriter;
use super::layout::{IntegralDecimals, encode_leaf, mark_datetimes_as_utc, split_timestamps};
use crate::conversion::{CastResult, convert_column};
use crate::format::{ClientKind, WireFormat};

/// How a body represents the timestamp types.
#[derive(Clone, Copy, PartialEq)]
enum TimeLayout {
    /// As Arrow timestamps with no zone.
    Plain,
    /// A DATETIME has the zone UTC, since PyODPS would take a nested one for a local time.
    ZonedDatetimes,
    /// A TIMESTAMP or TIMESTAMP_NTZ column is a struct of seconds and nanoseconds.
    TopLevelStructs,
    /// Like [`Self::TopLevelStructs`], but also inside a nested type.
    AllStructs,
}

/// The columns of a body, and their representation.
struct WireLayout {
    columns: Vec<Column>,
    decimals: IntegralDecimals,
    times: TimeLayout,
}

impl WireLayout {
    fn convert_batch(&self, batch: &RecordBatch) -> CastResult<RecordBatch> {
        let mut fields = Vec::new();
        let mut arrays = Vec::new();
        for (column, array) in self.columns.iter().zip(batch.columns()) {
            let has_structs = match self.times {
                TimeLayout::Plain | TimeLayout::ZonedDatetimes => false,
                TimeLayout::TopLevelStructs => !column.data_type.is_nested(),
                TimeLayout::AllStructs => true,
            };
            let array = convert_column(array, column, &|leaf, data_type| {
                let leaf = encode_leaf(leaf, data_type, self.decimals)?;
                Ok(match data_type {
                    Type::Timestamp(TimestampKind::DateTime)
                        if self.times == TimeLayout::ZonedDatetimes =>
                    {
                        mark_datetimes_as_utc(&leaf)
                    }
                    Type::Timestamp(TimestampKind::Ntz | TimestampKind::Instant) if has_structs => {
                        split_timestamps(&leaf)?
                    }
                    _ => leaf,
                })
            })?;
            fields.push(Field::new(&column.name, array.data_type().clone(), true));
            arrays.push(array);
        }
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?)
    }
}

pub(crate) struct ArrowEncoder {
    layout: WireLayout,
    messages: StreamEncoder,
    /// `None` for a standard IPC stream.
    chunks: Option<ChunkWriter>,
}

impl ArrowEncoder {
    pub(crate) fn new(columns: &[Column], format: WireFormat, client: ClientKind) -> Result<Self> {
        let is_preview = matches!(format, WireFormat::Preview(_));
        let layout = WireLayout {
            columns: columns.to_vec(),
            decimals: if is_preview {
                IntegralDecimals::Exact
            } else {
                IntegralDecimals::for_client(client)
            },
            times: match format {
                // PyODPS also accepts structs in a preview, but fails on them if the table is
                // partitioned.
                WireFormat::Preview(ClientKind::PyOdps) => TimeLayout::ZonedDatetimes,
                WireFormat::Preview(_) => TimeLayout::AllStructs,
                WireFormat::InstanceArrow(_) => TimeLayout::TopLevelStructs,
                WireFormat::Records | WireFormat::Arrow(_) => TimeLayout::Plain,
            },
        };
        let empty_batch = layout
            .convert_batch(&RecordBatch::new_empty(to_arrow_schema(columns)))
            .map_err(|failure| failure.error)?;
        let mut messages = StreamEncoder::try_new(empty_batch.schema_ref())?;
        if !is_preview {
            // Discards the schema message, which the encoder emits with its first batch.
            messages.encode(&empty_batch)?;
        }
        Ok(Self {
            layout,
            messages,
            chunks: (!is_preview).then(ChunkWriter::new),
        })
    }

    pub(crate) fn encode_batch(&mut self, batch: &RecordBatch) -> CastResult<Vec<u8>> {
        let buffers = self.messages.encode(&self.layout.convert_batch(batch)?)?;
        let Some(chunks) = &mut self.chunks else {
            return Ok(concatenate_buffers(&buffers));
        };
        for buffer in &buffers {
            chunks.write_payload(buffer);
        }
        Ok(chunks.take_output())
    }

    pub(crate) fn finish(self) -> Result<Vec<u8>> {
        match self.chunks {
            Some(chunks) => Ok(chunks.finish()),
            None => Ok(concatenate_buffers(&self.messages.finish()?)),
        }
    }
}

fn concatenate_buffers(buffers: &[Buffer]) -> Vec<u8> {
    let slices: Vec<_> = buffers.iter().map(Buffer::as_slice).collect();
    slices.concat()
}
