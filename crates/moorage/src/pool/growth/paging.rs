//! Pages together with their keys. A key is made after its pages are mapped, and ends before they go.

use std::ops::Range;

use super::accounts::{Accounts, Shortage};
use super::keys::Registrar;
use super::ranges::Ranges;
use crate::error::{Error, Result, round_up};
use crate::pool::heap::{Runs, whole_pages};

pub(in crate::pool) struct Paging {
    pub(in crate::pool) ranges: Ranges,
    /// `None` if the pool has no domain.
    pub(in crate::pool) registrar: Option<Registrar>,
    /// Runs on which a stream may still have one of the pool's own copies.
    abandoned: Runs,
}

impl Paging {
    pub(in crate::pool) fn new(ranges: Ranges, registrar: Option<Registrar>) -> Self {
        Self { ranges, registrar, abandoned: Runs::default() }
    }

    /// The pages that stay mapped for good.
    pub(in crate::pool) fn stuck(&self) -> Runs {
        let of_keys = self.registrar.as_ref().map(Registrar::stuck).unwrap_or_default();
        self.ranges.whole_pieces(of_keys.iter().chain(self.abandoned.iter()))
    }

    /// Keeps all that is mapped now for good, since nobody knows when a stream has finished with it.
    pub(in crate::pool) fn abandon(&mut self) {
        self.ranges.mapped().iter().for_each(|run| self.abandoned.add(run));
    }

    /// The runs that cannot go back now, even where they are idle.
    pub(in crate::pool) fn unmovable(&self, accounts: &Accounts) -> Runs {
        let of_keys = self.registrar.as_ref().map(|it| it.unmovable(accounts)).unwrap_or_default();
        of_keys.iter().chain(self.abandoned.iter()).chain(self.ranges.doubtful()).collect()
    }

    /// Makes sure that a block lies within an extent. A `reserve` is for blocks of any size.
    pub(in crate::pool) fn cover(
        &mut self,
        block: Range<u64>,
        is_reserve: bool,
        accounts: &Accounts,
    ) -> Result<()> {
        let (page, mapped) = (self.ranges.page(), self.ranges.mapped().get(block.start));
        // A reserve is free at once, so it may have been given back since.
        let mapped = mapped.map(|(run, ())| run).filter(|run| block.end <= run.end);
        let (Some(registrar), Some(mapped)) = (&mut self.registrar, mapped) else { return Ok(()) };
        // SAFETY: the pages are mapped, and none is given back before `uncover` has freed it of keys.
        unsafe {
            match is_reserve {
                true => registrar.cover_for_any_size(whole_pages(&block, page), accounts),
                false => registrar.cover(block, mapped, page, accounts),
            }
        }
    }

    /// Gives a live block an extent of just its pages.
    pub(in crate::pool) fn cover_closely(
        &mut self,
        block: Range<u64>,
        accounts: &Accounts,
    ) -> Result<()> {
        let (page, Some(registrar)) = (self.ranges.page(), &mut self.registrar) else {
            return Ok(());
        };
        // SAFETY: as in `cover`.
        unsafe { registrar.cover(block.clone(), whole_pages(&block, page), page, accounts) }
    }

    /// Maps and registers `size` bytes, which are whole pages, in a range of their own.
    pub(super) fn map_segment(
        &mut self,
        size: usize,
        alignment: usize,
        accounts: &Accounts,
    ) -> Result<Range<u64>, Shortage> {
        let (mut charge, page) = (accounts.charge(size)?, self.ranges.page());
        let range =
            self.ranges.reserve(round_up(size.saturating_add(alignment.max(page)), page)?)?;
        let start = range.start.next_multiple_of(alignment as u64);
        let run = start..start + size as u64;
        // One piece is one handle of a GPU's driver, which is all that a key of UCX covers.
        // SAFETY: the range is new, and `unmap_segment` gives the piece back whole.
        let committed = unsafe { self.ranges.commit(&run, Some(&[size]), &mut charge) };
        committed.inspect_err(|_| self.ranges.release_if_empty(start))?;
        // SAFETY: the run is mapped, and `unmap_segment` ends its keys first.
        let register = |it: &mut Registrar| unsafe { it.register(run.clone(), true, accounts) };
        if let Err(cause) = self.registrar.as_mut().map_or(Ok(()), register) {
            // SAFETY: nobody has seen the segment.
            let _ = accounts
                .release_each([(size, ())], |()| unsafe { self.unmap_segment(&run, accounts) });
            return Err(cause.into());
        }
        Ok(run)
    }

    /// # Safety
    ///
    /// `run` came from [`map_segment`](Self::map_segment), and nothing uses it any more.
    pub(super) unsafe fn unmap_segment(
        &mut self,
        run: &Range<u64>,
        accounts: &Accounts,
    ) -> Result<()> {
        let ended = self.registrar.as_mut().map_or(Ok(()), |it| it.uncover_segment(run, accounts));
        if ended.is_err() || self.abandoned.overlaps(run) {
            self.ranges.lose(run);
            return ended.and(Err(Error::Busy("a copy on a stream that has failed")));
        }
        // SAFETY: the caller's promise, and its keys have ended.
        unsafe { self.ranges.decommit(run) }?;
        self.ranges.release_if_empty(run.start);
        Ok(())
    }

    /// Ends every key, gives back all memory, and says how much that was. It reports the first
    /// failure, after the rest.
    ///
    /// # Safety
    ///
    /// Nothing uses the pages or their keys until [`wake`](Self::wake) has succeeded.
    pub(in crate::pool) unsafe fn sleep(&mut self, accounts: &Accounts) -> Result<usize> {
        let ended = self.registrar.as_mut().map_or(Ok(()), |it| it.sleep(accounts));
        // SAFETY: the caller's promise, and the pages that a key still covers are spared.
        let released = unsafe { self.ranges.sleep(&self.stuck(), accounts) };
        accounts.note_asleep(self.ranges.bytes_asleep());
        let stuck =
            Error::Busy("a key that could not be ended, or a copy on a stream that has failed");
        ended
            .and(released)
            .and_then(|it| if self.ranges.mapped().len() == 0 { Ok(it) } else { Err(stuck) })
    }

    /// Maps all pages again, has `restore` fill them, and registers them. On failure the pool is
    /// asleep again.
    pub(in crate::pool) fn wake(
        &mut self,
        accounts: &Accounts,
        restore: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<(), Shortage> {
        let woken = self.ranges.wake(accounts).and_then(|()| {
            restore(self)?;
            // SAFETY: as in `cover`.
            let register = |it: &mut Registrar| unsafe { it.wake(self.ranges.mapped(), accounts) };
            Ok(self.registrar.as_mut().map_or(Ok(()), register)?)
        });
        if woken.is_err() {
            // SAFETY: the pool has let nothing in since it went to sleep. What will not go stays counted.
            let _ = unsafe { self.sleep(accounts) };
        }
        accounts.note_asleep(self.ranges.bytes_asleep());
        woken
    }
}
