//! Readers and writers for CSV, JSON Lines, Parquet and Arrow, with dialect detection and schema
//! inference.

mod dialect;
mod excel;
pub mod fingerprint;
mod format;
pub mod input;
pub mod output;
#[cfg(test)]
mod round_trip_tests;
mod text_options;

pub use dialect::Dialect;
pub use format::{Compression, Format, PARTIAL_FILE_SUFFIX};
pub use text_options::TextOptions;
