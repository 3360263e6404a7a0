//! A worker's endpoints: which have work, which are kept for later, and when they are closed.
//!
//! An endpoint is *held* by its connections and windows, *busy* while it has work, and *spare* once
//! it is neither. A spare one is kept for the next connection to its address, because UCX frees
//! little of a closed endpoint whose peer may still send on it.
//!
//! A flush speaks for all that was started to an address, on whichever endpoint. So a healthy
//! endpoint is flushed before it is closed, and one that failed with unconfirmed work has no
//! successor until some call has returned that failure.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::rc::Rc;
use std::sync::Arc;

use super::api::Status;
use super::context::Context;
use super::lists::Lists;
use super::outcome::{News, Outcome};
use super::peer::{Local, Peer};
use super::staging::Slots;
use super::table::Table;
use super::unpacked::{KeyCache, NextSweep, Packed, Unpacked};
use crate::error::Result;
use crate::memory::Address;

/// This many spare endpoints are kept, or as many as were ever held at once.
const FEWEST_SPARE: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Peers {
    entries: Table<Entry>,
    /// The newest open endpoint to each address.
    newest: HashMap<Arc<[u8]>, usize>,
    /// The failures of closed endpoints that lost work, until a call returns them.
    unreported: HashMap<Arc<[u8]>, Status>,
    /// Every endpoint that is not idle, and some that have since become so. They take turns.
    busy: VecDeque<usize>,
    /// Oldest first.
    spare: VecDeque<usize>,
    held: usize,
    most_held: usize,
    next_sweep: NextSweep,
    /// Whether work was left unfinished since the lock was taken.
    pub(super) has_new_work: bool,
    /// What the holder of the lock must tell once it has let go.
    pub(super) news: Vec<News>,
}

#[derive(Debug)]
struct Entry {
    peer: Peer,
    lists: Lists,
    holders: usize,
    /// Whether it is in `busy`.
    is_busy: bool,
    /// Whether it is no longer kept, and is closed once a flush of all its work has ended.
    is_evicted: bool,
    /// Whether it is a link's. Then nothing else is offered it, and its link closes it.
    is_linked: bool,
    losses: Losses,
}

impl Entry {
    fn new(peer: Peer) -> Self {
        let (lists, losses) = Default::default();
        Self {
            peer,
            lists,
            holders: 0,
            is_busy: false,
            is_evicted: false,
            is_linked: false,
            losses,
        }
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.peer.is_idle() && self.lists.is_empty()
    }
}

/// What tells which windows lost operations when their endpoint failed.
#[derive(Debug, Default)]
pub(super) struct Losses {
    /// How many operations have been left for a flush to confirm.
    pub(super) started: u64,
    /// How many of those a flush has confirmed.
    pub(super) confirmed: u64,
    /// The count of started operations just after the last of any window that was dropped without
    /// having returned the failure.
    pub(super) abandoned: u64,
    /// Whether any call has returned the endpoint's failure.
    pub(super) is_reported: bool,
    /// Whether a later endpoint to the same address has lost work too.
    pub(super) has_later_loss: bool,
}

impl Losses {
    fn has_unconfirmed(&self) -> bool {
        self.started > self.confirmed
    }
}

impl Peers {
    /// The failure that lost work on its way to `address`, unless a call has returned it. The
    /// caller must now do so.
    pub(super) fn take_unreported_loss(&mut self, address: &[u8]) -> Option<Status> {
        let Some(&index) = self.newest.get(address) else { return self.unreported.remove(address) };
        let Entry { peer, losses, .. } = &mut self.entries[index];
        peer.reap();
        let is_due = peer.has_failed() && losses.has_unconfirmed() && !losses.is_reported;
        losses.is_reported |= is_due;
        is_due.then(|| peer.failure())
    }

    /// Holds the healthy endpoint to `address`, which `connect` makes if there is none. Call
    /// [`take_unreported_loss`](Self::take_unreported_loss) first.
    pub(super) fn hold_or_connect(
        &mut self,
        address: &[u8],
        connect: impl FnOnce() -> Result<Peer>,
    ) -> Result<usize> {
        let index = match self.newest.get(address).copied() {
            Some(index) if !self[index].has_failed() => index,
            failed => {
                failed.into_iter().for_each(|index| self.stop_offering(index));
                let peer = connect()?;
                let address = Arc::clone(&peer.address);
                let index = self.entries.insert(Entry::new(peer));
                self.newest.insert(address, index);
                index
            }
        };
        if self.entries[index].holders == 0 {
            if let Some(place) = self.spare.iter().position(|&spare| spare == index) {
                self.spare.remove(place);
            }
            self.entries[index].is_evicted = false;
            self.held += 1;
            self.most_held = self.most_held.max(self.held);
        }
        self.entries[index].holders += 1;
        Ok(index)
    }

    pub(super) fn hold_for_link(&mut self, peer: Peer) -> usize {
        self.held += 1;
        self.entries.insert(Entry { holders: 1, is_linked: true, ..Entry::new(peer) })
    }

    pub(super) fn is_linked(&self, index: usize) -> bool {
        self.entries[index].is_linked
    }

    /// Whether only its link holds an endpoint, and no work on it can still succeed.
    pub(super) fn is_unused_by_link(&self, index: usize) -> bool {
        let entry = &self.entries[index];
        entry.holders == 1 && (entry.is_idle() || entry.peer.has_failed())
    }

    /// Adds a holder to an endpoint that has one. Its index is valid while it has any.
    pub(super) fn hold_again(&mut self, index: usize) {
        self.entries[index].holders += 1;
    }

    pub(super) fn let_go(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        entry.holders -= 1;
        entry.peer.reap();
        if entry.holders == 0 {
            entry.peer.keys = KeyCache::default();
            self.held -= 1;
            if !entry.is_busy {
                self.put_away(index);
            }
        }
    }

    #[inline]
    pub(super) fn losses(&mut self, index: usize) -> &mut Losses {
        &mut self.entries[index].losses
    }

    pub(super) fn with_lists(&mut self, index: usize) -> (&mut Peer, &mut Lists, &mut Vec<News>) {
        let Entry { peer, lists, .. } = &mut self.entries[index];
        (peer, lists, &mut self.news)
    }

    /// Quarantines the local side of every unfinished list.
    pub(super) fn abandon_lists(&mut self) {
        for (_, Entry { peer, lists, .. }) in self.entries.iter_mut() {
            lists.abandon(peer, &mut self.news);
        }
    }

    /// Those of the unfinished lists.
    pub(super) fn outcomes(&self) -> impl Iterator<Item = &Arc<Outcome>> {
        self.entries.iter().flat_map(|entry| entry.lists.outcomes())
    }

    /// # Safety
    ///
    /// As for [`Peer::unpack`].
    pub(super) unsafe fn unpack(
        &mut self,
        index: usize,
        packed: Packed<'_>,
    ) -> Result<Rc<Unpacked>> {
        if packed.generation.is_some() {
            self.next_sweep.schedule();
        }
        // SAFETY: the caller's promise.
        unsafe { self[index].unpack(packed) }
    }

    /// Lets go of the cached keys that have been unused for a while.
    #[inline]
    pub(super) fn sweep_keys_if_due(&mut self) {
        if self.next_sweep.take_if_due() {
            for (_, Entry { peer, .. }) in self.entries.iter_mut() {
                peer.keys.sweep();
                if !peer.keys.is_empty() {
                    self.next_sweep.schedule();
                }
            }
        }
    }

    /// Call it after starting anything on an endpoint.
    #[inline]
    pub(super) fn note_work(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        if !entry.is_idle() {
            self.has_new_work = true;
            if !std::mem::replace(&mut entry.is_busy, true) {
                self.busy.push_back(index);
            }
        }
    }

    /// Gives up to `turns` busy endpoints one turn each.
    #[inline]
    pub(super) fn advance(&mut self, turns: usize, context: &mut Context, slots: &mut Slots) {
        for _ in 0..turns.min(self.busy.len()) {
            let Some(index) = self.busy.pop_front() else { break };
            self.take_turn(index, context, slots);
            let entry = &mut self.entries[index];
            entry.is_busy = !entry.is_idle();
            if entry.is_busy {
                self.busy.push_back(index);
            } else if entry.holders == 0 {
                self.put_away(index);
            }
        }
    }

    /// Reaps an endpoint, starts more of its backlog, and ends the lists that are over.
    #[inline]
    pub(super) fn take_turn(&mut self, index: usize, context: &mut Context, slots: &mut Slots) {
        let Entry { peer, lists, .. } = &mut self.entries[index];
        slots.advance(context, peer);
        if !lists.is_empty() {
            lists.advance(peer, &mut self.news);
        }
    }

    /// Closes, forgets or keeps an idle endpoint that nobody holds.
    fn put_away(&mut self, index: usize) {
        if self[index].endpoint.is_null() {
            self.entries.remove(index);
        } else if self[index].has_failed() || self.entries[index].is_evicted {
            self.close(index);
        } else {
            self.spare.push_back(index);
            if self.spare.len() > self.most_held.max(FEWEST_SPARE)
                && let Some(oldest) = self.spare.pop_front()
            {
                self.evict(oldest);
            }
        }
    }

    /// A put that is complete here may not have arrived. Until it has, a new connection takes this
    /// endpoint back, so that its flush covers the put.
    fn evict(&mut self, index: usize) {
        let Entry { peer, losses, is_evicted, .. } = &mut self.entries[index];
        *is_evicted = true;
        if losses.has_unconfirmed()
            && !peer.has_failed()
            && let Err(status) = peer.start_flush()
        {
            peer.fail(status);
        }
        if peer.is_idle() { self.close(index) } else { self.note_work(index) }
    }

    /// Keeps later connections off an endpoint, and leaves word of any work that it lost.
    fn stop_offering(&mut self, index: usize) {
        let Entry { peer, losses, .. } = &self.entries[index];
        let address = Arc::clone(&peer.address);
        if self.newest.get(&address) != Some(&index) {
            return;
        }
        self.newest.remove(&address);
        if !peer.has_failed() || !losses.has_unconfirmed() {
            return;
        }
        if !losses.is_reported {
            self.unreported.insert(Arc::clone(&address), peer.failure());
        }
        for (other, entry) in self.entries.iter_mut() {
            entry.losses.has_later_loss |= other != index && entry.peer.address == address;
        }
    }

    fn close(&mut self, index: usize) {
        self.stop_offering(index);
        let peer = &mut self.entries[index].peer;
        // SAFETY: it is open and idle, its keys went with its holders, and nothing leads to it.
        unsafe { peer.close() };
        if peer.is_idle() { drop(self.entries.remove(index)) } else { self.note_work(index) }
    }

    #[inline]
    pub(super) fn busy_count(&self) -> usize {
        self.busy.len()
    }

    /// Whether no endpoint had work at its last turn.
    pub(super) fn are_idle(&self) -> bool {
        self.busy.is_empty()
    }

    /// Visits the local side of each transfer in progress that holds the mapping `handle`.
    pub(super) fn for_each_holder(&mut self, handle: Address, mut visit: impl FnMut(&mut Local)) {
        for &index in &self.busy {
            self.entries[index]
                .peer
                .locals()
                .filter(|it| it.mapping == handle)
                .for_each(&mut visit);
        }
    }
}

impl Index<usize> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, index: usize) -> &Peer {
        &self.entries[index].peer
    }
}

impl IndexMut<usize> for Peers {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Peer {
        &mut self.entries[index].peer
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::Ucx;
    use super::*;
    use crate::memory::{RemoteAddress, Span};
    use crate::region::Access;
    use crate::sync::Deadline;

    #[test]
    #[ignore = "needs UCX"]
    fn as_many_unused_endpoints_are_kept_as_were_ever_held_and_progress_visits_none() {
        let ucx = Ucx::open().unwrap();
        let others: Vec<_> = (0..FEWEST_SPARE + 8).map(|_| Ucx::open().unwrap()).collect();
        // SAFETY: the address is a worker's.
        let connect = |other: &Ucx| unsafe { ucx.connect(&other.address()) }.unwrap();
        let open_and_busy = || {
            ucx.progress().unwrap();
            let state = ucx.domain.0.lock().unwrap();
            (state.peers.entries.iter().count(), state.peers.busy.len())
        };
        others.iter().for_each(|other| drop(connect(other)));
        assert_eq!(open_and_busy(), (FEWEST_SPARE, 0));
        drop(others.iter().map(connect).collect::<Vec<_>>());
        assert_eq!(open_and_busy(), (others.len(), 0));
    }

    #[test]
    #[ignore = "needs UCX"]
    fn unused_endpoints_are_closed_even_if_nobody_flushed_them() {
        let ucx = Ucx::open().unwrap();
        let others: Vec<_> = (0..FEWEST_SPARE + 8).map(|_| Ucx::open().unwrap()).collect();
        for other in &others {
            let span = Span::host(&raw mut *vec![0_u8; 8].leak());
            // SAFETY: the address and key are a worker's, and neither side's bytes are ever freed.
            unsafe {
                let memory = other.domain().register(span, Access::REMOTE_ALL).unwrap();
                let (rma, start) = (ucx.connect(&other.address()).unwrap(), span.address.0 as u64);
                let window = rma.open(memory.key(), RemoteAddress(start), span.len).unwrap();
                window.put(Span::host(&b"unsure"[..]), 0).unwrap();
            }
        }
        let are_closed = Deadline::after(Duration::from_secs(30)).poll(|| {
            others.iter().chain([&ucx]).try_for_each(Ucx::progress)?;
            let state = ucx.domain.0.lock()?;
            Ok(state.peers.entries.iter().count() == FEWEST_SPARE && state.peers.are_idle())
        });
        assert_eq!(are_closed, Ok(true));
    }
}
