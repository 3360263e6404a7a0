//! What a report must own up to: what was dropped, inferred or left out.

use super::failures::DETAILED_AT_EACH_END;
use crate::replay::Args;
use crate::replay::words::{counted, size};
use crate::trace::Trace;

pub(super) fn on_reading(trace: &Trace) -> Vec<String> {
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

pub(super) fn on_answers(args: &Args, trace: &Trace, is_comparable: bool) -> Vec<String> {
    let mut notes = Vec::new();
    if args.limit.is_some() && is_comparable {
        notes.push(
            "Moorage had a limit to keep it small, and PyTorch did not have that one.".into(),
        );
    }
    if args.fit && !trace.ooms.is_empty() {
        notes.push(
            "The smallest limit is for what the job got, without what it was refused.".into(),
        );
    }
    if trace.ooms.len() > 2 * DETAILED_AT_EACH_END {
        notes.push(format!(
            "Only the first and the last {DETAILED_AT_EACH_END} failures have holders and \
             Moorage's answer."
        ));
    }
    notes
}
