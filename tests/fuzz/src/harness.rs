//! Process setup, and the rules for which panics and errors count as failures.

use std::cell::Cell;
use std::path::PathBuf;
use std::{env, fs, panic};

use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::{ErrorKind, Result};

thread_local! {
    static ARE_DEPENDENCY_PANICS_ALLOWED: Cell<bool> = const { Cell::new(false) };
}

/// Sets up the process, and writes the seed corpus to the directory in `SEEDS`, if that is set.
pub fn initialize_process(generate_seeds: fn() -> Vec<Vec<u8>>) {
    cpu::set_thread_count(1);
    // libFuzzer's hook aborts the process, so `cpu::catch_panic` cannot hide a panic.
    let abort_hook = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        let file = info.location().map_or("", |location| location.file());
        let is_in_dependency = file.contains("/registry/") || file.starts_with("/rustc/");
        if !(is_in_dependency && ARE_DEPENDENCY_PANICS_ALLOWED.get()) {
            abort_hook(info);
        }
    }));
    if let Some(directory) = env::var_os("SEEDS").map(PathBuf::from) {
        for (index, seed) in generate_seeds().into_iter().enumerate() {
            fs::write(directory.join(format!("seed-{index}")), seed).unwrap();
        }
    }
}

/// Runs `read_file`, during which a panic in a dependency unwinds instead of aborting.
///
/// Third-party readers may panic on a corrupt file. That is a failure only if Tunnel does not
/// convert the panic to an error.
pub(crate) fn allow_dependency_panics<T>(read_file: impl FnOnce() -> T) -> T {
    ARE_DEPENDENCY_PANICS_ALLOWED.set(true);
    let result = read_file();
    ARE_DEPENDENCY_PANICS_ALLOWED.set(false);
    result
}

/// Runs `task` on the CPU pool's only thread, so that its parallel steps need no context switch.
pub(crate) fn run_on_cpu_pool(task: impl Fn() + Sync) {
    cpu::collect(rayon::iter::once(()).map(|()| task()))
}

/// Returns the value, or `None` if the input was rejected. Panics on an `Internal` error.
pub(crate) fn ignore_input_error<T>(result: Result<T>) -> Option<T> {
    result
        .inspect_err(|error| assert_ne!(error.kind(), ErrorKind::Internal, "{error}"))
        .ok()
}
