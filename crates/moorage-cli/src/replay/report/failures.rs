//! The requests that failed: in the recorded program, and in the replay.

use anyhow::Result;
use moorage::{Limit, OutOfMemory};
use serde::Serialize;

use crate::replay::diagnosis::{Cause, Diagnosis};
use crate::replay::holders::{Holder, Holders};
use crate::replay::setup::Setup;
use crate::replay::trial::{self, Verdict};
use crate::replay::words::size;
use crate::trace::Trace;

/// Of more failures than twice this, only the first and the last get holders and a trial. A program that
/// spills or retries can have a great many.
pub(super) const DETAILED_AT_EACH_END: usize = 100;

/// What the file does not say is null.
#[derive(Serialize)]
pub(in crate::replay) struct RecordedOom {
    pub(in crate::replay) after_operations: usize,
    pub(in crate::replay) requested_bytes: u64,
    pub(super) requested_at: Option<String>,
    pub(in crate::replay) live_bytes: u64,
    /// The part of the live bytes that a profile has no events for.
    pub(super) baseline_bytes: u64,
    pub(super) reserved_bytes: Option<u64>,
    pub(super) free_bytes: Option<u64>,
    pub(super) largest_gap_bytes: Option<u64>,
    /// All that the job could have had.
    pub(in crate::replay) memory_bytes: Option<u64>,
    pub(in crate::replay) cause: Cause,
    moorage_would_serve: Option<bool>,
    pub(super) explanation: String,
    pub(in crate::replay) holders: Vec<Holder>,
}

/// Where the replay itself ran out of memory.
#[derive(Serialize)]
pub(in crate::replay) struct Stop {
    pub(in crate::replay) after_operations: usize,
    pub(in crate::replay) id: i128,
    pub(in crate::replay) requested_bytes: u64,
    pub(super) requested_at: Option<String>,
    pub(in crate::replay) live_bytes: u64,
    pub(super) reserved_bytes: u64,
    pub(super) largest_gap_bytes: u64,
    pub(super) explanation: String,
    pub(in crate::replay) error: String,
    pub(in crate::replay) holders: Vec<Holder>,
}

fn name_of(trace: &Trace, site: Option<u32>) -> Option<String> {
    let site = &trace.sites[site? as usize];
    let inner = site.inner.as_ref().map(|inner| format!(", through {inner}"));
    Some(format!("{}{}", site.frame, inner.unwrap_or_default()))
}

impl RecordedOom {
    pub(super) fn all(trace: &Trace, setup: &Setup) -> Result<Vec<Self>> {
        let diagnoses = trace.ooms.iter().map(Diagnosis::of);
        let mut ooms: Vec<_> = diagnoses.map(|diagnosis| Self::new(trace, &diagnosis)).collect();
        let between = DETAILED_AT_EACH_END..ooms.len().saturating_sub(DETAILED_AT_EACH_END);
        let indices: Vec<_> = (0..ooms.len()).filter(|index| !between.contains(index)).collect();
        let detailed: Vec<_> = indices.iter().map(|&it| Diagnosis::of(&trace.ooms[it])).collect();
        let mut holders = Holders::of(trace);
        for (index, verdict) in indices.into_iter().zip(trial::judge(trace, setup, &detailed)?) {
            ooms[index].add_details(verdict, holders.after(trace.ooms[index].after));
        }
        Ok(ooms)
    }

    fn add_details(&mut self, verdict: Verdict, holders: Vec<Holder>) {
        self.explanation = format!("{} {}", self.explanation, verdict.sentence());
        (self.moorage_would_serve, self.holders) = (verdict.would_serve(), holders);
    }

    fn new(trace: &Trace, diagnosis @ Diagnosis { oom, .. }: &Diagnosis) -> Self {
        Self {
            after_operations: oom.after,
            requested_bytes: oom.requested,
            requested_at: name_of(trace, oom.site),
            live_bytes: oom.live,
            baseline_bytes: oom.baseline,
            reserved_bytes: oom.reserved,
            free_bytes: oom.free,
            largest_gap_bytes: oom.largest_gap,
            memory_bytes: diagnosis.memory(),
            cause: diagnosis.cause(),
            moorage_would_serve: None,
            explanation: diagnosis.explanation(),
            holders: Vec::new(),
        }
    }
}

impl Stop {
    pub(super) fn new(trace: &Trace, ops: usize, refusal: &OutOfMemory) -> Self {
        let allocation = trace.allocation_of(trace.ops[ops]);
        let (requested, live) =
            (allocation.size as u64, trace.live_bytes().take(ops).last().unwrap_or(0));
        let needed = size(live + requested);
        let explanation = match refusal.limit.filter(|_| refusal.met == Limit::Pool) {
            None => format!(
                "The trace needs {needed} at once here, and the device or a domain ran out. With \
                 --device sim and no --verify, a replay takes no memory."
            ),
            Some(limit) if needed.0 > limit => format!(
                "The trace is too big for the limit: it needs {needed} at once here, which is {} \
                 more. --fit finds a limit that is enough.",
                size((needed.0 - limit) as u64)
            ),
            Some(_) => format!(
                "The trace needs {needed} at once here, which is within the limit, but the memory is \
                 fragmented: pages and segments that are partly in use take the rest. --fit finds a \
                 limit that is enough."
            ),
        };
        Self {
            after_operations: ops,
            id: allocation.id,
            requested_bytes: requested,
            requested_at: name_of(trace, allocation.site),
            live_bytes: live,
            reserved_bytes: refusal.reserved as u64,
            largest_gap_bytes: refusal.largest_gap as u64,
            explanation,
            error: refusal.to_string(),
            holders: Holders::of(trace).after(ops),
        }
    }
}
