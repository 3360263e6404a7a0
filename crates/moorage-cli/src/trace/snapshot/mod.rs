//! PyTorch's CUDA memory snapshots: a history for each device, and the state at its end.

mod gaps;
mod pairing;
mod pickle;
mod stacks;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use self::pickle::{Pickle, Value};
use self::stacks::Stacks;
use super::{Recording, Trace, read_one_device};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    /// A segment is made, or an expandable one grows.
    Reserve,
    Release {
        is_expandable: bool,
    },
    Oom {
        free: Option<u64>,
    },
}

#[derive(Clone, Copy)]
struct Entry {
    action: Action,
    address: u64,
    size: u64,
    stream: u64,
    site: Option<u32>,
}

struct Segment {
    run: Range<u64>,
    is_expandable: bool,
    /// Whether it is in the pool of a graph or of a `MemPool`.
    is_private: bool,
}

/// A block that is in use.
struct Block {
    run: Range<u64>,
    requested: u64,
    stream: u64,
    site: Option<u32>,
}

/// The segments and the blocks are those at the end of the history.
#[derive(Default)]
struct Device {
    history: Vec<Entry>,
    segments: Vec<Segment>,
    blocks: Vec<Block>,
}

impl Device {
    /// The action that ends a block's life. Old snapshots do not record completions.
    fn ending(&self) -> Action {
        let has_completions = self.history.iter().any(|it| it.action == Action::FreeCompleted);
        if has_completions { Action::FreeCompleted } else { Action::FreeRequested }
    }
}

fn run_of(address: u64, size: u64) -> Range<u64> {
    address..address.saturating_add(size)
}

struct Reader<'a> {
    pickle: Pickle<'a>,
    stacks: Stacks<'a>,
    /// Lists can be shared, so their total length is bounded here by the file's.
    items_left: usize,
    devices: BTreeMap<u64, Device>,
}

pub(super) fn parse(bytes: &[u8], device: Option<&str>) -> Result<Trace> {
    let ((pickle, root), (stacks, devices)) = (Pickle::parse(bytes)?, Default::default());
    let mut reader = Reader { pickle, stacks, items_left: bytes.len(), devices };
    reader.read(root)?;
    drop(reader.pickle);
    let recording = |(index, content): (u64, Device)| {
        let Device { history, segments, blocks } = &content;
        let ooms = history.iter().filter(|it| matches!(it.action, Action::Oom { .. })).count();
        let events = history.len() + segments.len() + blocks.len();
        Recording { device: format!("cuda:{index}"), events, ooms, content }
    };
    let recordings = reader.devices.into_iter().map(recording).collect();
    let trace = read_one_device(recordings, device, |device| pairing::pair(&device))?;
    Ok(Trace { sites: reader.stacks.into_sites(), ..trace })
}

impl<'a> Reader<'a> {
    fn read(&mut self, root: Value) -> Result<()> {
        if let Some(histories) = self.pickle.get(root, "device_traces") {
            for (device, history) in (0..).zip(self.list(histories, "device_traces")?) {
                for (index, entry) in (0..).zip(self.list(history, "a device's history")?) {
                    let context = || format!("entry {index} of device {device}");
                    self.read_entry(device, entry).with_context(context)?;
                }
            }
        }
        let segments = match root {
            // This is what `torch.cuda.memory_snapshot()` returns.
            Value::Sequence(_) => self.list(root, "segments")?,
            _ => self.list_at(root, "segments")?,
        };
        for (index, segment) in segments.into_iter().enumerate() {
            self.read_segment(segment).with_context(|| format!("segment {index}"))?;
        }
        Ok(())
    }

    fn read_entry(&mut self, device: u64, entry: Value) -> Result<()> {
        let action = match self.text(entry, "action")? {
            b"alloc" => Action::Alloc,
            b"free_requested" | b"free" => Action::FreeRequested,
            b"free_completed" => Action::FreeCompleted,
            b"segment_alloc" | b"segment_map" => Action::Reserve,
            b"segment_free" => Action::Release { is_expandable: false },
            b"segment_unmap" => Action::Release { is_expandable: true },
            b"oom" => Action::Oom { free: self.optional(entry, "device_free") },
            _ => return Ok(()),
        };
        let is_oom = matches!(action, Action::Oom { .. });
        let address = if is_oom { 0 } else { self.number(entry, "addr")? };
        let (size, stream) =
            (self.size(entry, "size")?, self.optional(entry, "stream").unwrap_or(0));
        let is_request = is_oom || action == Action::Alloc;
        let site = is_request.then(|| self.stacks.site_of(&self.pickle, entry)).flatten();
        let history = &mut self.devices.entry(device).or_default().history;
        history.push(Entry { action, address, size, stream, site });
        Ok(())
    }

    fn read_segment(&mut self, segment: Value) -> Result<()> {
        let run = run_of(self.number(segment, "address")?, self.size(segment, "total_size")?);
        let (mut address, mut blocks) = (run.start, Vec::new());
        let stream = self.optional(segment, "stream").unwrap_or(0);
        for block in self.list_at(segment, "blocks")? {
            let rounded = self.size(block, "size")?;
            let run = run_of(address, rounded);
            address = run.end;
            if self.text(block, "state")? != b"inactive" {
                let requested = self.optional(block, "requested_size");
                let requested = requested.filter(|it| it.cast_signed() >= 0).unwrap_or(rounded);
                let site = self.stacks.site_of(&self.pickle, block);
                blocks.push(Block { run, requested, stream, site });
            }
        }
        let pool = self.pickle.get(segment, "segment_pool_id").and_then(|it| self.pickle.items(it));
        let is_set = |&id: &Value| self.pickle.integer(id).is_some_and(|id| id != 0);
        let is_private = pool.is_some_and(|ids| ids.iter().take(2).any(is_set));
        let is_expandable = self.optional(segment, "is_expandable") == Some(1);
        let device = self.devices.entry(self.number(segment, "device")?).or_default();
        device.segments.push(Segment { run, is_expandable, is_private });
        device.blocks.append(&mut blocks);
        Ok(())
    }

    fn list_at(&mut self, within: Value, key: &str) -> Result<Vec<Value>> {
        self.list(self.pickle.get(within, key).with_context(|| format!("it has no {key}"))?, key)
    }

    fn list(&mut self, value: Value, name: &str) -> Result<Vec<Value>> {
        let items = self.pickle.items(value).with_context(|| format!("{name} is not a list"))?;
        ensure!(items.len() <= self.items_left, "its lists repeat beyond the size of the file");
        self.items_left -= items.len();
        Ok(items.to_vec())
    }

    fn optional(&self, within: Value, key: &str) -> Option<u64> {
        self.pickle.integer(self.pickle.get(within, key)?).map(i64::cast_unsigned)
    }

    fn number(&self, within: Value, key: &str) -> Result<u64> {
        self.optional(within, key).with_context(|| format!("it has no whole number {key}"))
    }

    fn size(&self, within: Value, key: &str) -> Result<u64> {
        let size = self.number(within, key)?;
        ensure!(size.cast_signed() >= 0, "its {key} is negative or too large");
        Ok(size)
    }

    fn text(&self, within: Value, key: &str) -> Result<&'a [u8]> {
        let text = self.pickle.get(within, key).and_then(|it| self.pickle.text(it));
        text.with_context(|| format!("it has no text {key}"))
    }
}
