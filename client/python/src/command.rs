//! The `tunnel` command, which shares this module's code so that the wheel needs no executable.

use std::ffi::OsString;
use std::panic::catch_unwind;

use pyo3::prelude::*;

/// The exit code of a Rust executable whose main thread panics.
const PANIC_EXIT_CODE: i32 = 101;

/// Runs the command with the `arguments` after the program name, and exits the process.
#[pyfunction]
pub(crate) fn run_command(arguments: Vec<OsString>) {
    let _panic = catch_unwind(|| tunnel_cli::run_and_exit(arguments));
    std::process::exit(PANIC_EXIT_CODE)
}
