//! What a replay found. These fields are its JSON, and the text and the plot show the same.

mod comparison;
mod failures;
mod notes;
mod text;

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use self::comparison::Comparison;
use self::failures::{RecordedOom, Stop};
use super::holders::{Holder, Holders};
use super::{Args, Findings};
use crate::trace::Trace;

#[derive(Serialize)]
pub(super) struct Report<'a> {
    pub(super) file: String,
    format: &'a str,
    /// The file's devices, the replayed one first.
    trace_devices: &'a [String],
    device: &'a str,
    memory: String,
    domains: Vec<&'a str>,
    /// Those of `domains` that keep a pool of pages from packing as tightly as it would alone.
    domains_without_overlap: Vec<&'a str>,
    /// If not, the replay's figures are those up to `stop`.
    completed: bool,
    trace_operations: usize,
    allocations: usize,
    frees: usize,
    unmatched_frees: usize,
    inferred_frees: usize,
    dropped_line: Option<usize>,
    preexisting_allocations: usize,
    streams: usize,
    pub(super) peak_live_bytes: u64,
    pub(super) peak_after_operations: usize,
    peak_reserved_bytes: u64,
    #[serde(flatten)]
    pub(super) comparison: Comparison,
    pub(super) limit_bytes: Option<u64>,
    pub(super) smallest_limit_bytes: Option<u64>,
    driver_calls: u64,
    driver_calls_saved: u64,
    registrations: u64,
    peak_keys: Option<usize>,
    peak_registered_bytes: Option<u64>,
    ns_per_op: f64,
    verified: bool,
    /// What was dropped, inferred or done otherwise than asked, in sentences.
    notes: Vec<String>,
    /// At the peak.
    pub(super) holders: Vec<Holder>,
    pub(super) ooms: Vec<RecordedOom>,
    ooms_on_other_devices: BTreeMap<&'a str, usize>,
    pub(super) stop: Option<Stop>,
}

/// The most live bytes within the first `ops` operations, and after how many they were first reached.
fn peak_within(trace: &Trace, ops: usize) -> (u64, usize) {
    let higher = |best: (u64, usize), now: (u64, usize)| if now.0 > best.0 { now } else { best };
    trace.live_bytes().zip(1..=ops).fold((0, 0), higher)
}

impl<'a> Report<'a> {
    pub(super) fn new(
        file: String,
        args: &Args,
        trace: &'a Trace,
        Findings { setup, played, smallest_limit }: &'a Findings,
        mut notes: Vec<String>,
    ) -> Result<Self> {
        let (peak_live, peak_after) = peak_within(trace, played.ops);
        let frees = trace.ops[..played.ops].iter().filter(|op| op.is_free).count();
        let stop = played.refusal.as_ref().map(|refusal| Stop::new(trace, played.ops, refusal));
        let domains = setup.domains.iter();
        let without_overlap = domains.clone().filter(|it| !it.allows_overlap());
        let elsewhere = trace.ooms_elsewhere.iter().map(|(name, ooms)| (&**name, *ooms));
        notes.extend(notes::on_reading(trace));
        let comparison = Comparison::new(trace, played, &mut notes);
        notes.extend(notes::on_answers(args, trace, comparison.comparable));
        Ok(Self {
            file,
            format: trace.format,
            trace_devices: &trace.devices,
            device: setup.device.name(),
            memory: setup.source.memory_type().kind.to_string(),
            domains: domains.map(|it| it.name()).collect(),
            domains_without_overlap: without_overlap.map(|it| it.name()).collect(),
            completed: stop.is_none(),
            trace_operations: trace.ops.len(),
            allocations: played.ops - frees,
            frees,
            unmatched_frees: trace.unmatched_frees,
            inferred_frees: trace.inferred_frees,
            dropped_line: trace.dropped_line,
            preexisting_allocations: trace.preexisting,
            streams: trace.streams,
            peak_live_bytes: peak_live,
            peak_after_operations: peak_after,
            peak_reserved_bytes: played.stats.peak_reserved as u64,
            comparison,
            limit_bytes: args.limit.map(|limit| limit.0 as u64),
            smallest_limit_bytes: smallest_limit.clone().and_then(Result::ok).map(|it| it as u64),
            driver_calls: played.stats.driver_calls,
            driver_calls_saved: (played.ops as u64).saturating_sub(played.stats.driver_calls),
            registrations: played.stats.registrations,
            peak_keys: played.peak_registered.map(|it| it.keys),
            peak_registered_bytes: played.peak_registered.map(|it| it.bytes as u64),
            ns_per_op: played.elapsed.as_nanos() as f64 / played.ops.max(1) as f64,
            verified: args.verify,
            notes,
            holders: Holders::of(trace).after(peak_after),
            ooms: RecordedOom::all(trace, setup)?,
            ooms_on_other_devices: elsewhere.collect(),
            stop,
        })
    }
}
