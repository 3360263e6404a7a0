//! From one device's events to a trace.
//!
//! A profile has events only from its own time, and from the threads that it follows. But a GPU's
//! events carry the allocator's counters, which see everything.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::Memory;
use crate::trace::builder::{Builder, Keys};
use crate::trace::{BlindSpot, Oom, Trace};

struct Pairing {
    builder: Builder,
    /// Whether the counters are a caching allocator's. The CPU's only add up the events.
    has_counters: bool,
    /// What is left of the first baseline, by the frees that had no allocation.
    unfreed_baseline: u64,
    /// The end of each live block for which the file has no free, by its address.
    never_freed: BTreeMap<i128, i128>,
}

/// `events` are in the order of time, and there is at least one.
pub(super) fn pair(events: &[Memory], device_size: Option<u64>) -> Result<Trace> {
    let reserved = events.iter().map(|event| event.reserved).max().filter(|&peak| peak > 0);
    let baseline = events[0].allocated_before();
    let mut pairing = Pairing {
        builder: Builder::new("PyTorch profile", Keys::Addresses),
        has_counters: reserved.is_some() && baseline.is_some(),
        unfreed_baseline: baseline.unwrap_or(0),
        never_freed: BTreeMap::new(),
    };
    pairing.note_baseline(baseline);
    for (event, is_freed) in events.iter().zip(are_freed(events)) {
        pairing.read_counters(event);
        if event.is_oom {
            pairing.oom(event, device_size);
        } else if event.bytes != 0 {
            let context = || format!("the event at time {}", event.time);
            pairing.alloc_or_free(event, is_freed).with_context(context)?;
        }
        pairing.note_baseline(event.allocated());
    }
    let trace = pairing.builder.finish();
    let counted_peak =
        events.iter().filter_map(|it| it.allocated().max(it.allocated_before())).max();
    let blind_spot = match counted_peak.filter(|_| pairing.has_counters) {
        Some(peak) => (trace.peak_live > peak).then_some(BlindSpot::MissingFrees),
        None => reserved.map(|_| BlindSpot::UnknownBaseline),
    };
    Ok(Trace { recorded_reserved: reserved.map(i64::cast_unsigned), blind_spot, ..trace })
}

/// For each event, whether the next one at its address is a free.
fn are_freed(events: &[Memory]) -> Vec<bool> {
    let mut next_is_free = HashMap::default();
    let look_ahead = |event: &Memory| {
        let address = event.address.filter(|_| event.bytes != 0 && !event.is_oom);
        address.and_then(|address| next_is_free.insert(address, event.bytes < 0)) == Some(true)
    };
    let mut are_freed: Vec<_> = events.iter().rev().map(look_ahead).collect();
    are_freed.reverse();
    are_freed
}

impl Pairing {
    fn alloc_or_free(&mut self, event: &Memory, is_freed: bool) -> Result<()> {
        let address = event.address.context(
            "its memory events have no Addr, so frees cannot be paired; record with a newer PyTorch",
        )?;
        let size = event.bytes.unsigned_abs();
        if event.bytes < 0 {
            if self.builder.size_of(address).is_none() {
                self.unfreed_baseline = self.unfreed_baseline.saturating_sub(size);
            }
            return self.builder.free(address, None, 0);
        }
        let end = address.saturating_add(size.into());
        let expected =
            self.unfreed_baseline.saturating_add(self.builder.live_bytes()).saturating_add(size);
        if !self.has_counters || event.allocated().is_some_and(|counted| counted < expected) {
            self.free_those_within(address, end)?;
        }
        match is_freed {
            true => self.never_freed.remove(&address),
            false => self.never_freed.insert(address, end),
        };
        self.builder.alloc(address, size, 0, None)
    }

    /// A block whose bytes are handed out again was freed, by a thread that the profile did not follow.
    fn free_those_within(&mut self, start: i128, end: i128) -> Result<()> {
        while let Some((&lost, &its_end)) = self.never_freed.range(..end).next_back()
            && its_end > start
        {
            self.never_freed.remove(&lost);
            self.builder.infer_free(lost, 0)?;
        }
        Ok(())
    }

    fn oom(&mut self, event: &Memory, device_size: Option<u64>) {
        let reserved = u64::try_from(event.reserved).ok().filter(|&it| it > 0);
        let counted = event.allocated().filter(|_| self.has_counters);
        let baseline = self.baseline(counted);
        let live = counted.unwrap_or(self.builder.live_bytes().saturating_add(baseline));
        let earlier_peak = self.builder.trace.peak_with_baseline;
        let oom = self.builder.oom(event.bytes.unsigned_abs());
        *oom = Oom { live, baseline, earlier_peak, reserved, device_size, ..*oom };
    }

    /// Takes from an event what other threads have done since the last one.
    fn read_counters(&mut self, event: &Memory) {
        let before = event.allocated_before();
        self.note_baseline(before);
        let expected = self.unfreed_baseline.saturating_add(self.builder.live_bytes());
        let Trace { recorded_steps, ops, unseen_frees, .. } = &mut self.builder.trace;
        if let Some(counted) = before.filter(|_| self.has_counters) {
            *unseen_frees = expected.saturating_sub(counted).max(*unseen_frees);
        }
        if event.reserved > 0 {
            recorded_steps.set(ops.len(), event.reserved.cast_unsigned());
        }
    }

    /// What the trace does not have of the bytes that the allocator `counted` as live.
    fn baseline(&self, counted: Option<u64>) -> u64 {
        let counted = counted.filter(|_| self.has_counters);
        counted.map_or(self.unfreed_baseline, |all| all.saturating_sub(self.builder.live_bytes()))
    }

    fn note_baseline(&mut self, counted: Option<u64>) {
        let bytes = self.baseline(counted);
        let all = self.builder.live_bytes().saturating_add(bytes);
        let Trace { baseline, peak_with_baseline, ops, .. } = &mut self.builder.trace;
        baseline.set(ops.len(), bytes);
        *peak_with_baseline = all.max(*peak_with_baseline);
    }
}
