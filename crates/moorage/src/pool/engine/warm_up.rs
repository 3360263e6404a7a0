//! Setting aside memory that takes several segments, as a store does that is larger than a card's
//! largest registration.

use std::sync::Arc;

use super::lease::Leased;
use super::{Engine, Want};
use crate::pool::growth::{Segments, Shortage};
use crate::pool::heap::{Effort, NewSegment, size_of_run};
use crate::region::Region;

type Part = NewSegment<Arc<Region>>;

fn size_of(part: &Part) -> usize {
    size_of_run(&part.run)
}

/// Segments that the pool counts, and that are out of its heap. They go there on drop, so that a
/// source or a domain that panics loses none.
struct Parts<'a> {
    engine: &'a Engine,
    segments: Vec<Part>,
}

impl Drop for Parts<'_> {
    fn drop(&mut self) {
        if let Ok(mut base) = self.engine.arenas.base().lock() {
            self.segments.drain(..).for_each(|part| base.heap.add_idle_segment(part));
        }
    }
}

impl Engine {
    /// Makes sure that the pool has the bytes of `want`, in parts of at most `part` bytes. It adds
    /// all that are missing, or on failure none.
    pub(super) fn reserve_in_parts(
        self: &Arc<Self>,
        segments: &mut Segments,
        want: &Want,
        part: usize,
    ) -> Result<Leased, Shortage> {
        let mut parts = Parts { engine: self, segments: Vec::new() };
        let mut base = self.arenas.base().lock()?;
        // Idle segments count. They leave the heap meanwhile, so that none goes back for the others.
        let mut missing = segments.missing_of(want.need.size)?;
        while missing > 0
            && segments.serves_any_size()
            && let Some(idle) = base.heap.claim_idle_segment_of(missing.min(part))
        {
            missing = missing.saturating_sub(size_of(&idle));
            parts.segments.push(idle);
        }
        drop(base);
        self.obtain_parts(segments, missing, part, &mut parts)?;
        drop(parts);
        // As any reserve, it ends as an empty buffer.
        Ok(self.alloc(0, 1, None, self.settings.alignment.ilog2())?)
    }

    /// Gives a block pool at least `missing` more bytes of blocks, or on failure none.
    pub(super) fn add_blocks(
        &self,
        segments: &mut Segments,
        missing: usize,
    ) -> Result<(), Shortage> {
        let (preferred, part) = segments.plan_blocks(missing)?;
        let mut parts = Parts { engine: self, segments: Vec::new() };
        match self.obtain_parts(segments, preferred, part, &mut parts) {
            Err(Shortage::Budget | Shortage::Driver(_)) if missing < preferred => {
                self.obtain_parts(segments, missing, part, &mut parts)
            }
            outcome => outcome,
        }?;
        drop(parts);
        event!(debug, bytes = missing, reserved = self.reserved(), "a pool grew");
        Ok(())
    }

    fn obtain_parts(
        &self,
        segments: &mut Segments,
        mut missing: usize,
        part: usize,
        parts: &mut Parts,
    ) -> Result<(), Shortage> {
        // A block pool's idle segments are among the blocks that it is to have.
        if segments.serves_any_size() {
            // Memory that will not go is counted as lost, and the request may still fit.
            let excess = missing.saturating_sub(self.accounts.room());
            let _ = self.give_back_segments(segments, excess, Effort::Thorough);
        }
        // What cannot all fit is refused before any part is registered.
        drop(self.accounts.charge(missing)?);
        if missing > part {
            segments.check_headroom(missing)?;
        }
        let earlier = parts.segments.len();
        while missing > 0 {
            match segments.obtain_part(missing.min(part), self.settings.alignment, &self.accounts) {
                Ok(segment) => {
                    missing = missing.saturating_sub(size_of(&segment));
                    parts.segments.push(segment);
                }
                Err(shortage) => {
                    let unused = parts.segments.drain(earlier..).map(|part| {
                        let len = size_of(&part);
                        (part.key, len)
                    });
                    let _ = segments.release(unused.collect(), &self.accounts);
                    return Err(shortage);
                }
            }
        }
        Ok(())
    }
}
