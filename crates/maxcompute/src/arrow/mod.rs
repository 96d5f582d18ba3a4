//! The Arrow format: IPC record batch messages with no schema message, in chunks with CRCs.

mod chunks;
mod decoder;
mod encoder;
mod layout;
mod messages;

pub(crate) use decoder::ArrowDecoder;
pub(crate) use encoder::ArrowEncoder;
