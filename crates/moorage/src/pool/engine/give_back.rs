//! Returning idle memory to the driver, under the growth lock.

use std::ops::Range;

use super::Engine;
use super::grow::Grower;
use crate::error::Result;
use crate::pool::growth::{Backing, Paging, Segments, Watermark};
use crate::pool::heap::{ClaimedPages, Effort, Runs, size_of_run};
use crate::share::Exporter;

/// Pages that are free again when this is dropped, so that a domain which panics loses none.
struct Claim<'a> {
    engine: &'a Engine,
    pages: Vec<ClaimedPages>,
}

impl Claim<'_> {
    fn runs(&self) -> Runs {
        self.pages.iter().map(|pages| pages.run.clone()).collect()
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Ok(mut base) = self.engine.arenas.base().lock() {
            self.pages.drain(..).for_each(|pages| base.heap.unclaim_pages(pages));
        }
    }
}

impl Engine {
    /// Returns idle memory to the driver until `wanted` bytes are gone, and says how many are.
    pub(super) fn give_back(&self, wanted: usize) -> Result<usize> {
        self.with_backing(|backing| self.give_back_from(backing, wanted))
    }

    /// As [`give_back`](Self::give_back), down to `keep` bytes. The pool then starts afresh: its
    /// earlier peak and its loops no longer count.
    pub(super) fn give_back_beyond(&self, keep: usize) -> Result<usize> {
        let mut grower = self.grower.lock()?;
        let Some(Grower { backing, watermark }) = &mut *grower else { return Ok(0) };
        *watermark = Watermark::of(backing);
        let mut base = self.arenas.base().lock()?;
        base.heap.history().forget();
        base.heap.sort_strictly();
        drop(base);
        let committed = self.reserved() + self.accounts.asleep();
        self.give_back_from(backing, committed.saturating_sub(keep))
    }

    pub(super) fn give_back_from(&self, backing: &mut Backing, wanted: usize) -> Result<usize> {
        let released = match backing {
            Backing::Segments(segments) => {
                self.give_back_segments(segments, wanted, Effort::Thorough)
            }
            Backing::Pages(pages) => {
                let released =
                    self.give_back_pages(&mut pages.paging, wanted, 0..0, Effort::Thorough);
                pages.release_empty_ranges(|start| {
                    self.arenas.base().lock()?.heap.remove_range(start)
                });
                released
            }
        };
        backing.paging().inspect(|it| self.accounts.note_asleep(it.ranges.bytes_asleep()));
        released
    }

    /// Gives back idle pages outside `spared`, once the keys over them are replaced.
    pub(super) fn give_back_pages(
        &self,
        paging: &mut Paging,
        wanted: usize,
        spared: Range<u64>,
        effort: Effort,
    ) -> Result<usize> {
        // This saves a look at every key, which an overdrawn pool would take for each request.
        let page = paging.ranges.page() as u64;
        if !self.arenas.base().lock()?.heap.has_idle_pages(page, &Runs::default(), effort) {
            return Ok(0);
        }
        let mut unmovable = paging.unmovable(&self.accounts);
        unmovable.add(spared);
        let (before, mut outcome) = (self.reserved(), Ok(()));
        // A key that would not go keeps a whole run, whose other pages the next round gives back.
        loop {
            let left = wanted.saturating_sub(before - self.reserved());
            let mut claim = self.claim(paging, left, &unmovable, effort)?;
            let leaving = claim.runs();
            if let Some(registrar) = &mut paging.registrar {
                // SAFETY: the claim keeps blocks off the pages.
                let uncovered =
                    unsafe { registrar.uncover(&leaving, &mut unmovable, &self.accounts) };
                outcome = outcome.and(uncovered);
            }
            let free_of_keys = claim.pages.extract_if(.., |pages| !unmovable.overlaps(&pages.run));
            outcome = outcome.and(self.decommit(paging, free_of_keys.collect()));
            if claim.pages.is_empty() {
                break;
            }
        }
        self.quarantine_stuck_pages(paging)?;
        self.report_release(outcome.map(|()| before - self.reserved()))
    }

    /// Sees to it that the idle pages which pins have kept can go once those have ended.
    pub(super) fn retire_extents_over_idle_pages(&self) -> Result<()> {
        if self.settings.page_under_extents.is_none() {
            return Ok(());
        }
        let mut grower = self.grower.lock()?;
        let Some(paging) = grower.as_mut().and_then(|it| it.backing.paging()) else {
            return Ok(());
        };
        let claim = self.claim(paging, usize::MAX, &paging.stuck(), Effort::Thorough)?;
        let Some(registrar) = &mut paging.registrar else { return Ok(()) };
        let ended = registrar.end_retired(&self.accounts);
        if !claim.pages.is_empty() {
            // SAFETY: the claim keeps blocks off the pages.
            unsafe { registrar.retire_over(&claim.runs(), &self.accounts) };
        }
        ended
    }

    fn claim(
        &self,
        paging: &Paging,
        wanted: usize,
        spared: &Runs,
        effort: Effort,
    ) -> Result<Claim<'_>> {
        let (page, mut base) = (paging.ranges.page() as u64, self.arenas.base().lock()?);
        Ok(Claim { engine: self, pages: base.heap.claim_idle_pages(page, wanted, spared, effort) })
    }

    fn decommit(&self, paging: &mut Paging, claimed: Vec<ClaimedPages>) -> Result<()> {
        let sizes: Vec<_> = claimed.iter().map(|it| paging.ranges.reserved_in(&it.run)).collect();
        let released = self.accounts.release_each(sizes.into_iter().zip(claimed), |claimed| {
            // SAFETY: the pages were free and had no mark, the claim keeps blocks off them, and they
            // have no key. The heap gives up large pages only whole.
            unsafe { paging.ranges.decommit(&claimed.run) }?;
            self.arenas.base().lock()?.heap.remove_pages(claimed)
        });
        released.map(drop)
    }

    /// Takes the idle pages out of use that a key or a failed stream may still reach.
    fn quarantine_stuck_pages(&self, paging: &mut Paging) -> Result<()> {
        let stuck = paging.stuck();
        if stuck.len() == 0 {
            return Ok(());
        }
        let others = stuck.outside(0..u64::MAX).into_iter().collect();
        let mut claim = self.claim(paging, usize::MAX, &others, Effort::Thorough)?;
        for pages in claim.pages.drain(..) {
            self.accounts.lose(size_of_run(&pages.run));
            paging.ranges.lose(&pages.run);
        }
        Ok(())
    }

    pub(super) fn give_back_segments(
        &self,
        segments: &mut Segments,
        wanted: usize,
        effort: Effort,
    ) -> Result<usize> {
        if self.keeps_its_memory() {
            return Ok(0);
        }
        let idle = self.arenas.base().lock()?.heap.claim_idle_segments(wanted, effort);
        self.report_release(segments.release(idle, &self.accounts))
    }

    fn report_release(&self, released: Result<usize>) -> Result<usize> {
        match &released {
            Ok(0) => {}
            Ok(_bytes) => {
                event!(debug, bytes = _bytes, reserved = self.reserved(), "a pool gave back")
            }
            Err(_cause) => event!(warn, cause = %_cause, "the driver would not take memory back"),
        }
        released
    }

    /// Releases a closed pool's addresses, source and domains.
    pub(super) fn dismantle(&self) -> Result<()> {
        let mut grower = self.grower.lock()?.take();
        self.settings.exporter.iter().for_each(Exporter::stop);
        let paging = grower.as_mut().and_then(|grower| grower.backing.paging());
        // Releasing a range would unmap the pages under a key that could not be ended.
        if paging.is_some_and(|paging| paging.stuck().len() > 0) {
            std::mem::forget(grower);
        }
        Ok(())
    }
}
