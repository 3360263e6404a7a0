//! Ending the uses whose guards were forgotten.
//!
//! A guard alone knows when its use began, since a warm use has no time to note that. So a forgotten
//! one is taken to span every capture of its stream whose graph may still live.

use std::sync::Arc;

use crate::stream::fence::Fence;
use crate::stream::graph::Touch;
use crate::stream::timeline::{Point, Timeline};
use crate::stream::uses::{OPEN, Others, Uses};
use crate::sync::unshared;

impl Others {
    /// Does for graphs what the ends of these guards would have done. Returns what stands in for their fence.
    pub(in crate::stream) fn end_forgotten(
        &mut self,
        touch: Touch,
        timeline: &Arc<Timeline>,
        guards: usize,
    ) -> Fence {
        let fence = stand_in(timeline);
        // In a forked child, whoever held a graph pool's lock may not exist.
        if timeline.origin.is_here() {
            let spanned = timeline.captures_since(0);
            spanned.iter().for_each(|capture| self.graphs.hold_for(capture.as_deref(), touch));
            self.graphs.launch_after(touch, &fence);
            if let Some(activity) = self.activity.as_ref().filter(|_| !spanned.is_empty()) {
                activity.note_graph();
                self.graphs.report_launches_to(activity);
            }
        }
        (0..guards).for_each(|_| self.graphs.unmark_guard(touch, timeline.id));
        fence
    }
}

fn stand_in(timeline: &Arc<Timeline>) -> Fence {
    if timeline.mode().is_private() {
        return Fence::abandoned();
    }
    Point { timeline: Arc::clone(timeline), epoch: timeline.open_epoch() }.into()
}

impl Uses {
    /// Gives the uses whose guards were forgotten a fence. `&mut self` shows that none is alive.
    pub(crate) fn close_forgotten(&mut self) {
        if let Some(last) = self.last.take_if(|last| last.epoch == OPEN) {
            let others = self.others_mut();
            let fence = others.end_forgotten(Touch::Write, &last.timeline, 1);
            others.activity.iter().for_each(|activity| activity.leave(fence.clone()));
            self.hold(fence);
        }
        if let Some(others) = self.others.get_mut().map(|others| unshared(others)) {
            others.forgotten = None;
            while let Some((_, (timeline, guards))) = others.readers.pop_first() {
                let fence = others.end_forgotten(Touch::Read, &timeline, guards);
                if let Some(activity) = &others.activity {
                    (0..guards).for_each(|_| activity.leave(fence.clone()));
                }
                others.reads.insert(fence);
            }
        }
    }
}
