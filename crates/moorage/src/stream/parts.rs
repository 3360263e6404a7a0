//! The work on a buffer that is frozen, split into parts, or joined again.

use super::graph::Touch;
use super::uses::{NO_STREAM, SEVERAL, UNTOUCHED, Uses};
use crate::sync::unshared;

impl Uses {
    /// Records the events of the work that a `touch` would wait for. A lazy fence would get its event
    /// when someone first asks, behind whatever its stream has been given by then.
    pub(crate) fn record_before(&mut self, touch: Touch) {
        self.close_forgotten();
        let mut work: Vec<_> = self.last_fence().into_iter().collect();
        if let Some(others) = self.others.get_mut().map(|others| unshared(others)) {
            work.extend(others.writes.unfinished());
            work.extend(others.reads.unfinished().filter(|_| touch == Touch::Write));
        }
        // A failure marks its stream, and after a capture the next who asks records.
        work.iter().filter_map(|fence| fence.point()).for_each(|point| drop(point.event()));
    }

    /// The uses of a part: all the work so far, and from now on only its own. Each of its uses ends
    /// with an event, or waiting for one part would wait for the next.
    pub(crate) fn of_part(&mut self) -> Self {
        // A part may get contents from outside a graph, and nothing would tell the whole.
        self.others.get_mut().into_iter().for_each(|it| unshared(it).graphs.make_lasting());
        let mut part = Self { streams: SEVERAL.into(), ..Self::default() };
        part.absorb(self);
        part
    }

    /// Adds the work of `other`, which has bytes of the same block.
    pub(crate) fn absorb(&mut self, other: &mut Self) {
        other.close_forgotten();
        if *self.streams.get_mut() == UNTOUCHED {
            *self.streams.get_mut() = NO_STREAM;
        }
        other.last_fence().into_iter().for_each(|last| self.hold(last));
        if let Some(theirs) = other.others.get_mut().map(|others| unshared(others)) {
            let ours = self.others_mut();
            ours.writes.extend(theirs.writes.unfinished());
            ours.reads.extend(theirs.reads.unfinished());
            ours.graphs.absorb(&theirs.graphs);
        }
    }
}
