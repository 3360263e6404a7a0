//! A request for many blocks of a block pool, all or none.
//!
//! A batch holds no block while it waits, so two of them cannot deadlock. Nor can others starve it:
//! while it is first in the queue the pool is gated, and what comes back stays in the heap. Each attempt
//! only counts the free bytes, and the blocks are placed under one lock once there are enough.

use std::sync::Arc;

use super::arena::Arena;
use super::lease::Leased;
use super::pressure::Grant;
use super::reclaim::Scope;
use super::waiting::Wait;
use super::{Engine, Want, lifecycle};
use crate::error::Result;
use crate::pool::growth::{Backing, Shortage};
use crate::pool::heap::{Effort, Need};
use crate::sync::Deadline;
use crate::sync::spin::SpinGuard;

/// In how many runs the blocks of a batch may lie.
#[derive(Clone, Copy, PartialEq)]
enum RunCount {
    One,
    Several,
}

/// Whether a request is at the head of the queue, or has not joined it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    InTurn,
    Unqueued,
}

impl Engine {
    /// The blocks of `want`, in any order.
    pub(in crate::pool) fn alloc_batch(self: &Arc<Self>, want: &Want, wait: Wait) -> Grant {
        let blocks = match self.alloc_batch_unqueued(want)? {
            Some(blocks) => blocks,
            None => self.alloc_in_turn(want, wait)?,
        };
        self.write_trace();
        Ok(blocks)
    }

    /// `None` means that the request must queue.
    pub(in crate::pool) fn alloc_batch_unqueued(
        self: &Arc<Self>,
        want: &Want,
    ) -> Result<Option<Vec<Leased>>, Shortage> {
        if want.count == 1 {
            return Ok(self.alloc_unqueued(want)?.map(|block| vec![block]));
        }
        self.origin.check()?;
        self.begin_pass();
        if self.is_gated() {
            return Ok(None);
        }
        if let Some(blocks) = self.reclaim_for_batch(want, Standing::Unqueued, Deadline::NEVER)? {
            return Ok(Some(blocks));
        }
        lifecycle::collect_some();
        match self.grow_for_batch(want, Standing::Unqueued, Effort::Quick) {
            Err(Shortage::Fatal(cause)) => Err(Shortage::Fatal(cause)),
            grown => Ok(grown.unwrap_or(None)),
        }
    }

    /// A batch from the memory that the pool has. It settles for several runs only when all that is
    /// cached or finished has had the chance to merge into one.
    pub(super) fn reclaim_for_batch(
        self: &Arc<Self>,
        want: &Want,
        standing: Standing,
        deadline: Deadline,
    ) -> Result<Option<Vec<Leased>>> {
        let place = |runs| {
            Ok(self.lock_base_for(standing)?.and_then(|mut it| it.place_batch(self, want, runs)))
        };
        if let Some(blocks) = place(RunCount::One)? {
            return Ok(Some(blocks));
        }
        let in_one_run = || place(RunCount::One);
        match self.reclaim(want.need.stream, Scope::Thorough, deadline, in_one_run)? {
            None => place(RunCount::Several),
            found => Ok(found),
        }
    }

    /// Adds the blocks that the batch lacks, all or none. `None` means that it must queue.
    pub(super) fn grow_for_batch(
        self: &Arc<Self>,
        want: &Want,
        standing: Standing,
        effort: Effort,
    ) -> Result<Option<Vec<Leased>>, Shortage> {
        let mut grower = self.grower.lock()?;
        let Some(Backing::Segments(segments)) = grower.as_mut().map(|it| &mut it.backing) else {
            return Err(Shortage::Limit);
        };
        // Other threads can take the new memory first, but each round makes the pool larger.
        while let Some(mut base) = self.lock_base_for(standing)? {
            if let Some(blocks) = base.place_batch(self, want, RunCount::Several) {
                return Ok(Some(blocks));
            }
            let missing = want.bytes().saturating_sub(base.room_for(want)).max(want.need.size);
            let is_all_free = base.heap.is_all_free();
            drop(base);
            let Err(shortage) = self.add_blocks(segments, missing) else { continue };
            // Small segments can waste so much in rounding that only a fresh start fits the budget.
            let starts_afresh = matches!(shortage, Shortage::Budget)
                && (effort == Effort::Thorough && is_all_free)
                && self.give_back_segments(segments, usize::MAX, effort).is_ok_and(|it| it > 0);
            if !starts_afresh {
                return Err(shortage);
            }
        }
        Ok(None)
    }

    /// The base arena, unless the request must queue first.
    fn lock_base_for(&self, standing: Standing) -> Result<Option<SpinGuard<'_, Arena>>> {
        let base = self.arenas.base().lock()?;
        Ok((standing == Standing::InTurn || !self.is_gated()).then_some(base))
    }
}

impl Arena {
    /// The free bytes that `want` may have. The figure may be too low only where it is enough.
    fn room_for(&mut self, want: &Want) -> usize {
        let room =
            |it: &Self| it.heap.free_bytes().saturating_sub(it.heap.barred_bytes(&want.need));
        match room(self) {
            enough if enough >= want.bytes() => enough,
            _ => {
                self.forget_new_stale_marks();
                self.heap.set_aside_if_many(&want.need);
                room(self)
            }
        }
    }

    fn place_batch(
        &mut self,
        engine: &Arc<Engine>,
        want: &Want,
        runs: RunCount,
    ) -> Option<Vec<Leased>> {
        if self.heap.free_bytes() < want.bytes() || self.room_for(want) < want.bytes() {
            return None;
        }
        let (size, noted) = (want.need.size, self.journal.as_ref().map_or(0, Vec::len));
        let mut leases = Vec::new();
        while leases.len() < want.count {
            let left = want.count - leases.len();
            let hole = self.heap.hole_for(&Need { size: left * size, ..want.need });
            let hole =
                hole.or_else(|| (runs == RunCount::Several).then(|| self.heap.largest_hole())?);
            let Some((hole, run)) = hole else { break };
            // A mark that the request may not inherit ends the run, and its bytes are set aside.
            let free = self.heap.free_bytes();
            let addresses = run.step_by(size).take(left);
            leases.extend(addresses.map_while(|at| self.place_at(engine, want, (hole, at))));
            if self.heap.free_bytes() == free {
                break;
            }
        }
        if leases.len() == want.count {
            return Some(leases.into_iter().map(Leased::new).collect());
        }
        // No hole had them all, or a stream has failed since the count.
        self.journal.iter_mut().for_each(|journal| journal.truncate(noted));
        leases.into_iter().for_each(|lease| self.unplace(lease, want));
        None
    }
}
