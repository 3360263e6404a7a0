//! Giving each block of registered pages an extent. `growth/keys/mod.rs` has the idea.

use std::ops::Range;
use std::sync::Arc;

use super::lease::Leased;
use super::trace::Entry;
use super::{Engine, Want};
use crate::error::Result;
use crate::memory::Address;
use crate::pool::cache::UNCACHED;
use crate::pool::growth::{Backing, Extents};
use crate::pool::heap::size_of_run;
use crate::region::Descriptor;
use crate::stream::Fence;
use crate::sync::is_inside_backend_call;

/// The bytes that were placed for `want`. The lease of a reserve has only their address.
fn run_of(leased: &Leased, want: &Want) -> Range<u64> {
    leased.address.0 as u64..(leased.address.0 + want.need.size) as u64
}

impl Engine {
    pub(in crate::pool) fn extents(&self) -> &Extents {
        &self.accounts.extents
    }

    /// Passes on a block that was just placed, once it lies within an extent. If a domain has run out,
    /// the block goes back, and the request must look further.
    #[inline]
    pub(super) fn with_extent(
        self: &Arc<Self>,
        placed: Option<Leased>,
        want: &Want,
    ) -> Result<Option<Leased>> {
        let Some(leased) = placed else { return Ok(None) };
        if !self.checks_for_extents() {
            return Ok(Some(leased));
        }
        self.origin.check()?;
        let widest = |page| self.extents().widest_for(want.need.size, page);
        let widest = self.settings.page_under_extents.map_or(usize::MAX, widest);
        if !want.need.is_reserve && self.extents().covers(&run_of(&leased, want), widest) {
            return Ok(Some(leased));
        }
        match self.cover(leased, want, |work| self.with_backing(work)) {
            Err(cause) if cause.is_exhaustion() => Ok(None),
            covered => covered,
        }
    }

    fn checks_for_extents(&self) -> bool {
        self.settings.page_under_extents.is_some() || self.settings.segments_may_lack_keys
    }

    /// Gives a block that was just placed an extent, or else takes it back. `None` means that it can
    /// never have one, and is in quarantine. `with_backing` runs its argument under the growth lock.
    pub(super) fn cover(
        &self,
        mut leased: Leased,
        want: &Want,
        with_backing: impl FnOnce(&dyn Fn(&mut Backing) -> Result<bool>) -> Result<bool>,
    ) -> Result<Option<Leased>> {
        if !self.checks_for_extents() {
            return Ok(Some(leased));
        }
        // If a domain panics, the block must not reach a cache, which would hand it out as it is.
        let (class, block, is_reserve) =
            (leased.class(), run_of(&leased, want), want.need.is_reserve);
        leased.set_class(UNCACHED);
        let is_covered = with_backing(&|backing| {
            self.check_awake()?;
            match backing {
                Backing::Pages(it) => {
                    it.paging.cover(block.clone(), is_reserve, &self.accounts).map(|()| true)
                }
                Backing::Segments(_) => Ok(is_reserve || self.extents().covers(&block, usize::MAX)),
            }
        });
        match is_covered {
            Ok(true) => leased.set_class(class),
            Ok(false) => {
                leased.uses.hold(Fence::abandoned());
                self.unplace(leased, want)?;
                self.arenas.base().lock()?.heap.quarantine_holes_of_segment(block.start);
                return Ok(None);
            }
            Err(cause) => return self.unplace(leased, want).and(Err(cause)),
        }
        Ok(Some(leased))
    }

    /// Gives the buffer at `run` a short extent, if it was placed before the pool had lasting pins.
    /// Where that cannot be done, the long one serves.
    pub(in crate::pool) fn prepare_lasting_pin(&self, run: Range<u64>) {
        let Some(page) = self.settings.page_under_extents.filter(|_| self.is_here()) else {
            return;
        };
        self.extents().note_lasting_pin();
        let is_served =
            || self.extents().covers(&run, self.extents().widest_for(size_of_run(&run), page));
        // A callback's thread may have another pool's growth lock.
        if !is_served() && !is_inside_backend_call() {
            let _ = self.with_backing(|backing| {
                self.check_awake()?;
                let paging = backing.paging().filter(|_| !is_served());
                paging.map_or(Ok(()), |it| it.cover_closely(run.clone(), &self.accounts))
            });
        }
    }

    /// Frees a block that nobody has seen. Unlike a drop it wakes no waiter, since that may be the
    /// request itself, which would then try again without end.
    pub(super) fn unplace(&self, leased: Leased, want: &Want) -> Result<()> {
        let lease = leased.into_lease();
        if self.recorder.is_some() && !want.need.is_reserve {
            self.note_in_trace(Entry::of_free(&lease));
        }
        self.arenas.get(lease.arena()).lock()?.unplace(lease, want);
        Ok(())
    }

    /// How far neighbours of the block at `address` lie in one allocation of the driver's. Among pages
    /// all do, since no two ranges touch.
    pub(in crate::pool) fn end_of_segment(&self, address: Address) -> Result<u64> {
        let segment = self.arenas.base().lock()?.heap.segment_at(address.0 as u64);
        Ok(segment.map_or(u64::MAX, |segment| segment.end))
    }

    /// Whether `descriptor` is of this pool's memory as it is registered now.
    pub(in crate::pool) fn is_current(&self, descriptor: &Descriptor) -> bool {
        let (start, generation) = (descriptor.address().0, descriptor.generation());
        let has_it =
            |run: Range<u64>| run.start <= start && start + descriptor.len() as u64 <= run.end;
        self.origin.is_here()
            && self.check_awake().is_ok()
            && descriptor.memory_type() == self.settings.memory
            && (generation == self.generation()
                || self.extents().get(generation).is_some_and(|extent| has_it(extent.run())))
    }
}
