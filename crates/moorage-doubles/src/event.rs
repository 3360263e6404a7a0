//! Events. HIP's keep a bare pointer to the stream on which they were last recorded.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use moorage::stream::{Event, Queue};

use crate::capture::Branch;
use crate::context::gpu_of;
use crate::entry::{Out, entries};
use crate::settings::{SETTINGS, is_cuda, rocm};
use crate::state::{State, state};
use crate::status::*;
use crate::stream::Line;

const DISABLE_TIMING: u32 = 2;

#[derive(Clone)]
enum Recorded {
    /// It reads as complete.
    Never,
    At(Arc<dyn Event>),
    InCapture(Branch),
}

pub(crate) struct EventRecord {
    context: usize,
    recorded: Recorded,
    /// The id of the stream that HIP looks at whenever it is given the event.
    follows: Option<usize>,
    is_timed: bool,
    /// When the stream reached it, if it is timed and its last record was outside a capture.
    reached: Option<Arc<OnceLock<Instant>>>,
}

/// What the CPU does with an event.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Question {
    Query,
    Wait,
}

fn is_before_rocm_6_2() -> bool {
    rocm().is_some_and(|version| version < (6, 2))
}

impl State {
    fn event(&mut self, handle: usize) -> &mut EventRecord {
        let event = self.events.get_mut(&handle);
        event.unwrap_or_else(|| crash(format!("event {handle:#x} was destroyed, or never made")))
    }

    /// The time at which the stream finishes its work so far, once it has.
    fn enqueue_clock_reading(&mut self, stream: usize) -> Outcome<Arc<OnceLock<Instant>>> {
        let reached = Arc::new(OnceLock::new());
        let written = Arc::clone(&reached);
        self.enqueue(stream, move || _ = written.set(Instant::now()))?;
        Ok(reached)
    }

    fn line_with_id(&mut self, id: usize) -> Option<&mut Line> {
        self.streams.values_mut().find(|line| line.id == id)
    }

    /// The stream that an event follows, which HIP takes to be there still.
    fn followed(&mut self, handle: usize) -> Option<&mut Line> {
        let id = self.event(handle).follows?;
        let gone = || crash(format!("event {handle:#x} follows a stream that was destroyed"));
        Some(self.line_with_id(id).unwrap_or_else(gone))
    }

    /// What HIP checks before it answers, however old the event is and in whatever mode.
    fn follow(&mut self, handle: usize, question: Question) -> Outcome {
        if !is_before_rocm_6_2() {
            let line = self.followed(handle);
            return line.map_or(Ok(()), |line| line.refuse_if_capturing(CAPTURED_EVENT));
        }
        if question == Question::Query {
            return Ok(());
        }
        let Some(line) = self.followed(handle) else { return Ok(()) };
        let is_free = line.capture.is_none() && !self.captures().any(|it| it.is_global());
        require(is_free, CAPTURE_UNSUPPORTED)
    }

    /// An event's point, for the CPU to ask about.
    fn point(&mut self, handle: usize, question: Question) -> Outcome<Option<Arc<dyn Event>>> {
        self.refuse_during_capture()?;
        self.follow(handle, question)?;
        match self.event(handle).recorded.clone() {
            Recorded::Never => Ok(None),
            Recorded::At(point) => Ok(Some(point)),
            Recorded::InCapture(mark) => Err(mark.capture.spoil(CAPTURED_EVENT)),
        }
    }

    /// What HIP checks before a stream waits for an event that no capture caught.
    fn follow_for_stream(&mut self, handle: usize) -> Outcome {
        let line = match is_before_rocm_6_2() {
            true => self.followed(handle),
            false => self.event(handle).follows.and_then(|id| self.line_with_id(id)),
        };
        require(line.is_none_or(|line| line.capture.is_none()), CAPTURE_ISOLATION)
    }
}

entries! {
    fn cuEventCreate | hipEventCreateWithFlags(out: Out<usize>, flags: u32) {
        let mut state = state();
        let (context, handle) = (state.current_context()?, state.handle());
        let is_timed = is_cuda() && flags & DISABLE_TIMING == 0;
        let (recorded, follows, reached) = (Recorded::Never, None, None);
        let event = EventRecord { context, recorded, follows, is_timed, reached };
        state.events.insert(handle, event);
        out.set(handle)
    }

    fn cuEventDestroy_v2 | hipEventDestroy(handle: usize) {
        let mut state = state();
        state.event(handle);
        state.events.remove(&handle);
        Ok(())
    }

    fn cuEventRecord | hipEventRecord(handle: usize, stream: usize) {
        let mut state = state();
        let EventRecord { context, is_timed, .. } = *state.event(handle);
        let line = state.ordered(stream)?;
        require(line.context == context, INVALID_HANDLE)?;
        let (recorded, follows, reached) = match &line.capture {
            Some(branch) => (Recorded::InCapture(branch.clone()), None, None),
            None => {
                let follows = (rocm().is_some() && !line.is_legacy()).then_some(line.id);
                let reached = is_timed.then(|| state.enqueue_clock_reading(stream)).transpose()?;
                let point = simulated(state.line(stream)?.queue().record())?;
                (Recorded::At(point), follows, reached)
            }
        };
        *state.event(handle) = EventRecord { context, recorded, follows, is_timed, reached };
        Ok(())
    }

    fn cuEventElapsedTime | cuEventElapsedTime_v2(out: Out<f32>, start: usize, end: usize) {
        let mut state = state();
        let mut clock = |handle| state.event(handle).reached.clone().ok_or(INVALID_HANDLE);
        let (start, end) = (clock(start)?, clock(end)?);
        let (&start, &end) = start.get().zip(end.get()).ok_or(NOT_READY)?;
        // A difference of instants stops at zero, so one of these is zero.
        let seconds = (end - start).as_secs_f32() - (start - end).as_secs_f32();
        out.set(seconds * 1000.0)
    }

    fn cuCtxRecordEvent(context: usize, handle: usize) {
        // An older driver lacks the symbol, which one library cannot play.
        require(SETTINGS.version >= (12, 5), NOT_SUPPORTED)?;
        let (gpu, mut state) = (gpu_of(context)?, state());
        require(state.event(handle).context == context, INVALID_HANDLE)?;
        state.refuse_if_any_captures(gpu)?;
        state.event(handle).recorded = Recorded::At(state.end_of_device(gpu)?);
        state.event(handle).reached = None;
        Ok(())
    }

    fn cuEventQuery | hipEventQuery(handle: usize) {
        let point = state().point(handle, Question::Query)?;
        point.map_or(Ok(()), |point| require(simulated(point.query())?, NOT_READY))
    }

    fn cuEventSynchronize | hipEventSynchronize(handle: usize) {
        let point = state().point(handle, Question::Wait)?;
        point.map_or(Ok(()), |point| simulated(point.wait(None)).map(drop))
    }

    fn cuStreamWaitEvent | hipStreamWaitEvent(stream: usize, handle: usize, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        let mut state = state();
        state.ordered(stream)?;
        match state.event(handle).recorded.clone() {
            Recorded::Never => Ok(()),
            Recorded::At(point) => {
                state.follow_for_stream(handle)?;
                let line = state.line(stream)?;
                line.refuse_if_capturing(CAPTURE_ISOLATION)?;
                simulated(line.queue().wait_event(&*point)).map(drop)
            }
            Recorded::InCapture(mark) => state.join(stream, mark),
        }
    }
}
