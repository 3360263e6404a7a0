//! The fences that one thing waits for.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::fence::{Fence, State, Target};
use super::ticket::Signal;
use super::timeline::{Point, Timeline};

/// Fences that must all pass. It keeps only the latest of each stream, and forgets those that have
/// passed, so its size follows the work that is unfinished.
///
/// ```
/// use moorage::{Ticket, stream::FenceSet};
///
/// let (mut transfers, (ticket, fence)) = (FenceSet::default(), Ticket::new());
/// transfers.insert(fence);
/// assert_eq!(transfers.unfinished().count(), 1);
/// // SAFETY: there was no transfer.
/// unsafe { ticket.complete() };
/// assert_eq!(transfers.unfinished().count(), 0);
/// ```
#[derive(Clone, Debug, Default)]
pub struct FenceSet {
    /// By the id of their stream.
    points: BTreeMap<u64, Point>,
    tickets: Vec<Arc<Signal>>,
    /// The count at which the fences that have passed are next forgotten.
    sweep_at: usize,
}

impl FenceSet {
    /// Adds a fence. Logarithmic time on average, and no driver call.
    pub fn insert(&mut self, fence: Fence) {
        if fence.state() == State::Passed {
            return;
        }
        if self.points.len() + self.tickets.len() >= self.sweep_at {
            self.sweep();
        }
        match fence.0 {
            Target::Passed => {}
            Target::Stream(point) => match self.points.entry(point.timeline.id) {
                Entry::Vacant(entry) => _ = entry.insert(point),
                Entry::Occupied(known) => {
                    let known = known.into_mut();
                    known.epoch = known.epoch.max(point.epoch);
                }
            },
            // A graph's ticket comes again with each use of a buffer in its capture.
            Target::Ticket(it)
                if self.tickets.last().is_some_and(|last| Arc::ptr_eq(last, &it)) => {}
            Target::Ticket(signal) => self.tickets.push(signal),
        }
    }

    /// As [`insert`](Self::insert), but quicker where a ticket follows one that has passed.
    #[inline]
    pub(super) fn insert_ticket(&mut self, fence: &Fence) {
        match (self.tickets.last_mut(), &fence.0) {
            (Some(last), Target::Ticket(signal)) if last.state() == State::Passed => {
                *last = Arc::clone(signal);
            }
            _ => self.insert(fence.clone()),
        }
    }

    /// The fences that are not known to have passed. It calls no driver.
    pub fn unfinished(&self) -> impl Iterator<Item = Fence> {
        let points = self.points.values().cloned().map(Fence::from);
        let all = points.chain(self.tickets.iter().cloned().map(Fence::of_ticket));
        all.filter(|fence| fence.state() != State::Passed)
    }

    /// Forgets the fences that have passed, and repeats of a ticket.
    pub(super) fn sweep(&mut self) {
        self.points.retain(|_, point| !point.has_passed());
        self.tickets.retain(|ticket| ticket.state() != State::Passed);
        // Each part of a block brings back the tickets that the block had.
        self.tickets.sort_unstable_by_key(Arc::as_ptr);
        self.tickets.dedup_by_key(|ticket| Arc::as_ptr(ticket));
        self.sweep_at = 2 * (self.points.len() + self.tickets.len()) + 4;
    }

    /// Inserts its fences into `all`, and forgets its latest tickets if they have passed.
    #[inline]
    pub(super) fn add_to(&mut self, all: &mut Self) {
        if !self.points.is_empty()
            || (!self.tickets.is_empty() && self.unfinished_ticket().is_some())
        {
            all.extend(self.unfinished());
        }
    }

    /// Forgets the fences that have passed, and those that `stream` is ordered after.
    pub(super) fn forget_behind(&mut self, stream: &Arc<Timeline>) {
        self.points.retain(|_, point| !point.is_behind(stream));
        self.sweep();
    }

    /// One of the tickets that have not passed. Constant time on average.
    pub(crate) fn unfinished_ticket(&mut self) -> Option<Fence> {
        while self.tickets.pop_if(|ticket| ticket.state() == State::Passed).is_some() {}
        self.tickets.last().cloned().map(Fence::of_ticket)
    }

    pub(super) fn take_tickets(&mut self) -> Vec<Fence> {
        let all = self.tickets.drain(..).map(Fence::of_ticket);
        all.filter(|fence| fence.state() != State::Passed).collect()
    }

    /// One of the fences that have not passed. Constant time on average.
    pub(crate) fn next_unfinished(&mut self) -> Option<Fence> {
        while let Some(first) = self.points.first_entry() {
            if !first.get().has_passed() {
                return Some(first.get().clone().into());
            }
            first.remove();
        }
        self.unfinished_ticket()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.points.values().any(|point| point.state() == State::Failed)
            || self.tickets.iter().any(|ticket| ticket.state() == State::Failed)
    }

    /// Its stream points that have not passed.
    pub(crate) fn into_points(self) -> impl Iterator<Item = Point> {
        self.points.into_values().filter(|point| !point.has_passed())
    }
}

impl Extend<Fence> for FenceSet {
    fn extend<I: IntoIterator<Item = Fence>>(&mut self, fences: I) {
        fences.into_iter().for_each(|fence| self.insert(fence));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Ticket;

    #[test]
    fn tickets_that_have_passed_do_not_pile_up() {
        let mut set = FenceSet::default();
        for _ in 0..1000 {
            let (ticket, fence) = Ticket::new();
            set.insert(fence);
            // SAFETY: there was no transfer.
            unsafe { ticket.complete() };
        }
        assert!(set.tickets.len() < 10, "{}", set.tickets.len());
    }
}
