//! Recorded workloads, read from any of the supported formats.

mod builder;
mod profiler;
mod site;
mod snapshot;
mod steps;
mod table;
mod text;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

pub use self::site::{Frame, Origin, Site};
pub use self::steps::Steps;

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
    /// The index in [`Trace::sites`].
    pub site: Option<u32>,
}

/// A request that failed in the recorded program, and that program's figures at the time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Oom {
    /// How many of [`Trace::ops`] came before it.
    pub after: usize,
    pub requested: u64,
    pub site: Option<u32>,
    /// It includes the baseline.
    pub live: u64,
    pub baseline: u64,
    /// The most that had been live until then.
    pub earlier_peak: u64,
    pub reserved: Option<u64>,
    /// What the driver had left.
    pub free: Option<u64>,
    pub largest_gap: Option<u64>,
    /// The idle bytes of private pools. A graph runs on them, so no allocator could hand them out.
    pub kept_for_graphs: u64,
    /// All the memory of the device, of which the program can have had only a part.
    pub device_size: Option<u64>,
}

/// What keeps a file's figure for PyTorch from being compared with a replay's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlindSpot {
    NoHistory,
    /// A ring buffer has cut the history, or it began after work that shaped PyTorch's cache.
    PartialHistory,
    PrivatePools,
    /// A profile does not count what was allocated before it.
    UnknownBaseline,
    /// A profile lacks so many frees that it has more live than PyTorch ever had.
    MissingFrees,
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
    /// Frees that the file lacks, though their bytes were allocated again. They are in `ops`.
    pub inferred_frees: usize,
    /// The most bytes that a profile's counter shows to have been freed without an event.
    pub unseen_frees: u64,
    /// The last line, if it was cut short and left out.
    pub dropped_line: Option<usize>,
    /// Allocations from before the recording began, which come first in `ops`.
    pub preexisting: usize,
    /// The live bytes that a profile counts but has no events for. They are not in `ops`.
    pub baseline: Steps,
    /// The most that the baseline and the live bytes came to together.
    pub peak_with_baseline: u64,
    /// The peak that PyTorch's own allocator reserved, if the file says.
    pub recorded_reserved: Option<u64>,
    /// What that allocator reserved over time. A change comes before the operation that caused it.
    pub recorded_steps: Steps,
    pub blind_spot: Option<BlindSpot>,
    pub ooms: Vec<Oom>,
    pub sites: Vec<Site>,
    /// The file's devices, if it names them. The one that was read is first.
    pub devices: Vec<String>,
    /// How often each of the other devices ran out of memory, if it did.
    pub ooms_elsewhere: Vec<(String, usize)>,
}

impl Trace {
    /// Reads a file. `device` chooses among its devices. The default is the busiest of those that ran
    /// out of memory, or else of all.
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

    pub fn allocation_of(&self, op: Op) -> &Allocation {
        &self.allocations[op.allocation as usize]
    }

    /// Adds the baseline to some bytes, which are given as they were after each operation.
    pub fn on_baseline(&self, bytes: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
        bytes.zip(1..).map(|(bytes, ops)| bytes.saturating_add(self.baseline.after(ops)))
    }

    /// The live bytes after each operation.
    pub fn live_bytes(&self) -> impl Iterator<Item = u64> {
        self.ops.iter().scan(0, |live, op| {
            let size = self.allocation_of(*op).size as u64;
            *live = if op.is_free { *live - size } else { *live + size };
            Some(*live)
        })
    }
}

fn read_limited(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "its content exceeds the limit of 1 GiB");
    Ok(bytes)
}

/// What a file has on one device, before its frees are paired with its allocations.
struct Recording<T> {
    device: String,
    events: usize,
    ooms: usize,
    content: T,
}

/// Has `read` make a trace of the `wanted` device's recording, or of the default one's.
fn read_one_device<T>(
    mut recordings: Vec<Recording<T>>,
    wanted: Option<&str>,
    read: impl FnOnce(T) -> Result<Trace>,
) -> Result<Trace> {
    recordings.sort_by_key(|it| std::cmp::Reverse((it.ooms > 0, it.events)));
    let mut devices: Vec<_> = recordings.iter().map(|it| it.device.clone()).collect();
    ensure!(!devices.is_empty(), "it records no memory events");
    let chosen = match wanted.map(|wanted| wanted.trim().to_ascii_lowercase()) {
        None => 0,
        Some(wanted) => (devices.iter())
            .position(|name| *name == wanted || name.strip_prefix("cuda:") == Some(&wanted))
            .with_context(|| format!("it has no device {wanted:?}, only {}", devices.join(", ")))?,
    };
    devices[..=chosen].rotate_right(1);
    let trace = read(recordings.remove(chosen).content)?;
    let ran_out = recordings.into_iter().filter(|it| it.ooms > 0);
    Ok(Trace { devices, ooms_elsewhere: ran_out.map(|it| (it.device, it.ooms)).collect(), ..trace })
}
