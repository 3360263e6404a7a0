//! Running the command.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use moorage_cli::trace::Trace;
use serde_json::Value;

/// The most live bytes of [`example`].
pub(crate) const EXAMPLE_PEAK: u64 = 2_952_621_624;

pub(crate) fn moorage<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_moorage"));
    command
        .args(arguments)
        .env_remove("MOORAGE_DEVICE")
        .env_remove("MOORAGE_TRACE")
        .env("UCX_TLS", "self,sm");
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

/// What a successful run prints, with one space between its words.
#[track_caller]
pub(crate) fn text(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The report and the message of a replay that ran out of memory.
#[track_caller]
pub(crate) fn stopped(command: &mut Command) -> (Value, String) {
    let output = command.arg("--json").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && message.contains("out of memory"), "{message}");
    (serde_json::from_slice(&output.stdout).unwrap(), message)
}

fn on_sim<T>(content: impl AsRef<[u8]>, flags: &str, run: fn(&mut Command) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    run(&mut replay(file.path(), &format!("--device sim {flags}")))
}

pub(crate) fn report_of(content: impl AsRef<[u8]>, flags: &str) -> Value {
    on_sim(content, flags, json)
}

pub(crate) fn text_of(content: impl AsRef<[u8]>, flags: &str) -> String {
    on_sim(content, flags, text)
}

/// The values of these keys, which have spaces between them, as a list.
#[track_caller]
pub(crate) fn fields(object: &Value, keys: &str) -> Value {
    keys.split(' ').map(|key| object.get(key).expect(key).clone()).collect()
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

/// A snapshot that PyTorch wrote after it ran out of memory.
pub(crate) fn oom_example() -> PathBuf {
    data("../../../../examples/oom.pickle")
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
