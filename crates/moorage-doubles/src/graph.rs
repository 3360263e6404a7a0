//! Graph capture, what it forbids meanwhile, and the objects that a graph keeps alive.

use std::cell::Cell;
use std::sync::Arc;

use moorage::backend::sim;

use crate::entry::{Out, entries};
use crate::state::{SIM, State, state, thread_id};
use crate::status::*;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// A graph or an executable. Both are the same recording.
pub(crate) type Graph = Arc<sim::Graph>;

pub(crate) struct Capture {
    /// The handle of its graph, and its id.
    pub(crate) graph: usize,
    pub(crate) spoiled: bool,
    mode: u32,
    thread: i32,
    objects: Vec<Arc<UserObject>>,
}

impl Capture {
    pub(crate) fn spoil(&mut self, status: Status) -> Status {
        self.spoiled = true;
        status
    }

    fn status(capture: Option<&Self>) -> u32 {
        capture.map_or(0, |capture| if capture.spoiled { 2 } else { 1 })
    }
}

pub(crate) struct UserObject {
    destroy: unsafe extern "C" fn(usize),
    data: usize,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: its maker asked for this call, once.
        unsafe { (self.destroy)(self.data) };
    }
}

impl State {
    fn captures(&mut self) -> impl Iterator<Item = &mut Capture> {
        self.streams.values_mut().filter_map(|line| line.capture.as_mut())
    }

    pub(crate) fn capture_of(&mut self, graph: usize) -> Option<&mut Capture> {
        self.captures().find(|capture| capture.graph == graph)
    }

    /// Begins a call that might synchronise. Unless this thread is relaxed, that spoils its own
    /// captures, and in the global mode those of every other thread too.
    pub(crate) fn refuse_during_capture(&mut self) -> Outcome {
        let mode = MODE.get();
        let mut outcome = Ok(());
        for capture in self.captures().filter(|it| mode != RELAXED && it.mode != RELAXED) {
            if capture.thread == thread_id() || (mode, capture.mode) == (GLOBAL, GLOBAL) {
                outcome = Err(capture.spoil(CAPTURE_UNSUPPORTED));
            }
        }
        outcome
    }
}

entries! {
    fn cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode(
        mode: Option<&mut u32>,
    ) {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(INVALID_VALUE)?;
        *mode = MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream: usize, mode: u32) {
        require(mode <= RELAXED, INVALID_VALUE)?;
        let mut state = state();
        let graph = state.handle();
        let line = state.line(stream)?;
        require(!line.is_legacy(), CAPTURE_UNSUPPORTED)?;
        require(line.capture.is_none(), ILLEGAL_STATE)?;
        simulated(SIM.begin_capture(&line.stream))?;
        let (thread, objects) = (thread_id(), Vec::new());
        line.capture = Some(Capture { graph, spoiled: false, mode, thread, objects });
        Ok(())
    }

    fn cuStreamEndCapture | hipStreamEndCapture(stream: usize, out: Out<usize>) {
        let mut state = state();
        let line = state.line(stream)?;
        let Capture { graph, spoiled, objects, .. } = line.capture.take().ok_or(ILLEGAL_STATE)?;
        // As a step of the recording, they live until it is gone and its last launch has run.
        simulated(SIM.enqueue(&line.stream, move || {
            let _kept = &objects;
        }))?;
        let recording = simulated(SIM.end_capture(&line.stream))?;
        if spoiled {
            return out.set(0).and(Err(CAPTURE_INVALIDATED));
        }
        state.graphs.insert(graph, Arc::new(recording));
        out.set(graph)
    }

    fn cuStreamIsCapturing | hipStreamIsCapturing(stream: usize, status: Out<u32>) {
        status.set(Capture::status(state().line(stream)?.capture.as_ref()))
    }

    fn cuStreamGetCaptureInfo_v2 | hipStreamGetCaptureInfo_v2(
        stream: usize,
        status: Out<u32>,
        id: Out<u64>,
        graph: Out<usize>,
        dependencies: Out<usize>,
        count: Out<usize>,
    ) {
        let mut state = state();
        let capture = state.line(stream)?.capture.as_ref();
        if let Some(capture) = capture.filter(|capture| !capture.spoiled) {
            id.offer(capture.graph as u64);
            graph.offer(capture.graph);
            dependencies.offer(0);
            count.offer(0);
        }
        status.set(Capture::status(capture))
    }

    fn cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(
        out: Out<usize>,
        graph: usize,
        _flags: u64,
    ) {
        let mut state = state();
        let recording = Arc::clone(state.graphs.get(&graph).ok_or(INVALID_VALUE)?);
        let executable = state.handle();
        state.graphs.insert(executable, recording);
        out.set(executable)
    }

    fn cuGraphLaunch | hipGraphLaunch(executable: usize, stream: usize) {
        let mut state = state();
        let recording = Arc::clone(state.graphs.get(&executable).ok_or(INVALID_VALUE)?);
        // SAFETY: each step checks its own memory when it runs.
        simulated(unsafe { recording.launch(&state.ordered(stream)?.stream) })
    }

    fn cuGraphDestroy | cuGraphExecDestroy | hipGraphDestroy | hipGraphExecDestroy(graph: usize) {
        let removed = state().graphs.remove(&graph);
        require(removed.is_some(), INVALID_VALUE)
    }

    fn cuUserObjectCreate | hipUserObjectCreate(
        out: Out<usize>,
        data: usize,
        destroy: Option<unsafe extern "C" fn(usize)>,
        references: u32,
        flags: u32,
    ) {
        let destroy = destroy.filter(|_| flags == 1).ok_or(INVALID_VALUE)?;
        require(references == 1, NOT_SUPPORTED)?;
        let mut state = state();
        let handle = state.handle();
        state.objects.insert(handle, Arc::new(UserObject { destroy, data }));
        out.set(handle)
    }

    fn cuUserObjectRelease | hipUserObjectRelease(object: usize, references: u32) {
        require(references == 1, INVALID_VALUE)?;
        let removed = state().objects.remove(&object);
        require(removed.is_some(), INVALID_VALUE)
    }

    fn cuGraphRetainUserObject | hipGraphRetainUserObject(
        graph: usize,
        object: usize,
        references: u32,
        moved: u32,
    ) {
        require(references == 1 && moved <= 1, INVALID_VALUE)?;
        let mut state = state();
        let kept = Arc::clone(state.objects.get(&object).ok_or(INVALID_VALUE)?);
        state.capture_of(graph).ok_or(NOT_SUPPORTED)?.objects.push(kept);
        if moved == 1 {
            state.objects.remove(&object);
        }
        Ok(())
    }
}
