//! The memory events of PyTorch's profiler, in Chrome's trace format.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::builder::{Builder, Keys};
use super::{Trace, choose_device};

#[derive(Deserialize)]
struct File {
    #[serde(rename = "traceEvents")]
    events: MemoryEvents,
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
            if event.name.is_some_and(|name| name.get() == r#""[memory]""#) {
                let bad = |cause| A::Error::custom(format_args!("a memory event is bad ({cause})"));
                self.0.push(event.to_memory().map_err(bad)?);
            }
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
    let MemoryEvents(all) = match text.trim_ascii_start() {
        [b'[', ..] => serde_json::from_slice(text)?,
        _ => serde_json::from_slice::<File>(text)?.events,
    };
    anyhow::ensure!(!all.is_empty(), "it has no memory events; record with profile_memory=True");
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    for event in all {
        let name = match event.device_type {
            0 => "cpu".into(),
            1 => format!("cuda:{}", event.device_id),
            other => format!("type{other}:{}", event.device_id),
        };
        devices.entry(name).or_default().push(event);
    }
    let (mut events, devices) = choose_device(devices.into_iter().collect(), device)?;
    // Each thread's events are written together, so file order is not time order.
    events.sort_by(|a, b| a.time.total_cmp(&b.time).then(a.index.cmp(&b.index)));
    let mut builder = Builder::new("PyTorch profile", Keys::Addresses);
    for event in events.iter().filter(|event| event.bytes != 0) {
        let address = event.address.context(
            "its memory events have no Addr, so frees cannot be paired; record with a newer PyTorch",
        )?;
        match u64::try_from(event.bytes) {
            Ok(size) => builder.alloc(address, size, 0),
            Err(_) => builder.free(address, None, 0),
        }
        .with_context(|| format!("the event at time {}", event.time))?;
    }
    let reserved = events.iter().map(|event| event.reserved).max().filter(|&peak| peak > 0);
    Ok(Trace { devices, recorded_reserved: reserved.map(i64::cast_unsigned), ..builder.finish() })
}
