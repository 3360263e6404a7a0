//! The `moorage` command, which the wheel runs inside Python.

use std::ffi::OsString;
use std::process::Command;

use pyo3::prelude::*;

/// Runs the command, and returns its exit status. `python` is the interpreter that `perf` starts ranks with.
#[pyfunction]
pub(crate) fn run_command(py: Python<'_>, python: OsString, arguments: Vec<OsString>) -> u8 {
    let program = || {
        let mut command = Command::new(python);
        // With -P, a folder named `moorage` in the working directory is not taken for the package.
        command.args(["-P", "-m", "moorage"]);
        Ok(command)
    };
    py.detach(|| moorage_cli::run(program, &arguments))
}
