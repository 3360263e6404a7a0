//! Memory to work on, and a process of one's own.

use std::any::type_name_of_val;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use moorage::backend::opencl::{CommandQueue, OpenCl};
use moorage::memory::{Chunk, Span};
use moorage::stream::Queue;
use moorage::{Kind, Stream};

pub(crate) const KINDS: [Kind; 3] = [Kind::Device, Kind::Managed, Kind::Pinned];

/// Long enough for work that is free to run to have done so.
pub(crate) const A_WHILE: Duration = Duration::from_millis(100);

pub(crate) fn device() -> OpenCl {
    OpenCl::open(0).unwrap()
}

pub(crate) fn chunk(kind: Kind, len: usize) -> Chunk {
    Chunk::new(device().source(kind).unwrap(), len, 1).unwrap()
}

pub(crate) fn queue(stream: &Stream) -> &CommandQueue {
    stream.downcast().unwrap()
}

/// What `span` holds once the stream's work is over.
pub(crate) fn download(stream: &Stream, span: Span) -> Vec<u8> {
    let mut bytes = vec![0xdd; span.len];
    // SAFETY: tests pass live spans, and the copy ends before the vector is used.
    unsafe { queue(stream).copy(Span::host(&raw mut bytes[..]), span) }.unwrap();
    stream.synchronize().unwrap();
    bytes
}

pub(crate) fn upload(stream: &Stream, span: Span, bytes: &[u8]) {
    assert_eq!(span.len, bytes.len());
    // SAFETY: tests pass live spans, and the copy ends before the borrow does.
    unsafe { queue(stream).copy(span, Span::host(bytes)) }.unwrap();
    stream.synchronize().unwrap();
}

#[track_caller]
pub(crate) fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "still not so after 30 seconds");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub(crate) fn assert_says(error: impl ToString, words: &str) {
    let text = error.to_string();
    assert!(text.contains(words), "{text:?} does not say {words:?}");
}

pub(crate) fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("opencl").join(name);
    fs::create_dir_all(&folder).unwrap();
    folder
}

pub(crate) fn is_alone() -> bool {
    env::var_os("MOORAGE_TEST_ALONE").is_some()
}

/// Reruns the calling test in a new process, and runs `body` there. The loader and the driver read
/// their `variables` once in a process.
pub(crate) fn alone(variables: &[(&str, &OsStr)], body: impl FnOnce()) {
    if is_alone() {
        return body();
    }
    let path = type_name_of_val(&body).trim_end_matches("::{{closure}}");
    let output = Command::new(env::current_exe().unwrap())
        .args([path.split_once("::").unwrap().1, "--exact", "--include-ignored", "--nocapture"])
        .env("MOORAGE_TEST_ALONE", "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{}\n{text}", output.status);
}
