//! Running the command.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use moorage_cli::trace::Trace;
use serde_json::Value;

pub(crate) fn moorage<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_moorage"));
    command.args(arguments).env_remove("MOORAGE_DEVICE").env("UCX_TLS", "self,sm");
    command
}

pub(crate) fn replay(file: &Path, flags: &str) -> Command {
    let mut command = moorage([OsStr::new("replay"), file.as_os_str()]);
    command.args(flags.split_whitespace());
    command
}

/// The one object that a successful run prints.
#[track_caller]
pub(crate) fn json(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Checks a failure's status and message, and that it printed no report.
#[track_caller]
pub(crate) fn fails(command: &mut Command, status: i32, words: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(words), "{message}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(status), 0), "{message}");
}

pub(crate) fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

pub(crate) fn example() -> PathBuf {
    data("../../../../examples/gpt2-train.csv.gz")
}

pub(crate) fn parse(bytes: impl Into<Vec<u8>>) -> Trace {
    Trace::parse(bytes.into(), None).unwrap()
}

#[track_caller]
pub(crate) fn refused(bytes: impl Into<Vec<u8>>, words: &str) {
    let message = format!("{:#}", Trace::parse(bytes.into(), None).unwrap_err());
    assert!(message.contains(words), "{message}");
}

/// Allocations, frees and peak live bytes.
pub(crate) fn totals(trace: &Trace) -> (usize, usize, u64) {
    (trace.allocations.len(), trace.frees(), trace.peak_live)
}
