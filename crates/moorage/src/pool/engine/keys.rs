//! Giving each block of registered pages an extent. `growth/keys/mod.rs` has the idea.

use std::sync::Arc;

use super::lease::Leased;
use super::trace::Entry;
use super::{Engine, Want};
use crate::error::Result;
use crate::pool::cache::UNCACHED;
use crate::pool::growth::{Backing, Extents};
use crate::region::Descriptor;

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
        let (Some(page), Some(leased)) = (self.settings.page_under_extents, &placed) else {
            return Ok(placed);
        };
        self.origin.check()?;
        let start = leased.address.0 as u64;
        let widest = self.extents().widest_for(want.need.size, page);
        if !want.need.is_reserve
            && self.extents().covers(&(start..start + want.need.size as u64), widest)
        {
            return Ok(placed);
        }
        let cover = |leased| self.cover(leased, want, |work| self.with_backing(work));
        match placed.map(cover).transpose() {
            Err(cause) if cause.is_exhaustion() => Ok(None),
            covered => covered,
        }
    }

    /// Gives a block that was just placed an extent, or else takes it back. `with_backing` runs its
    /// argument under the growth lock.
    pub(super) fn cover(
        &self,
        mut leased: Leased,
        want: &Want,
        with_backing: impl FnOnce(&dyn Fn(&mut Backing) -> Result<()>) -> Result<()>,
    ) -> Result<Leased> {
        if self.settings.page_under_extents.is_none() {
            return Ok(leased);
        }
        // If a domain panics, the block must not reach a cache, which would hand it out as it is.
        let class = leased.class();
        leased.set_class(UNCACHED);
        let block = leased.address.0 as u64..(leased.address.0 + want.need.size) as u64;
        let covered = with_backing(&|backing| {
            self.check_awake()?;
            let paging = backing.paging();
            paging
                .map_or(Ok(()), |it| it.cover(block.clone(), want.need.is_reserve, &self.accounts))
        });
        match covered {
            Ok(()) => {
                leased.set_class(class);
                Ok(leased)
            }
            Err(cause) => self.unplace(leased, want).and(Err(cause)),
        }
    }

    /// Frees a block that nobody has seen. Unlike a drop it wakes no waiter, since that may be the
    /// request itself, which would then try again without end.
    fn unplace(&self, leased: Leased, want: &Want) -> Result<()> {
        let mut lease = leased.into_lease();
        if self.recorder.is_some() && !want.need.is_reserve {
            self.note_in_trace(Entry::of_free(&lease));
        }
        let fences = lease.uses.end();
        let mut arena = self.arenas.get(lease.arena()).lock()?;
        match fences {
            Some(fences) => arena.free_behind(&mut lease, fences),
            None => arena.free(&mut lease),
        }
        arena.placements -= u64::from(!want.need.is_reserve);
        arena.keep_spare(lease);
        Ok(())
    }

    /// Whether `descriptor` is of this pool's memory as it is registered now.
    pub(in crate::pool) fn is_current(&self, descriptor: &Descriptor) -> bool {
        let (start, generation) = (descriptor.address().0, descriptor.generation());
        let has_it = |run: std::ops::Range<u64>| {
            run.start <= start && start + descriptor.len() as u64 <= run.end
        };
        self.origin.is_here()
            && self.check_awake().is_ok()
            && descriptor.memory_type() == self.settings.memory
            && (generation == self.generation()
                || self.extents().get(generation).is_some_and(|extent| has_it(extent.run())))
    }
}
