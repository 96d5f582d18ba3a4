//! MaxCompute's REST and tunnel protocols, which PyODPS and the Java SDK speak.
//!
//! `router` authenticates each request and passes it to `metadata`, `instance` or `tunnel`. The
//! formats of rows are in the crate `tunnel-maxcompute`.

pub(crate) mod context;
mod error;
pub(crate) mod fuzzing;
mod header_case;
mod instance;
mod instance_id;
mod job;
mod metadata;
mod parameters;
mod partitions;
mod request;
mod resource;
mod response;
pub(crate) mod router;
mod signature;
mod tunnel;
mod xml;
