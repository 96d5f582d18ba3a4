#![no_main]

use tunnel_fuzz::targets::sql::{check, seeds};

libfuzzer_sys::fuzz_target!(init: tunnel_fuzz::start(seeds), |input: &[u8]| check(input));
