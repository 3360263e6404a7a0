//! An allocation on a stream that may be capturing a graph. `stream/graph/mod.rs` has the idea.

use std::sync::Arc;

use super::Engine;
use super::lease::Leased;
use crate::error::Result;
use crate::stream::{Stream, Timeline};

impl AsMut<[Self]> for Leased {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut [Self] {
        std::slice::from_mut(self)
    }
}

impl Engine {
    /// Calls `alloc` with the timeline whose fences a block may inherit: that of `stream`, or of its
    /// track if it is capturing.
    #[inline(always)]
    pub(in crate::pool) fn alloc_in_order<T: AsMut<[Leased]>>(
        &self,
        stream: &Stream,
        alloc: impl Fn(&Arc<Timeline>) -> Result<T>,
    ) -> Result<T> {
        stream.check()?;
        // If the driver cannot say, an ordinary block is always right, and its first use asks again.
        let track = stream.capture().ok().flatten().filter(|_| self.settings.reuses);
        if let Some(track) = &track {
            for arena in self.arenas.all() {
                arena.lock()?.heap.release_for_track(&track.timeline);
            }
        }
        let mut leased = alloc(track.as_ref().map_or(&stream.timeline, |track| &track.timeline))?;
        if let Some(track) = &track {
            leased.as_mut().iter_mut().for_each(|it| it.uses.make_temporary(track));
        }
        Ok(leased)
    }
}
