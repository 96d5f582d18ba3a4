//! Tests of the public API of `tunnel-types`.

#![cfg(test)]

mod casts;
mod names;
mod text;
