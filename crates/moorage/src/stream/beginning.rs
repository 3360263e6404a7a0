//! Where a stream stands when guards begin.

use std::cell::OnceCell;

use super::fence::Fence;
use super::fence_set::FenceSet;
use super::graph::Track;
use super::stream::Stream;
use super::uses::Uses;
use crate::error::Result;

/// A stream on which uses begin. However many share one of these, the driver is asked once whether the
/// stream is capturing.
pub(crate) struct Beginning<'a> {
    stream: &'a Stream,
    answer: OnceCell<Option<Track>>,
}

impl<'a> Beginning<'a> {
    pub(crate) fn on(stream: &'a Stream) -> Self {
        Self { stream, answer: OnceCell::new() }
    }

    pub(crate) fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// As [`Stream::capture`].
    pub(super) fn capture(&self) -> Result<Option<Track>> {
        if self.stream.timeline.mode().may_be_capturing() { self.ask_capture() } else { Ok(None) }
    }

    /// As [`Stream::ask_capture`].
    pub(super) fn ask_capture(&self) -> Result<Option<Track>> {
        let known = self.answer.get().cloned();
        let answer = known.map_or_else(|| self.stream.ask_capture(), Ok)?;
        Ok(self.answer.get_or_init(|| answer).clone())
    }

    /// Asks the driver now if the stream may have joined, unannounced, a capture that has these `uses`.
    pub(crate) fn look_for_capture_of(&self, uses: &Uses) -> Result<()> {
        self.stream.check()?;
        if uses.may_be_in_capture() { self.ask_capture().map(drop) } else { Ok(()) }
    }

    pub(crate) fn is_in_capture(&self) -> Result<bool> {
        Ok(self.capture()?.is_some())
    }

    /// Orders the stream after the streams among `fences`. During a capture it leaves that to each use.
    pub(crate) fn follow_streams(&self, fences: &FenceSet) -> Result<()> {
        self.stream.check()?;
        if !self.is_in_capture()? {
            let is_point = |fence: &Fence| fence.point().is_some();
            self.stream.follow(fences.unfinished().filter(is_point), false)?;
        }
        Ok(())
    }
}
