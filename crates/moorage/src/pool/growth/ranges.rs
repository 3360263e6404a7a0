//! A pool's ranges of addresses, and which of their pages have memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::accounts::{Accounts, Charge, Shortage};
use super::headroom::spare_after;
use super::reservation::AddressRange;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Source};
use crate::pool::heap::{RunMap, Runs, size_of_run, whole_pages};

/// A committed page is in one of `mapped`, `asleep` and `doubtful`, or else it is lost. The last page of
/// a range is never committed, so no run of those spans two ranges.
pub(in crate::pool) struct Ranges {
    pub(super) source: Arc<dyn Source>,
    page: usize,
    /// The devices to which every range is open.
    peers: Vec<MemoryType>,
    by_start: BTreeMap<u64, AddressRange>,
    mapped: Runs,
    /// Pages that the heap takes for committed, and that have no memory until the pool wakes.
    asleep: Runs,
    /// Runs that were to sleep, and that the driver would not take back. They still count as held.
    doubtful: Vec<Range<u64>>,
    /// The runs that were committed in one piece, and go back only whole.
    large_pages: RunMap<()>,
}

impl Ranges {
    pub(in crate::pool) fn new(source: Arc<dyn Source>, page: usize) -> Self {
        let (peers, by_start, mapped, asleep, doubtful, large_pages) = Default::default();
        Self { source, page, peers, by_start, mapped, asleep, doubtful, large_pages }
    }

    pub(in crate::pool) fn page(&self) -> usize {
        self.page
    }

    /// The start and the size of each.
    pub(super) fn all(&self) -> impl Iterator<Item = (u64, usize)> {
        self.by_start.values().map(|range| (range.start, range.size))
    }

    /// Reserves a range of `size`, and returns the usable part.
    pub(super) fn reserve(&mut self, size: usize) -> Result<Range<u64>> {
        let range = AddressRange::reserve(&self.source, size, self.page)?;
        self.peers.iter().try_for_each(|&peer| range.grant_access(peer))?;
        let usable = range.start..range.start + (size - self.page) as u64;
        self.by_start.insert(range.start, range);
        Ok(usable)
    }

    /// Gives up the ranges of which nothing is committed, and whose start `may_go`.
    pub(super) fn release_empty(&mut self, mut may_go: impl FnMut(u64) -> bool) {
        self.by_start.retain(|&start, range| range.committed > 0 || !may_go(start));
    }

    /// Gives up the range that has `address`, if nothing of it is committed.
    pub(super) fn release_if_empty(&mut self, address: u64) {
        if let Ok(&mut AddressRange { start, committed: 0, .. }) = self.range_at(address) {
            self.by_start.remove(&start);
        }
    }

    /// Opens every range to `peer`, later ones too, or on failure none.
    pub(super) fn grant_access(&mut self, peer: MemoryType) -> Result<()> {
        for (done, range) in self.by_start.values().enumerate() {
            range.grant_access(peer).inspect_err(|_| {
                // SAFETY: the pool admits a peer's streams only once this has succeeded.
                let revoke = |range: &AddressRange| drop(unsafe { range.revoke_access(peer) });
                self.by_start.values().take(done).for_each(revoke);
            })?;
        }
        self.peers.push(peer);
        Ok(())
    }

    fn range_at(&mut self, address: u64) -> Result<&mut AddressRange> {
        let range = self.by_start.range_mut(..=address).next_back().map(|(_, range)| range);
        range.ok_or_else(|| Error::invalid("pool bookkeeping", "pages lie in no range"))
    }

    pub(in crate::pool) fn mapped(&self) -> &Runs {
        &self.mapped
    }

    /// Commits `run`, and gives the large pages that it has.
    ///
    /// # Safety
    ///
    /// As for [`AddressRange::commit`], in the usable part of one range.
    pub(super) unsafe fn commit(
        &mut self,
        run: &Range<u64>,
        pieces: Option<&[usize]>,
        charge: &mut Charge,
    ) -> Result<Vec<Range<u64>>> {
        // SAFETY: the caller's promise.
        unsafe { self.map(run, pieces, charge) }?;
        self.range_at(run.start)?.committed += size_of_run(run);
        let runs = pieces.into_iter().flatten().scan(run.start, |end, &len| {
            *end += len as u64;
            Some(*end - len as u64..*end)
        });
        let large: Vec<_> = runs.filter(|piece| size_of_run(piece) > self.page).collect();
        large.iter().for_each(|piece| self.large_pages.insert(piece.clone(), ()));
        Ok(large)
    }

    /// # Safety
    ///
    /// As for [`commit`](Self::commit).
    unsafe fn map(
        &mut self,
        run: &Range<u64>,
        pieces: Option<&[usize]>,
        charge: &mut Charge,
    ) -> Result<()> {
        charge.count_call();
        // SAFETY: the caller's promise.
        unsafe { self.range_at(run.start)?.commit(run, pieces) }?;
        charge.spend(size_of_run(run));
        self.mapped.add(run.clone());
        Ok(())
    }

    /// Says that `run` is about to be written whole.
    ///
    /// # Safety
    ///
    /// It is mapped, and nothing uses its pages.
    pub(in crate::pool) unsafe fn prefault(&self, run: &Range<u64>) {
        let range = self.by_start.range(..=run.start).next_back();
        // SAFETY: the caller's promise.
        range.inspect(|(_, range)| unsafe { range.prefault(run) });
    }

    /// The bytes of a committed run that count as held from the driver.
    pub(in crate::pool) fn reserved_in(&self, run: &Range<u64>) -> usize {
        self.asleep.outside(run.clone()).iter().map(size_of_run).sum()
    }

    /// Stops keeping track of committed pages, which are then never given back.
    pub(in crate::pool) fn lose(&mut self, run: &Range<u64>) {
        for runs in [&mut self.mapped, &mut self.asleep, &mut self.large_pages] {
            runs.remove(run.clone());
        }
        self.doubtful.retain(|doubtful| doubtful != run);
    }

    /// Gives back committed pages. On failure they are lost.
    ///
    /// # Safety
    ///
    /// They are whole large pages, and all or nothing of a doubtful run. Nothing uses them any more,
    /// and no key covers them.
    pub(in crate::pool) unsafe fn decommit(&mut self, run: &Range<u64>) -> Result<()> {
        let reserved = self.asleep.outside(run.clone());
        self.lose(run);
        let range = self.range_at(run.start)?;
        // SAFETY: the caller's promise.
        reserved.iter().try_for_each(|part| unsafe { range.decommit(part) })?;
        range.committed -= size_of_run(run);
        Ok(())
    }

    pub(super) fn doubtful(&self) -> impl Iterator<Item = Range<u64>> {
        self.doubtful.iter().cloned()
    }

    /// The bytes that waking would take from the driver.
    pub(in crate::pool) fn bytes_asleep(&self) -> usize {
        self.asleep.iter().map(|run| size_of_run(&run)).sum()
    }

    /// The pages and the large pages that `runs` touch.
    pub(super) fn whole_pieces(&self, runs: impl Iterator<Item = Range<u64>>) -> Runs {
        let large = |at| self.large_pages.get(at).map(|(run, ())| run);
        let whole = |run: Range<u64>| {
            let pages = whole_pages(&run, self.page);
            let start = large(run.start).map_or(pages.start, |it| it.start);
            start..large(run.end - 1).map_or(pages.end, |it| it.end)
        };
        runs.map(whole).collect()
    }

    /// Gives back the memory of every page outside `spared`, and says how much that was. It reports the
    /// first failure, after the rest.
    ///
    /// # Safety
    ///
    /// Nothing uses those pages until [`wake`](Self::wake) has succeeded, and no key covers them.
    /// `spared` is [whole pieces](Self::whole_pieces).
    pub(super) unsafe fn sleep(&mut self, spared: &Runs, accounts: &Accounts) -> Result<usize> {
        let runs: Vec<_> = self.mapped.iter().flat_map(|run| spared.outside(run)).collect();
        runs.iter().for_each(|run| self.mapped.remove(run.clone()));
        self.doubtful.extend(runs);
        // SAFETY: the caller's promise.
        unsafe { self.unmap_doubtful(accounts) }
    }

    /// # Safety
    ///
    /// As for [`sleep`](Self::sleep).
    unsafe fn unmap_doubtful(&mut self, accounts: &Accounts) -> Result<usize> {
        let (mut released, mut outcome) = (0, Ok(()));
        for place in (0..self.doubtful.len()).rev() {
            let run = self.doubtful[place].clone();
            accounts.count_call();
            // SAFETY: the caller's promise. The run is whole large pages.
            let gone = unsafe { self.range_at(run.start)?.decommit(&run) };
            if gone.is_ok() {
                self.asleep.add(self.doubtful.swap_remove(place));
                accounts.refund(size_of_run(&run));
                released += size_of_run(&run);
            }
            outcome = outcome.and(gone);
        }
        outcome.map(|()| released)
    }

    /// Gives memory to every page that is asleep, in the pieces that it had. After a failure, some may
    /// have it.
    pub(super) fn wake(&mut self, accounts: &Accounts) -> Result<(), Shortage> {
        // SAFETY: those pages were to sleep, and nothing has used them since.
        unsafe { self.unmap_doubtful(accounts) }?;
        let mut charge = accounts.charge(self.bytes_asleep())?;
        spare_after(&*self.source, self.bytes_asleep())?;
        for run in self.asleep.iter().collect::<Vec<_>>() {
            // SAFETY: the pages have no memory, and the heap still knows their large pages.
            unsafe { self.map(&run, self.pieces_of(&run).as_deref(), &mut charge) }?;
            self.asleep.remove(run);
        }
        Ok(())
    }

    /// The lengths of the large and the single pages of `run`, if it has any large ones.
    fn pieces_of(&self, run: &Range<u64>) -> Option<Vec<usize>> {
        let piece_at = |at| self.large_pages.get(at).map_or(self.page, |(it, ())| size_of_run(&it));
        let next = |&at: &u64| Some(at + piece_at(at) as u64).filter(|&next| next < run.end);
        let pieces = || std::iter::successors(Some(run.start), next).map(piece_at).collect();
        self.large_pages.overlaps(run).then(pieces)
    }
}
