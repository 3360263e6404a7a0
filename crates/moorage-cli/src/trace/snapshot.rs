//! PyTorch's CUDA memory snapshots: a history for each device, and the state at its end.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};

use super::builder::{Builder, Keys};
use super::pickle::{Pickle, Value};
use super::{Trace, choose_device};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    Reserve,
    Release,
    /// A block that is in use at the end.
    EndsLive,
    /// A segment that exists at the end.
    EndsReserved,
}

#[derive(Clone, Copy)]
struct Event {
    action: Action,
    address: i128,
    size: u64,
    stream: i128,
}

struct Reader<'a> {
    pickle: Pickle<'a>,
    /// Lists can be shared, so their total length is bounded here by the file's.
    items_left: usize,
    devices: BTreeMap<u64, Vec<Event>>,
}

pub(super) fn parse(bytes: &[u8], device: Option<&str>) -> Result<Trace> {
    let pickle = Pickle::parse(bytes)?;
    let mut reader = Reader { pickle, items_left: bytes.len(), devices: BTreeMap::new() };
    reader.read()?;
    let devices =
        reader.devices.into_iter().map(|(index, events)| (format!("cuda:{index}"), events));
    let (events, devices) = choose_device(devices.collect(), device)?;
    Ok(Trace { devices, recorded_reserved: peak_reserved(&events), ..pair(&events)? })
}

impl<'a> Reader<'a> {
    fn read(&mut self) -> Result<()> {
        let root = self.pickle.root;
        for (device, history) in self.list_at(root, "device_traces")?.into_iter().enumerate() {
            for (index, entry) in self.list(history, "a device's history")?.into_iter().enumerate()
            {
                let context = || format!("entry {index} of device {device}");
                self.read_entry(device as u64, entry).with_context(context)?;
            }
        }
        for (index, segment) in self.list_at(root, "segments")?.into_iter().enumerate() {
            self.read_segment(segment).with_context(|| format!("segment {index}"))?;
        }
        Ok(())
    }

    fn read_entry(&mut self, device: u64, entry: Value<'a>) -> Result<()> {
        let action = match self.text(entry, "action")? {
            b"alloc" => Action::Alloc,
            b"free_requested" | b"free" => Action::FreeRequested,
            b"free_completed" => Action::FreeCompleted,
            b"segment_alloc" | b"segment_map" => Action::Reserve,
            b"segment_free" | b"segment_unmap" => Action::Release,
            _ => return Ok(()),
        };
        let (address, size) = (self.number(entry, "addr")?.into(), self.size(entry, "size")?);
        let stream = self.number(entry, "stream").unwrap_or(0).into();
        self.devices.entry(device).or_default().push(Event { action, address, size, stream });
        Ok(())
    }

    fn read_segment(&mut self, segment: Value<'a>) -> Result<()> {
        let (mut address, size) =
            (self.number(segment, "address")?.into(), self.size(segment, "total_size")?);
        let stream = self.number(segment, "stream").unwrap_or(0).into();
        let mut events = vec![Event { action: Action::EndsReserved, address, size, stream }];
        for block in self.list_at(segment, "blocks")? {
            let rounded = self.size(block, "size")?;
            if self.text(block, "state")? != b"inactive" {
                let size = self.size(block, "requested_size").unwrap_or(rounded);
                events.push(Event { action: Action::EndsLive, address, size, stream });
            }
            address += i128::from(rounded);
        }
        let device = self.number(segment, "device")?;
        self.devices.entry(device).or_default().extend(events);
        Ok(())
    }

    fn list_at(&mut self, within: Value<'a>, key: &str) -> Result<Vec<Value<'a>>> {
        self.list(self.pickle.get(within, key).with_context(|| format!("it has no {key}"))?, key)
    }

    fn list(&mut self, value: Value<'a>, name: &str) -> Result<Vec<Value<'a>>> {
        let items = self.pickle.items(value).with_context(|| format!("{name} is not a list"))?;
        ensure!(items.len() <= self.items_left, "its lists repeat beyond the size of the file");
        self.items_left -= items.len();
        Ok(items.to_vec())
    }

    fn number(&self, within: Value<'a>, key: &str) -> Result<u64> {
        let number = if let Some(Value::Integer(it)) = self.pickle.get(within, key) {
            Some(it)
        } else {
            None
        };
        number.map(i64::cast_unsigned).with_context(|| format!("it has no whole number {key}"))
    }

    fn size(&self, within: Value<'a>, key: &str) -> Result<u64> {
        let size = self.number(within, key)?;
        ensure!(size.cast_signed() >= 0, "its {key} is negative or too large");
        Ok(size)
    }

    fn text(&self, within: Value<'a>, key: &str) -> Result<&'a [u8]> {
        let text =
            if let Some(Value::Text(it)) = self.pickle.get(within, key) { Some(it) } else { None };
        text.with_context(|| format!("it has no text {key}"))
    }
}

/// A block that is freed or still live without having been allocated was there before the
/// recording began, and is allocated first.
fn pair(events: &[Event]) -> Result<Trace> {
    let has_completions = events.iter().any(|event| event.action == Action::FreeCompleted);
    let free = if has_completions { Action::FreeCompleted } else { Action::FreeRequested };
    let mut builder = Builder::new("PyTorch snapshot", Keys::Addresses);
    let mut seen = HashSet::new();
    for event in
        events.iter().filter(|it| [Action::Alloc, free, Action::EndsLive].contains(&it.action))
    {
        if seen.insert(event.address) && event.action != Action::Alloc {
            builder.alloc(event.address, event.size, event.stream)?;
            builder.trace.preexisting += 1;
        }
    }
    for &Event { action, address, size, stream } in events {
        if action == Action::Alloc {
            builder.alloc(address, size, stream)?;
        } else if action == free {
            builder.free(address, None, stream)?;
        }
    }
    Ok(builder.finish())
}

/// Works back from the final segments, which come last, since the history may start late.
fn peak_reserved(events: &[Event]) -> Option<u64> {
    let (mut reserved, mut peak) = (0u64, 0);
    for event in events.iter().rev() {
        match event.action {
            Action::EndsReserved | Action::Release => {
                reserved = reserved.saturating_add(event.size)
            }
            Action::Reserve => reserved = reserved.saturating_sub(event.size),
            _ => {}
        }
        peak = peak.max(reserved);
    }
    (peak > 0).then_some(peak)
}
