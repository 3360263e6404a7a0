//! What a replay prints.

use std::fmt;
use std::sync::Arc;

use crate::trace::Trace;
use moorage::region::Domain;
use moorage::{ByteSize, Device, Pool};
use serde::Serialize;

use super::player::Played;

#[derive(Serialize)]
pub(super) struct Report<'a> {
    file: String,
    format: &'a str,
    /// The file's devices, the replayed one first.
    trace_devices: &'a [String],
    device: &'a str,
    memory: String,
    domains: Vec<&'a str>,
    /// Those of `domains` that keep a pool of pages from packing as tightly as it would alone.
    domains_without_overlap: Vec<&'a str>,
    allocations: usize,
    frees: usize,
    unmatched_frees: usize,
    preexisting_allocations: usize,
    streams: usize,
    peak_live_bytes: u64,
    peak_reserved_bytes: u64,
    pytorch_reserved_bytes: Option<u64>,
    driver_calls: u64,
    driver_calls_saved: u64,
    registrations: u64,
    peak_keys: Option<usize>,
    peak_registered_bytes: Option<u64>,
    ns_per_op: f64,
    verified: bool,
}

impl<'a> Report<'a> {
    pub(super) fn new(
        file: String,
        trace: &'a Trace,
        device: &'a Device,
        pool: &Pool,
        domains: &'a [Arc<dyn Domain>],
        Played { elapsed, stats, peak_registered, .. }: &Played,
        verified: bool,
    ) -> Self {
        Self {
            file,
            format: trace.format,
            trace_devices: &trace.devices,
            device: device.name(),
            memory: pool.memory_type().kind.to_string(),
            domains: domains.iter().map(|it| it.name()).collect(),
            domains_without_overlap: domains
                .iter()
                .filter(|it| !it.allows_overlap())
                .map(|it| it.name())
                .collect(),
            allocations: trace.allocations.len(),
            frees: trace.frees(),
            unmatched_frees: trace.unmatched_frees,
            preexisting_allocations: trace.preexisting,
            streams: trace.streams,
            peak_live_bytes: trace.peak_live,
            peak_reserved_bytes: stats.peak_reserved as u64,
            pytorch_reserved_bytes: trace.recorded_reserved,
            driver_calls: stats.driver_calls,
            driver_calls_saved: (trace.ops.len() as u64).saturating_sub(stats.driver_calls),
            registrations: stats.registrations,
            peak_keys: peak_registered.map(|it| it.keys),
            peak_registered_bytes: peak_registered.map(|it| it.bytes as u64),
            ns_per_op: elapsed.as_nanos() as f64 / trace.ops.len().max(1) as f64,
            verified,
        }
    }

    fn footprint(&self, bytes: u64) -> String {
        let size = ByteSize(bytes as usize);
        match self.peak_live_bytes {
            0 => size.to_string(),
            live => format!("{size} ({:.3} times live)", bytes as f64 / live as f64),
        }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: fmt::Arguments| writeln!(f, "{name:<18}{value}");
        row("trace", format_args!("{} ({})", self.file, self.format))?;
        if let [chosen, others @ ..] = self.trace_devices {
            let choice = format!("; --trace-device can choose {}", others.join(", "));
            row(
                "recorded on",
                format_args!("{chosen}{}", if others.is_empty() { "" } else { &choice }),
            )?;
        }
        row("device", format_args!("{} ({} memory)", self.device, self.memory))?;
        if !self.domains.is_empty() {
            let note = match self.domains_without_overlap.join(", ") {
                names if names.is_empty() => names,
                names => format!(" (keys cannot overlap in {names})"),
            };
            row("domains", format_args!("{}{note}", self.domains.join(", ")))?;
        }
        row("operations", format_args!("{} allocations, {} frees", self.allocations, self.frees))?;
        if self.streams > 1 {
            row("streams", format_args!("{}", self.streams))?;
        }
        if self.preexisting_allocations > 0 {
            let count = self.preexisting_allocations;
            row(
                "already live",
                format_args!("{count} blocks from before the recording, allocated first"),
            )?;
        }
        if self.unmatched_frees > 0 {
            row("skipped", format_args!("{} frees without an allocation", self.unmatched_frees))?;
        }
        row("peak live", format_args!("{}", ByteSize(self.peak_live_bytes as usize)))?;
        row("peak reserved", format_args!("{}", self.footprint(self.peak_reserved_bytes)))?;
        if let Some(bytes) = self.pytorch_reserved_bytes {
            row("PyTorch reserved", format_args!("{}", self.footprint(bytes)))?;
        }
        row(
            "driver calls",
            format_args!("{} ({} saved)", self.driver_calls, self.driver_calls_saved),
        )?;
        if self.registrations > 0 {
            let share = 100.0 * self.registrations as f64 / self.allocations as f64;
            row(
                "registrations",
                format_args!("{} ({share:.2}% of allocations)", self.registrations),
            )?;
        }
        if let (Some(keys), Some(bytes)) = (self.peak_keys, self.peak_registered_bytes) {
            row("peak keys", format_args!("{keys} in each domain"))?;
            row("peak registered", format_args!("{}", self.footprint(bytes)))?;
        }
        let included = if self.verified { "growth and verification" } else { "growth" };
        row("time", format_args!("{:.0} ns per operation, {included} included", self.ns_per_op))?;
        if self.verified {
            let keys = if self.domains.is_empty() { "" } else { ", and had a key in each domain" };
            row("verified", format_args!("every buffer kept its stamps{keys}"))?;
        }
        Ok(())
    }
}
