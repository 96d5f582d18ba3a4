//! The content encodings, which compress a whole body outside its CRCs.

mod compressor;
mod decompressor;
mod name;
mod zstd_context;

pub(crate) use compressor::Compressor;
pub(crate) use decompressor::{Decompressor, Output};
pub use name::ContentEncoding;
