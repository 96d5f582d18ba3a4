//! Tests of the SDK against a real server on loopback.
#![allow(clippy::unwrap_used)]

mod exposure;
mod fixture;
mod sessions;
mod transfers;
