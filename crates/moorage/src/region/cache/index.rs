//! The cache's entries by address and by age: everything behind its lock. It calls no domain.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::entry::{Contents, Entry};
use crate::stream::{Fence, State};
use crate::sync::lock;

/// An entry that has just become vacant, with what must now be deregistered.
pub(super) type Vacated = (u32, Contents);

struct Listed {
    end: usize,
    slot: u32,
    /// Its key in `by_age`. Hits do not take the lock, so the entry may have been used since.
    age: u64,
}

/// A registration under way.
struct Filling {
    slot: u32,
    range: Range<usize>,
    /// Whether a part of it was invalidated meanwhile.
    spoiled: bool,
}

#[derive(Default)]
pub(super) struct Index {
    /// By start. None contains another, so the ends are in order too. Ranges are never merged,
    /// since a merged range could take in memory that is gone.
    listed: BTreeMap<usize, Listed>,
    /// The listed entries that eviction may look at.
    by_age: BTreeSet<(u64, usize)>,
    /// The starts of the other listed entries, by slot. They were found held or on loan, and eviction
    /// does not look at them until that ends.
    busy: BTreeMap<u32, usize>,
    /// The slots of busy entries of whose loans one has ended.
    returned: Arc<Mutex<Vec<u32>>>,
    /// The start of the entry that was listed last.
    latest: Option<usize>,
    filling: Vec<Filling>,
    pub(super) vacant: Vec<u32>,
    /// Of all entries that are not vacant.
    pub(super) bytes: usize,
    pub(super) misses: u64,
    pub(super) evictions: u64,
    pub(super) uncached: u64,
    pub(super) unwatched: u64,
    /// How many entries have become vacant again.
    pub(super) departures: u64,
    /// How many are being deregistered, and will then become vacant.
    pub(super) leavers: usize,
}

impl Index {
    pub(super) fn new(entries: usize) -> Self {
        Self { vacant: (0..entries as u32).rev().collect(), ..Self::default() }
    }

    pub(super) fn containing(&self, range: &Range<usize>) -> Option<u32> {
        let (_, listed) = self.listed.range(..=range.start).next_back()?;
        (listed.end >= range.end).then_some(listed.slot)
    }

    /// Takes a vacant entry for `range`, if the limits allow.
    pub(super) fn begin(&mut self, range: &Range<usize>, max_bytes: usize) -> Option<u32> {
        let bytes = self.bytes.checked_add(range.len()).filter(|&bytes| bytes <= max_bytes)?;
        let slot = self.vacant.pop()?;
        self.bytes = bytes;
        self.filling.push(Filling { slot, range: range.clone(), spoiled: false });
        Some(slot)
    }

    /// Ends what [`begin`](Self::begin) began, and says whether its range stayed valid.
    pub(super) fn end(&mut self, slot: u32) -> bool {
        let ended = self.filling.extract_if(.., |filling| filling.slot == slot).next();
        ended.is_some_and(|it| !it.spoiled)
    }

    /// How many registrations have begun and not ended.
    pub(super) fn under_way(&self) -> usize {
        self.filling.len()
    }

    /// Makes an entry of `len` bytes vacant, once it has no registration.
    pub(super) fn give_back(&mut self, slot: u32, len: usize) {
        self.end(slot);
        self.bytes -= len;
        self.vacant.push(slot);
        self.departures += 1;
    }

    /// Lists a filled entry in place of those that it contains.
    pub(super) fn list(
        &mut self,
        slot: u32,
        range: Range<usize>,
        entries: &[Entry],
    ) -> Vec<Vacated> {
        let inside = self.listed.range(range.clone()).take_while(|(_, it)| it.end <= range.end);
        let vacated = self.unlist(inside.map(|(&start, _)| start).collect(), entries);
        self.reconsider_returned(entries);
        if let Some(previous) = self.latest.replace(range.start) {
            self.set_aside_if_busy(previous, entries);
        }
        let entry = &entries[slot as usize];
        // SAFETY: the entry is listed, and only this lock's holder unlists.
        unsafe { entry.contents() }.region.note_listed(true);
        let age = entry.last_used();
        self.listed.insert(range.start, Listed { end: range.end, slot, age });
        self.by_age.insert((age, range.start));
        vacated
    }

    pub(super) fn invalidate(&mut self, range: Range<usize>, entries: &[Entry]) -> Vec<Vacated> {
        for filling in &mut self.filling {
            filling.spoiled |= filling.range.start < range.end && range.start < filling.range.end;
        }
        let below_end = self.listed.range(..range.end).rev();
        let overlapping = below_end.take_while(|(_, listed)| listed.end > range.start);
        self.unlist(overlapping.map(|(&start, _)| start).collect(), entries)
    }

    fn unlist(&mut self, starts: Vec<usize>, entries: &[Entry]) -> Vec<Vacated> {
        let unlist = |start| {
            let Listed { slot, age, .. } = self.listed.remove(&start)?;
            self.by_age.remove(&(age, start));
            self.busy.remove(&slot);
            let entry = &entries[slot as usize];
            // SAFETY: the entry is still listed, and only this lock's holder unlists.
            unsafe { entry.contents() }.region.note_listed(false);
            Some(self.leave(slot, entry.unlist()?))
        };
        starts.into_iter().filter_map(unlist).collect()
    }

    /// Done under the lock, so that whoever no longer finds an entry listed knows to wait for it.
    pub(super) fn leave(&mut self, slot: u32, mut contents: Contents) -> Vacated {
        self.leavers += 1;
        contents.region.announce_end();
        (slot, contents)
    }

    /// Lets eviction look at an entry again, if it had found it busy.
    pub(super) fn reconsider(&mut self, slot: u32, entries: &[Entry]) {
        if let Some(start) = self.busy.remove(&slot) {
            entries[slot as usize].stop_awaiting();
            self.by_age.insert((self.listed[&start].age, start));
        }
    }

    fn reconsider_returned(&mut self, entries: &[Entry]) {
        let returned = std::mem::take(&mut *lock(&self.returned));
        returned.into_iter().for_each(|slot| self.reconsider(slot, entries));
    }

    /// Has `slot` reported when `loan` ends, and says whether the entry is busy until then or for good.
    fn await_loan(&self, slot: u32, loan: &Fence) -> bool {
        let returned = Arc::clone(&self.returned);
        let report = move || {
            lock(&returned).push(slot);
            None
        };
        loan.watch_ticket(report).is_ok() || loan.state() != State::Passed
    }

    /// Each miss does this for the entry of the miss before. Otherwise the first eviction would have
    /// to pass over all that have been busy from the start.
    fn set_aside_if_busy(&mut self, start: usize, entries: &[Entry]) {
        let Some(&Listed { slot, age, .. }) = self.listed.get(&start) else { return };
        let entry = &entries[slot as usize];
        // SAFETY: the entry is listed, and only this lock's holder unlists.
        let is_busy = match unsafe { entry.contents() }.region.unfinished_loan() {
            Some(loan) => self.await_loan(slot, &loan),
            None => entry.await_if_held(),
        };
        if is_busy {
            self.by_age.remove(&(age, start));
            self.busy.insert(slot, start);
        }
    }

    /// Whether evictions could free `bytes`. It looks at no more idle entries than they would take.
    pub(super) fn could_free(&mut self, bytes: usize, entries: &[Entry]) -> bool {
        self.reconsider_returned(entries);
        let (mut idle, mut after) = (0, Unbounded);
        while idle < bytes {
            let Some(&(age, start)) = self.by_age.range((after, Unbounded)).next() else {
                // Those that are leaving may make up the rest.
                return self.leavers > 0;
            };
            self.set_aside_if_busy(start, entries);
            if self.by_age.contains(&(age, start)) {
                idle += self.listed[&start].end - start;
            }
            after = Excluded((age, start));
        }
        true
    }

    /// Vacates the least recently used entry that is neither held nor on loan.
    pub(super) fn evict(&mut self, entries: &[Entry]) -> Option<Vacated> {
        self.reconsider_returned(entries);
        // Bounded, because other threads can keep making entries younger.
        let mut refreshes = self.listed.len();
        loop {
            let (age, start) = self.by_age.pop_first()?;
            let listed = self.listed.get_mut(&start)?;
            let (slot, entry) = (listed.slot, &entries[listed.slot as usize]);
            if entry.last_used() != age && refreshes > 0 {
                (listed.age, refreshes) = (entry.last_used(), refreshes - 1);
                self.by_age.insert((listed.age, start));
                continue;
            }
            // SAFETY: the entry is listed, and only this lock's holder unlists.
            if let Some(loan) = unsafe { entry.contents() }.region.unfinished_loan() {
                if !self.await_loan(slot, &loan) {
                    self.by_age.insert((age, start));
                    continue;
                }
            } else if let Some(contents) = entry.unlist_or_await() {
                self.listed.remove(&start);
                // A holder may have lent it and gone since the look at its loans.
                contents.region.note_listed(false);
                self.evictions += 1;
                return Some(self.leave(slot, contents));
            }
            self.busy.insert(slot, start);
        }
    }
}
