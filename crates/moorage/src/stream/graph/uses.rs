//! What graphs have to do with one buffer.

use std::sync::Arc;

use super::capture::{Capture, Track};
use super::pool::{GraphPool, GuardMark};
use crate::error::{Error, Result};
use crate::stream::timeline::LAST_EPOCH;
use crate::stream::{Activity, Fence, FenceSet, Point, State, Stream, Ticket};

/// What some work may do to a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Touch {
    Read,
    Write,
}

impl Touch {
    fn conflicts_with(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }
}

#[derive(Debug, Default)]
pub(in crate::stream) struct Graphs {
    /// The graphs that have the address. They hold back reuse, but not the buffer's owner.
    holds: FenceSet,
    /// The pools of those graphs.
    pools: Vec<Enrolment>,
    /// The open guards, outside captures, that conflict with the launches of those pools.
    guards: Vec<Arc<GuardMark>>,
    /// The latest write and the reads since, in each capture that is not known to be over.
    steps: Vec<Step>,
    /// The capture that allocated the buffer, for as long as nothing else can have given it contents.
    temporary_of: Option<Arc<Capture>>,
    /// Whether a captured use has written it.
    is_written: bool,
    /// The release of the cohort whose earlier temporaries had its bytes, if any did.
    recycled_in: Option<Fence>,
}

/// The buffer's part in the launches of one graph pool.
#[derive(Debug)]
struct Enrolment {
    pool: GraphPool,
    /// The most that the pool's graphs do to the buffer.
    touch: Touch,
    /// It ends when all of these have passed.
    graphs: FenceSet,
}

#[derive(Clone, Debug)]
struct Step {
    capture: Arc<Capture>,
    /// Its epoch is the track's last until the guard has ended.
    point: Point,
    touch: Touch,
}

impl Graphs {
    /// Those of a buffer that `track` has just allocated, on bytes that it `inherited` from its cohort.
    pub(in crate::stream) fn of_temporary(track: &Track, inherited: Vec<Point>) -> Self {
        let capture = &track.capture;
        let recycled_in = (!inherited.is_empty()).then(|| capture.membership.released.clone());
        let step = |point| Step { capture: Arc::clone(capture), point, touch: Touch::Write };
        let mut graphs = Self {
            steps: inherited.into_iter().map(step).collect(),
            temporary_of: Some(Arc::clone(capture)),
            ..Self::default()
        };
        if let Some(released) = &recycled_in {
            graphs.holds.insert(released.clone());
            graphs.enrol(capture, Touch::Write, released);
        }
        Self { recycled_in, ..graphs }
    }

    /// Adds what graphs have to do with other bytes of the same block. Neither is a temporary.
    pub(in crate::stream) fn absorb(&mut self, other: &Self) {
        self.holds.extend(other.holds());
        for theirs in &other.pools {
            self.enrolment_in(&theirs.pool, theirs.touch).graphs.extend(theirs.graphs.unfinished());
        }
        self.steps.retain(|step| !step.capture.is_over());
        for theirs in other.steps.iter().filter(|step| !step.capture.is_over()) {
            let is_alike = |ours: &&mut Step| {
                ours.touch == theirs.touch && ours.point.is_on(&theirs.point.timeline)
            };
            match self.steps.iter_mut().find(is_alike) {
                Some(ours) => ours.point.epoch = ours.point.epoch.max(theirs.point.epoch),
                None => self.steps.push(theirs.clone()),
            }
        }
        self.is_written |= other.is_written;
        self.recycled_in = other.recycled_in.clone().or(self.recycled_in.take());
    }

    /// Whether the buffer is a temporary, or may be part of guarded launches. Most are neither.
    #[inline]
    pub(in crate::stream) fn is_temporary_or_launched(&self) -> bool {
        !self.pools.is_empty() || self.temporary_of.is_some()
    }

    /// Forgets all once no graph has the buffer, and says whether that is so.
    pub(in crate::stream) fn forget_if_released(&mut self) -> bool {
        let may_be_used = self.temporary_of.as_ref().is_some_and(|capture| !capture.is_over());
        let is_released = !may_be_used && !self.holds_buffer();
        if is_released {
            *self = Self::default();
        }
        is_released
    }

    pub(in crate::stream) fn holds_buffer(&mut self) -> bool {
        self.holds.next_unfinished().is_some()
    }

    /// Whether a stream that uses the buffer may have joined a capture that has it.
    pub(in crate::stream) fn may_be_in_capture(&self) -> bool {
        self.steps.iter().any(|step| !step.capture.is_over())
    }

    pub(in crate::stream) fn holds(&self) -> impl Iterator<Item = Fence> {
        self.holds.unfinished()
    }

    /// What keeps the bytes from a new owner, once the buffer is dropped.
    pub(in crate::stream) fn into_fences(self) -> Vec<Fence> {
        match self.temporary_of {
            Some(_) => self.steps.into_iter().map(|step| step.point.into()).collect(),
            None => self.holds().collect(),
        }
    }

    /// Fails if contents from outside the graph could not last, and no graph makes the buffer's own.
    pub(in crate::stream) fn check_takes_contents(&self) -> Result<()> {
        let is_recycled = self.recycled_in.as_ref().is_some_and(|it| it.state() != State::Passed);
        if is_recycled && !self.is_written {
            let reason = "it was allocated during a capture, on bytes that each launch overwrites; \
                          allocate it before the capture, or as a lasting buffer";
            return Err(Error::invalid("buffer", reason));
        }
        Ok(())
    }

    /// Makes a temporary of an earlier capture in `track`'s cohort one of `track`'s, and says whether it was one.
    pub(in crate::stream) fn pass_to(&mut self, track: &Track) -> bool {
        let is_earlier =
            |it: &&mut Arc<Capture>| track.capture.membership.comes_after(&it.membership);
        self.temporary_of
            .as_mut()
            .filter(is_earlier)
            .map(|it| *it = Arc::clone(&track.capture))
            .is_some()
    }

    /// Notes that the buffer may have contents from outside its graph, and so is no temporary.
    pub(in crate::stream) fn make_lasting(&mut self) {
        self.temporary_of = None;
    }

    /// The fences of the launches that a `touch` must follow, by `stream` or else by the CPU.
    pub(in crate::stream) fn launches(
        &mut self,
        touch: Touch,
        stream: Option<&Stream>,
    ) -> Result<Vec<Fence>> {
        let mut fences = Vec::new();
        self.pools_against(touch).try_for_each(|pool| pool.launches(stream, &mut fences))?;
        Ok(fences)
    }

    /// Keeps the launches that conflict with a `touch` to `stream`, while the result lives.
    pub(in crate::stream) fn mark_guard(
        &mut self,
        touch: Touch,
        stream: &Stream,
    ) -> Option<Arc<GuardMark>> {
        let mut mark = None;
        for pool in self.pools_against(touch) {
            pool.note_guard(
                mark.get_or_insert_with(|| Arc::new(GuardMark { stream: stream.id(), touch })),
            );
        }
        mark
    }

    /// Keeps the mark of a guard that has begun.
    pub(in crate::stream) fn keep_mark(&mut self, mark: Option<Arc<GuardMark>>) {
        self.guards.extend(mark);
    }

    /// Ends the mark of one guard on that stream. Call it once launches follow that guard's fence.
    pub(in crate::stream) fn unmark_guard(&mut self, touch: Touch, stream: u64) {
        if let Some(at) = self.guards.iter().position(|it| (it.touch, it.stream) == (touch, stream))
        {
            self.guards.swap_remove(at);
        }
    }

    /// Makes the launches that conflict with a `touch` follow its fence.
    pub(in crate::stream) fn launch_after(&mut self, touch: Touch, fence: &Fence) {
        self.pools_against(touch).for_each(|pool| pool.launch_after(fence.clone()));
    }

    /// Orders a loan that ends at `fence` against the launches that conflict with its `touch`. It must
    /// wait for those that this adds to `earlier`.
    pub(in crate::stream) fn lend(
        &mut self,
        touch: Touch,
        fence: &Fence,
        earlier: &mut FenceSet,
    ) -> Result<()> {
        self.pools_against(touch).try_for_each(|pool| pool.insert_loan(fence, earlier))?;
        self.make_lasting();
        Ok(())
    }

    /// Has the guarded launches of the buffer's graphs reported to `activity`.
    pub(in crate::stream) fn report_launches_to(&self, activity: &Arc<Activity>) {
        self.pools.iter().for_each(|enrolment| enrolment.pool.report_to(activity));
    }

    fn pools_against(&mut self, touch: Touch) -> impl Iterator<Item = &GraphPool> {
        self.forget_ended_enrolments();
        self.pools.iter().filter(move |it| touch.conflicts_with(it.touch)).map(|it| &it.pool)
    }

    fn forget_ended_enrolments(&mut self) {
        self.pools.retain_mut(|enrolment| enrolment.graphs.next_unfinished().is_some());
    }

    /// Makes the buffer part of the launches of `capture`'s pool, at least `until` that fence passes.
    fn enrol(&mut self, capture: &Capture, touch: Touch, until: &Fence) {
        let Some(pool) = &capture.pool else { return };
        self.enrolment_in(pool, touch).graphs.insert(until.clone());
        for theirs in
            self.pools.iter().filter(|it| touch.conflicts_with(it.touch) && !it.pool.is(pool))
        {
            let mut ours = FenceSet::default();
            ours.insert(until.clone());
            pool.link(&ours, &theirs.pool, &theirs.graphs);
        }
    }

    /// Its enrolment in `pool`, which from now on allows for `touch`.
    fn enrolment_in(&mut self, pool: &GraphPool, touch: Touch) -> &mut Enrolment {
        self.forget_ended_enrolments();
        let place = self.pools.iter().position(|it| it.pool.is(pool)).unwrap_or_else(|| {
            self.pools.push(Enrolment { pool: pool.clone(), touch, graphs: FenceSet::default() });
            self.pools.len() - 1
        });
        let enrolment = &mut self.pools[place];
        enrolment.touch = enrolment.touch.max(touch);
        enrolment
    }

    /// Holds the buffer for a capture that has it, though no step says where. `None` is a capture whose
    /// graph is unknown, and so is taken to live for ever.
    pub(in crate::stream) fn hold_for(&mut self, capture: Option<&Capture>, touch: Touch) {
        self.make_lasting();
        match capture {
            Some(capture) => self.add_hold(capture, touch),
            None => self.holds.insert(Ticket::pending_for_good()),
        }
    }

    fn add_hold(&mut self, capture: &Capture, touch: Touch) {
        self.holds.insert(capture.graph.clone());
        self.enrol(capture, touch, &capture.graph);
        self.is_written |= touch == Touch::Write;
    }

    /// The steps of `track`'s capture that a `touch` must follow.
    pub(in crate::stream) fn steps_before(&self, touch: Touch, track: &Track) -> Vec<Point> {
        let steps = self.steps.iter().filter(|step| track.is_in(&step.capture));
        steps.filter(|it| touch.conflicts_with(it.touch)).map(|it| it.point.clone()).collect()
    }

    /// Notes a step that begins, and that follows those before it.
    pub(in crate::stream) fn begin_step(&mut self, touch: Touch, track: &Track) {
        // A graph that reads what it has not written expects the contents to last.
        let has_own_contents = touch == Touch::Write || self.is_written;
        self.temporary_of.take_if(|capture| !(track.is_in(capture) && has_own_contents));
        self.add_hold(&track.capture, touch);
        self.steps.retain(|step| match track.is_in(&step.capture) {
            true => touch == Touch::Read,
            false => !step.capture.is_over(),
        });
        let point = Point { timeline: Arc::clone(&track.timeline), epoch: LAST_EPOCH };
        self.steps.push(Step { capture: Arc::clone(&track.capture), point, touch });
    }

    /// Notes that a step ends at `point`. With `has_begun`, it began on the same track.
    pub(in crate::stream) fn end_step(
        &mut self,
        touch: Touch,
        (track, point): &(Track, Point),
        has_begun: bool,
    ) {
        let is_alike = |step: &Step| step.touch == touch && step.point.is_on(&track.timeline);
        self.steps.retain(|step| !is_alike(step) || step.point.epoch == LAST_EPOCH);
        match self.steps.iter_mut().find(|step| has_begun && is_alike(step)) {
            Some(step) => step.point.epoch = point.epoch,
            None => {
                let (capture, point) = (Arc::clone(&track.capture), point.clone());
                self.steps.push(Step { capture, point, touch });
            }
        }
    }
}
