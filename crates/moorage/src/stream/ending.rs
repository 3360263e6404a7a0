//! Where a stream stands when a guard ends: at an epoch, and perhaps at a step of a capture.

use std::sync::Arc;

use super::fence::Fence;
use super::graph::Track;
use super::queue::Ownership;
use super::stream::{CAPTURING, Stream};
use super::timeline::Point;
use crate::error::{Error, Result};

/// Where a stream stood when uses on it ended. Several guards can end with one of these.
pub(crate) struct Ending<'a> {
    pub(super) stream: &'a Stream,
    pub(super) epoch: u64,
    /// Where it stood in the capture that it was in.
    pub(super) captured: Option<(Track, Point)>,
    /// It has failed the stream, so `epoch` never passes.
    failure: Option<Error>,
}

impl Stream {
    /// Where the stream stands now. With `prompt` that gets an event, unless a graph is captured.
    pub(crate) fn ending(&self, prompt: bool) -> Ending<'_> {
        let timeline = &self.timeline;
        let ask = || {
            let records = prompt || timeline.mode().records_each_use();
            // Even a stream that should have announced a capture is asked, or its event would spoil it.
            let track = match self.ownership {
                Ownership::Synchronous => return Ok((0, None)),
                _ if records => self.ask_capture()?,
                _ => self.capture()?,
            };
            match track {
                None if records => Ok((timeline.close(self.queue())?, None)),
                track => Ok((timeline.open_epoch(), track)),
            }
        };
        match ask() {
            Ok((epoch, track)) => {
                let captured = track.map(|track| (track.clone(), track.close(self.queue())));
                Ending { stream: self, epoch, captured, failure: None }
            }
            Err(cause) => {
                let failure = Some(timeline.fail(cause));
                Ending { stream: self, epoch: timeline.open_epoch(), captured: None, failure }
            }
        }
    }

    /// As [`ending`](Self::ending), for uses whose work is known to have passed.
    pub(crate) fn ending_in_the_past(&self) -> Ending<'_> {
        Ending { stream: self, epoch: self.timeline.passed_epoch(), captured: None, failure: None }
    }
}

impl Ending<'_> {
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The fence of the work so far. Captured work has not run, and so has none.
    pub(crate) fn fence(&self) -> Result<Fence> {
        self.check()?;
        if self.captured.is_some() { Err(CAPTURING) } else { Ok(self.real_work(false)) }
    }

    /// The fence of a use's work that was not captured. There is none if it `began_in_capture` too.
    pub(crate) fn real_work(&self, began_in_capture: bool) -> Fence {
        let timeline = &self.stream.timeline;
        match (&self.captured, self.stream.ownership) {
            (_, Ownership::Synchronous) => return Fence::passed(),
            (Some(_), _) if began_in_capture => return Fence::passed(),
            (Some(_), _) => timeline.owe_event(self.epoch),
            (None, _) => {}
        }
        Point { timeline: Arc::clone(timeline), epoch: self.epoch }.into()
    }
}
