//! The search for the smallest limit under which a trace completes.
//!
//! Each try is a real replay, with the flags that were given. A limit changes where blocks go, so a lower
//! one can work where a higher one failed. What this finds has worked, and one just below it has not.

use anyhow::Result;
use moorage::{ByteSize, Limit, OutOfMemory};

use super::setup::Setup;
use crate::trace::Trace;

/// The first try is above the live bytes by this share, or by this many bytes.
const FIRST_STEP_DIVISOR: usize = 256;
const LEAST_STEP: usize = 64 << 10;
const SMALLEST_PAGE: usize = 4096;
/// Halving stops when this share is left between a limit that fails and one that works.
const PRECISION_DIVISOR: usize = 1024;
/// The tries once one has worked.
const MOST_TRIES: usize = 12;

/// The inner error is the device's, if that runs out before any limit is enough.
pub(super) fn smallest_limit(
    setup: &Setup,
    trace: &Trace,
) -> Result<Result<usize, Box<OutOfMemory>>> {
    let live = trace.peak_live as usize;
    if live == 0 {
        return Ok(Ok(0));
    }
    // A pool reserves whole pages, so what it took at its peak is a better guess than its limit.
    let reserved_under = |limit| {
        let played = setup.play(trace, Some(ByteSize(limit)), None, false)?;
        anyhow::Ok(played.refusal.map_or(Ok(played.stats.peak_reserved), Err))
    };
    let (mut fails, mut step) = (live - 1, (live / FIRST_STEP_DIVISOR).max(LEAST_STEP));
    // A small limit has smaller pages up to the next power of two, so that stretch is not jumped over.
    let before_doubling =
        live.checked_next_power_of_two().map_or(0, |it| it.saturating_sub(SMALLEST_PAGE));
    let (mut works, mut guess) = loop {
        let limit = fails.saturating_add(step);
        let limit = if fails < before_doubling { limit.min(before_doubling) } else { limit };
        match reserved_under(limit)? {
            Ok(reserved) => break (limit, reserved),
            Err(refusal) if refusal.met == Limit::Pool && limit < usize::MAX => fails = limit,
            Err(refusal) => return Ok(Err(refusal)),
        }
        step = step.saturating_mul(4);
    };
    for tries_left in (0..MOST_TRIES).rev() {
        let best = if guess > fails { guess } else { works };
        let is_wide = best - fails > best / PRECISION_DIVISOR + 1;
        let limit = match best {
            _ if is_wide && tries_left > 1 => fails.midpoint(best),
            _ if best < works => best,
            _ if fails + 1 < works => works - 1,
            _ => break,
        };
        match reserved_under(limit)? {
            Ok(reserved) => (works, guess) = (limit, reserved),
            Err(_) => fails = limit,
        }
    }
    Ok(Ok(works))
}
