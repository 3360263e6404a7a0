//! Graphs: their nodes and edges, their launches, and the objects that they keep alive.
//!
//! A launch honours the edges and nothing else. Where two nodes race, it runs the one that was
//! captured later first, so a missing edge shows as wrong bytes at every launch.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::entry::{Out, entries};
use crate::state::{lock, state};
use crate::status::*;

/// The addresses that some work touches.
#[derive(Default)]
pub(crate) struct Footprint {
    pub(crate) reads: Range<usize>,
    pub(crate) writes: Range<usize>,
}

impl Footprint {
    pub(crate) fn writing(start: usize, len: usize) -> Self {
        Self { reads: 0..0, writes: start..start + len }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        meet(&self.writes, &other.writes)
            || meet(&self.writes, &other.reads)
            || meet(&self.reads, &other.writes)
    }
}

/// A place in a graph: for each stream's id, the index of its last node that lies before it.
#[derive(Clone, Default)]
pub(crate) struct Position(BTreeMap<usize, usize>);

impl Position {
    pub(crate) fn merge(&mut self, other: &Self) {
        for (&stream, &index) in &other.0 {
            self.0.entry(stream).and_modify(|last| *last = index.max(*last)).or_insert(index);
        }
    }

    fn follows(&self, node: &Node) -> bool {
        self.0.get(&node.stream).is_some_and(|&last| last >= node.index)
    }
}

struct Node {
    stream: usize,
    /// How many nodes were captured before it.
    index: usize,
    /// The place just after it.
    end: Position,
    footprint: Footprint,
    work: Mutex<Box<dyn FnMut() + Send>>,
}

/// A graph or an executable. Both are the same recording.
#[derive(Default)]
pub(crate) struct Graph {
    nodes: Vec<Node>,
    objects: Vec<Arc<UserObject>>,
}

impl Graph {
    /// Adds a node at a stream's `position`, and moves that past it.
    pub(crate) fn add(
        &mut self,
        (stream, position): (usize, &mut Position),
        footprint: Footprint,
        work: impl FnMut() + Send + 'static,
    ) {
        let (index, work) = (self.nodes.len(), Mutex::new(Box::new(work) as _));
        position.0.insert(stream, index);
        self.nodes.push(Node { stream, index, end: position.clone(), footprint, work });
    }

    pub(crate) fn lies_before(&self, position: &Position) -> bool {
        self.nodes.iter().all(|node| position.follows(node))
    }

    /// Puts the nodes in the order in which they run: the later of two that race as early as its edges
    /// allow, and then the rest.
    pub(crate) fn scheduled(mut self) -> Self {
        let has_rival = |node: &&Node| {
            let mut unordered = self.nodes[..node.index].iter().filter(|it| !node.end.follows(it));
            unordered.any(|earlier| earlier.footprint.conflicts_with(&node.footprint))
        };
        let hurried: Vec<_> =
            self.nodes.iter().filter(has_rival).map(|it| it.end.clone()).collect();
        self.nodes.sort_by_cached_key(|node| {
            hurried.iter().position(|end| end.follows(node)).unwrap_or(usize::MAX)
        });
        self
    }

    fn run(&self) {
        self.nodes.iter().for_each(|node| lock(&node.work)());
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

entries! {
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

    fn cuGraphGetNodes(graph: usize, nodes: usize, count: Out<usize>) {
        // Nodes have no handles, so they can only be counted.
        require(nodes == 0, NOT_SUPPORTED)?;
        let state = state();
        count.set(match state.capture_of(graph) {
            Some(capture) => lock(&capture.graph).nodes.len(),
            None => state.graphs.get(&graph).ok_or(INVALID_VALUE)?.nodes.len(),
        })
    }

    fn cuGraphLaunch | hipGraphLaunch(executable: usize, stream: usize) {
        let mut state = state();
        let recording = Arc::clone(state.graphs.get(&executable).ok_or(INVALID_VALUE)?);
        // The launch keeps the graph's objects until it has run.
        state.enqueue(stream, move || recording.run())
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
        lock(&state.capture_of(graph).ok_or(NOT_SUPPORTED)?.graph).objects.push(kept);
        if moved == 1 {
            state.objects.remove(&object);
        }
        Ok(())
    }
}
