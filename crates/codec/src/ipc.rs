//! Checks the sizes that an untrusted Arrow IPC message declares, before it is decoded.

use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MAX_ROW_GROUP_VALUES, MIB};
use tunnel_types::{Error, Result, error};

/// Returns the `Limit` error for a batch that has too many bytes or values.
pub fn build_batch_too_large_error() -> Error {
    error!(
        Limit,
        "a batch expands past the limit of {} MiB or {MAX_ROW_GROUP_VALUES} values; send smaller batches, for example with max_chunksize",
        MAX_ROW_GROUP_BYTES / MIB
    )
}

/// Returns the sum of `sizes`, or `usize::MAX` if it overflows.
pub fn saturating_sum(sizes: impl Iterator<Item = usize>) -> usize {
    sizes.fold(0, usize::saturating_add)
}

/// Checks the decompressed size and the value count that `batch` declares against the limits, and
/// returns an estimate of the bytes that decoding it takes.
///
/// # Errors
///
/// Returns `Limit` if either exceeds that of a row group.
pub fn validate_declared_size(batch: arrow_ipc::RecordBatch, body: &[u8]) -> Result<usize> {
    // A negative size exceeds every limit.
    let to_size = |declared: i64| usize::try_from(declared).unwrap_or(usize::MAX);
    let node_lengths = batch
        .nodes()
        .into_iter()
        .flatten()
        .map(|node| to_size(node.length()));
    let value_count = saturating_sum(node_lengths).max(to_size(batch.length()));
    // A compressed buffer starts with its decompressed length, as a little-endian `i64`.
    let get_decompressed_size = |buffer: &arrow_ipc::Buffer| {
        let is_compressed = batch.compression().is_some() && buffer.length() > 0;
        let length_prefix = body
            .get(to_size(buffer.offset())..)
            .and_then(<[u8]>::first_chunk);
        match length_prefix {
            Some(&prefix) if is_compressed => {
                to_size(i64::from_le_bytes(prefix).max(buffer.length()))
            }
            _ => to_size(buffer.length()),
        }
    };
    let size_bytes = saturating_sum(
        batch
            .buffers()
            .into_iter()
            .flatten()
            .map(get_decompressed_size),
    );
    if size_bytes > MAX_ROW_GROUP_BYTES || value_count > MAX_ROW_GROUP_VALUES {
        return Err(build_batch_too_large_error());
    }
    Ok(size_bytes.max(4 * value_count))
}
