//! The get or put of a whole list, from its start to its ticket.
//!
//! Its operations join the endpoint's one queue of requests, and the list ends when that queue has
//! passed its last. So nothing that starts later can hold it up. A put's request ends once the local
//! bytes are free, so the last request of a put is a flush.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::NAME;
use super::api::UCS_MEMORY_TYPE_HOST;
use super::locked::Locked;
use super::outcome::{Awaited, News, Outcome};
use super::peer::{Operation, Peer, call_of};
use super::unpacked::{Packed, Unpacked};
use super::worker::Worker;
use crate::error::Result;
use crate::memory::Span;
use crate::region::{Direction, ListDescriptor, ListEntry};
use crate::stream::Ticket;

/// How long UCX gets to end the requests of a broken endpoint that it does not watch. It forgets
/// those that await a reply.
const PATIENCE: Duration = Duration::from_secs(2);

/// A list that UCX has not finished with.
#[derive(Debug)]
struct List {
    direction: Direction,
    ticket: Ticket,
    /// `None` once its waiters have been given an error.
    outcome: Option<Arc<Outcome>>,
}

/// An endpoint's unfinished lists, each with the count that it waits for. Both queues are in the
/// order of those counts.
#[derive(Debug, Default)]
pub(super) struct Lists {
    /// These wait for their last operation to leave the backlog.
    staged: VecDeque<(u64, List)>,
    /// These wait for their last request to end.
    started: VecDeque<(u64, List)>,
    /// When they were given the endpoint's failure.
    told_at: Option<Instant>,
}

impl Lists {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.staged.is_empty() && self.started.is_empty()
    }

    /// Ends the lists whose requests `peer` has reaped. A failure is told at once, but a ticket
    /// always waits for the requests.
    pub(super) fn advance(&mut self, peer: &mut Peer, news: &mut Vec<News>) {
        while self.staged.front().is_some_and(|(mark, _)| peer.has_started(*mark)) {
            let (_, list) = self.staged.pop_front().expect("it has a front");
            self.await_requests(list, peer);
        }
        while self.started.front().is_some_and(|(mark, _)| peer.has_reaped(*mark)) {
            let (_, list) = self.started.pop_front().expect("it has a front");
            list.end(peer, News::Finished, news);
        }
        if self.told_at.is_some_and(|then| !peer.is_watched && then.elapsed() > PATIENCE) {
            self.abandon(peer, news);
        } else if peer.has_failed() && self.told_at.is_none() {
            self.told_at = Some(Instant::now());
            for (_, List { direction, outcome, .. }) in &mut self.started {
                let tell = |outcome| News::Settled(outcome, peer.check(call_of(*direction)));
                news.extend(outcome.take().map(tell));
            }
        }
    }

    /// Call it once UCX has been given all operations of `list`.
    fn await_requests(&mut self, list: List, peer: &mut Peer) {
        if list.direction == Direction::Put
            && !peer.has_failed()
            && let Err(status) = peer.start_flush()
        {
            peer.fail(status);
        }
        self.started.push_back((peer.mark(), list));
    }

    /// Gives up on all of them, since nobody will know when UCX has finished. Call it only if the
    /// endpoint has failed, or nobody waits for them.
    pub(super) fn abandon(&mut self, peer: &Peer, news: &mut Vec<News>) {
        let lists = self.staged.drain(..).chain(self.started.drain(..));
        lists.for_each(|(_, list)| list.end(peer, News::Lost, news));
    }

    pub(super) fn outcomes(&self) -> impl Iterator<Item = &Arc<Outcome>> {
        self.staged.iter().chain(&self.started).filter_map(|(_, list)| list.outcome.as_ref())
    }
}

impl List {
    fn end(self, peer: &Peer, of_ticket: fn(Ticket) -> News, news: &mut Vec<News>) {
        let result = peer.check(call_of(self.direction));
        news.push(of_ticket(self.ticket));
        news.extend(self.outcome.map(|outcome| News::Settled(outcome, result)));
    }
}

/// Starts a list on a held endpoint, or on its successor.
///
/// # Safety
///
/// As for [`Rma::transfer`](crate::region::Rma::transfer).
pub(super) unsafe fn start(
    worker: &Arc<Worker>,
    endpoint: usize,
    direction: Direction,
    list: &ListDescriptor,
    local: &[Span],
    ticket: Ticket,
) -> Result<Awaited> {
    let entered = worker.lock().and_then(|mut state| {
        let index = state.hold_healthy(endpoint, call_of(direction))?;
        Ok((state, index))
    });
    let (mut state, index) = match entered {
        Ok(entered) => entered,
        Err(error) => {
            // SAFETY: nothing was started.
            unsafe { ticket.complete() };
            return Err(error);
        }
    };
    let (backlog, requests) = (state.peers[index].backlog_mark(), state.peers[index].mark());
    // SAFETY: the caller's promise.
    let started = unsafe { start_operations(worker, &mut state, index, direction, list, local) };

    let outcome = Arc::<Outcome>::default();
    let list = List { direction, ticket, outcome: started.is_ok().then(|| Arc::clone(&outcome)) };
    let (peer, lists, news) = state.peers.with_lists(index);
    let needs_flush = direction == Direction::Put && local.iter().any(|span| span.len > 0);
    if peer.backlog_mark() != backlog {
        lists.staged.push_back((peer.backlog_mark(), list));
    } else if peer.mark() != requests || needs_flush {
        lists.await_requests(list, peer);
    } else {
        list.end(peer, News::Finished, news);
    }
    lists.advance(peer, news);
    state.peers.note_work(index);
    state.peers.let_go(index);
    started.map(|()| Awaited { worker: Arc::clone(worker), outcome })
}

/// # Safety
///
/// As for [`start`], and the endpoint is held and healthy.
unsafe fn start_operations(
    worker: &Worker,
    state: &mut Locked<'_>,
    index: usize,
    direction: Direction,
    list: &ListDescriptor,
    local: &[Span],
) -> Result<()> {
    // What can be refused is refused before any byte moves.
    for span in local.iter().filter(|span| span.len > 0) {
        worker.memory_type(span.memory)?;
        state.prepare_for(span.memory)?;
    }
    let mut keys: Vec<Option<Rc<Unpacked>>> = vec![None; list.groups().len()];
    for entry in list.entries().iter().filter(|entry| entry.len > 0) {
        if keys[entry.group].is_none() {
            let group = &list.groups()[entry.group];
            let packed = Packed::new(group.key_for(NAME)?, Some(group.generation()))?;
            // SAFETY: the endpoint is healthy, and the caller vouches that its peer made the key.
            keys[entry.group] = Some(unsafe { state.peers.unpack(index, packed) }?);
        }
    }

    let mut pairs = local.iter().zip(list.entries()).filter(|(span, _)| span.len > 0).peekable();
    while let Some((&(mut run), first)) = pairs.next() {
        let memory_type = worker.memory_type(run.memory)?;
        let covering = |span| state.context.covering(span, memory_type);
        let mapping = covering(run);
        let can_hold = |next: Span| match mapping {
            Some((_, end)) => next.address.0 + next.len <= end.0,
            // Neighbours on a GPU may be two allocations, which no one copy can span.
            None => memory_type == UCS_MEMORY_TYPE_HOST && covering(next).is_none(),
        };
        while let Some((next, _)) =
            pairs.next_if(|&(&next, entry)| follows(run, first, next, entry) && can_hold(next))
        {
            run.len += next.len;
        }
        let key = keys[first.group].clone().expect("each group with bytes was unpacked");
        let (remote, mapping) = (first.address.0, mapping.map(|(handle, _)| handle));
        let operation = Operation { direction, local: run.address, len: run.len, remote, key };
        state.peers[index].check(call_of(direction))?;
        // SAFETY: the key is of this endpoint and covers its group's entries, and the caller vouches
        // for the spans.
        unsafe { state.start(index, operation, memory_type, mapping, true) }?;
    }
    Ok(())
}

/// Whether a span and its entry begin, on both sides, where the run that began at `first` ends.
fn follows(run: Span, first: &ListEntry, next: Span, entry: &ListEntry) -> bool {
    entry.group == first.group
        && entry.address.0 == first.address.0 + run.len as u64
        && next.memory == run.memory
        && next.address == run.address.offset(run.len)
}

#[cfg(test)]
mod tests {
    use super::super::Ucx;
    use super::*;
    use crate::region::{Access, Descriptor, ListBuilder};
    use crate::sync::Deadline;

    const PAGE: usize = 4096;

    /// How many requests a get of the owner's pages in this order takes. Of the eight local pages,
    /// each half has a registration of its own.
    fn requests_for(order: [usize; 8]) -> u64 {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let bytes: Vec<u8> = (0..8 * PAGE).map(|at| (at / PAGE) as u8).collect();
        let mut copy = vec![9_u8; 8 * PAGE];
        let (theirs, ours) = (Span::host(bytes.as_slice()), Span::host(&raw mut *copy));
        let page = |span: Span, index| span.part(index * PAGE, PAGE).unwrap();
        let local: Vec<_> = (0..8).map(|index| page(ours, index)).collect();
        // SAFETY: both sides outlive their registrations and the transfer, and the list is the owner's.
        let requests = unsafe {
            let lent = owner.domain().register(theirs, Access::REMOTE_READ).unwrap();
            let halves = [0, 4].map(|first| ours.part(first * PAGE, 4 * PAGE).unwrap());
            let halves = halves.map(|half| ucx.domain().register(half, Access::LOCAL).unwrap());
            let mut list = ListBuilder::new(Access::REMOTE_READ, 8).unwrap();
            let first = Descriptor::keyless(page(theirs, order[0]), Access::REMOTE_READ);
            let group = list.push_first(first.with_key(NAME, lent.key().into()));
            order[1..].iter().for_each(|&index| list.push(group, page(theirs, index)));

            let rma = ucx.connect(&owner.address()).unwrap();
            let transfer = list.finish().transfer(Direction::Get, &local, &*rma, Ticket::new().0);
            let (transfer, requests) =
                (transfer.unwrap(), ucx.domain.0.lock().unwrap().peers[0].mark());
            let poll = || owner.progress().and_then(|()| transfer.poll());
            assert_eq!(Deadline::after(Duration::from_secs(30)).poll(poll), Ok(true));
            halves.into_iter().chain([lent]).for_each(|it| it.deregister().unwrap());
            requests
        };
        assert!(copy.chunks(PAGE).zip(order).all(|(page, index)| page == [index as u8; PAGE]));
        requests
    }

    #[test]
    #[ignore = "needs UCX"]
    fn neighbours_on_both_sides_merge_within_one_registration() {
        assert_eq!(requests_for([0, 1, 2, 3, 4, 5, 6, 7]), 2);
        assert_eq!(requests_for([2, 3, 0, 1, 4, 5, 6, 7]), 3);
        assert_eq!(requests_for([7, 6, 5, 4, 3, 2, 1, 0]), 8);
    }
}
