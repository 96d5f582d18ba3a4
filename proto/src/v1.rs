//! The messages and service stubs that are generated from `tunnel.proto`.

#![allow(missing_docs, clippy::all, clippy::unwrap_used)]

tonic::include_proto!("tunnel.v1");

/// The encoded `FileDescriptorSet`, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("tunnel");
