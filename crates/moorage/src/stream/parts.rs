//! The work on a buffer that is split into parts, or joined again.

use super::uses::{NO_STREAM, SEVERAL, UNTOUCHED, Uses};
use crate::sync::unshared;

impl Uses {
    /// Records the event of the last write now. A lazy fence would get it when someone first asks,
    /// behind whatever its stream has been given by then.
    pub(crate) fn end_lazy_writes(&mut self) {
        self.close_forgotten();
        let mut writes: Vec<_> = self.last_fence().into_iter().collect();
        if let Some(others) = self.others.get_mut().map(|others| unshared(others)) {
            writes.extend(others.writes.unfinished());
        }
        // A failure marks its stream, and after a capture the next who asks records.
        writes.iter().filter_map(|fence| fence.point()).for_each(|point| drop(point.event()));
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
            ours.writes.absorb(&theirs.writes);
            ours.reads.absorb(&theirs.reads);
            ours.graphs.absorb(&theirs.graphs);
        }
    }
}
