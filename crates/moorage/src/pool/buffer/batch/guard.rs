//! One guard for all the buffers of a kernel.

use super::{Batch, Member};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::stream::{Beginning, Ending, Fence, FenceSet, OpenUse, Reading, Stream, Writing};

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

/// How the use of a batch began whose guard was [set aside](BatchGuard::leave_open).
#[derive(Debug)]
#[must_use = "a use that is never continued counts as a forgotten guard"]
pub struct OpenBatchUse {
    writing: Vec<OpenUse>,
    reading: Vec<OpenUse>,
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

    /// As [`Buffer::continue_use`](crate::Buffer::continue_use), for a use that was
    /// [left open](BatchGuard::leave_open).
    ///
    /// # Safety
    ///
    /// `open` is from a guard of the same buffers, in the same order, on this stream. If another call has
    /// ended one of its reads, no other read guard of the stream is alive on that buffer.
    pub unsafe fn continue_use(
        self,
        stream: &'a Stream,
        open: OpenBatchUse,
    ) -> Result<BatchGuard<'a>> {
        if !stream.is_for_this_thread() {
            return Err(Error::WrongThread);
        }
        let (writing, reading) = Default::default();
        let mut guard = BatchGuard { stream, spans: self.spans(), writing, reading };
        let (mut writes, mut reads) = (open.writing.into_iter(), open.reading.into_iter());
        for member in self.0 {
            match member {
                Member::Read(buffer) => {
                    let uses = &buffer.lease.uses;
                    guard.reading.push(match reads.next().filter(|_| uses.is_read_by(stream)) {
                        Some(open) => uses.continue_reading(stream, open),
                        None => uses.read_on(stream, true),
                    }?);
                }
                Member::Write(buffer) => {
                    let uses = &mut buffer.lease.uses;
                    guard.writing.push(
                        match writes.next().filter(|_| uses.is_written_by(stream)) {
                            Some(open) => uses.continue_writing(stream, open),
                            None => uses.write_on(stream, true),
                        }?,
                    );
                }
            }
        }
        Ok(guard)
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

    /// As [`UseGuard::leave_open`](crate::pool::UseGuard::leave_open), until [`Batch::continue_use`].
    pub fn leave_open(mut self) -> OpenBatchUse {
        OpenBatchUse {
            writing: self.writing.drain(..).map(Writing::leave_open).collect(),
            reading: self.reading.drain(..).map(Reading::leave_open).collect(),
        }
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
