//! Decodes and encodes whole bodies: a row format inside a content encoding.

use std::io;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use bytes::Bytes;
use tunnel_types::limits::MIB;
use tunnel_types::{Column, Error, ErrorKind, Result, bail, to_arrow_schema};

use crate::arrow::{ArrowDecoder, ArrowEncoder};
use crate::checksum::Checksum;
use crate::conversion::locate_failure;
use crate::encoding::{Compressor, ContentEncoding, Decompressor, Output};
use crate::format::WireFormat;
use crate::record::{RecordDecoder, RecordEncoder};

/// The size of one read from the decompressor. It is small enough to stay in the CPU's cache.
const READ_BYTES: usize = 64 << 10;
/// The maximum number of reads in one step.
const STEP_READ_COUNT: usize = MIB / READ_BYTES;

/// The result of [`BodyDecoder::decode`].
#[derive(Debug)]
pub enum DecodeStep {
    /// The next rows. They must not become visible before [`Self::End`].
    Batch(RecordBatch),
    /// The decoder has more input to process.
    Pending,
    /// The decoder needs more input, or the end of it.
    NeedsInput,
    /// The body is complete, and its CRCs and record count are verified.
    End,
}

enum RowDecoder {
    Records(Box<RecordDecoder>),
    Arrow(Box<ArrowDecoder>),
}

/// Decodes the body of an upload, which may be split anywhere, into batches.
pub struct BodyDecoder {
    decompressor: Decompressor,
    rows: RowDecoder,
    buffer: Vec<u8>,
    checksum: Checksum,
    row_count: u64,
    is_decompressed: bool,
}

impl BodyDecoder {
    /// Creates a decoder whose batches have the Arrow schema of `columns`.
    ///
    /// # Errors
    ///
    /// Returns `Unsupported` if `format` is only for downloads, or cannot represent a column.
    pub fn new(columns: &[Column], format: WireFormat, encoding: ContentEncoding) -> Result<Self> {
        let rows = match format {
            WireFormat::Records => RowDecoder::Records(RecordDecoder::new(columns).into()),
            WireFormat::Arrow(client) => {
                RowDecoder::Arrow(ArrowDecoder::new(columns, client)?.into())
            }
            WireFormat::InstanceArrow(_) | WireFormat::Preview(_) => {
                bail!(Unsupported, "the format {format:?} is only for downloads")
            }
        };
        Ok(Self {
            decompressor: Decompressor::new(encoding).map_err(convert_compression_error)?,
            rows,
            buffer: vec![0; READ_BYTES],
            checksum: Checksum::new(),
            row_count: 0,
            is_decompressed: false,
        })
    }

    /// Queues the next bytes of the body.
    pub fn push(&mut self, bytes: Bytes) {
        self.decompressor.push(bytes);
    }

    /// Marks the end of the body.
    pub fn end_input(&mut self) {
        self.decompressor.end_input();
    }

    /// Processes at most 1 MiB of decompressed input.
    ///
    /// # Errors
    ///
    /// Returns `Checksum` for a wrong CRC or count or a missing footer, `Limit` for too large a
    /// record or batch, and `BadData` for malformed input or a value that its column cannot hold
    /// exactly. The decoder must not be used after an error.
    pub fn decode(&mut self) -> Result<DecodeStep> {
        for _ in 0..STEP_READ_COUNT {
            let batch = match &mut self.rows {
                RowDecoder::Records(decoder) => decoder.read_batch(self.is_decompressed)?,
                RowDecoder::Arrow(decoder) => decoder.read_batch(self.is_decompressed)?,
            };
            if let Some(batch) = batch {
                return Ok(self.emit_batch(batch));
            }
            if self.is_decompressed {
                return Ok(DecodeStep::End);
            }
            match self.decompressor.read(&mut self.buffer)? {
                Output::Bytes(byte_count) => self.push_decompressed(byte_count)?,
                Output::NeedsInput => return self.flush_records(),
                Output::End => self.is_decompressed = true,
            }
        }
        Ok(DecodeStep::Pending)
    }

    fn emit_batch(&mut self, batch: RecordBatch) -> DecodeStep {
        self.row_count += batch.num_rows() as u64;
        DecodeStep::Batch(batch)
    }

    /// Returns the decoded records before requesting input, so that an idle decoder holds none.
    fn flush_records(&mut self) -> Result<DecodeStep> {
        let batch = match &mut self.rows {
            RowDecoder::Records(decoder) => decoder.take_batch()?,
            RowDecoder::Arrow(_) => None,
        };
        Ok(batch.map_or(DecodeStep::NeedsInput, |batch| self.emit_batch(batch)))
    }

    fn push_decompressed(&mut self, byte_count: usize) -> Result<()> {
        let bytes = &self.buffer[..byte_count];
        self.checksum.update(bytes);
        match &mut self.rows {
            RowDecoder::Records(decoder) => decoder.push(bytes),
            RowDecoder::Arrow(decoder) => decoder.push(bytes)?,
        }
        Ok(())
    }

    /// Returns the approximate size of the input, the decompressor's buffers and the rows that the
    /// decoder holds. It exceeds a few MiB only for a large record, Arrow batch, zstd window or LZ4 block.
    pub fn buffered_bytes(&self) -> usize {
        let row_bytes = match &self.rows {
            RowDecoder::Records(decoder) => decoder.buffered_bytes(),
            RowDecoder::Arrow(decoder) => decoder.buffered_bytes(),
        };
        self.decompressor.buffered_bytes() + row_bytes
    }

    /// Returns the number of rows in the batches so far.
    pub fn row_count(&self) -> u64 {
        self.row_count
    }

    /// Returns the CRC32C of the decompressed input so far. Before [`DecodeStep::End`], it depends
    /// on how the body was split.
    pub fn crc(&self) -> u32 {
        self.checksum.compute()
    }
}

enum RowEncoder {
    Records(Box<RecordEncoder>),
    Arrow(Box<ArrowEncoder>),
}

/// Encodes batches as the body of a download.
pub struct BodyEncoder {
    schema: SchemaRef,
    rows: RowEncoder,
    compressor: Compressor,
    row_count: u64,
}

impl BodyEncoder {
    /// Creates an encoder for batches that have the Arrow schema of `columns`.
    ///
    /// # Errors
    ///
    /// Returns `Unsupported` if `format` cannot represent a column.
    pub fn new(columns: &[Column], format: WireFormat, encoding: ContentEncoding) -> Result<Self> {
        let rows = match format {
            WireFormat::Records => RowEncoder::Records(RecordEncoder::new(columns).into()),
            WireFormat::Arrow(client)
            | WireFormat::InstanceArrow(client)
            | WireFormat::Preview(client) => {
                RowEncoder::Arrow(ArrowEncoder::new(columns, format, client)?.into())
            }
        };
        Ok(Self {
            schema: to_arrow_schema(columns),
            rows,
            compressor: Compressor::new(encoding).map_err(convert_compression_error)?,
            row_count: 0,
        })
    }

    /// Encodes `batch`, and returns the bytes that are ready, of which there may be none.
    ///
    /// # Errors
    ///
    /// Returns `BadData` for a value that the format cannot hold exactly, and `Internal` if `batch`
    /// has other types than the columns.
    pub fn encode_batch(&mut self, batch: &RecordBatch) -> Result<Bytes> {
        // PyODPS takes an empty Arrow batch for the end of a preview.
        if batch.num_rows() == 0 {
            return Ok(Bytes::new());
        }
        self.validate_types(batch)?;
        let encoded = match &mut self.rows {
            RowEncoder::Records(encoder) => encoder.encode_batch(batch),
            RowEncoder::Arrow(encoder) => encoder.encode_batch(batch),
        };
        let encoded = encoded.map_err(|failure| locate_failure(failure, self.row_count))?;
        self.row_count += batch.num_rows() as u64;
        let compressed = self.compressor.compress(encoded);
        Ok(compressed.map_err(convert_compression_error)?.into())
    }

    fn validate_types(&self, batch: &RecordBatch) -> Result<()> {
        let fields = self.schema.fields();
        let mut pairs = fields.iter().zip(batch.columns());
        if fields.len() != batch.num_columns()
            || !pairs.all(|(field, array)| field.data_type().equals_datatype(array.data_type()))
        {
            bail!(
                Internal,
                "a batch has the schema {}; expected {}",
                batch.schema(),
                self.schema
            );
        }
        Ok(())
    }

    /// Returns the rest of the body.
    ///
    /// # Errors
    ///
    /// Returns `Internal` if compression fails.
    pub fn finish(self) -> Result<Bytes> {
        let footer = match self.rows {
            RowEncoder::Records(encoder) => encoder.finish(),
            RowEncoder::Arrow(encoder) => encoder.finish()?,
        };
        let compressed = self.compressor.finish(footer);
        Ok(compressed.map_err(convert_compression_error)?.into())
    }
}

fn convert_compression_error(cause: io::Error) -> Error {
    Error::from_source(ErrorKind::Internal, "a compression library failed", cause)
}
