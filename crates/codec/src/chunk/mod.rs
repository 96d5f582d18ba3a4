//! Parquet column chunks: the pages of one leaf column of one row group.
//!
//! Chunks come from clients, so the decoder validates every size that a chunk declares.

mod bits;
mod column_chunk;
mod compress;
pub(crate) mod declared_sizes;
mod decode;
mod delta;
mod dictionary;
mod encode;
mod error;
mod extremes;
mod hybrid;
mod leaf;
mod leaf_type;
mod page_encoder;
mod page_runs;
mod page_values;
mod pages;
mod selection;
mod slicer;
mod snappy_decoder;
mod snappy_doubles;
mod statistics;
mod thrift;
mod value_parts;
mod zstd_doubles;

pub(crate) use bits::decode_big_endian;
pub use column_chunk::{Chunk, ChunkStatistics, CompressionCodec};
pub(crate) use decode::{count_levels, decode_chunk, decode_extremes};
pub(crate) use encode::{ChunkPlan, pack_plain_integers, reencode_leaf};
pub(crate) use leaf::{Leaf, Levels, Values};
pub use leaf_type::LeafType;
pub(crate) use page_runs::split_page_runs;
pub(crate) use pages::{scan_page_headers, validate_header_fields};
pub(crate) use selection::RowSelection;
pub use slicer::{ChunkSlicer, has_sliceable_encodings};
pub use snappy_decoder::decompress_snappy;
pub(crate) use statistics::{compute_statistics, filter_referenced_entries, verify_leaf};
pub(crate) use value_parts::{BytePart, ValueParts};
