//! Streams, the default ones included.

use std::sync::Arc;

use moorage::Stream;
use moorage::backend::sim::SimQueue;
use moorage::stream::{Event, Queue};

use crate::context::context_of;
use crate::entry::{Out, entries};
use crate::graph::Capture;
use crate::settings::{is_cuda, is_hip_5};
use crate::state::{SIM, State, state, thread_id};
use crate::status::*;

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ordering {
    Legacy,
    /// It waits for the legacy stream, which waits for it.
    Blocking,
    NonBlocking,
}

pub(crate) struct Line {
    pub(crate) gpu: usize,
    pub(crate) stream: Stream,
    pub(crate) capture: Option<Capture>,
    ordering: Ordering,
}

impl Line {
    pub(crate) fn queue(&self) -> &SimQueue {
        self.stream.downcast().unwrap_or_else(|| crash("a stream is not simulated"))
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.ordering == Ordering::Legacy
    }

    /// Fails a call that a capture forbids, which spoils that capture.
    pub(crate) fn refuse_if_capturing(&mut self, status: Status) -> Outcome {
        self.capture.as_mut().map_or(Ok(()), |capture| Err(capture.spoil(status)))
    }
}

impl State {
    /// The handle is the simulated stream's, so that of a destroyed stream is soon used again.
    fn create_stream(&mut self, gpu: usize, ordering: Ordering) -> Outcome<usize> {
        let stream = simulated(SIM.stream())?;
        let handle = stream.raw();
        self.streams.insert(handle, Line { gpu, stream, capture: None, ordering });
        Ok(handle)
    }

    fn key(&mut self, handle: usize) -> Outcome<usize> {
        let (thread, ordering) = match handle {
            LEGACY if is_hip_5() => crash("ROCm 5 takes the legacy handle for a pointer"),
            0 | LEGACY => (None, Ordering::Legacy),
            PER_THREAD => (Some(thread_id()), Ordering::Blocking),
            _ if self.streams.contains_key(&handle) => return Ok(handle),
            _ => crash(format!("stream {handle:#x} was destroyed, or never made")),
        };
        let gpu = self.current()?;
        if let Some(&key) = self.default_streams.get(&(gpu, thread)) {
            return Ok(key);
        }
        let key = self.create_stream(gpu, ordering)?;
        self.default_streams.insert((gpu, thread), key);
        Ok(key)
    }

    /// The streams that a stream waits for without being told.
    fn implicit(&self, key: usize) -> impl Iterator<Item = &Line> {
        let Line { gpu, ordering, .. } = self.streams[&key];
        let awaited = match ordering {
            Ordering::Legacy => Some(Ordering::Blocking),
            Ordering::Blocking => Some(Ordering::Legacy),
            Ordering::NonBlocking => None,
        };
        self.streams.values().filter(move |it| it.gpu == gpu && Some(it.ordering) == awaited)
    }

    /// A stream, for a question that adds no work to it.
    pub(crate) fn line(&mut self, handle: usize) -> Outcome<&mut Line> {
        let key = self.key(handle)?;
        require(self.implicit(key).all(|other| other.capture.is_none()), CAPTURE_IMPLICIT)?;
        self.streams.get_mut(&key).ok_or(INVALID_HANDLE)
    }

    /// A stream that is ready for more work.
    pub(crate) fn ordered(&mut self, handle: usize) -> Outcome<&mut Line> {
        match &self.line(handle)?.capture {
            Some(capture) => require(!capture.spoiled, CAPTURE_INVALIDATED)?,
            None => {
                let key = self.key(handle)?;
                for other in self.implicit(key) {
                    let event = simulated(other.queue().record())?;
                    simulated(self.streams[&key].queue().wait_event(&*event))?;
                }
            }
        }
        self.line(handle)
    }

    pub(crate) fn enqueue(
        &mut self,
        handle: usize,
        work: impl FnMut() + Send + 'static,
    ) -> Outcome {
        simulated(SIM.enqueue(&self.ordered(handle)?.stream, work))
    }

    /// The end of a stream's work so far, for the CPU to ask about.
    fn end_of(&mut self, handle: usize) -> Outcome<Arc<dyn Event>> {
        self.line(handle)?.refuse_if_capturing(CAPTURE_UNSUPPORTED)?;
        self.refuse_during_capture()?;
        simulated(self.ordered(handle)?.queue().record())
    }
}

pub(crate) fn synchronize(handle: usize) -> Outcome {
    let end = state().end_of(handle)?;
    simulated(end.wait(None)).map(drop)
}

/// Waits for every stream of a GPU that is not capturing.
pub(crate) fn synchronize_device(gpu: usize) -> Outcome {
    let ends: Vec<_> = (state().streams.values())
        .filter(|line| line.gpu == gpu && line.capture.is_none())
        .map(|line| line.queue().record())
        .collect();
    ends.into_iter().try_for_each(|end| simulated(simulated(end)?.wait(None)).map(drop))
}

fn create(flags: u32) -> Outcome<usize> {
    let mut state = state();
    let gpu = state.current()?;
    require(flags <= 1, INVALID_VALUE)?;
    state.create_stream(gpu, if flags == 1 { Ordering::NonBlocking } else { Ordering::Blocking })
}

entries! {
    fn cuStreamCreate | hipStreamCreateWithFlags(handle: Out<usize>, flags: u32) {
        handle.set(create(flags)?)
    }

    fn cuStreamCreateWithPriority(handle: Out<usize>, flags: u32, _priority: i32) {
        handle.set(create(flags)?)
    }

    fn cuStreamDestroy_v2 | hipStreamDestroy(handle: usize) {
        require(handle > PER_THREAD, INVALID_HANDLE)?;
        let mut state = state();
        let key = state.key(handle)?;
        let line = state.streams.remove(&key).ok_or(INVALID_HANDLE)?;
        drop(state);
        if !is_cuda() && line.capture.is_none() {
            simulated(simulated(line.queue().record())?.wait(None))?;
        }
        Ok(())
    }

    fn cuStreamSynchronize | hipStreamSynchronize(handle: usize) {
        synchronize(handle)
    }

    fn cuStreamQuery | hipStreamQuery(handle: usize) {
        require(simulated(state().end_of(handle)?.query())?, NOT_READY)
    }

    fn cuCtxSynchronize | hipDeviceSynchronize() {
        let mut state = state();
        let gpu = state.current()?;
        let mut lines = state.streams.values_mut().filter(|line| line.gpu == gpu);
        lines.try_for_each(|line| line.refuse_if_capturing(CAPTURE_UNSUPPORTED))?;
        drop(state);
        synchronize_device(gpu)
    }

    fn cuStreamGetCtx(handle: usize, context: Out<usize>) {
        context.set(context_of(state().line(handle)?.gpu))
    }

    fn cuLaunchHostFunc | hipLaunchHostFunc(
        handle: usize,
        function: Option<unsafe extern "C" fn(usize)>,
        data: usize,
    ) {
        let function = function.ok_or(INVALID_VALUE)?;
        // SAFETY: the caller's function takes that word.
        state().enqueue(handle, move || unsafe { function(data) })
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetStreamDeviceId(handle: usize) -> i32 {
    state().line(handle).map_or(-1, |line| line.gpu as i32)
}
