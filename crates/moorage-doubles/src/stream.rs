//! Streams, the default ones included.

use std::sync::Arc;

use moorage::Stream;
use moorage::backend::sim::SimQueue;
use moorage::stream::{Event, Queue};

use crate::capture::Branch;
use crate::context::{context_of, gpu_of, is_green};
use crate::entry::{Out, as_callback, entries};
use crate::graph::Footprint;
use crate::settings::{is_cuda, is_hip_5};
use crate::state::{SIM, State, lock, state, thread_id};
use crate::status::*;

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;
/// Lower numbers are more urgent. A priority is remembered, and changes no order.
const LEAST_PRIORITY: i32 = 0;
const GREATEST_PRIORITY: i32 = -5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ordering {
    Legacy,
    /// It waits for the legacy stream, which waits for it.
    Blocking,
    NonBlocking,
}

pub(crate) struct Line {
    /// Unlike its handle, it is never used again.
    pub(crate) id: usize,
    pub(crate) gpu: usize,
    pub(crate) context: usize,
    stream: Stream,
    pub(crate) capture: Option<Branch>,
    ordering: Ordering,
    priority: i32,
}

fn queue_of(stream: &Stream) -> &SimQueue {
    stream.downcast().unwrap_or_else(|| crash("a stream is not simulated"))
}

impl Line {
    pub(crate) fn queue(&self) -> &SimQueue {
        queue_of(&self.stream)
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.ordering == Ordering::Legacy
    }

    /// Fails a call that a capture forbids, which spoils that capture.
    pub(crate) fn refuse_if_capturing(&mut self, status: Status) -> Outcome {
        self.capture.as_ref().map_or(Ok(()), |branch| Err(branch.capture.spoil(status)))
    }
}

/// HIP destroys a thread's default streams when the thread ends.
struct ThreadEnd;

thread_local! {
    static THREAD_END: ThreadEnd = const { ThreadEnd };
}

impl Drop for ThreadEnd {
    fn drop(&mut self) {
        let State { streams, default_streams, .. } = &mut *state();
        let ours = default_streams.extract_if(|&(_, thread), _| thread == Some(thread_id()));
        ours.for_each(|(_, key)| drop(streams.remove(&key)));
    }
}

/// A driver's handles are addresses, so none is a small number.
const LOWEST_HANDLE: usize = 1 << 20;

impl State {
    /// The handle follows the simulated stream's, so that of a destroyed stream is soon used again.
    fn create_stream(
        &mut self,
        context: usize,
        ordering: Ordering,
        priority: i32,
    ) -> Outcome<usize> {
        let (gpu, stream) = (gpu_of(context)?, simulated(SIM.stream())?);
        let (id, handle) = (self.handle(), LOWEST_HANDLE + stream.raw());
        let priority = priority.clamp(GREATEST_PRIORITY, LEAST_PRIORITY);
        let line = Line { id, gpu, context, stream, capture: None, ordering, priority };
        self.streams.insert(handle, line);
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
        let key = self.create_stream(context_of(gpu), ordering, LEAST_PRIORITY)?;
        self.default_streams.insert((gpu, thread), key);
        if thread.is_some() && !is_cuda() {
            let _ = THREAD_END.try_with(|_| ());
        }
        Ok(key)
    }

    /// Has the GPU's hidden stream, which runs nothing, wait for the work that `stream` has so far.
    fn gather(&mut self, gpu: usize, stream: &Stream) -> Outcome {
        let gatherer = self.gatherer(gpu)?;
        let end = simulated(queue_of(stream).record())?;
        simulated(queue_of(&gatherer).wait_event(&*end)).map(drop)
    }

    fn gatherer(&mut self, gpu: usize) -> Outcome<Stream> {
        let made = self.gatherers[gpu].take().map_or_else(|| simulated(SIM.stream()), Ok)?;
        Ok(self.gatherers[gpu].insert(made).clone())
    }

    /// The point after all the GPU's work so far, that of destroyed streams too.
    pub(crate) fn end_of_device(&mut self, gpu: usize) -> Outcome<Arc<dyn Event>> {
        let lines = self.streams.values().filter(|line| line.gpu == gpu && line.capture.is_none());
        let streams: Vec<_> = lines.map(|line| line.stream.clone()).collect();
        streams.iter().try_for_each(|stream| self.gather(gpu, stream))?;
        simulated(queue_of(&self.gatherer(gpu)?).record())
    }

    /// What a call on a whole GPU does to its captures.
    pub(crate) fn refuse_if_any_captures(&mut self, gpu: usize) -> Outcome {
        let mut lines = self.streams.values_mut().filter(|line| line.gpu == gpu);
        lines.try_for_each(|line| line.refuse_if_capturing(CAPTURE_UNSUPPORTED))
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
            Some(branch) => require(!branch.capture.is_spoiled(), CAPTURE_INVALIDATED)?,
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
        self.enqueue_touching(handle, Footprint::default(), work)
    }

    /// Adds work to a stream, or to the graph that it is capturing.
    pub(crate) fn enqueue_touching(
        &mut self,
        handle: usize,
        footprint: Footprint,
        work: impl FnMut() + Send + 'static,
    ) -> Outcome {
        let line = self.ordered(handle)?;
        let Some(Branch { capture, position }) = &mut line.capture else {
            return simulated(SIM.enqueue(&line.stream, work));
        };
        lock(&capture.graph).add((line.id, position), footprint, work);
        Ok(())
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
    let end = state().end_of_device(gpu)?;
    simulated(end.wait(None)).map(drop)
}

fn create(flags: u32, priority: i32) -> Outcome<usize> {
    let mut state = state();
    let context = state.current_context()?;
    require(flags <= 1, INVALID_VALUE)?;
    let ordering = if flags == 1 { Ordering::NonBlocking } else { Ordering::Blocking };
    state.create_stream(context, ordering, priority)
}

entries! {
    fn cuStreamCreate | hipStreamCreateWithFlags(handle: Out<usize>, flags: u32) {
        handle.set(create(flags, LEAST_PRIORITY)?)
    }

    fn cuStreamCreateWithPriority | hipStreamCreateWithPriority(
        handle: Out<usize>,
        flags: u32,
        priority: i32,
    ) {
        handle.set(create(flags, priority)?)
    }

    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        state().current()?;
        least.offer(LEAST_PRIORITY);
        greatest.offer(GREATEST_PRIORITY);
        Ok(())
    }

    fn cuStreamGetPriority(handle: usize, priority: Out<i32>) {
        priority.set(state().line(handle)?.priority)
    }

    fn cuStreamGetFlags(handle: usize, flags: Out<u32>) {
        flags.set((state().line(handle)?.ordering == Ordering::NonBlocking).into())
    }

    fn cuGreenCtxStreamCreate(handle: Out<usize>, green: usize, flags: u32, priority: i32) {
        require(is_green(green) && flags == 1, INVALID_VALUE)?;
        handle.set(state().create_stream(green, Ordering::NonBlocking, priority)?)
    }

    fn cuStreamDestroy_v2 | hipStreamDestroy(handle: usize) {
        require(handle > PER_THREAD, INVALID_HANDLE)?;
        let mut state = state();
        let key = state.key(handle)?;
        let line = state.streams.remove(&key).ok_or(INVALID_HANDLE)?;
        if is_cuda() && line.capture.is_none() {
            state.gather(line.gpu, &line.stream)?;
        }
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
        state.refuse_if_any_captures(gpu)?;
        drop(state);
        synchronize_device(gpu)
    }

    fn cuStreamGetCtx(handle: usize, context: Out<usize>) {
        context.set(state().line(handle)?.context)
    }

    fn cuStreamGetGreenCtx(handle: usize, green: Out<usize>) {
        green.set(Some(state().line(handle)?.context).filter(|&it| is_green(it)).unwrap_or(0))
    }

    fn cuLaunchHostFunc | hipLaunchHostFunc(
        handle: usize,
        function: Option<unsafe extern "C" fn(usize)>,
        data: usize,
    ) {
        let function = function.ok_or(INVALID_VALUE)?;
        // SAFETY: the caller's function takes that word.
        state().enqueue(handle, move || as_callback(|| unsafe { function(data) }))
    }

    fn cuStreamAddCallback | hipStreamAddCallback(
        handle: usize,
        function: Option<unsafe extern "C" fn(usize, Status, usize)>,
        data: usize,
        flags: u32,
    ) {
        let function = function.filter(|_| flags == 0).ok_or(INVALID_VALUE)?;
        let mut state = state();
        state.line(handle)?.refuse_if_capturing(CAPTURE_UNSUPPORTED)?;
        // SAFETY: the caller's function takes those words.
        state.enqueue(handle, move || as_callback(|| unsafe { function(handle, SUCCESS, data) }))
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetStreamDeviceId(handle: usize) -> i32 {
    state().line(handle).map_or(-1, |line| line.gpu as i32)
}
