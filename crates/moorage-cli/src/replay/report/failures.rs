//! The requests that failed: in the recorded program, and in the replay.

use moorage::{Limit, OutOfMemory};
use serde::Serialize;

use super::size;
use crate::replay::diagnosis::{Cause, Diagnosis};
use crate::replay::holders::Holder;
use crate::replay::trial::Verdict;
use crate::trace::{Oom, Trace};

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
    pub(super) fn new(trace: &Trace, oom: &Oom, details: Option<(Verdict, Vec<Holder>)>) -> Self {
        let (diagnosis, (verdict, holders)) = (Diagnosis::of(oom), details.unzip());
        let sentences = [diagnosis.explanation()].into_iter();
        let sentences: Vec<_> = sentences.chain(verdict.map(|it| it.sentence().into())).collect();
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
            moorage_would_serve: verdict.and_then(Verdict::would_serve),
            explanation: sentences.join(" "),
            holders: holders.unwrap_or_default(),
        }
    }
}

impl Stop {
    pub(super) fn new(
        trace: &Trace,
        ops: usize,
        refusal: &OutOfMemory,
        holders: Vec<Holder>,
    ) -> Self {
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
            holders,
        }
    }
}
