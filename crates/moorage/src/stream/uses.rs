//! The work that may still touch one buffer. `guards/` begins and ends that work.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::activity::{Activity, Entered};
use super::fence::{Fence, State};
use super::fence_set::FenceSet;
use super::graph::{Graphs, Touch, Track};
use super::stream::Stream;
use super::timeline::{Point, Timeline};
use crate::error::Result;
use crate::sync::{lock, unshared};

/// The epoch of a use that has begun and not ended. It never passes.
pub(super) const OPEN: u64 = u64::MAX;

/// In `streams`: the owner has done nothing, so `last` tells the whole story.
pub(super) const UNTOUCHED: u64 = 0;
/// In `streams`: the buffer has fences, but its owner has not used it on a stream.
pub(super) const NO_STREAM: u64 = u64::MAX - 1;
/// In `streams`: the owner has used the buffer on more than one, or the buffer is a part.
pub(super) const SEVERAL: u64 = u64::MAX;

/// A use is noted before its work is enqueued, so a forgotten guard cannot hide it.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Uses {
    /// The latest stream to have had the buffer to itself. That is all, for most buffers. A point
    /// that has passed stays, which saves counting references when its stream comes again.
    pub(super) last: Option<Point>,
    /// The id of the one stream on which this owner has used the buffer, or a constant above.
    pub(super) streams: AtomicU64,
    pub(super) others: OnceLock<Box<Mutex<Others>>>,
}

#[derive(Debug, Default)]
pub(super) struct Others {
    /// Work that may write.
    pub(super) writes: FenceSet,
    /// Streams and loans that only read.
    pub(super) reads: FenceSet,
    /// The streams with read guards that have not ended, and how many each has, by id.
    pub(super) readers: BTreeMap<u64, (Arc<Timeline>, usize)>,
    pub(super) graphs: Graphs,
    /// The fence that readers found for a write guard that was forgotten. A new one each time would
    /// never let a task that waits for it finish.
    pub(super) forgotten: Option<Fence>,
    /// Where each guard is reported too, if the pool can sleep.
    pub(super) activity: Option<Arc<Activity>>,
    /// Set while the owner keeps that pool awake with no guard.
    pub(super) awake: Option<Entered>,
}

/// A buffer's tickets, set aside so that a use does not wait for them.
#[derive(Default)]
#[must_use = "nothing holds the buffer for them until they are put back"]
pub(crate) struct TakenTickets {
    writes: Vec<Fence>,
    reads: Vec<Fence>,
}

impl Others {
    #[inline]
    fn add_writes_to(&mut self, all: &mut FenceSet, stream: Option<&Stream>) -> Result<()> {
        self.writes.add_to(all);
        if self.graphs.is_temporary_or_launched() {
            all.extend(self.graphs.launches(Touch::Read, stream)?);
        }
        Ok(())
    }

    /// Reports the graphs that a guard on `stream` has given the buffer so far. It may never end.
    pub(super) fn report_graphs(&mut self, stream: &Stream) {
        if let Some(activity) = self.activity.as_ref().filter(|_| stream.timeline.origin.is_here())
        {
            activity.note_stream(stream, self.graphs.holds_buffer());
            self.graphs.report_launches_to(activity);
        }
    }

    /// Reports the end of a guard on `stream`, whose work is over at `fence`.
    pub(super) fn report_end(&mut self, stream: &Stream, fence: &Fence) {
        self.report_graphs(stream);
        self.activity.iter().for_each(|activity| activity.leave(fence.clone()));
    }
}

impl Uses {
    #[inline]
    pub(crate) fn last(&self) -> Option<&Point> {
        self.last.as_ref()
    }

    /// The fence of `last`, unless it has passed. No write guard can be alive.
    pub(super) fn last_fence(&self) -> Option<Fence> {
        let last = self.last.as_ref().filter(|last| !last.has_passed())?;
        if last.epoch != OPEN {
            return Some(last.clone().into());
        }
        let mut others = lock(self.others());
        if others.forgotten.is_none() {
            others.forgotten = Some(others.end_forgotten(Touch::Write, &last.timeline, 1));
        }
        others.forgotten.clone()
    }

    pub(super) fn others(&self) -> &Mutex<Others> {
        self.others.get_or_init(Box::default)
    }

    pub(super) fn others_mut(&mut self) -> &mut Others {
        self.others();
        unshared(self.others.get_mut().expect("it was just set"))
    }

    /// Has this owner's guards reported to `activity`. It is called before each of them.
    #[cold]
    pub(crate) fn report_to(&self, activity: &Arc<Activity>) {
        self.lock_others().activity.get_or_insert_with(|| Arc::clone(activity));
    }

    /// Locks `others`, to add to it outside a guard.
    #[inline]
    fn lock_others(&self) -> MutexGuard<'_, Others> {
        // Otherwise the next use, or the drop, would take the path that does not look at `others`.
        if self.streams.load(Relaxed) == UNTOUCHED {
            let _ = self.streams.compare_exchange(UNTOUCHED, NO_STREAM, Relaxed, Relaxed);
        }
        lock(self.others())
    }

    /// Reports the start of a guard, if guards are reported. Fails while the pool sleeps.
    pub(super) fn report_start(&self) -> Result<Option<Entered>> {
        let enter = |others| lock::<Others>(others).activity.as_ref().map(Activity::enter);
        self.others.get().and_then(|others| enter(others)).transpose()
    }

    /// Notes a use on a stream, and says whether the buffer has now been on more than one.
    pub(super) fn note_stream(&self, timeline: &Timeline) -> bool {
        let add = |streams| match streams {
            UNTOUCHED | NO_STREAM => timeline.id,
            _ if streams == timeline.id => streams,
            _ => SEVERAL,
        };
        let (Ok(before) | Err(before)) = self
            .streams
            .fetch_update(Relaxed, Relaxed, |it| Some(add(it)).filter(|&new| new != it));
        add(before) == SEVERAL
    }

    /// Notes work that may write.
    pub(crate) fn hold(&mut self, fence: Fence) {
        if fence.state() == State::Passed {
            return;
        }
        if *self.streams.get_mut() == UNTOUCHED {
            *self.streams.get_mut() = NO_STREAM;
        }
        match (&mut self.last, fence.point()) {
            (Some(last), Some(point)) if last.is_on(&point.timeline) && last.epoch != OPEN => {
                last.epoch = last.epoch.max(point.epoch);
            }
            (last, Some(point)) if last.as_ref().is_none_or(Point::has_passed) => {
                *last = Some(point.clone());
            }
            _ => self.others_mut().writes.insert(fence),
        }
    }

    #[inline(always)]
    pub(crate) fn may_have_tickets(&self) -> bool {
        self.others.get().is_some()
    }

    pub(crate) fn take_tickets(&mut self) -> TakenTickets {
        let Others { writes, reads, .. } = self.others_mut();
        TakenTickets { writes: writes.take_tickets(), reads: reads.take_tickets() }
    }

    pub(crate) fn put_back(&mut self, TakenTickets { writes, reads }: TakenTickets) {
        if !(writes.is_empty() && reads.is_empty()) {
            let mut others = self.lock_others();
            others.writes.extend(writes);
            others.reads.extend(reads);
        }
    }

    /// Notes work outside any guard, which the launches of the buffer's graphs must follow too.
    pub(crate) fn hold_for(&mut self, touch: Touch, fence: Fence) {
        if let Some(others) = self.others.get_mut().map(|others| unshared(others)) {
            others.graphs.make_lasting();
            others.graphs.launch_after(touch, &fence);
        }
        self.hold(fence);
    }

    /// Notes a loan that has the buffer to itself. Adds the launches that it must wait for to `earlier`.
    pub(crate) fn hold_loan(
        &mut self,
        touch: Touch,
        fence: Fence,
        earlier: &mut FenceSet,
    ) -> Result<()> {
        if let Some(others) = self.others.get_mut().map(|others| unshared(others)) {
            others.graphs.lend(touch, &fence, earlier)?;
        }
        self.hold(fence);
        Ok(())
    }

    /// Notes a loan that only reads, and for which no read waits. Adds the writes that it must wait for
    /// to `earlier`.
    #[inline]
    pub(crate) fn hold_read(&self, fence: &Fence, earlier: &mut FenceSet) -> Result<()> {
        earlier.extend(self.last_fence());
        let mut others = self.lock_others();
        others.writes.add_to(earlier);
        if others.graphs.is_temporary_or_launched() {
            others.graphs.lend(Touch::Read, fence, earlier)?;
        }
        others.reads.insert_ticket(fence);
        Ok(())
    }

    /// Notes that the CPU is about to write the buffer.
    #[inline]
    pub(crate) fn write_by_cpu(&mut self) -> Result<()> {
        let Some(others) = self.others.get_mut().map(|it| unshared(it)) else { return Ok(()) };
        others.graphs.check_takes_contents().map(|()| others.graphs.make_lasting())
    }

    /// Fails if each launch of a graph would overwrite what `stream` is about to write outside it.
    pub(crate) fn check_takes_contents(&mut self, stream: &Stream) -> Result<()> {
        let checked = self.others.get_mut().map(|it| unshared(it).graphs.check_takes_contents());
        match checked {
            Some(Err(cause)) => {
                stream.check().and_then(|()| stream.ask_capture())?.map(drop).ok_or(cause)
            }
            _ => Ok(()),
        }
    }

    /// Whether a graph that has the buffer may still be launched, or be running.
    pub(crate) fn is_in_graph(&self) -> bool {
        self.others.get().is_some_and(|others| lock(others).graphs.holds_buffer())
    }

    /// Whether a capture that is not known to be over has used the buffer.
    pub(super) fn may_be_in_capture(&self) -> bool {
        self.others.get().is_some_and(|others| lock(others).graphs.may_be_in_capture())
    }

    /// Makes a block that `track` has just allocated a temporary. The points that it inherited from
    /// captured work become steps, since its owner could never wait for them.
    pub(crate) fn make_temporary(&mut self, track: &Track) {
        let inherited = self.all_fences().into_points();
        let (steps, real): (Vec<_>, _) = inherited.partition(|it| it.timeline.membership.is_some());
        *self = Self { streams: NO_STREAM.into(), ..Self::default() };
        real.into_iter().for_each(|point| self.hold(point.into()));
        self.others_mut().graphs = Graphs::of_temporary(track, steps);
    }

    /// Returns whether it was a temporary of an earlier graph in the pool of `track`.
    pub(crate) fn pass_to(&mut self, track: &Track) -> bool {
        self.others.get_mut().is_some_and(|others| unshared(others).graphs.pass_to(track))
    }

    /// Gives a block that has no fence the one of `epoch` on `timeline`.
    #[inline(always)]
    pub(crate) fn inherit(&mut self, timeline: &Arc<Timeline>, epoch: u64) {
        match &mut self.last {
            Some(last) if last.is_on(timeline) => last.epoch = epoch,
            last => *last = Some(Point { timeline: Arc::clone(timeline), epoch }),
        }
    }

    /// Forgets the fence of `last`, once a heap has taken it over.
    #[inline(always)]
    pub(crate) fn forget_last(&mut self) {
        if let Some(last) = &mut self.last {
            last.epoch = 0;
        }
    }

    /// Ends the owner's time with the buffer, if [`last`](Self::last) tells the whole story.
    #[inline(always)]
    pub(crate) fn end_if_simple(&mut self) -> bool {
        let streams = self.streams.get_mut();
        // Not writing here lets a thread that frees share the cache line with one that allocates.
        if *streams == UNTOUCHED {
            return true;
        }
        let is_simple =
            self.others.get().is_none() && self.last.as_ref().is_none_or(|it| it.epoch != OPEN);
        if is_simple {
            *streams = UNTOUCHED;
        }
        is_simple
    }

    /// Ends the owner's time with the buffer. Returns the fences, unless one stream's point will
    /// do for all of them, which is then [`last`](Self::last).
    pub(crate) fn end(&mut self) -> Option<FenceSet> {
        self.close_forgotten();
        *self.streams.get_mut() = UNTOUCHED;
        let Others { writes: mut all, reads, graphs, .. } =
            std::mem::take(unshared(&mut *self.others.take()?));
        let of_graphs = graphs.into_fences();
        // A thread's cache would hand a track's point to an owner who then waits for it.
        let has_graphs = of_graphs.iter().any(|fence| fence.state() != State::Passed);
        all.extend(reads.unfinished().chain(of_graphs).chain(self.last_fence()));
        if has_graphs || all.unfinished_ticket().is_some() || all.unfinished().nth(1).is_some() {
            self.forget_last();
            return Some(all);
        }
        self.last = all.into_points().next();
        None
    }

    /// Every fence that must pass before the bytes get a new owner.
    pub(crate) fn all_fences(&mut self) -> FenceSet {
        self.close_forgotten();
        let mut all = FenceSet::default();
        all.extend(self.last_fence());
        if let Some(others) = self.others.get_mut().map(|others| unshared(others)) {
            all.extend(others.writes.unfinished().chain(others.reads.unfinished()));
            all.extend(others.graphs.holds());
        }
        all
    }

    /// Whether some work on the buffer will never be known to have finished.
    pub(crate) fn has_failed(&self) -> bool {
        self.last_fence().is_some_and(|last| last.state() == State::Failed)
            || self
                .others
                .get()
                .map(|others| lock(others))
                .is_some_and(|others| others.writes.has_failed() || others.reads.has_failed())
    }

    /// Calls `settle` with each fence of work that may write. It must fail unless that has passed.
    pub(crate) fn settle_writes(&self, settle: impl Fn(&Fence) -> Result<()>) -> Result<()> {
        self.last_fence().iter().try_for_each(&settle)?;
        let next = || lock(self.others.get()?).writes.next_unfinished();
        std::iter::from_fn(next).try_for_each(|fence| settle(&fence))?;
        self.launches(Touch::Read, None)?.iter().try_for_each(settle)
    }

    /// Adds the fences that a read must follow, by `stream` or else by the CPU.
    pub(crate) fn add_writes_to(&self, all: &mut FenceSet, stream: Option<&Stream>) -> Result<()> {
        all.extend(self.last_fence());
        self.others.get().map_or(Ok(()), |others| lock(others).add_writes_to(all, stream))
    }

    /// As [`add_writes_to`](Self::add_writes_to), for a write.
    pub(crate) fn add_all_to(&mut self, all: &mut FenceSet, stream: Option<&Stream>) -> Result<()> {
        self.close_forgotten();
        all.extend(self.last_fence());
        let Some(others) = self.others.get_mut().map(|it| unshared(it)) else { return Ok(()) };
        others.writes.add_to(all);
        others.reads.add_to(all);
        others.graphs.launches(Touch::Write, stream).map(|launches| all.extend(launches))
    }

    /// The fences of the guarded launches that a `touch` must follow, by `stream` or else by the CPU.
    pub(super) fn launches(&self, touch: Touch, stream: Option<&Stream>) -> Result<Vec<Fence>> {
        self.others.get().map_or(Ok(Vec::new()), |it| lock(it).graphs.launches(touch, stream))
    }

    /// As [`settle_writes`](Self::settle_writes), for the work that only reads too.
    #[inline]
    pub(crate) fn settle_all(&mut self, settle: impl Fn(&Fence) -> Result<()>) -> Result<()> {
        if self.others.get().is_none() && self.last.as_ref().is_none_or(Point::has_passed) {
            return Ok(());
        }
        self.close_forgotten();
        self.settle_writes(&settle)?;
        let next = || lock(self.others.get()?).reads.next_unfinished();
        std::iter::from_fn(next).try_for_each(|fence| settle(&fence))?;
        self.launches(Touch::Write, None)?.iter().try_for_each(settle)
    }
}
