//! Moorage's footprint beside PyTorch's, where the two measure the same thing.

use serde::Serialize;

use crate::replay::player::Played;
use crate::replay::words::size;
use crate::trace::{BlindSpot, Trace};

/// A note says so if PyTorch began a profile with this share more than the profile ever has live. With
/// twice the live bytes, most of its figure is for other work, and there is no comparison.
const INHERITED_DIVISOR: u64 = 10;
/// A profile's first event may have made a segment of this size, however small its request.
const FIRST_SEGMENT: u64 = 20 << 20;

#[derive(Serialize)]
pub(in crate::replay) struct Comparison {
    pub(super) pytorch_reserved_bytes: Option<u64>,
    /// What was allocated before a profile began.
    pub(super) baseline_bytes: u64,
    /// The two peaks, with what was left of the baseline at each moment.
    pub(super) peak_live_with_baseline_bytes: u64,
    pub(super) peak_reserved_with_baseline_bytes: u64,
    pub(in crate::replay) comparable: bool,
    /// Why not, and how to record a file that is.
    pub(super) not_comparable_because: Option<String>,
}

impl Comparison {
    pub(super) fn new(trace: &Trace, played: &Played, notes: &mut Vec<String>) -> Self {
        let peak_of = |bytes: &mut dyn Iterator<Item = u64>| {
            trace.on_baseline(bytes).take(played.ops).fold(trace.baseline.first(), u64::max)
        };
        let live = peak_of(&mut trace.live_bytes());
        // The history is kept if the baseline changes.
        let reserved = match played.history.reserved.is_empty() {
            true => trace.baseline.first().saturating_add(played.stats.peak_reserved as u64),
            false => peak_of(&mut played.history.reserved_bytes(trace)),
        };
        let inherited = trace.recorded_steps.first();
        let unexplained =
            inherited.saturating_sub(trace.peak_with_baseline).saturating_sub(FIRST_SEGMENT);
        let is_profile = !trace.baseline.changes().is_empty();
        let obstacle =
            obstacle(trace, played, is_profile && unexplained > trace.peak_with_baseline);
        if obstacle.is_none() && is_profile && unexplained > live / INHERITED_DIVISOR {
            notes.push(format!(
                "PyTorch had reserved {} when the profile began, perhaps for work that the replay \
                 does not have. Its ratio may be too high for that reason.",
                size(inherited)
            ));
        }
        Self {
            pytorch_reserved_bytes: trace.recorded_reserved,
            baseline_bytes: trace.baseline.first(),
            peak_live_with_baseline_bytes: live,
            peak_reserved_with_baseline_bytes: reserved,
            comparable: obstacle.is_none(),
            not_comparable_because: obstacle,
        }
    }
}

fn obstacle(trace: &Trace, played: &Played, began_warm: bool) -> Option<String> {
    const RECORD: &str = "Call torch.cuda.memory._record_memory_history() before the job's first \
                          allocation, and torch.cuda.memory._dump_snapshot() after its last.";
    let (reason, remedy) = match trace.blind_spot {
        Some(BlindSpot::NoHistory) => (
            "The snapshot has no history, only the moment when it was taken. What PyTorch had \
             reserved by then was for work that is not in the file.",
            RECORD,
        ),
        Some(BlindSpot::PartialHistory) => (
            "The history begins in the middle of the job, because its ring buffer was full or the \
             recording started late. So PyTorch's peak is not known, nor the work that it reserved for.",
            "Call torch.cuda.memory._record_memory_history() before the job's first allocation, with \
             a max_entries that holds all of the job, or with none.",
        ),
        Some(BlindSpot::PrivatePools) => (
            "Graphs or other private pools keep idle memory to themselves, which a replay would \
             hand out.",
            "Record a run without CUDA graphs or a MemPool.",
        ),
        Some(BlindSpot::UnknownBaseline) => {
            ("The profile does not count what was allocated before it began.", RECORD)
        }
        Some(BlindSpot::MissingFrees) => (
            "The profile lacks frees, and so has more live than PyTorch ever had. A snapshot sees \
             every thread.",
            RECORD,
        ),
        None if trace.recorded_reserved.is_none() => (
            "The file has no figure from PyTorch's GPU allocator.",
            "For one, record a snapshot with torch.cuda.memory._record_memory_history().",
        ),
        None if began_warm => (
            "PyTorch had reserved most of its memory before the profile began, for work that is not \
             in the file.",
            RECORD,
        ),
        None if played.refusal.is_some() => {
            ("The replay stopped before the end of the trace.", "Give it more memory.")
        }
        None => return None,
    };
    Some(format!("{reason} {remedy}"))
}
