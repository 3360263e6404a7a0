//! Where blocks go, and when their bytes may go to someone else.
//!
//! A heap is plain bookkeeping over addresses: it calls no driver and takes no lock of the pool.
//! `space` knows which bytes are free. `marks` and `pending` know which of those a stream or a
//! transfer may still touch. This file has placing and freeing, and `extents` has the calls with
//! which memory comes and goes.

#![forbid(unsafe_code)]

mod batch;
mod cohorts;
mod extents;
mod gaps;
mod history;
mod idle_segments;
mod marks;
mod pending;
mod run_map;
mod seen;
mod space;
mod tally;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

pub(super) use self::extents::{ClaimedPages, Reach};
use self::gaps::Gaps;
pub(super) use self::gaps::Vacancy;
pub(super) use self::history::History;
use self::history::LARGEST_SMALL;
use self::marks::{Mark, Marks};
use self::pending::Pending;
pub(super) use self::pending::{Cause, Holder};
pub(super) use self::run_map::{RunMap, Runs, overlap, run_of_span, size_of_run, whole_pages};
use self::space::Space;
pub(super) use self::space::{Layout, Mixing, NewSegment, Place, ShelvedHole};
use crate::stream::{Fence, FenceSet, Point, State, Timeline, Uses};

/// The pending blocks that one call frees, so that no drop waits long for the lock.
const MOST_RELEASED: usize = 64;
/// The start of a pass sorts holes only where that costs little beside the pass, and little in all.
const REQUESTS_PER_SORTED_HOLE: usize = 4;
const MOST_SORTED_HOLES: usize = 64;

/// What a request needs of a heap.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    pub(super) size: usize,
    pub(super) alignment: usize,
    /// The stream that may inherit fences.
    pub(super) stream: Option<&'a Arc<Timeline>>,
    /// Whether the bytes are only being set aside, for later requests of any size.
    pub(super) is_reserve: bool,
}

/// How long a search may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effort {
    /// The same time, whatever the backlog. It may overlook something.
    Quick,
    /// It overlooks nothing. For when the alternative is to fail.
    Thorough,
}

/// `K` is what the owner keeps for each segment.
pub(super) struct Heap<K> {
    /// The bytes that were placed and not freed.
    issued: usize,
    history: History,
    marks: Marks,
    space: Space<K>,
    pending: Pending,
    gaps: Gaps,
    /// The runs that other heaps have borrowed: the block and the end of each, by start.
    lent: BTreeMap<u64, (Place, u64)>,
    lent_bytes: usize,
    borrowed_bytes: usize,
}

impl<K: Clone> Heap<K> {
    /// `on_ticket` is woken, on any thread, when the ticket of a pending block settles.
    pub(super) fn new(layout: Layout, on_ticket: Waker) -> Self {
        let (history, marks, gaps, lent) = Default::default();
        let (space, pending) = (Space::new(layout), Pending::new(on_ticket));
        Self {
            issued: 0,
            history,
            marks,
            space,
            pending,
            gaps,
            lent,
            lent_bytes: 0,
            borrowed_bytes: 0,
        }
    }

    /// Places a block, and puts its handle in `place`. `uses`, which has no fence, gets those that
    /// the block inherits.
    ///
    /// A handle that is returned goes through the stack, and that copy stalls.
    #[inline(always)]
    pub(super) fn place(
        &mut self,
        need: &Need,
        effort: Effort,
        uses: &mut Uses,
        place: &mut Option<Place>,
    ) {
        let holes = self.history.begin_pass() / REQUESTS_PER_SORTED_HOLE;
        if holes > 1 {
            self.space.sort_holes(holes.min(MOST_SORTED_HOLES));
        }
        self.find(need, effort, uses, place);
        if place.is_some() {
            self.count_issued(need.size);
        }
    }

    #[inline(always)]
    fn count_issued(&mut self, size: usize) {
        self.issued += size;
        self.history.note_placed(size, self.issued);
    }

    #[inline(always)]
    fn find(&mut self, need: &Need, effort: Effort, uses: &mut Uses, found: &mut Option<Place>) {
        *found = self.space.alloc(need, effort);
        let Some(place) = found.as_ref().filter(|_| !self.marks.is_empty()) else { return };
        if let Some(stream) = need.stream
            && let Some(epoch) = self.marks.recall(place.run(need.size), stream)
        {
            return uses.inherit(stream, epoch);
        }
        self.find_among_marks(need, effort, uses, found);
    }

    /// Searches on from `found`, until it has a block whose marks the request may inherit.
    #[inline(never)]
    fn find_among_marks(
        &mut self,
        need: &Need,
        effort: Effort,
        uses: &mut Uses,
        found: &mut Option<Place>,
    ) {
        while found.is_some_and(|place| !self.inherit_or_set_aside(place, need, uses)) {
            *found = self.space.alloc(need, effort);
        }
    }

    /// As `find`, for a run that will be cut into blocks. Its marks stay where they are.
    fn find_unbarred(&mut self, need: &Need, effort: Effort) -> Option<Place> {
        loop {
            let place = self.space.alloc(need, effort)?;
            match self.marks.barring(place.run(need.size), need.stream) {
                Some(barring) => self.set_aside(place, need, barring),
                None => return Some(place),
            }
        }
    }

    /// Hands the block's marks on to `uses`, and returns true. If the request may not inherit one of
    /// them, the marked bytes become pending, and the rest of the block is free again.
    fn inherit_or_set_aside(&mut self, place: Place, need: &Need, uses: &mut Uses) -> bool {
        let inherited = self.marks.inherit(place.run(need.size), need.stream, uses);
        inherited.map_err(|barring| self.set_aside(place, need, barring)).is_ok()
    }

    fn set_aside(&mut self, place: Place, need: &Need, (marked, mark): (Range<u64>, Mark)) {
        // All of the mark goes, or the next search would land on the rest of it.
        let (place, size) = self.space.narrow_to(place, need.size, marked.clone());
        let run = place.run(size);
        if marked.start <= run.start && run.end <= marked.end {
            self.pending.await_stream(place, size, mark, need.stream);
        } else {
            self.pending.quarantine(size, Cause::Stream);
        }
        self.marks.remove(run);
    }

    /// Frees a block on which at most one stream has work, up to `point`.
    #[inline(always)]
    pub(super) fn free(&mut self, place: Place, size: usize, point: Option<&Point>) {
        self.count_freed(size);
        match point.filter(|it| !it.has_passed() && !self.marks.has(place.run(size), it)) {
            Some(point) => self.free_behind_streams(place, size, point.clone().into()),
            None => self.space.free(place),
        }
    }

    /// Frees a block once all of `fences` allow it.
    #[cold]
    pub(super) fn free_behind(&mut self, place: Place, size: usize, fences: FenceSet) {
        self.count_freed(size);
        if fences.has_failed() {
            let is_of_stream = |it: Fence| !it.is_ticket() && it.state() == State::Failed;
            let by_stream = fences.unfinished().any(is_of_stream);
            self.pending.quarantine(size, if by_stream { Cause::Stream } else { Cause::Ticket });
        } else {
            self.free_behind_tickets(place, size, fences);
        }
    }

    #[inline(always)]
    fn count_freed(&mut self, size: usize) {
        self.issued -= size;
        self.history.note_freed(size);
    }

    fn free_behind_tickets(&mut self, place: Place, size: usize, fences: FenceSet) {
        let Some(fences) = self.pending.await_tickets(place, size, fences) else { return };
        match Mark::of(fences.into_points()) {
            Some(mark) => self.free_behind_streams(place, size, mark),
            None => self.space.free(place),
        }
    }

    /// A block that only streams may touch merges with its free neighbours at once, under a mark.
    /// So a loop on one stream fragments the heap no more than a loop without streams.
    #[inline(never)]
    fn free_behind_streams(&mut self, place: Place, size: usize, mark: Mark) {
        if self.marks.has_room() {
            self.free_marked(place, size, mark);
        } else {
            self.marks.remove(place.run(size));
            self.pending.await_stream(place, size, mark, None);
        }
    }

    fn free_marked(&mut self, place: Place, size: usize, mark: Mark) {
        match mark.state() {
            State::Failed => return self.pending.quarantine(size, Cause::Stream),
            State::Pending => self.set_mark(place.run(size), mark),
            State::Passed => {}
        }
        self.space.free(place);
    }

    fn set_mark(&mut self, run: Range<u64>, mark: Mark) {
        mark.unpassed().for_each(|point| self.pending.watch(point));
        self.marks.set(run, mark);
    }

    /// Frees some of the blocks whose tickets have settled. Returns whether there were any.
    pub(super) fn release_after_tickets(&mut self) -> bool {
        let settled = self.pending.after_tickets(MOST_RELEASED);
        let any = !settled.is_empty();
        for (place, size, fences) in settled {
            self.free_behind_tickets(place, size, fences);
        }
        any
    }

    /// Frees some of the blocks that wait for `awaited` and need not any more, because it has passed
    /// them or because `stream` is ordered after them. Returns whether there were any.
    pub(super) fn release_after(&mut self, awaited: &Timeline, stream: Option<&Timeline>) -> bool {
        if self.pending.give_up_if_failed(awaited) {
            self.quarantine_failed_marks();
            return false;
        }
        let behind = stream.map_or(0, |stream| stream.latest_behind(awaited));
        let ready = self.pending.up_to(awaited, behind.max(awaited.passed_epoch()), MOST_RELEASED);
        let any = !ready.is_empty();
        ready.into_iter().for_each(|(place, size, mark)| self.free_marked(place, size, mark));
        if self.pending.streams() == 0 && !self.pending.has_cohorts() {
            self.marks.clear();
        }
        any
    }

    /// Frees the dropped temporaries that were set aside, and that a request on `track` may have.
    pub(super) fn release_for_track(&mut self, track: &Arc<Timeline>) {
        for (place, size, mark) in self.pending.behind_track(track) {
            self.free_marked(place, size, mark);
        }
    }

    /// How many streams may hold back memory.
    pub(super) fn awaited_streams(&self) -> usize {
        self.pending.streams()
    }

    /// The latest point that holds back memory, on each of up to `count` streams. They take turns.
    pub(super) fn next_awaited(&mut self, count: usize) -> Vec<Point> {
        self.pending.next_awaited(count)
    }

    pub(super) fn awaits_tickets(&self) -> bool {
        self.pending.has_tickets()
    }

    pub(super) fn issued(&self) -> usize {
        self.issued
    }

    /// Whether the block of `size` that was just freed ends a pass in which caches may have blocks.
    #[inline(always)]
    pub(super) fn free_ends_pass(&mut self, size: usize) -> bool {
        size > LARGEST_SMALL
            && self.history.large_free_ends_pass()
            && self.history.small(self.issued) > 0
    }

    /// Whether the blocks that were just evicted from a cache end a pass.
    #[inline(always)]
    pub(super) fn eviction_ends_pass(&mut self) -> bool {
        self.history.eviction_ends_pass(self.issued)
    }

    pub(super) fn history(&mut self) -> &mut History {
        &mut self.history
    }

    /// The segment that has `address`. Pages have none.
    pub(super) fn segment_at(&self, address: u64) -> Option<Range<u64>> {
        self.space.segment_at(address)
    }

    /// What the owner keeps for the segment that has `address`.
    pub(super) fn key_at(&self, address: u64) -> Option<&K> {
        self.space.key_at(address)
    }
}
