//! Tests the codec's guarantees on seeded random tables.
#![allow(clippy::unwrap_used)]

mod chunks;
mod mapping;
mod selection;
mod slices;
mod streams;
