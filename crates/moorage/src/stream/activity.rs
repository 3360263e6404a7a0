//! All the work on the buffers of one pool, for a pool that must know when there is none.
//!
//! A buffer keeps its fences to itself, and only its owner may look at them. So the buffers of a pool
//! that can sleep report each use here too.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::fence::{Fence, State};
use super::fence_set::FenceSet;
use super::queue::Ownership;
use super::stream::Stream;
use super::timeline::{Point, Timeline};
use crate::error::{Error, Obstacles, Result};
use crate::process::Origin;
use crate::sync::{Deadline, lock};

#[derive(Debug)]
pub(crate) struct Activity {
    /// Whether new work is refused. It is set under the lock of `work`.
    is_closed: AtomicBool,
    work: Mutex<Work>,
    origin: Origin,
}

#[derive(Debug, Default)]
struct Work {
    /// The guards that have begun and not ended.
    guards: usize,
    fences: FenceSet,
    /// The lazy streams that have used a buffer, by id.
    streams: BTreeMap<u64, Arc<Timeline>>,
    /// Whether a graph has had a buffer. Any of the streams may then launch it, with no guard.
    has_graphs: bool,
    /// The highest id that any stream has had.
    newest_stream: u64,
}

impl Work {
    /// The points of dropped streams that have not passed. It forgets the other such streams.
    fn of_dropped_streams(&mut self) -> Vec<Point> {
        let may_launch = |it: &Arc<Timeline>| self.has_graphs && !end_of(it).has_passed();
        self.streams.retain(|_, it| !it.has_ended() || may_launch(it));
        let of_uses = self.fences.unfinished().filter_map(|fence| fence.point().cloned());
        let all = self.streams.values().map(end_of).chain(of_uses);
        all.filter(|point| point.timeline.has_ended()).collect()
    }
}

/// A guard that has begun. Dropping this says that it came to nothing.
#[derive(Debug)]
pub(crate) struct Entered(Option<Arc<Activity>>);

/// The point after all that a lazy stream has been given.
fn end_of(timeline: &Arc<Timeline>) -> Point {
    Point { timeline: Arc::clone(timeline), epoch: timeline.open_epoch() }
}

impl Activity {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { is_closed: false.into(), work: Mutex::default(), origin: Origin::here() })
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Ordering::SeqCst) { Err(Error::Suspended) } else { Ok(()) }
    }

    /// In a forked child it does nothing, since the lock's holder may not exist there.
    fn update(&self, change: impl FnOnce(&mut Work)) {
        if self.origin.is_here() {
            change(&mut lock(&self.work));
        }
    }

    /// Begins a guard, unless new work is refused.
    pub(crate) fn enter(self: &Arc<Self>) -> Result<Entered> {
        self.origin.check()?;
        let mut work = lock(&self.work);
        self.check_open()?;
        work.guards += 1;
        Ok(Entered(Some(Arc::clone(self))))
    }

    /// Ends a guard that was [kept](Entered::keep), whose work is over at `fence`.
    pub(super) fn leave(&self, fence: Fence) {
        self.update(|work| {
            work.guards -= 1;
            work.fences.insert(fence);
        });
    }

    /// Notes a stream that has a guard, and whether a graph has that guard's buffer.
    pub(super) fn note_stream(&self, stream: &Stream, is_in_graph: bool) {
        let (timeline, mut of_dropped) = (&stream.timeline, Vec::new());
        self.update(|work| {
            work.has_graphs |= is_in_graph;
            if matches!(stream.ownership, Ownership::Owned | Ownership::Kept) {
                work.streams.entry(timeline.id).or_insert_with(|| Arc::clone(timeline));
            }
            if timeline.id > work.newest_stream {
                work.newest_stream = timeline.id;
                of_dropped = work.of_dropped_streams();
            }
        });
        // Nobody else may ask about a stream that was dropped, and then it would be kept for good.
        of_dropped.iter().for_each(|point| drop(point.poll()));
    }

    /// Notes that a graph has a buffer.
    pub(super) fn note_graph(&self) {
        self.update(|work| work.has_graphs = true);
    }

    /// Notes work that is under way already.
    pub(crate) fn note(&self, fence: Fence) {
        self.update(|work| work.fences.insert(fence));
    }

    /// Refuses new work from now on, unless there is some that no stream will finish by itself.
    pub(crate) fn close(&self) -> Result<(), Obstacles> {
        let mut work = lock(&self.work);
        // A batch reports its ticket once for each key.
        work.fences.sweep();
        let mut obstacles = Obstacles { guards: work.guards, ..Obstacles::default() };
        for ticket in work.fences.unfinished().filter(|fence| fence.point().is_none()) {
            match ticket.state() {
                State::Failed => obstacles.abandoned += 1,
                _ => obstacles.loans += 1,
            }
        }
        if obstacles != Obstacles::default() {
            return Err(obstacles);
        }
        self.is_closed.store(true, Ordering::SeqCst);
        Ok(())
    }

    pub(crate) fn open(&self) {
        self.is_closed.store(false, Ordering::SeqCst);
    }

    /// Waits for all work, or returns `false` at the deadline.
    pub(crate) fn wait(&self, deadline: Deadline) -> Result<bool> {
        let work = lock(&self.work);
        let launches =
            work.streams.values().filter(|_| work.has_graphs).map(|it| end_of(it).into());
        let fences: Vec<Fence> = work.fences.unfinished().chain(launches).collect();
        drop(work);
        fences.iter().try_fold(true, |so_far, fence| Ok(so_far && fence.wait_until(deadline)?))
    }
}

impl Entered {
    /// From now on [`Activity::leave`] ends it.
    pub(super) fn keep(mut self) {
        self.0 = None;
    }

    pub(crate) fn leave(mut self, fence: Fence) {
        self.0.take().inspect(|activity| activity.leave(fence));
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.take().inspect(|activity| activity.update(|work| work.guards -= 1));
    }
}
