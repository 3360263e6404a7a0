//! Graphs that never run together, and the guard around their launches.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};

use super::cohort::{Cohort, Membership};
use super::links::Links;
use super::scope::CaptureScope;
use super::uses::Touch;
use crate::error::{Error, Result};
use crate::stream::activity::Entered;
use crate::stream::{Activity, Ending, Fence, FenceSet, Stream};
use crate::sync::lock;

const LAUNCHING: Error = Error::Busy("a launch guard of the graph pool, on another stream");

/// One or more graphs that never run at the same time. Clones are the same pool.
///
/// Its graphs share the memory of their temporaries, whichever [`Pool`](crate::Pool) that comes from,
/// so a launch of one may overwrite what another left in a buffer that was allocated during its capture.
/// The memory is free again once all of them are destroyed, whether or not this handle lives.
///
/// ```
/// use moorage::{Kind, Pool, backend::sim::Sim, stream::GraphPool};
///
/// let gpu = Sim::new();
/// let (pool, stream) = (Pool::builder(gpu.source(Kind::Pinned)?).build()?, gpu.stream()?);
/// let (graphs, mut output) = (GraphPool::new(), pool.alloc(64)?);
///
/// let scope = graphs.capture_on(&stream)?;
/// gpu.begin_capture(&stream)?;
/// output.fill(7, &stream)?;
/// let graph = gpu.end_capture(&stream)?;
/// drop(scope);
///
/// let guard = graphs.launch_on(&stream)?;
/// // SAFETY: the guard orders the graph's buffers.
/// unsafe { graph.launch(&stream) }?;
/// drop(guard);
/// assert_eq!(output.as_slice()?, [7; 64]);
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct GraphPool(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    /// Linked pools keep only this, so two of them are no cycle.
    launches: Arc<Mutex<Launches>>,
    links: Links,
}

#[derive(Debug, Default)]
pub(super) struct Launches {
    cohort: Weak<Cohort>,
    /// The ends of the launch guards.
    ended: FenceSet,
    /// The id of the stream that has launch guards open, and how many.
    open: Option<(u64, usize)>,
    /// The work outside the graphs that a launch must follow.
    awaited: FenceSet,
    /// The guards on the graphs' buffers that conflict with a launch. Those that are dead have ended.
    guards: Vec<Weak<GuardMark>>,
    /// Those of the pools that can sleep, and whose buffers the graphs have.
    activities: Vec<Weak<Activity>>,
    /// What keeps those pools awake while launch guards are open.
    entered: Vec<Entered>,
}

/// It lives while a guard on a buffer is open.
#[derive(Debug)]
pub(in crate::stream) struct GuardMark {
    /// The id of the guard's stream.
    pub(super) stream: u64,
    pub(super) touch: Touch,
}

impl Launches {
    /// Adds their fences, for work on `stream`, or for the CPU.
    pub(super) fn add_to(
        &self,
        fences: &mut impl Extend<Fence>,
        stream: Option<&Stream>,
    ) -> Result<()> {
        match (self.open, stream) {
            (Some(_), None) => return Err(Error::Busy("a launch guard that has not ended")),
            (Some((id, _)), Some(stream)) if id != stream.id() => return Err(LAUNCHING),
            _ => fences.extend(self.ended.unfinished()),
        }
        Ok(())
    }
}

/// Lets one stream launch the graphs of a [`GraphPool`]. Launch them, and then drop the guard.
///
/// Its end records an event. If it is forgotten, other streams and the CPU get [`Error::Busy`] from
/// those graphs' buffers until the graphs are destroyed.
#[derive(Debug)]
#[must_use = "only graphs that are launched while the guard lives are fenced"]
pub struct LaunchGuard<'a> {
    pool: &'a GraphPool,
    stream: &'a Stream,
    /// It ends on the thread where it began, since a per-thread stream differs elsewhere.
    thread: PhantomData<*const ()>,
}

impl GraphPool {
    /// A pool with no graphs.
    pub fn new() -> Self {
        Self::default()
    }

    /// As [`Stream::capture_scope`], and the graphs that `stream` captures in the scope are this pool's.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the stream is in a capture that is not this pool's.
    pub fn capture_on(&self, stream: &Stream) -> Result<CaptureScope> {
        stream.scope_in(Some(self))
    }

    /// Orders `stream` after the pool's earlier launches, and after the conflicting uses of the buffers of
    /// all its graphs, other pools' launches included. Later uses of those buffers come after what is
    /// launched under the guard.
    ///
    /// Its time does not grow with the buffers. It blocks only as [`use_on`](crate::Buffer::use_on)
    /// does.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while the stream is capturing, or another stream has a guard that conflicts: on one
    /// of those buffers, or for a launch. [`Error::Suspended`] while the pool of one of them sleeps.
    pub fn launch_on<'a>(&'a self, stream: &'a Stream) -> Result<LaunchGuard<'a>> {
        stream.check()?;
        stream.timeline.origin.check()?;
        stream.refuse_capture()?;
        let mut launches = lock(&self.0.launches);
        launches.guards.retain(|it| it.strong_count() > 0);
        if launches.guards.iter().filter_map(Weak::upgrade).any(|it| it.stream != stream.id()) {
            return Err(Error::Busy("a guard on a buffer of the graphs, on another stream"));
        }
        let activities: Vec<_> = launches.activities.iter().filter_map(Weak::upgrade).collect();
        if launches.open.is_none() {
            launches.entered = activities.iter().map(Activity::enter).collect::<Result<_>>()?;
        }
        match launches.open.get_or_insert((stream.timeline.id, 0)) {
            (id, guards) if *id == stream.timeline.id => *guards += 1,
            _ => return Err(LAUNCHING),
        }
        let mut earlier: Vec<_> =
            launches.ended.unfinished().chain(launches.awaited.unfinished()).collect();
        drop(launches);
        // The guard may be forgotten.
        activities.iter().for_each(|activity| activity.note_stream(stream, true));
        let linked = self.0.links.launches(stream, &mut earlier);
        linked
            .and_then(|()| stream.follow(earlier, false))
            .inspect_err(|_| self.close_guard(None))?;
        // The guard's own fence will stand for all that the stream now follows.
        let Launches { ended, awaited, .. } = &mut *lock(&self.0.launches);
        [ended, awaited].into_iter().for_each(|fences| fences.forget_behind(&stream.timeline));
        Ok(LaunchGuard { pool: self, stream, thread: PhantomData })
    }

    fn close_guard(&self, fence: Option<Fence>) {
        let mut launches = lock(&self.0.launches);
        for activity in launches.activities.iter().filter_map(Weak::upgrade) {
            fence.iter().for_each(|fence| activity.note(fence.clone()));
        }
        launches.ended.extend(fence);
        launches.open = launches.open.filter(|&(_, guards)| guards > 1).map(|(id, n)| (id, n - 1));
        if launches.open.is_none() {
            launches.entered.clear();
        }
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Orders its launches and those of `other`, while some of `ours` and some of `theirs` live.
    pub(super) fn link(&self, ours: &FenceSet, other: &Self, theirs: &FenceSet) {
        self.0.links.add(&other.0.launches, [ours, theirs]);
        other.0.links.add(&self.0.launches, [theirs, ours]);
    }

    pub(super) fn admit(&self) -> (Arc<Cohort>, Membership) {
        let mut launches = lock(&self.0.launches);
        let (cohort, membership) = Cohort::join(launches.cohort.upgrade());
        if !launches.cohort.ptr_eq(&Arc::downgrade(&cohort)) {
            // The earlier graphs are gone, and a failure among their fences must not stop the new ones.
            let (cohort, open) = (Arc::downgrade(&cohort), launches.open);
            let earlier =
                std::mem::replace(&mut *launches, Launches { cohort, open, ..Launches::default() });
            if open.is_some() {
                (launches.activities, launches.entered) = (earlier.activities, earlier.entered);
            }
        }
        (cohort, membership)
    }

    /// Adds to `fences` those of the launches, for work on `stream`, or for the CPU.
    pub(super) fn launches(&self, stream: Option<&Stream>, fences: &mut Vec<Fence>) -> Result<()> {
        lock(&self.0.launches).add_to(fences, stream)
    }

    /// Puts a loan that ends at `fence` between the launches so far, which it adds to `earlier`, and all
    /// later ones. It does both under one lock, or a launch could be neither.
    pub(super) fn insert_loan(&self, fence: &Fence, earlier: &mut FenceSet) -> Result<()> {
        let mut launches = lock(&self.0.launches);
        launches.add_to(earlier, None).map(|()| launches.awaited.insert(fence.clone()))
    }

    /// The caller has a guard in `activity`, which is therefore open.
    pub(super) fn report_to(&self, activity: &Arc<Activity>) {
        let Launches { activities, entered, open, .. } = &mut *lock(&self.0.launches);
        if !activities.iter().any(|it| it.as_ptr() == Arc::as_ptr(activity)) {
            activities.push(Arc::downgrade(activity));
            entered.extend(open.and_then(|_| activity.enter().ok()));
        }
    }

    /// Refuses launches on other streams while `mark` lives.
    pub(super) fn note_guard(&self, mark: &Arc<GuardMark>) {
        let guards = &mut lock(&self.0.launches).guards;
        // Sweeping only when it is full keeps a batch of many guards linear.
        if guards.len() == guards.capacity() {
            guards.retain(|it| it.strong_count() > 0);
            guards.reserve(guards.len());
        }
        guards.push(Arc::downgrade(mark));
    }

    /// Makes later launches follow `fence`.
    pub(super) fn launch_after(&self, fence: Fence) {
        lock(&self.0.launches).awaited.insert(fence);
    }
}

impl LaunchGuard<'_> {
    /// Ends the guard as a drop does, and returns the fence of the launches.
    ///
    /// # Errors
    ///
    /// The driver's, which the graphs' buffers then report too.
    pub fn finish(self) -> Result<Fence> {
        std::mem::ManuallyDrop::new(self).end().fence()
    }

    fn end(&self) -> Ending<'_> {
        let ending = self.stream.ending(true);
        if self.stream.timeline.origin.is_here() {
            self.pool.close_guard(Some(ending.real_work(false)));
        }
        ending
    }
}

impl Drop for LaunchGuard<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
