//! Beginning and ending a buffer's use on a stream.
//!
//! A use begins by ordering the stream after the buffer's other work, and ends by fencing what was
//! enqueued in between. That fence gets its event at once wherever someone is likely to wait for it,
//! which makes the use *prompt*. Otherwise it is lazy, and the use calls no driver.

mod forgotten;
mod open;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

pub use self::open::OpenUse;
use super::activity::Entered;
use super::beginning::Beginning;
use super::ending::Ending;
use super::fence::Fence;
use super::fence_set::FenceSet;
use super::graph::{Graphs, GuardMark, Touch, Track};
use super::mode::Start;
use super::queue::Ownership;
use super::stream::Stream;
use super::timeline::Timeline;
use super::uses::{OPEN, UNTOUCHED, Uses};
use crate::error::{Error, Result};
use crate::sync::{lock, unshared};

/// An exclusive use in progress. Dropping it fences the work enqueued so far.
#[derive(Debug)]
pub(crate) struct Writing<'a> {
    uses: &'a mut Uses,
    begun: Begun<'a>,
}

/// A shared use in progress. Dropping it fences the work enqueued so far.
#[derive(Debug)]
pub(crate) struct Reading<'a> {
    uses: &'a Uses,
    begun: Begun<'a>,
}

/// How a use began.
#[derive(Clone, Copy, Debug)]
struct Begun<'a> {
    stream: &'a Stream,
    start: Start,
    /// A use ends on the thread where it began, since a per-thread stream differs elsewhere.
    thread: PhantomData<*const ()>,
}

impl Uses {
    /// Orders `stream` after all other work, and notes that it now reads and writes.
    #[inline(always)]
    pub(crate) fn write_on<'a>(
        &'a mut self,
        stream: &'a Stream,
        prompt: bool,
    ) -> Result<Writing<'a>> {
        self.write_or(stream, prompt, |uses| uses.change_writer_alone(stream, prompt))
    }

    /// A whole lazy write at once, if the owner has done nothing else and inherited a point of this plain
    /// stream. Returns whether that was so.
    #[inline(always)]
    pub(crate) fn renew_on(&mut self, stream: &Stream) -> bool {
        let timeline = &stream.timeline;
        match &mut self.last {
            Some(last)
                if last.is_on(timeline)
                    && *self.streams.get_mut() == UNTOUCHED
                    && stream.is_plain() =>
            {
                last.epoch = timeline.open_epoch();
                true
            }
            _ => false,
        }
    }

    /// As [`write_on`](Self::write_on), for one of several uses.
    pub(crate) fn write_at<'a>(
        &'a mut self,
        beginning: &Beginning<'a>,
        prompt: bool,
    ) -> Result<Writing<'a>> {
        self.write_or(beginning.stream(), prompt, |uses| uses.change_writer(beginning, prompt))
    }

    /// Begins a write, by `change_writer` unless a plain stream had the buffer last.
    #[inline(always)]
    fn write_or<'a>(
        &'a mut self,
        stream: &'a Stream,
        prompt: bool,
        change_writer: impl FnOnce(&mut Self) -> Result<Start>,
    ) -> Result<Writing<'a>> {
        let (timeline, streams) = (&stream.timeline, self.streams.get_mut());
        let mode = timeline.mode();
        let start = match &mut self.last {
            Some(last)
                if last.is_on(timeline)
                    && mode.is_plain()
                    && (*streams == UNTOUCHED
                        || (*streams == timeline.id && self.others.get().is_none())) =>
            {
                (last.epoch, *streams) = (OPEN, timeline.id);
                Start::simple(mode, prompt)
            }
            _ => change_writer(self)?,
        };
        Ok(Writing { uses: self, begun: Begun { stream, start, thread: PhantomData } })
    }

    #[inline(never)]
    fn change_writer_alone(&mut self, stream: &Stream, prompt: bool) -> Result<Start> {
        self.change_writer(&Beginning::on(stream), prompt)
    }

    /// On failure every fence is still there.
    fn change_writer(&mut self, beginning: &Beginning, prompt: bool) -> Result<Start> {
        let (entered, stream) = (self.report_start()?, beginning.stream());
        stream.check()?;
        // This comes first, since a forgotten guard may have given the buffer to graphs.
        self.close_forgotten();
        let (track, mark) = self.follow_graphs(Touch::Write, beginning)?;
        let in_capture = track.is_some();
        let mut unordered = stream.follow(self.last_fence(), in_capture)?;
        if let Some(others) = self.others.get_mut().map(|others| unshared(others)) {
            let earlier = others.writes.unfinished().chain(others.reads.unfinished());
            unordered.extend(stream.follow(earlier, in_capture)?.unfinished());
            if !in_capture {
                others.graphs.make_lasting();
                others.graphs.keep_mark(mark);
            }
            (others.writes, others.reads) = Default::default();
            if others.graphs.forget_if_released() && entered.is_none() {
                self.others.take();
            }
        }
        match stream.ownership {
            Ownership::Synchronous => self.forget_last(),
            _ => {
                self.inherit(&stream.timeline, OPEN);
                entered.into_iter().for_each(Entered::keep);
            }
        }
        if let Some(track) = &track {
            let others = self.others_mut();
            others.graphs.begin_step(Touch::Write, track);
            others.writes = unordered;
            others.report_graphs(stream);
        }
        let prompt = self.note_stream(&stream.timeline) | prompt;
        Ok(Start::new(stream.timeline.mode(), prompt, in_capture, self.others.get().is_some()))
    }

    /// Orders `stream` after all work that may write, and notes that it now reads.
    pub(crate) fn read_on<'a>(&'a self, stream: &'a Stream, prompt: bool) -> Result<Reading<'a>> {
        self.read_at(&Beginning::on(stream), prompt)
    }

    /// As [`read_on`](Self::read_on), for one of several uses.
    pub(crate) fn read_at<'a>(
        &'a self,
        beginning: &Beginning<'a>,
        prompt: bool,
    ) -> Result<Reading<'a>> {
        let (entered, stream) = (self.report_start()?, beginning.stream());
        stream.check()?;
        // As for a write, a forgotten guard is ended first.
        let last = self.last_fence();
        let ((track, mark), timeline) =
            (self.follow_graphs(Touch::Read, beginning)?, &stream.timeline);
        let mut writes = Vec::new();
        if let Some(mut others) = self.others.get().map(|others| lock(others)) {
            // The first call forgets the tickets that an earlier use has waited for.
            others.writes.unfinished_ticket();
            writes.extend(others.writes.unfinished());
        }
        // A read replaces no fence, so one that it could not follow is still there.
        stream.follow(last.into_iter().chain(writes), track.is_some())?;
        let prompt = self.note_stream(timeline) | prompt;
        if stream.ownership != Ownership::Synchronous {
            let mut others = lock(self.others());
            others.readers.entry(timeline.id).or_insert_with(|| (Arc::clone(timeline), 0)).1 += 1;
            others.graphs.keep_mark(mark);
            if let Some(track) = &track {
                others.graphs.begin_step(Touch::Read, track);
                others.report_graphs(stream);
            }
            entered.into_iter().for_each(Entered::keep);
        }
        let start = Start::new(timeline.mode(), prompt, track.is_some(), true);
        Ok(Reading { uses: self, begun: Begun { stream, start, thread: PhantomData } })
    }

    /// Orders the stream after the guarded launches and the captured steps that conflict with `touch`.
    /// Returns its track if it is capturing, or else what keeps such launches from other streams.
    fn follow_graphs(
        &self,
        touch: Touch,
        beginning: &Beginning,
    ) -> Result<(Option<Track>, Option<Arc<GuardMark>>)> {
        let stream = beginning.stream();
        let Some(others) = self.others.get() else { return Ok((beginning.capture()?, None)) };
        // A stream can join a capture through the driver alone, with no scope.
        let may_have_joined = lock(others).graphs.may_be_in_capture();
        let track = if may_have_joined { beginning.ask_capture() } else { beginning.capture() }?;
        let (mark, launches) = {
            let graphs = &mut lock(others).graphs;
            // The mark comes first, so a launch that races with this use either sees it or is seen.
            let is_marked = track.is_none() && stream.ownership != Ownership::Synchronous;
            let mark = is_marked.then(|| graphs.mark_guard(touch, stream)).flatten();
            (mark, graphs.launches(touch, Some(stream))?)
        };
        stream.follow(launches, track.is_some())?;
        if let Some(track) = &track {
            let steps = lock(others).graphs.steps_before(touch, track);
            steps.iter().try_for_each(|step| track.order_after(step, stream.queue()))?;
        }
        Ok((track, mark))
    }
}

impl Stream {
    /// Makes later work wait for `fences`. A graph may replay on any stream, so during a capture we
    /// wait on the CPU rather than enqueue a wait.
    ///
    /// Returns the fences that cannot be waited for: a lazy stream's own, from before a
    /// capture that nobody announced. Whoever launches the graph orders it after those.
    pub(super) fn follow(
        &self,
        fences: impl IntoIterator<Item = Fence>,
        in_capture: bool,
    ) -> Result<FenceSet> {
        let by_driver = !in_capture && self.ownership != Ownership::Synchronous;
        let is_unannounced =
            || self.ownership == Ownership::Kept || !self.timeline.mode().is_private();
        let mut unordered = FenceSet::default();
        for fence in fences {
            match fence.point() {
                Some(point) if by_driver => self.order_after(point)?,
                Some(point) if point.is_on(&self.timeline) && is_unannounced() => {
                    match fence.wait() {
                        Err(Error::Busy(_)) => unordered.insert(fence),
                        waited => waited?,
                    }
                }
                _ => fence.wait()?,
            }
        }
        Ok(unordered)
    }
}

impl Ending<'_> {
    /// Notes the end of a use in the `graphs` of its buffer, and returns the fence of its real work.
    fn end_in(&self, graphs: &mut Graphs, touch: Touch, begun: Begun) -> Fence {
        let spanned = self.stream.timeline.captures_since(begun.start.serial());
        spanned.iter().for_each(|capture| graphs.hold_for(capture.as_deref(), touch));
        let stayed_in_capture = begun.start.is_in_capture() && spanned.is_empty();
        match &self.captured {
            Some(captured) => graphs.end_step(touch, captured, stayed_in_capture),
            None if touch == Touch::Write => graphs.make_lasting(),
            None => {}
        }
        let fence = self.real_work(stayed_in_capture);
        // In a forked child, whoever held a graph pool's lock may not exist.
        if self.stream.timeline.origin.is_here() {
            graphs.launch_after(touch, &fence);
        }
        graphs.unmark_guard(touch, self.stream.id());
        fence
    }
}

impl Uses {
    /// Holds the buffer for the graph that a use's stream is capturing, unless the use began in it.
    fn note_capture(&self, touch: Touch, begun: Begun, asking: &Beginning) -> Result<()> {
        // If the driver cannot say, a graph may have the buffer, and failing the stream quarantines it.
        let track = asking.ask_capture().map_err(|cause| begun.stream.timeline.fail(cause))?;
        let is_news = begun.stream.timeline.mode().serial() != begun.start.serial();
        if let Some(track) = track.filter(|_| is_news) {
            let mut others = lock(self.others());
            others.graphs.hold_for(Some(&track.capture), touch);
            others.report_graphs(begun.stream);
        }
        Ok(())
    }
}

impl<'a> Writing<'a> {
    pub(crate) fn note_capture(&self) -> Result<()> {
        self.note_capture_at(&Beginning::on(self.begun.stream))
    }

    /// `asking` is of its stream.
    pub(crate) fn note_capture_at(&self, asking: &Beginning) -> Result<()> {
        self.uses.note_capture(Touch::Write, self.begun, asking)
    }

    pub(crate) fn is_prompt(&self) -> bool {
        self.begun.start.is_prompt()
    }

    pub(crate) fn stream(&self) -> &'a Stream {
        self.begun.stream
    }

    /// Ends the use. `ending` is of its stream, and was taken after its work was enqueued.
    pub(crate) fn end_at(self, ending: &Ending) {
        let mut this = ManuallyDrop::new(self);
        let begun = this.begun;
        this.uses.end_writing(begun, ending);
    }
}

impl Drop for Writing<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let timeline = &self.begun.stream.timeline;
        match &mut self.uses.last {
            Some(last)
                if last.epoch == OPEN && self.begun.start.ends_simply_in(timeline.mode()) =>
            {
                last.epoch = timeline.open_epoch();
            }
            _ => self.uses.end_writing_now(self.begun),
        }
    }
}

impl Uses {
    #[inline(never)]
    fn end_writing_now(&mut self, begun: Begun) {
        self.end_writing(begun, &begun.stream.ending(begun.start.is_prompt()));
    }

    fn end_writing(&mut self, begun: Begun, ending: &Ending) {
        let is_untouched_by_graphs = self.others.get().is_none()
            && ending.captured.is_none()
            && begun.stream.timeline.mode().serial() == begun.start.serial();
        let epoch = if is_untouched_by_graphs {
            ending.epoch
        } else {
            let is_open = self.last.as_ref().is_some_and(|last| last.epoch == OPEN);
            let others = self.others_mut();
            let fence = ending.end_in(&mut others.graphs, Touch::Write, begun);
            if is_open {
                others.report_end(begun.stream, &fence);
            }
            fence.point().map_or(0, |point| point.epoch)
        };
        if let Some(last) = self.last.as_mut().filter(|last| last.epoch == OPEN) {
            last.epoch = epoch;
        }
    }
}

impl<'a> Reading<'a> {
    pub(crate) fn note_capture(&self) -> Result<()> {
        self.note_capture_at(&Beginning::on(self.begun.stream))
    }

    /// `asking` is of its stream.
    pub(crate) fn note_capture_at(&self, asking: &Beginning) -> Result<()> {
        self.uses.note_capture(Touch::Read, self.begun, asking)
    }

    pub(crate) fn is_prompt(&self) -> bool {
        self.begun.start.is_prompt()
    }

    pub(crate) fn stream(&self) -> &'a Stream {
        self.begun.stream
    }

    /// As [`Writing::end_at`].
    pub(crate) fn end_at(self, ending: &Ending) {
        ManuallyDrop::new(self).end(ending);
    }

    fn end(&self, ending: &Ending) {
        let Timeline { id, origin, .. } = *self.begun.stream.timeline;
        // In a forked child, another reader that held the lock may not exist.
        if !origin.is_here() {
            return;
        }
        let Some(mut others) = self.uses.others.get().map(|others| lock(others)) else { return };
        let Some((_, guards)) = others.readers.get_mut(&id) else { return };
        *guards -= 1;
        if *guards == 0 {
            others.readers.remove(&id);
        }
        let fence = ending.end_in(&mut others.graphs, Touch::Read, self.begun);
        others.report_end(self.begun.stream, &fence);
        others.reads.insert(fence);
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.end(&self.begun.stream.ending(self.begun.start.is_prompt()));
    }
}
