//! Recorded workloads, read from any of the supported formats.

mod builder;
mod pickle;
mod profiler;
mod snapshot;
mod table;
mod text;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

/// The most bytes in a file, before and after decompression.
pub const LARGEST_FILE: u64 = 1 << 30;

/// One step of a workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    /// The index in [`Trace::allocations`].
    pub allocation: u32,
    /// Below [`Trace::streams`].
    pub stream: u16,
    pub is_free: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// The file's id, or where it has none the allocation's index.
    pub id: i128,
    pub size: usize,
}

/// A workload in which each free follows its allocation.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub format: &'static str,
    pub ops: Vec<Op>,
    pub allocations: Vec<Allocation>,
    pub streams: usize,
    pub peak_live: u64,
    /// Frees of what was allocated before the recording began. They are not in `ops`.
    pub unmatched_frees: usize,
    /// Allocations from before the recording began, which come first in `ops`.
    pub preexisting: usize,
    /// The peak that PyTorch's own allocator reserved, if the file says.
    pub recorded_reserved: Option<u64>,
    /// The file's devices, if it names them. The one that was read is first.
    pub devices: Vec<String>,
}

impl Trace {
    /// Reads a file. `device` chooses among its devices; the default is the busiest.
    pub fn read(path: &Path, device: Option<&str>) -> Result<Self> {
        let read = || {
            let file = File::open(path)?;
            let len = file.metadata()?.len();
            ensure!(len <= LARGEST_FILE, "it has {len} bytes, and the limit is 1 GiB");
            Self::parse(read_limited(file)?, device)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Detects the format from the content.
    pub fn parse(mut bytes: Vec<u8>, device: Option<&str>) -> Result<Self> {
        if bytes.starts_with(&[0x1F, 0x8B]) {
            bytes = read_limited(MultiGzDecoder::new(&*bytes)).context("as gzip")?;
        }
        if bytes.starts_with(b"PK\x03\x04") {
            bail!("it is a zip archive, such as a spreadsheet or a checkpoint, and not a trace");
        }
        if matches!(bytes[..], [0x80, 2..=5, ..]) {
            return snapshot::parse(&bytes, device).context("as a PyTorch snapshot");
        }
        let text = text::to_utf8(bytes)?;
        if text::looks_like_json(&text) {
            return profiler::parse(&text, device).context("as a PyTorch profiler trace");
        }
        ensure!(device.is_none(), "a CSV trace has no devices to choose from");
        table::parse(&text)
    }

    pub fn frees(&self) -> usize {
        self.ops.len() - self.allocations.len()
    }
}

fn read_limited(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "its content exceeds the limit of 1 GiB");
    Ok(bytes)
}

/// Takes the `wanted` device's events, or the busiest's. Also gives all names, that one first.
fn choose_device<T>(
    mut devices: Vec<(String, Vec<T>)>,
    wanted: Option<&str>,
) -> Result<(Vec<T>, Vec<String>)> {
    devices.sort_by_key(|(_, events)| std::cmp::Reverse(events.len()));
    let mut names: Vec<_> = devices.iter().map(|(name, _)| name.clone()).collect();
    ensure!(!names.is_empty(), "it records no memory events");
    let chosen = match wanted.map(|wanted| wanted.trim().to_ascii_lowercase()) {
        None => 0,
        Some(wanted) => (names.iter())
            .position(|name| *name == wanted || name.strip_prefix("cuda:") == Some(&wanted))
            .with_context(|| format!("it has no device {wanted:?}, only {}", names.join(", ")))?,
    };
    names[..=chosen].rotate_right(1);
    Ok((devices.swap_remove(chosen).1, names))
}
