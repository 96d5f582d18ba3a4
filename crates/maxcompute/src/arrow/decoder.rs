//! Decodes a body of Arrow batches that arrives in arbitrary slices.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, new_empty_array};
use arrow_buffer::Buffer;
use arrow_schema::{Field, Schema, SchemaRef};
use tunnel_codec::ipc::validate_declared_size;
use tunnel_runtime::cpu;
use tunnel_types::cast::{cast_exact, validate_map_keys};
use tunnel_types::text::TextFormat;
use tunnel_types::{Column, ErrorKind, Result, Type, bail, to_arrow_schema};

use super::chunks::ChunkReader;
use super::layout::{IntegralDecimals, decode_leaf, get_upload_type};
use super::messages::{BatchMessage, MessageSplitter, parse_header};
use crate::conversion::{CastResult, convert_column, locate_failure};
use crate::format::ClientKind;

pub(crate) struct ArrowDecoder {
    columns: Vec<Column>,
    schema: SchemaRef,
    wire_schema: SchemaRef,
    decimals: IntegralDecimals,
    chunks: ChunkReader,
    splitter: MessageSplitter,
    /// Whether the body has bytes whose final CRC is not verified yet. The Java SDK sends an empty
    /// body if it is given no batch.
    needs_final_crc: bool,
    row_count: u64,
}

impl ArrowDecoder {
    pub(crate) fn new(columns: &[Column], client: ClientKind) -> Result<Self> {
        let decimals = IntegralDecimals::for_client(client);
        let build_empty_leaf = |_: &ArrayRef, data_type: &Type| -> CastResult<ArrayRef> {
            Ok(new_empty_array(&get_upload_type(data_type, decimals)?))
        };
        let mut wire_fields = Vec::new();
        for column in columns {
            let stored = new_empty_array(&column.data_type.to_arrow());
            let wire = convert_column(&stored, column, &build_empty_leaf)
                .map_err(|failure| failure.error)?;
            wire_fields.push(Field::new(&column.name, wire.data_type().clone(), true));
        }
        Ok(Self {
            columns: columns.to_vec(),
            schema: to_arrow_schema(columns),
            wire_schema: Arc::new(Schema::new(wire_fields)),
            decimals,
            chunks: ChunkReader::new(),
            splitter: MessageSplitter::new(),
            needs_final_crc: false,
            row_count: 0,
        })
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.needs_final_crc |= !bytes.is_empty();
        self.chunks.push(bytes, |chunk| self.splitter.push(chunk))
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        self.chunks.buffered_bytes() + self.splitter.buffered_bytes()
    }

    /// Returns the next batch. `None` means that more input is needed or, if `is_input_ended`, that
    /// the body is complete and verified.
    pub(crate) fn read_batch(&mut self, is_input_ended: bool) -> Result<Option<RecordBatch>> {
        if is_input_ended && self.needs_final_crc {
            self.splitter.push(self.chunks.finish()?)?;
            self.splitter.finish()?;
            self.needs_final_crc = false;
        }
        while let Some(message) = self.splitter.pop_message() {
            let wire_batch = self.read_message(message).map_err(|error| {
                error.with_context(format_args!(
                    "the Arrow batch after {} records",
                    self.row_count
                ))
            })?;
            if wire_batch.num_rows() > 0 {
                let batch = self
                    .convert_batch(&wire_batch)
                    .map_err(|failure| locate_failure(failure, self.row_count))?;
                self.row_count += batch.num_rows() as u64;
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    fn read_message(&self, message: BatchMessage) -> Result<RecordBatch> {
        let (header, ipc_batch) = parse_header(&message.header)?;
        validate_declared_size(ipc_batch, &message.body)?;
        // Arrow would ignore the columns that the schema lacks.
        let array_count = ipc_batch.nodes().map_or(0, |nodes| nodes.len());
        let expected_count = self.wire_schema.flattened_fields().len();
        if array_count != expected_count {
            bail!(
                BadData,
                "it has {array_count} arrays, but the session's columns have {expected_count}; write batches of the session's schema"
            );
        }
        let body = Buffer::from_vec(message.body);
        // Arrow panics on some malformed batches.
        let batch = cpu::catch_panic(|| {
            Ok(arrow_ipc::reader::read_record_batch(
                &body,
                ipc_batch,
                self.wire_schema.clone(),
                &HashMap::new(),
                None,
                &header.version(),
            )?)
        });
        batch.map_err(|error| error.with_kind(ErrorKind::BadData))
    }

    fn convert_batch(&self, wire_batch: &RecordBatch) -> CastResult<RecordBatch> {
        let format = TextFormat::default();
        let mut arrays = Vec::new();
        for (column, array) in self.columns.iter().zip(wire_batch.columns()) {
            let array = convert_column(array, column, &|leaf, data_type| {
                decode_leaf(leaf, data_type, self.decimals)
            })?;
            // The type is already right, so this checks ranges, precisions and NOT NULL.
            let array = cast_exact(&array, column, false, &format)?;
            validate_map_keys(&array, column)?;
            arrays.push(array);
        }
        Ok(RecordBatch::try_new(self.schema.clone(), arrays)?)
    }
}
