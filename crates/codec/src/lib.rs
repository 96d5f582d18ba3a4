//! Encodes rows for the wire and for storage.
//!
//! A [`BatchCoalescer`] groups Arrow batches to the size of a row group, and [`encode_batches`] turns
//! them into [`EncodedBatch`]es of a [`Layout`]: Parquet row groups or plain protobuf columns.
//! [`stream`] frames those as checksummed messages, and [`wire`] converts the messages to and from
//! `tunnel.v1`. A [`FileBuilder`] joins row groups into a Parquet file without re-encoding them.
//! [`decode_columns`] and [`select_rows`] filter a row group without materializing its other rows.

mod batch_size;
mod chunk;
mod coalesce;
mod column_error;
mod encoded_batch;
mod expand;
pub mod external_parquet;
mod file_builder;
mod footer;
pub mod ipc;
mod layout;
mod levels;
pub mod mapping;
mod plain;
mod row_group;
pub mod stream;
pub mod wire;
pub mod zigzag;

pub use batch_size::{estimate_batch_size, split_batch};
pub use chunk::{
    Chunk, ChunkSlicer, ChunkStatistics, CompressionCodec, LeafType, decompress_snappy,
    has_sliceable_encodings,
};
pub use coalesce::BatchCoalescer;
pub use encoded_batch::{
    BatchEncoding, EncodedBatch, PlainBatch, decode_batch, decode_uploaded_batch, encode_batches,
};
pub use expand::{expand_dictionaries, expand_dictionaries_with_limit};
pub use file_builder::{FileBuilder, PARQUET_MAGIC};
pub use footer::{get_chunk_byte_range, read_chunk_crcs, read_chunk_statistics};
pub use layout::{Layout, StoredColumn};
pub use row_group::{PartAssembler, RowGroupPart};
pub use row_group::{
    RowGroup, compute_missing_statistics, decode_columns, decode_row_group,
    decode_row_group_with_dictionaries, encode_column, encode_row_group, encode_row_groups,
    encode_verified_row_groups, refine_selection, remove_unreferenced_entries, select_rows,
    select_rows_with_arrays, validate_row_group_shape, verify_and_pack_row_group, verify_row_group,
    verify_stored_row_group,
};
