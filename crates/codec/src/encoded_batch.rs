//! Batches in the encodings that the protocol supports.

use std::io::{self, Read};

use arrow_array::RecordBatch;
use bytes::Bytes;
use rayon::prelude::*;
use tunnel_proto::limits::{
    MAX_DECOMPRESSED_BATCH_BYTES, MAX_PLAIN_ROW_VALUES, TARGET_MESSAGE_BYTES,
};
use tunnel_runtime::cpu;
use tunnel_types::limits::{MAX_BATCH_ROWS, MAX_ROW_GROUP_VALUES, MIB};
use tunnel_types::{Error, ErrorKind, Result, bail};
use zstd::zstd_safe;

use crate::batch_size::{find_oversized_row, split_batch};
use crate::layout::Layout;
use crate::plain;
use crate::row_group::{RowGroup, decode_row_group, encode_row_groups};

const ZSTD_LEVEL: i32 = 1;

/// The encoding of batches on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum BatchEncoding {
    /// Protobuf columns, which a short client in any language can produce.
    Plain,
    /// Protobuf columns compressed with zstd, for a slow link.
    Zstd,
    /// Parquet column chunks, which the server stores and returns without re-encoding.
    #[default]
    Parquet,
}

/// A batch that is encoded as a `Columns` message.
#[derive(Clone, Debug)]
pub struct PlainBatch {
    /// The number of rows.
    pub row_count: usize,
    /// The serialized message.
    pub data: Bytes,
    /// Whether `data` is compressed with zstd.
    pub is_compressed: bool,
}

impl PlainBatch {
    /// Encodes `batch`, which has the schema of `layout`, on the calling thread and without
    /// compression. Unlike [`encode_batches`], it does not split a large batch.
    pub fn encode(layout: &Layout, batch: &RecordBatch) -> Self {
        Self {
            row_count: batch.num_rows(),
            data: plain::encode_columns(layout, batch).into(),
            is_compressed: false,
        }
    }

    /// Returns the size of the serialized message, decompressing it only if necessary.
    fn compute_uncompressed_size(&self) -> Result<usize> {
        if !self.is_compressed {
            return Ok(self.data.len());
        }
        match read_zstd_content_size(&self.data) {
            Some(size_bytes) => Ok(size_bytes.min(MAX_DECOMPRESSED_BATCH_BYTES)),
            None => decompress_zstd(&self.data, &mut io::sink()),
        }
    }

    fn decode(&self, layout: &Layout) -> Result<RecordBatch> {
        if !self.is_compressed {
            return plain::decode_columns(layout, self.row_count, &self.data);
        }
        let mut message = Vec::new();
        decompress_zstd(&self.data, &mut message)?;
        plain::decode_columns(layout, self.row_count, &message)
    }
}

/// A batch that is ready to send, or has just been received.
#[derive(Clone, Debug)]
pub enum EncodedBatch {
    /// Parquet column chunks.
    RowGroup(RowGroup),
    /// Protobuf columns.
    Plain(PlainBatch),
}

impl EncodedBatch {
    /// Returns the number of rows.
    pub fn row_count(&self) -> usize {
        match self {
            Self::RowGroup(row_group) => row_group.row_count,
            Self::Plain(batch) => batch.row_count,
        }
    }

    /// Returns the size of the payload on the wire.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::RowGroup(row_group) => row_group.size_bytes(),
            Self::Plain(batch) => batch.data.len(),
        }
    }

    /// Estimates the bytes of memory that decoding requires.
    ///
    /// # Errors
    ///
    /// `BadData` if a page header or the zstd data is malformed. `Limit` if the batch expands past
    /// a protocol limit.
    pub fn estimate_decoded_size(&self) -> Result<usize> {
        match self {
            Self::RowGroup(row_group) => row_group.estimate_decoded_size(),
            Self::Plain(batch) => Ok(2 * batch.compute_uncompressed_size()?),
        }
    }

    /// Refines [`Self::estimate_decoded_size`] with the column types. Each value decodes to as many
    /// as 8 bytes, and in a plain batch with lists, every byte can be a value.
    ///
    /// # Errors
    ///
    /// The same as [`Self::estimate_decoded_size`].
    pub fn estimate_decoded_size_with_layout(&self, layout: &Layout) -> Result<usize> {
        let estimated_bytes = self.estimate_decoded_size()?;
        let leaves = layout.leaves();
        let has_lists = || leaves.iter().any(|leaf| leaf.is_repeated());
        let value_count = match self {
            Self::Plain(_) if has_lists() => estimated_bytes / 2,
            Self::Plain(_) | Self::RowGroup(_) => self.row_count() * leaves.len(),
        };
        Ok(estimated_bytes.max(8 * value_count.min(MAX_ROW_GROUP_VALUES)))
    }

    /// Returns whether estimating the decoded size requires decompression, which should run on the
    /// CPU pool.
    pub fn has_unknown_decoded_size(&self) -> bool {
        match self {
            Self::RowGroup(_) => false,
            Self::Plain(batch) => {
                batch.is_compressed && read_zstd_content_size(&batch.data).is_none()
            }
        }
    }
}

/// Returns the decompressed size, if `data` is a single zstd frame that declares it. The size can be
/// trusted, because the decoder rejects a frame that exceeds it.
fn read_zstd_content_size(data: &[u8]) -> Option<usize> {
    let content_bytes = zstd_safe::get_frame_content_size(data).ok()??;
    let is_single_frame = zstd_safe::find_frame_compressed_size(data) == Ok(data.len());
    is_single_frame.then_some(content_bytes as usize)
}

/// Decompresses `data` into `output`, and returns the decompressed size.
fn decompress_zstd(data: &[u8], output: &mut impl io::Write) -> Result<usize> {
    let max_bytes = MAX_DECOMPRESSED_BATCH_BYTES as u64;
    let size_bytes = zstd::Decoder::with_buffer(data)
        .and_then(|decoder| io::copy(&mut decoder.take(max_bytes + 1), output))
        .map_err(|cause| {
            Error::from_source(ErrorKind::BadData, "the batch is not valid zstd", cause)
        })?;
    if size_bytes > max_bytes {
        bail!(
            Limit,
            "a zstd batch expands past the limit of {} MiB; send smaller batches",
            MAX_DECOMPRESSED_BATCH_BYTES / MIB
        );
    }
    Ok(size_bytes as usize)
}

/// Encodes `batches`, which have the schema of `layout`.
///
/// # Errors
///
/// For [`BatchEncoding::Parquet`], those of [`encode_row_groups`]. `Internal` if compression fails.
pub fn encode_batches(
    layout: &Layout,
    batches: Vec<RecordBatch>,
    encoding: BatchEncoding,
) -> Result<Vec<EncodedBatch>> {
    let is_compressed = match encoding {
        BatchEncoding::Plain => false,
        BatchEncoding::Zstd => true,
        BatchEncoding::Parquet => {
            let row_groups = encode_row_groups(layout, batches)?;
            return Ok(row_groups.into_iter().map(EncodedBatch::RowGroup).collect());
        }
    };
    let slices: Vec<_> = batches
        .into_iter()
        .flat_map(|batch| split_batch(batch, MAX_BATCH_ROWS, TARGET_MESSAGE_BYTES))
        .collect();
    let encode_slice = |slice: RecordBatch| {
        let mut data = plain::encode_columns(layout, &slice);
        if is_compressed {
            data = zstd::bulk::compress(&data, ZSTD_LEVEL).map_err(|cause| {
                Error::from_source(ErrorKind::Internal, "cannot compress a batch", cause)
            })?;
        }
        Ok(EncodedBatch::Plain(PlainBatch {
            row_count: slice.num_rows(),
            data: data.into(),
            is_compressed,
        }))
    };
    cpu::collect(slices.into_par_iter().map(encode_slice))
}

/// Decodes a batch. As with [`decode_row_group`], columns may be dictionary arrays.
///
/// # Errors
///
/// `BadData` if the batch is malformed or does not match `layout`. `Limit` if it expands past a
/// protocol limit.
pub fn decode_batch(layout: &Layout, batch: &EncodedBatch) -> Result<RecordBatch> {
    match batch {
        EncodedBatch::RowGroup(row_group) => decode_row_group(layout, row_group),
        EncodedBatch::Plain(batch) => batch.decode(layout),
    }
}

/// Decodes a plain batch that will be stored, and checks that each row is small enough to encode,
/// since a row cannot span row groups.
///
/// # Errors
///
/// Those of [`decode_batch`], and `Limit` if a row has too many values.
pub fn decode_uploaded_batch(layout: &Layout, batch: &PlainBatch) -> Result<RecordBatch> {
    let decoded = batch.decode(layout)?;
    if let Some(row) = find_oversized_row(&decoded, 0..decoded.num_rows(), MAX_PLAIN_ROW_VALUES) {
        bail!(
            Limit,
            "row {row} of a plain batch has more than {MAX_PLAIN_ROW_VALUES} values; split its lists over several rows, or send it as Parquet"
        );
    }
    Ok(decoded)
}
