//! Jobs on raw objects: bulk deletion and live migration of file trees. They run in the calling
//! process with the caller's credentials, never through a Tunnel server.

pub mod delete;
pub mod migrate;

/// The maximum length of an S3 key.
const MAX_KEY_BYTES: usize = 1024;
