//! Serializes Arrow arrays directly to and from the `Columns` message of tunnel.proto.
//!
//! The generated types would allocate once for each string, and use far more memory than the size
//! of the message.

mod decode;
mod encode;
mod fields;
mod varint;

pub(crate) use decode::decode_columns;
pub(crate) use encode::encode_columns;
