//! Why a recorded request failed, as far as its file can tell.

use serde::Serialize;

use super::words::size;
use crate::trace::Oom;

const MIB: u64 = 1 << 20;
/// PyTorch keeps requests up to this size apart, and may add as much to a larger block.
const LARGEST_SMALL: u64 = MIB;
/// A driver may refuse a request that all but fills what it says is free. With this much to spare, it
/// was something else that refused.
const DRIVERS_MARGIN: u64 = 64 * MIB;
/// A job that needs more than this share of its memory has next to no room for any allocator.
const NEARLY_FULL: f64 = 0.98;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    TooBig,
    /// The job needed more than it is known to have had, but the file does not say what it had.
    ProbablyTooBig,
    Fragmented,
    /// The job met a cap, and the device had room.
    Capped,
}

pub(super) struct Diagnosis<'a> {
    pub(super) oom: &'a Oom,
    /// What any allocator would have needed.
    needed: u64,
    /// The least and the most memory that the job can have had.
    pub(super) least: u64,
    most: Option<u64>,
    is_capped: bool,
}

/// What PyTorch asks of the driver for a request that none of its gaps can serve.
fn segment_for(requested: u64) -> u64 {
    match requested {
        0..=LARGEST_SMALL => 2 * MIB,
        _ if requested < 10 * MIB => 20 * MIB,
        _ => requested.checked_next_multiple_of(2 * MIB).unwrap_or(requested),
    }
}

impl<'a> Diagnosis<'a> {
    pub(super) fn of(oom: &'a Oom) -> Self {
        let needed = oom.live.saturating_add(oom.kept_for_graphs).saturating_add(oom.requested);
        let segment = segment_for(oom.requested);
        let is_capped = oom.free >= Some(segment.saturating_add(DRIVERS_MARGIN));
        let (least, most) = match (oom.reserved, oom.free.filter(|_| !is_capped)) {
            (Some(reserved), Some(free)) => {
                // If the driver refused what it had free, those bytes may not have been the job's to take.
                let all = reserved.saturating_add(free);
                (if free < segment { all } else { reserved }, Some(all))
            }
            // It had no room left for a segment, or the request would have been served.
            (Some(reserved), None) => {
                let most = reserved.saturating_add(segment - 1);
                (reserved, Some(most.min(oom.device_size.unwrap_or(most))))
            }
            (None, _) => (oom.earlier_peak, None),
        };
        Self { oom, needed, least, most, is_capped }
    }

    pub(super) fn cause(&self) -> Cause {
        match self.needed <= self.least {
            true => Cause::Fragmented,
            false if self.is_capped => Cause::Capped,
            false if self.is_hopeless() => Cause::TooBig,
            false => Cause::ProbablyTooBig,
        }
    }

    /// Whether the job needed more than it can have had.
    pub(super) fn is_hopeless(&self) -> bool {
        self.most.is_some_and(|most| self.needed > most)
    }

    /// The memory that the job had, if the file says.
    pub(super) fn memory(&self) -> Option<u64> {
        self.most.filter(|&most| most == self.least)
    }

    /// The share of the memory that would have been in use with the request.
    fn fullness(&self) -> f64 {
        self.needed as f64 / self.least.max(1) as f64
    }

    fn sentence_on_cause(&self) -> String {
        let Self { oom, needed, least, .. } = *self;
        let (request, need, had) = (size(oom.requested), size(needed), size(least));
        let (short, unused) =
            (needed.saturating_sub(least), least.saturating_sub(needed - oom.requested));
        let (short, unused) = (size(short), size(unused));
        match (self.cause(), self.memory()) {
            (Cause::TooBig, Some(_)) => {
                format!(
                    "The job was too big: it needed {need} at once and had {had}, which is {short} short."
                )
            }
            (Cause::TooBig, None) => format!(
                "The job was too big: it needed {need} at once, which is {short} more than it had \
                 reserved, and the device did not have that much left."
            ),
            (Cause::ProbablyTooBig, _) => format!(
                "The job was probably too big: it needed {need} at once, and the file shows only \
                 that it had at least {had}."
            ),
            (Cause::Capped, _) if self.is_hopeless() => format!(
                "The job was too big for its share of the device: it needed {need} at once and was \
                 stopped at {had}."
            ),
            (Cause::Capped, _) => format!(
                "The job was too big for its share of the device, unless the {unused} that lay in gaps \
                 made the difference: it needed {need} at once and was stopped at {had}."
            ),
            (Cause::Fragmented, _) if oom.reserved.is_none() => format!(
                "The memory was fragmented, unless another program took some: the job needed {need} \
                 at once, and had held {had} before."
            ),
            (Cause::Fragmented, _) => format!(
                "The memory was fragmented: {unused} of {had} was unused, but PyTorch found no piece \
                 of {request} in it. With the request, {:.1}% would have been in use.",
                100.0 * self.fullness()
            ),
        }
    }

    /// The cause, and whatever else played a part.
    pub(super) fn explanation(&self) -> String {
        let (oom, mut text) = (self.oom, self.sentence_on_cause());
        if self.memory().is_some() && self.cause() == Cause::Fragmented {
            if oom.free >= Some(oom.requested) {
                let segment = size(segment_for(oom.requested));
                text += &format!(" PyTorch asks the driver for {segment} to serve such a request.");
            }
            if self.fullness() > NEARLY_FULL {
                text += " A job that is so close to full may soon fail under any allocator.";
            }
        }
        if let Some(free) = oom.free.filter(|_| self.is_capped) {
            text += &format!(
                " The device had {} free, so look for a cap such as set_per_process_memory_fraction.",
                size(free)
            );
        }
        if oom.largest_gap > Some(LARGEST_SMALL) && oom.largest_gap >= Some(oom.requested) {
            text += " The largest gap was large enough, but PyTorch keeps each gap for one stream \
                     and one range of sizes.";
        }
        if oom.kept_for_graphs > 0 {
            let kept = size(oom.kept_for_graphs);
            text += &format!(
                " The need includes {kept} that graphs and other private pools keep idle."
            );
        }
        text
    }
}
