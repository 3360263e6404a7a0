//! Whether Moorage would have served a request that failed, in the same memory.
//!
//! The answer must not depend on the machine that asks. So the trace is played up to each failure on a
//! simulated GPU with CUDA's page sizes, and the request is made there.

use anyhow::Result;
use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::{ByteSize, Device, Kind};

use super::diagnosis::{Cause, Diagnosis};
use super::player::Player;
use super::setup::{self, Setup};
use crate::trace::Trace;

/// The recorded program too had its memory in whole ones.
const PAGE_OF_CUDA: usize = 2 << 20;
const LARGE_PAGE_OF_CUDA: ByteSize = ByteSize::mib(32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Served,
    Refused,
    /// No allocator could have served it.
    Impossible,
    RanOutEarlier,
    /// It would have needed more memory than the file proves that there was.
    Unknown,
}

impl Verdict {
    pub(super) fn would_serve(self) -> Option<bool> {
        (self != Self::Unknown).then_some(self == Self::Served)
    }

    pub(super) fn sentence(self) -> &'static str {
        match self {
            Self::Served => "Moorage would have served this request in the same memory.",
            Self::Refused => "Moorage would not have served it in the same memory either.",
            Self::Impossible => {
                "Moorage would not have served it in the same memory, and nor would any allocator."
            }
            Self::RanOutEarlier => {
                "Moorage would not have served it: in the same memory it would have run out earlier."
            }
            Self::Unknown => {
                "Moorage would not have served it in that much, and the file does not say whether \
                 there was more."
            }
        }
    }
}

/// `failures` are in the order of the trace.
pub(super) fn judge(trace: &Trace, setup: &Setup, failures: &[Diagnosis]) -> Result<Vec<Verdict>> {
    if failures.is_empty() {
        return Ok(Vec::new());
    }
    let device =
        Device::from(Sim::builder().address_only().large_page_size(LARGE_PAGE_OF_CUDA).build()?);
    let growth = setup.growth.or((!setup.domains.is_empty()).then_some(Growth::Segments));
    // Between failures the pool may have as much as the job is known to have had at any time.
    let known = failures.iter().map(|it| it.least).max().max(trace.recorded_reserved);
    let baseline = trace.baseline.changes().iter().map(|&(_, bytes)| bytes).min().unwrap_or(0);
    let ceiling = known.unwrap_or(0).saturating_sub(baseline) as usize;
    let ceiling = ceiling.checked_next_multiple_of(PAGE_OF_CUDA).unwrap_or(ceiling);
    let pool =
        setup::builder(device.source(Kind::Device)?, growth, Some(ByteSize(ceiling))).build()?;
    let (mut player, mut has_run_out) = (Player::new(trace, &device, &pool, &[])?, false);
    let judge = |failure: &Diagnosis| {
        let (oom, is_known) = (failure.oom, failure.memory().is_some());
        if failure.cause() != Cause::Fragmented {
            return Ok(if failure.is_hopeless() { Verdict::Impossible } else { Verdict::Unknown });
        }
        has_run_out = has_run_out || player.play_until(oom.after)?.is_some();
        if has_run_out {
            return Ok(if is_known { Verdict::RanOutEarlier } else { Verdict::Unknown });
        }
        let elsewhere = oom.baseline.saturating_add(oom.kept_for_graphs);
        let room = failure.least.saturating_sub(elsewhere) as usize;
        player.synchronize()?;
        pool.set_limit(ByteSize(room))?;
        let is_served = pool.alloc(oom.requested as usize).is_ok() && pool.reserved() <= room;
        pool.set_limit(ByteSize(ceiling))?;
        Ok(match is_served {
            true => Verdict::Served,
            false if is_known => Verdict::Refused,
            false => Verdict::Unknown,
        })
    };
    failures.iter().map(judge).collect()
}
