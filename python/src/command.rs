//! The `ketch` command and the compilers' processes, with Python as the program.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Carries out a command line, and gives the exit status.
#[pyfunction]
pub fn run_command(py: Python<'_>, words: Vec<OsString>) -> u8 {
    py.detach(|| ketch_cli::run(&words))
}

/// As [`ketch::isolate_compiler_as`].
#[pyfunction]
pub fn isolate_compiler(command: Vec<OsString>, first_argument: Option<OsString>) {
    ketch::isolate_compiler_as(command, first_argument.as_deref());
}
