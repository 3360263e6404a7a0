//! The memory events of PyTorch's profiler, in Chrome's trace format.

mod pairing;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Recording, Trace, read_one_device};

#[derive(Deserialize)]
struct File<'a> {
    #[serde(rename = "traceEvents")]
    events: MemoryEvents,
    /// A file is of use whatever this has.
    #[serde(borrow, rename = "deviceProperties")]
    gpus: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Gpu {
    id: i64,
    #[serde(rename = "totalGlobalMem")]
    size: u64,
}

/// Other events give these keys any type, so they are parsed only for memory events.
#[derive(Deserialize)]
struct AnyEvent<'a> {
    #[serde(borrow)]
    name: Option<&'a RawValue>,
    ts: Option<&'a RawValue>,
    args: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Memory {
    #[serde(skip)]
    time: f64,
    #[serde(skip)]
    is_oom: bool,
    #[serde(rename = "Ev Idx", default)]
    index: i64,
    #[serde(rename = "Bytes")]
    bytes: i64,
    #[serde(rename = "Addr")]
    address: Option<i128>,
    #[serde(rename = "Device Type")]
    device_type: i64,
    #[serde(rename = "Device Id")]
    device_id: i64,
    #[serde(rename = "Total Reserved", default)]
    reserved: i64,
    #[serde(rename = "Total Allocated")]
    allocated: Option<i64>,
}

impl Memory {
    fn allocated(&self) -> Option<u64> {
        self.allocated?.try_into().ok()
    }

    fn allocated_before(&self) -> Option<u64> {
        let change = if self.is_oom { 0 } else { self.bytes };
        Some(self.allocated()?.saturating_add_signed(change.saturating_neg()))
    }
}

struct MemoryEvents(Vec<Memory>);

impl<'de> Deserialize<'de> for MemoryEvents {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for MemoryEvents {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut events: A) -> Result<Self, A::Error> {
        while let Some(event) = events.next_element::<AnyEvent>()? {
            let is_oom = match event.name.map(RawValue::get) {
                Some(r#""[memory]""#) => false,
                Some(r#""[OutOfMemory]""#) => true,
                _ => continue,
            };
            let bad = |cause| A::Error::custom(format_args!("a memory event is bad ({cause})"));
            self.0.push(Memory { is_oom, ..event.to_memory().map_err(bad)? });
        }
        Ok(self)
    }
}

impl AnyEvent<'_> {
    fn to_memory(&self) -> Result<Memory> {
        let time = self.ts.and_then(|ts| ts.get().trim_matches('"').parse().ok());
        let memory = serde_json::from_str(self.args.context("it has no args")?.get())?;
        Ok(Memory { time: time.context("it has no time")?, ..memory })
    }
}

pub(super) fn parse(text: &[u8], device: Option<&str>) -> Result<Trace> {
    let File { events: MemoryEvents(all), gpus } = match text.trim_ascii_start() {
        [b'[', ..] => File { events: serde_json::from_slice(text)?, gpus: None },
        _ => serde_json::from_slice(text)?,
    };
    anyhow::ensure!(!all.is_empty(), "it has no memory events; record with profile_memory=True");
    let gpus: Vec<Gpu> =
        gpus.and_then(|it| serde_json::from_str(it.get()).ok()).unwrap_or_default();
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    for event in all {
        let name = match event.device_type {
            0 => "cpu".into(),
            1 => format!("cuda:{}", event.device_id),
            other => format!("type{other}:{}", event.device_id),
        };
        devices.entry(name).or_default().push(event);
    }
    let recording = |(device, content): (_, Vec<Memory>)| {
        let ooms = content.iter().filter(|event| event.is_oom).count();
        Recording { device, events: content.len(), ooms, content }
    };
    read_one_device(devices.into_iter().map(recording).collect(), device, |mut events| {
        // Each thread's events are written together, so file order is not time order.
        events.sort_by(|a, b| a.time.total_cmp(&b.time).then(a.index.cmp(&b.index)));
        let is_it = |gpu: &&Gpu| events[0].device_type == 1 && gpu.id == events[0].device_id;
        pairing::pair(&events, gpus.iter().find(is_it).map(|gpu| gpu.size))
    })
}
