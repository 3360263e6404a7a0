//! Blocks that stay out of the free space until a fence passes, indexed by that fence.
//!
//! A block waits for one fence at a time: first for its tickets, and then for its streams. A ticket
//! reports when it settles. A stream cannot, so it has a *lane* of blocks in the order of their epochs.
//! Either way, freeing costs in proportion to what is freed. A quarantined block is only a count.
//! A graph's dropped temporaries wait in `cohorts.rs`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::cohorts::Cohorts;
use super::marks::Mark;
use super::space::Place;
use crate::process::Origin;
use crate::stream::{FenceSet, Point, State, Timeline};
use crate::sync::lock;

/// Why bytes are in quarantine.
#[derive(Clone, Copy)]
pub(in crate::pool) enum Cause {
    Ticket,
    Stream,
    /// The driver or a domain.
    Driver,
}

/// What keeps dropped bytes from their next owner.
#[derive(Clone, Copy)]
pub(in crate::pool) enum Holder<'a> {
    Stream(&'a Timeline),
    /// A ticket or a graph.
    Ticket,
    Quarantine(Cause),
}

pub(super) struct Pending {
    /// By the id of their stream. A stream that has only marks has a lane too, with no blocks.
    lanes: BTreeMap<u64, Lane>,
    /// The id of the stream whose turn it was last.
    turn: u64,
    /// A slot for each block that waits for a ticket. If that is abandoned, the block stays for good.
    behind_tickets: Vec<Option<(Place, usize, FenceSet)>>,
    vacant_slots: Vec<usize>,
    inbox: Arc<Inbox>,
    cohorts: Cohorts,
    /// It includes the bytes that `inbox` counts as abandoned.
    bytes: usize,
    quarantined: usize,
    /// The same bytes, by their `Cause`.
    by_cause: [usize; 3],
}

struct Lane {
    /// The latest point that holds back a block or has a mark.
    latest: Point,
    /// By epoch and address.
    blocks: BTreeMap<(u64, u64), (Place, usize, Mark)>,
}

/// What tickets have reported, from any thread.
struct Inbox {
    /// The slots of the blocks whose tickets have completed.
    completed: Mutex<Vec<usize>>,
    /// Counted by whoever drops a ticket, so that no request has to work through them.
    abandoned_blocks: AtomicUsize,
    abandoned_bytes: AtomicUsize,
    waker: Waker,
    origin: Origin,
}

impl Inbox {
    fn report(&self, slot: usize, size: usize, state: State) -> Option<Waker> {
        // In a forked child, the lock's holder may not exist.
        if !self.origin.is_here() {
            return None;
        }
        if state == State::Failed {
            self.abandoned_bytes.fetch_add(size, SeqCst);
            self.abandoned_blocks.fetch_add(1, SeqCst);
        } else {
            lock(&self.completed).push(slot);
        }
        Some(self.waker.clone())
    }
}

impl Pending {
    pub(super) fn new(waker: Waker) -> Self {
        let (lanes, behind_tickets, vacant_slots) = Default::default();
        let (completed, abandoned_blocks, abandoned_bytes) = Default::default();
        let (origin, cohorts) = (Origin::here(), Cohorts::new(waker.clone()));
        let inbox = Arc::new(Inbox { completed, abandoned_blocks, abandoned_bytes, waker, origin });
        Self {
            lanes,
            turn: 0,
            behind_tickets,
            vacant_slots,
            inbox,
            cohorts,
            bytes: 0,
            quarantined: 0,
            by_cause: [0; 3],
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes - self.inbox.abandoned_bytes.load(SeqCst)
    }

    pub(super) fn quarantined(&self) -> usize {
        self.quarantined + self.inbox.abandoned_bytes.load(SeqCst)
    }

    /// The pending and the quarantined bytes together, whose sum no other thread changes.
    pub(super) fn held(&self) -> usize {
        self.bytes + self.quarantined
    }

    pub(super) fn name_holders(&self, mut note: impl FnMut(Holder, usize)) {
        let abandoned = self.inbox.abandoned_bytes.load(SeqCst);
        let mut on_tickets = self.bytes - abandoned;
        for lane in self.lanes.values().filter(|lane| !lane.blocks.is_empty()) {
            let bytes = lane.blocks.values().map(|(_, size, _)| size).sum();
            note(Holder::Stream(&lane.latest.timeline), bytes);
            on_tickets -= bytes;
        }
        note(Holder::Ticket, on_tickets);
        note(Holder::Quarantine(Cause::Ticket), abandoned);
        for cause in [Cause::Ticket, Cause::Stream, Cause::Driver] {
            note(Holder::Quarantine(cause), self.by_cause[cause as usize]);
        }
    }

    pub(super) fn stranded(&self) -> usize {
        let is_stranded =
            |it: &FenceSet| !it.has_failed() && it.unfinished().any(|fence| fence.is_stranded());
        let blocks = self.behind_tickets.iter().flatten();
        blocks.filter(|(_, _, fences)| is_stranded(fences)).map(|(_, size, _)| size).sum()
    }

    pub(super) fn doomed(&self) -> usize {
        let blocks = self.behind_tickets.iter().flatten();
        let failed = blocks.filter(|(_, _, fences)| fences.has_failed()).map(|(_, size, _)| size);
        failed.sum::<usize>().saturating_sub(self.inbox.abandoned_bytes.load(SeqCst))
    }

    pub(super) fn streams(&self) -> usize {
        self.lanes.len()
    }

    pub(super) fn has_tickets(&self) -> bool {
        self.behind_tickets.len() - self.vacant_slots.len()
            > self.inbox.abandoned_blocks.load(SeqCst)
            || self.has_cohorts()
    }

    /// Whether graphs have marks or blocks here.
    pub(super) fn has_cohorts(&self) -> bool {
        !self.cohorts.is_empty()
    }

    /// Gives up the temporaries that a request on `track` may inherit.
    pub(super) fn behind_track(&mut self, track: &Arc<Timeline>) -> Vec<(Place, usize, Mark)> {
        let blocks = self.cohorts.behind(track);
        self.bytes -= blocks.iter().map(|(_, size, _)| size).sum::<usize>();
        blocks
    }

    /// The block stays allocated, so nothing is ever placed on it.
    pub(super) fn quarantine(&mut self, size: usize, cause: Cause) {
        self.quarantined += size;
        self.by_cause[cause as usize] += size;
    }

    /// Keeps a block until one of its tickets settles. Gives the fences back if all have passed.
    pub(super) fn await_tickets(
        &mut self,
        place: Place,
        size: usize,
        mut fences: FenceSet,
    ) -> Option<FenceSet> {
        while let Some(ticket) = fences.unfinished_ticket() {
            if ticket.state() == State::Failed {
                self.quarantine(size, Cause::Ticket);
                return None;
            }
            let slot = self.vacant_slots.last().copied().unwrap_or(self.behind_tickets.len());
            let (inbox, watched) = (Arc::clone(&self.inbox), ticket.clone());
            if ticket.watch_ticket(move || inbox.report(slot, size, watched.state())).is_ok() {
                if self.vacant_slots.pop().is_none() {
                    self.behind_tickets.push(None);
                }
                self.bytes += size;
                self.behind_tickets[slot] = Some((place, size, fences));
                return None;
            }
        }
        Some(fences)
    }

    /// Gives up at most `count` of the blocks whose tickets have completed.
    pub(super) fn after_tickets(&mut self, count: usize) -> Vec<(Place, usize, FenceSet)> {
        if !self.has_tickets() {
            return Vec::new();
        }
        let mut completed = lock(&self.inbox.completed);
        let first = completed.len().saturating_sub(count);
        self.vacant_slots.extend(&completed[first..]);
        let blocks = completed.drain(first..).filter_map(|slot| self.behind_tickets[slot].take());
        let blocks = blocks.chain(self.cohorts.released(count));
        blocks.inspect(|(_, size, _)| self.bytes -= size).collect()
    }

    /// Keeps a block until a point of `mark` has passed, if possible one that is not behind `stream`.
    pub(super) fn await_stream(
        &mut self,
        place: Place,
        size: usize,
        mark: Mark,
        stream: Option<&Arc<Timeline>>,
    ) {
        if mark.state() == State::Failed {
            return self.quarantine(size, Cause::Stream);
        }
        let point = mark.obstacle(stream).unwrap_or(mark.any_point()).clone();
        self.bytes += size;
        match &point.timeline.membership {
            Some(membership) => self.cohorts.blocks_of(membership).push((place, size, mark)),
            None => {
                _ = self
                    .lane(&point)
                    .blocks
                    .insert((point.epoch, place.address()), (place, size, mark))
            }
        }
    }

    /// Notes that `point` has a mark, so that its stream is polled.
    pub(super) fn watch(&mut self, point: &Point) {
        match &point.timeline.membership {
            Some(membership) => _ = self.cohorts.blocks_of(membership),
            None => _ = self.lane(point),
        }
    }

    /// Stops watching the streams that have no blocks, before the marks are noted afresh.
    pub(super) fn forget_marks(&mut self) {
        self.lanes.retain(|_, lane| {
            lane.blocks.last_key_value().map(|(&(epoch, _), _)| lane.latest.epoch = epoch).is_some()
        });
    }

    fn lane(&mut self, point: &Point) -> &mut Lane {
        let new = || Lane { latest: point.clone(), blocks: BTreeMap::new() };
        let lane = self.lanes.entry(point.timeline.id).or_insert_with(new);
        lane.latest.epoch = lane.latest.epoch.max(point.epoch);
        lane
    }

    /// Gives up at most `count` of the blocks that wait for `stream` to reach `epoch` or less.
    pub(super) fn up_to(
        &mut self,
        stream: &Timeline,
        epoch: u64,
        count: usize,
    ) -> Vec<(Place, usize, Mark)> {
        let Some(lane) = self.lanes.get_mut(&stream.id) else { return Vec::new() };
        let next = || Some(lane.blocks.first_entry().filter(|it| it.key().0 <= epoch)?.remove());
        let blocks: Vec<_> = std::iter::from_fn(next).take(count).collect();
        self.bytes -= blocks.iter().map(|(_, size, _)| size).sum::<usize>();
        if lane.blocks.is_empty() && lane.latest.has_passed() {
            self.lanes.remove(&stream.id);
        }
        blocks
    }

    /// Quarantines the lane of a stream that has failed, and says whether it did. Blocks that the
    /// stream had passed by then must be given up first.
    pub(super) fn give_up_if_failed(&mut self, stream: &Timeline) -> bool {
        let is_lost = |lane: &Lane| {
            let first = lane.blocks.first_key_value();
            lane.latest.state() == State::Failed
                && first.is_none_or(|(&(epoch, _), _)| epoch > stream.passed_epoch())
        };
        if !self.lanes.get(&stream.id).is_some_and(is_lost) {
            return false;
        }
        let blocks = self.lanes.remove(&stream.id).into_iter().flat_map(|lane| lane.blocks);
        let lost = blocks.map(|(_, (_, size, _))| size).sum();
        self.bytes -= lost;
        self.quarantine(lost, Cause::Stream);
        true
    }

    pub(super) fn next_awaited(&mut self, count: usize) -> Vec<Point> {
        let in_turn = self.lanes.range(self.turn + 1..).chain(self.lanes.range(..=self.turn));
        let points: Vec<_> = in_turn.take(count).map(|(_, lane)| lane.latest.clone()).collect();
        self.turn = points.last().map_or(0, |last| last.timeline.id);
        points
    }
}
