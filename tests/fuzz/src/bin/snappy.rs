//! The libFuzzer executable of [`tunnel_fuzz::targets::snappy`].

#![no_main]

use tunnel_fuzz::targets::snappy::{check_input, generate_seeds};

libfuzzer_sys::fuzz_target!(
    init: tunnel_fuzz::initialize_process(generate_seeds),
    |input: &[u8]| check_input(input)
);
