//! The wire formats of the MaxCompute Tunnel protocol. This crate performs no I/O.
//!
//! A body is rows in a [`WireFormat`], compressed with a [`ContentEncoding`]. A [`BodyDecoder`]
//! converts one to Arrow batches of a table's columns, and a [`BodyEncoder`] does the reverse. Both
//! reject a value that they cannot convert exactly. No body carries its schema, so clients derive
//! the layout from the types that [`describe_columns`] reports.

mod arrow;
mod body;
mod checksum;
mod conversion;
mod encoding;
mod format;
mod record;
mod scalar;
mod schema;

pub use body::{BodyDecoder, BodyEncoder, DecodeStep};
pub use encoding::ContentEncoding;
pub use format::{ClientKind, WireFormat};
pub use schema::{describe_columns, format_type_name};
