//! One guard for all the buffers of a kernel.

use super::{Batch, Member};
use crate::error::Result;
use crate::memory::Span;
use crate::stream::{Beginning, Ending, Fence, FenceSet, Reading, Stream, Writing};

/// A [`Batch`] that one stream may use. Enqueue the work, and then drop the guard.
///
/// It ends with one event if the guard of any of its buffers would, and is otherwise as lazy as a
/// [`UseGuard`](crate::pool::UseGuard).
#[derive(Debug)]
#[must_use = "only work that is enqueued while the guard lives is fenced"]
pub struct BatchGuard<'a> {
    stream: &'a Stream,
    spans: Vec<Span>,
    writing: Vec<Writing<'a>>,
    reading: Vec<Reading<'a>>,
}

impl<'a> Batch<'a> {
    /// As [`Buffer::use_on`](crate::Buffer::use_on) for the buffers that it writes, and
    /// [`read_on`](crate::Buffer::read_on) for the others. `stream` waits once for each other stream.
    ///
    /// It blocks only for fences that a stream cannot wait for, such as tickets. A task awaits
    /// [`ready`](Self::ready) first, if there may be any.
    pub fn use_on(self, stream: &'a Stream) -> Result<BatchGuard<'a>> {
        self.0.iter().try_for_each(|member| member.buffer().check_reached_by(stream))?;
        self.begin(&Beginning::on(stream), false)
    }

    /// The stream can reach every buffer. With `prompt`, the guard ends with an event.
    pub(super) fn begin(
        mut self,
        beginning: &Beginning<'a>,
        prompt: bool,
    ) -> Result<BatchGuard<'a>> {
        let stream = beginning.stream();
        let mut earlier = FenceSet::default();
        for buffer in self.0.iter().map(Member::buffer) {
            buffer.lease.engine.check_awake()?;
            beginning.look_for_capture_of(&buffer.lease.uses)?;
        }
        self.add_earlier_work_to(&mut earlier, Some(stream))?;
        // No buffer then finds a stream that it still has to wait for.
        beginning.follow_streams(&earlier)?;
        let (writing, reading) = Default::default();
        let mut guard = BatchGuard { stream, spans: self.spans(), writing, reading };
        for member in self.0 {
            member.buffer().report_guards();
            let prompt = prompt || member.buffer().lease.engine.settings().prompt_fences;
            match member {
                Member::Read(it) => guard.reading.push(it.lease.uses.read_at(beginning, prompt)?),
                Member::Write(it) => guard.writing.push(it.lease.uses.write_at(beginning, prompt)?),
            }
        }
        Ok(guard)
    }
}

impl<'a> BatchGuard<'a> {
    /// The bytes of each buffer, in the order of the batch. The stream may write only those that were
    /// added with [`write`](Batch::write).
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// As [`UseGuard::finish`](crate::pool::UseGuard::finish), with one event for all.
    pub fn finish(mut self) -> Result<Fence> {
        self.end(true).fence()
    }

    /// As [`UseGuard::note_capture`](crate::pool::UseGuard::note_capture).
    pub fn note_capture(&self) -> Result<()> {
        let asking = Beginning::on(self.stream);
        self.writing.iter().try_for_each(|it| it.note_capture_at(&asking))?;
        self.reading.iter().try_for_each(|it| it.note_capture_at(&asking))
    }

    pub(super) fn end(&mut self, prompt: bool) -> Ending<'a> {
        let ending = self.stream.ending(prompt);
        self.writing.drain(..).for_each(|writing| writing.end_at(&ending));
        self.reading.drain(..).for_each(|reading| reading.end_at(&ending));
        ending
    }
}

impl Drop for BatchGuard<'_> {
    fn drop(&mut self) {
        if !(self.writing.is_empty() && self.reading.is_empty()) {
            let prompt = self.writing.iter().any(Writing::is_prompt)
                || self.reading.iter().any(Reading::is_prompt);
            self.end(prompt);
        }
    }
}
