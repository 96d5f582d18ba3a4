//! The record format.
//!
//! A record is a protobuf tag and a value for each non-NULL column, and then its CRC. Timestamps and
//! nested values have the wire type of a length-delimited field but no length, so a protobuf parser
//! cannot read them. The footer has the record count and the CRC of the records' CRCs.

mod column_decoder;
mod decoder;
mod encoder;
mod reader;
mod tags;

pub(crate) use decoder::RecordDecoder;
pub(crate) use encoder::RecordEncoder;
