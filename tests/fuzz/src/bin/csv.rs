#![no_main]

use tunnel_fuzz::targets::csv::{check, seeds};

libfuzzer_sys::fuzz_target!(init: tunnel_fuzz::start(seeds), |input: &[u8]| check(input));
