//! The work that may still touch one buffer.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use super::fence::{Fence, State};
use super::queue::Ownership;
use super::stream::Stream;
use super::timeline::Point;
use crate::error::Result;
use crate::sync::{lock, unshared};

/// The epoch of a use that has begun and not ended. It never passes.
const OPEN: u64 = u64::MAX;

/// A use is noted before its work is enqueued, so a forgotten guard cannot hide it.
#[derive(Debug, Default)]
pub(crate) struct Uses {
    /// The latest stream to have had the buffer to itself. That is all, for most buffers.
    last: Option<Point>,
    others: Mutex<Vec<Use>>,
}

#[derive(Clone, Debug)]
enum Use {
    /// A stream that only reads, and is ordered after `last`.
    Read(Point),
    /// Work that may write.
    Fence(Fence),
    /// A graph that has the address. It holds back reuse, but not the buffer's owner.
    Graph(Fence),
}

/// What stands in for a use whose guard was forgotten.
fn fence_of(point: &Point) -> Fence {
    match point.epoch {
        OPEN if point.timeline.is_eager() => Fence::abandoned(),
        OPEN => Point { epoch: point.timeline.open_epoch(), ..point.clone() }.into(),
        _ => point.clone().into(),
    }
}

impl Use {
    fn has_passed(&self) -> bool {
        match self {
            Self::Read(point) => point.has_passed(),
            Self::Fence(fence) | Self::Graph(fence) => fence.state() == State::Passed,
        }
    }
}

impl Uses {
    /// Whether [`last`](Self::last) tells the whole story.
    #[inline(always)]
    pub(crate) fn is_simple(&mut self) -> bool {
        unshared(&mut self.others).is_empty() && self.last.as_ref().is_none_or(|p| p.epoch != OPEN)
    }

    #[inline]
    pub(crate) fn last(&self) -> Option<&Point> {
        self.last.as_ref()
    }

    /// Swaps the only use of a buffer that [is simple](Self::is_simple).
    #[inline]
    pub(crate) fn replace_last(&mut self, point: Option<Point>) -> Option<Point> {
        std::mem::replace(&mut self.last, point)
    }

    /// Forgets what has passed, keeps one point for each stream, and closes forgotten uses.
    pub(crate) fn tidy(&mut self) {
        let others = std::mem::take(unshared(&mut self.others));
        for next in self.last.take().map(Use::Read).into_iter().chain(others) {
            match next {
                Use::Read(point) => self.add(fence_of(&point)),
                Use::Fence(fence) => self.add(fence),
                Use::Graph(graph) => hold(unshared(&mut self.others), graph),
            }
        }
    }

    /// Notes work that may write.
    pub(crate) fn add(&mut self, fence: Fence) {
        let others = unshared(&mut self.others);
        others.retain(|other| !other.has_passed());
        if fence.state() == State::Passed {
            return;
        }
        let Some(point) = fence.point() else { return others.push(Use::Fence(fence)) };
        let same_stream = |other: &Use| match other {
            Use::Fence(other) => {
                other.point().filter(|p| p.is_on(&point.timeline)).map(|p| p.epoch)
            }
            _ => None,
        };
        match &mut self.last {
            None => self.last = Some(point.clone()),
            Some(last) if last.is_on(&point.timeline) => last.epoch = last.epoch.max(point.epoch),
            _ if others.iter().any(|other| same_stream(other) >= Some(point.epoch)) => {}
            _ => {
                others.retain(|other| same_stream(other).is_none());
                others.push(Use::Fence(fence));
            }
        }
    }

    /// Every fence that must pass before the bytes get a new owner.
    pub(crate) fn drain(&mut self) -> Vec<Fence> {
        let others = unshared(&mut self.others).drain(..).map(|other| match other {
            Use::Read(point) => fence_of(&point),
            Use::Fence(fence) | Use::Graph(fence) => fence,
        });
        others.chain(self.last.take().as_ref().map(fence_of)).collect()
    }

    /// The unpassed work that may write, and with `reads` also the reads whose guards are gone.
    pub(crate) fn unfinished(&self, reads: bool) -> Vec<Fence> {
        let others = lock(&self.others);
        let others = others.iter().filter_map(|other| match other {
            Use::Read(point) if reads && point.epoch != OPEN => Some(point.clone().into()),
            Use::Fence(fence) => Some(fence.clone()),
            _ => None,
        });
        let all = self.last.iter().filter(|last| !last.has_passed()).map(fence_of).chain(others);
        all.filter(|fence| fence.state() != State::Passed).collect()
    }

    /// Orders `stream` after all other work, and notes that it now reads and writes.
    #[inline(always)]
    pub(crate) fn write_on<'a>(&'a mut self, stream: &'a Stream) -> Result<Writing<'a>> {
        stream.check()?;
        let mut captured = false;
        let lazy = !stream.timeline.is_eager();
        match &mut self.last {
            Some(last)
                if lazy
                    && last.is_on(&stream.timeline)
                    && unshared(&mut self.others).is_empty() =>
            {
                last.epoch = OPEN;
            }
            _ => captured = self.change_writer(stream)?,
        }
        Ok(Writing { uses: self, on: On { stream, captured, thread: PhantomData } })
    }

    #[inline(never)]
    fn change_writer(&mut self, stream: &Stream) -> Result<bool> {
        self.tidy();
        let graph = stream.follow(&self.unfinished(true))?;
        let others = unshared(&mut self.others);
        others.retain(|other| matches!(other, Use::Graph(_)));
        self.last = stream.open_point();
        Ok(graph.map(|graph| hold(others, graph)).is_some())
    }

    /// Orders `stream` after all work that may write, and notes that it now reads.
    pub(crate) fn read_on<'a>(&'a self, stream: &'a Stream) -> Result<Reading<'a>> {
        stream.check()?;
        let graph = stream.follow(&self.unfinished(false))?;
        let mut others = lock(&self.others);
        others.retain(|other| !other.has_passed());
        others.extend(stream.open_point().map(Use::Read));
        let captured = graph.map(|graph| hold(&mut others, graph)).is_some();
        Ok(Reading { uses: self, on: On { stream, captured, thread: PhantomData } })
    }
}

fn hold(others: &mut Vec<Use>, graph: Fence) {
    let known = |other: &Use| matches!(other, Use::Graph(held) if held.shares_ticket(&graph));
    if graph.state() != State::Passed && !others.iter().any(known) {
        others.push(Use::Graph(graph));
    }
}

impl Stream {
    fn open_point(&self) -> Option<Point> {
        (self.ownership != Ownership::Synchronous)
            .then(|| Point { timeline: Arc::clone(&self.timeline), epoch: OPEN })
    }

    /// Makes later work wait for `fences`. Returns the graph being captured, which may run on any
    /// stream, so that the waiting is then the CPU's.
    fn follow(&self, fences: &[Fence]) -> Result<Option<Fence>> {
        let graph = self.capture()?;
        let by_driver = graph.is_none() && self.ownership != Ownership::Synchronous;
        for fence in fences {
            match fence.point() {
                Some(point) if by_driver => self.order_after(point)?,
                _ => fence.wait()?,
            }
        }
        Ok(graph)
    }
}

/// The stream of a use in progress.
#[derive(Clone, Copy, Debug)]
struct On<'a> {
    stream: &'a Stream,
    /// Whether the use began during a graph capture.
    captured: bool,
    /// A use ends on the thread where it began, since a per-thread stream differs elsewhere.
    thread: PhantomData<*const ()>,
}

impl On<'_> {
    /// The epoch of the work that will run, if any, and the graph that took the rest.
    #[inline]
    fn end(&self) -> (Option<u64>, Option<Fence>) {
        let timeline = &self.stream.timeline;
        if timeline.is_eager() { self.end_eagerly() } else { (Some(timeline.open_epoch()), None) }
    }

    /// A failure here fails the stream, so that the epoch given never passes.
    fn end_eagerly(&self) -> (Option<u64>, Option<Fence>) {
        let timeline = &self.stream.timeline;
        let ended = self.stream.capture().and_then(|graph| match graph {
            Some(_) => Ok(((!self.captured).then(|| timeline.open_epoch()), graph)),
            None => Ok((Some(timeline.close(self.stream.queue())?), None)),
        });
        ended.unwrap_or_else(|cause| {
            timeline.fail(cause);
            (Some(timeline.open_epoch()), None)
        })
    }
}

/// An exclusive use in progress. Dropping it fences the work enqueued so far.
#[derive(Debug)]
pub(crate) struct Writing<'a> {
    uses: &'a mut Uses,
    on: On<'a>,
}

impl Drop for Writing<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let timeline = &self.on.stream.timeline;
        match &mut self.uses.last {
            Some(last) if !timeline.is_eager() => last.epoch = timeline.open_epoch(),
            Some(_) => self.uses.end_writing_eagerly(self.on),
            None => {}
        }
    }
}

impl Uses {
    #[inline(never)]
    fn end_writing_eagerly(&mut self, on: On) {
        let (epoch, graph) = on.end_eagerly();
        self.last = self.last.take().zip(epoch).map(|(last, epoch)| Point { epoch, ..last });
        if let Some(graph) = graph {
            hold(unshared(&mut self.others), graph);
        }
    }
}

/// A shared use in progress. Dropping it fences the work enqueued so far.
#[derive(Debug)]
pub(crate) struct Reading<'a> {
    uses: &'a Uses,
    on: On<'a>,
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        let timeline = &self.on.stream.timeline;
        let epoch_of = |other: &Use| match other {
            Use::Read(point) if point.is_on(timeline) => Some(point.epoch),
            _ => None,
        };
        let (epoch, graph) = self.on.end();
        let mut others = lock(&self.uses.others);
        let Some(mine) = others.iter().position(|other| epoch_of(other) == Some(OPEN)) else {
            return;
        };
        others.swap_remove(mine);
        if let Some(epoch) = epoch {
            others.retain(|other| epoch_of(other).is_none_or(|earlier| earlier > epoch));
            others.push(Use::Read(Point { timeline: Arc::clone(timeline), epoch }));
        }
        if let Some(graph) = graph {
            hold(&mut others, graph);
        }
    }
}
