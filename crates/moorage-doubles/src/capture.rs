//! Graph capture: streams that begin, join and end one, and what it forbids meanwhile.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::entry::{Out, entries};
use crate::graph::{Graph, Position};
use crate::state::{State, lock, state, thread_id};
use crate::status::*;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// What the streams of one capture share.
pub(crate) struct Capture {
    /// It is the handle of its graph too.
    pub(crate) id: usize,
    /// The id of the stream on which it began, and must end.
    origin: usize,
    mode: u32,
    thread: i32,
    spoiled: AtomicBool,
    pub(crate) graph: Mutex<Graph>,
}

/// A stream's place in a capture. An event that the stream records gets a copy.
#[derive(Clone)]
pub(crate) struct Branch {
    pub(crate) capture: Arc<Capture>,
    pub(crate) position: Position,
}

impl Capture {
    pub(crate) fn spoil(&self, status: Status) -> Status {
        self.spoiled.store(true, Relaxed);
        status
    }

    pub(crate) fn is_spoiled(&self) -> bool {
        self.spoiled.load(Relaxed)
    }

    pub(crate) fn is_global(&self) -> bool {
        self.mode == GLOBAL
    }
}

fn status_of(branch: Option<&Branch>) -> u32 {
    branch.map_or(0, |branch| if branch.capture.is_spoiled() { 2 } else { 1 })
}

impl State {
    /// Each capture, once for each of its streams.
    pub(crate) fn captures(&self) -> impl Iterator<Item = &Capture> {
        self.streams.values().filter_map(|line| Some(&*line.capture.as_ref()?.capture))
    }

    pub(crate) fn capture_of(&self, id: usize) -> Option<&Capture> {
        self.captures().find(|capture| capture.id == id)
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

    /// Makes a stream wait for a captured event, which draws it into that capture.
    pub(crate) fn join(&mut self, stream: usize, mark: Branch) -> Outcome {
        require(self.capture_of(mark.capture.id).is_some(), INVALID_VALUE)?;
        require(!mark.capture.is_spoiled(), CAPTURE_INVALIDATED)?;
        let line = self.line(stream)?;
        require(!line.is_legacy(), CAPTURE_IMPLICIT).map_err(|it| mark.capture.spoil(it))?;
        match &mut line.capture {
            None => line.capture = Some(mark),
            Some(ours) if ours.capture.id == mark.capture.id => ours.position.merge(&mark.position),
            Some(ours) => return Err(ours.capture.spoil(mark.capture.spoil(CAPTURE_MERGE))),
        }
        Ok(())
    }

    /// Takes every stream out of the capture that `stream` began, and gives its graph.
    fn end_capture(&mut self, stream: usize) -> Outcome<usize> {
        let line = self.line(stream)?;
        let Branch { capture, position } = line.capture.clone().ok_or(ILLEGAL_STATE)?;
        require(capture.origin == line.id, CAPTURE_UNMATCHED).map_err(|it| capture.spoil(it))?;
        require(capture.mode == RELAXED || capture.thread == thread_id(), CAPTURE_WRONG_THREAD)?;
        for line in self.streams.values_mut() {
            line.capture.take_if(|branch| branch.capture.id == capture.id);
        }
        let graph = std::mem::take(&mut *lock(&capture.graph));
        require(!capture.is_spoiled(), CAPTURE_INVALIDATED)?;
        require(graph.lies_before(&position), CAPTURE_UNJOINED)?;
        self.graphs.insert(capture.id, Arc::new(graph.scheduled()));
        Ok(capture.id)
    }
}

/// It lists no dependencies, so their pointers and their count all get zero.
fn describe_capture<const N: usize>(
    stream: usize,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<usize>,
    dependencies: [Out<usize>; N],
) -> Outcome {
    let mut state = state();
    let branch = state.line(stream)?.capture.as_ref();
    if let Some(capture) = branch.map(|it| &it.capture).filter(|it| !it.is_spoiled()) {
        id.offer(capture.id as u64);
        graph.offer(capture.id);
        dependencies.into_iter().for_each(|it| it.offer(0));
    }
    status.set(status_of(branch))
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
        let id = state.handle();
        let line = state.line(stream)?;
        require(!line.is_legacy(), CAPTURE_UNSUPPORTED)?;
        require(line.capture.is_none(), ILLEGAL_STATE)?;
        let (spoiled, graph) = Default::default();
        let capture = Capture { id, origin: line.id, mode, thread: thread_id(), spoiled, graph };
        line.capture = Some(Branch { capture: Arc::new(capture), position: Position::default() });
        Ok(())
    }

    fn cuStreamEndCapture | hipStreamEndCapture(stream: usize, out: Out<usize>) {
        let graph = state().end_capture(stream);
        out.set(graph.unwrap_or(0)).and(graph.map(drop))
    }

    fn cuStreamIsCapturing | hipStreamIsCapturing(stream: usize, status: Out<u32>) {
        status.set(status_of(state().line(stream)?.capture.as_ref()))
    }

    fn cuStreamGetCaptureInfo_v2 | hipStreamGetCaptureInfo_v2(
        stream: usize,
        status: Out<u32>,
        id: Out<u64>,
        graph: Out<usize>,
        dependencies: Out<usize>,
        count: Out<usize>,
    ) {
        describe_capture(stream, status, id, graph, [dependencies, count])
    }

    fn cuStreamGetCaptureInfo_v3(
        stream: usize,
        status: Out<u32>,
        id: Out<u64>,
        graph: Out<usize>,
        dependencies: Out<usize>,
        edges: Out<usize>,
        count: Out<usize>,
    ) {
        describe_capture(stream, status, id, graph, [dependencies, edges, count])
    }
}
