//! What a replay found. These fields are its JSON, and the text and the plot show the same.

mod comparison;
mod failures;
mod text;

use std::collections::BTreeMap;

use anyhow::Result;
use moorage::ByteSize;
use serde::Serialize;

use self::comparison::Comparison;
pub(super) use self::failures::{RecordedOom, Stop};
use super::diagnosis::Diagnosis;
use super::holders::{self, Holder};
use super::{Args, Findings, trial};
use crate::trace::Trace;

/// Of more failures than twice this, only the first and the last get holders and a trial. A program that
/// spills or retries can have a great many.
const DETAILED_AT_EACH_END: usize = 100;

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

pub(super) fn size(bytes: u64) -> ByteSize {
    ByteSize(bytes as usize)
}

/// Such as `1 block` or `2 blocks`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl<'a> Report<'a> {
    pub(super) fn new(
        file: String,
        args: &Args,
        trace: &'a Trace,
        Findings { setup, played, smallest_limit }: &'a Findings,
        mut notes: Vec<String>,
    ) -> Result<Self> {
        let first_highest =
            |best: (u64, usize), now: (u64, usize)| if now.0 > best.0 { now } else { best };
        let (peak_live, peak_after) =
            trace.live_bytes().zip(1..=played.ops).fold((0, 0), first_highest);
        let is_detailed =
            |index: usize| index.min(trace.ooms.len() - 1 - index) < DETAILED_AT_EACH_END;
        let detailed = trace.ooms.iter().enumerate().filter(|&(index, _)| is_detailed(index));
        let detailed: Vec<_> = detailed.map(|(_, oom)| Diagnosis::of(oom)).collect();
        let moments = detailed.iter().map(|it| it.oom.after).chain([peak_after]);
        let moments: Vec<_> = moments.chain(played.refusal.as_ref().map(|_| played.ops)).collect();
        let holders = holders::at_each(trace, &moments);
        let mut verdicts = trial::judge(trace, setup, &detailed)?.into_iter();
        let ooms = trace.ooms.iter().enumerate().map(|(index, oom)| {
            let details =
                is_detailed(index).then(|| Some((verdicts.next()?, holders[&oom.after].clone())));
            RecordedOom::new(trace, oom, details.flatten())
        });
        let stop = played.refusal.as_ref();
        let stop =
            stop.map(|refusal| Stop::new(trace, played.ops, refusal, holders[&played.ops].clone()));
        let frees = trace.ops[..played.ops].iter().filter(|op| op.is_free).count();
        let names = |keep: fn(bool) -> bool| {
            setup
                .domains
                .iter()
                .filter(|it| keep(it.allows_overlap()))
                .map(|it| it.name())
                .collect()
        };
        notes.extend(notes_on_reading(trace));
        if args.fit && !trace.ooms.is_empty() {
            notes.push(
                "The smallest limit is for what the job got, without what it was refused.".into(),
            );
        }
        if trace.ooms.len() > detailed.len() {
            notes.push(format!(
                "Only the first and the last {DETAILED_AT_EACH_END} failures have holders and \
                 Moorage's answer."
            ));
        }
        Ok(Self {
            file,
            format: trace.format,
            trace_devices: &trace.devices,
            device: setup.device.name(),
            memory: setup.source.memory_type().kind.to_string(),
            domains: names(|_| true),
            domains_without_overlap: names(|overlaps| !overlaps),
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
            comparison: Comparison::new(trace, played, &mut notes),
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
            holders: holders[&peak_after].clone(),
            ooms: ooms.collect(),
            ooms_on_other_devices: trace
                .ooms_elsewhere
                .iter()
                .map(|(name, ooms)| (&**name, *ooms))
                .collect(),
            stop,
        })
    }
}

fn notes_on_reading(trace: &Trace) -> Vec<String> {
    let mut notes = Vec::new();
    if trace.preexisting > 0 {
        let blocks = counted(trace.preexisting, "block");
        notes.push(format!("Allocated first: {blocks} from before the recording."));
    }
    if trace.unmatched_frees > 0 {
        let frees = counted(trace.unmatched_frees, "free");
        notes.push(format!("Skipped {frees} of what was allocated before the recording."));
    }
    if trace.inferred_frees > 0 {
        notes.push(format!(
            "Inferred {} that the file lacks, each just before its bytes were allocated again. So \
             the live bytes may be too high. A profile lacks the frees of threads that it does not \
             follow.",
            counted(trace.inferred_frees, "free")
        ));
    }
    if trace.unseen_frees > 0 {
        notes.push(format!(
            "PyTorch's counter shows up to {} freed by threads that the profile does not follow. The \
             live bytes without the baseline may be too high by that much.",
            size(trace.unseen_frees)
        ));
    }
    if let Some(line) = trace.dropped_line {
        notes.push(format!("Dropped the last row, on line {line}, which was cut short."));
    }
    for (device, ooms) in &trace.ooms_elsewhere {
        notes.push(format!(
            "{device} ran out of memory, in {}. See --trace-device {device}.",
            counted(*ooms, "request")
        ));
    }
    notes
}
