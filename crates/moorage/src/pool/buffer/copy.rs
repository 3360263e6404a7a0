//! Fills and copies on a stream. Each ends with an event, since someone is likely to wait for it.

use std::ops::Range;

use super::Buffer;
use crate::error::{Error, Result, resolve_range};
use crate::memory::Span;
use crate::stream::{Ending, Stream};

impl Buffer {
    /// Sets every byte, asynchronously.
    ///
    /// # Errors
    ///
    /// Those of [`use_on`](Self::use_on). Outside a capture, [`Error::Invalid`] for a graph's temporary
    /// whose bytes each launch would overwrite. Nothing is enqueued after these.
    pub fn fill(&mut self, byte: u8, stream: &Stream) -> Result<()> {
        self.fill_range(0..self.len(), byte, stream)
    }

    /// Sets the bytes of `range`, asynchronously.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `range` passes the end, and [`Error::Invalid`] if it ends before it
    /// starts. Otherwise as for [`fill`](Self::fill).
    pub fn fill_range(&mut self, range: Range<usize>, byte: u8, stream: &Stream) -> Result<()> {
        let target = self.part(range)?;
        self.check_has_pages()?;
        self.lease.uses.check_takes_contents(stream)?;
        let writing = self.use_on(stream)?;
        if target.len == 0 {
            return Ok(());
        }
        // SAFETY: the guard keeps the bytes for this stream until the fill has finished.
        unsafe { stream.live_queue()?.fill(target, byte) }?;
        let ending = stream.ending(true);
        writing.end_at(&ending);
        ending.check()
    }

    /// Copies all of `source`, which has the same length, asynchronously.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the lengths differ. Otherwise those of [`read_on`](Self::read_on) for
    /// `source` and of [`fill`](Self::fill) for this buffer, except that another GPU of the stream's
    /// driver needs no grant.
    pub fn copy_from(&mut self, source: &Buffer, stream: &Stream) -> Result<()> {
        if source.len() != self.len() {
            let reason = format!("it has {} bytes and the target {}", source.len(), self.len());
            return Err(Error::invalid("source", reason));
        }
        self.copy_range_from(0, source, 0..source.len(), stream)
    }

    /// Copies `range` of `source` to `offset`, asynchronously.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the bytes pass the end of either buffer, and [`Error::Invalid`] if
    /// `range` ends before it starts. Nothing is copied then. The buffers and the stream can fail as in
    /// [`copy_from`](Self::copy_from).
    pub fn copy_range_from(
        &mut self,
        offset: usize,
        source: &Buffer,
        range: Range<usize>,
        stream: &Stream,
    ) -> Result<()> {
        let from = source.part(range)?;
        let target = self.span().part(offset, from.len)?;
        self.lease.uses.check_takes_contents(stream)?;
        let (reading, writing) = (source.copy_source_on(stream)?, self.copy_target_on(stream)?);
        let end = |ending: &Ending| {
            reading.end_at(ending);
            writing.end_at(ending);
        };
        // SAFETY: two buffers never overlap, and the guards keep both until the copy has finished.
        unsafe { copy_and_end(target, from, stream, end) }
    }

    /// Copies `bytes` to `offset`, after the graphs launched on `stream` too. Blocks until then.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the bytes pass the end. Where the CPU reaches the memory, those of
    /// [`as_mut_slice`](Self::as_mut_slice). Elsewhere those of [`fill`](Self::fill), and
    /// [`Error::Busy`] while `stream` is capturing. A copy that fails midway leaves the range partly
    /// written.
    pub fn upload(&mut self, offset: usize, bytes: &[u8], stream: &Stream) -> Result<()> {
        let target = self.span().part(offset, bytes.len())?;
        if target.memory.is_cpu_accessible() {
            self.await_launches(stream)?;
            self.as_mut_slice()?[offset..][..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        }
        stream.refuse_capture()?;
        self.lease.uses.check_takes_contents(stream)?;
        let writing = self.use_on(stream)?;
        // SAFETY: the guard keeps the target for this stream.
        unsafe { stream.upload(target, bytes) }?;
        writing.end_at(&stream.ending_in_the_past());
        Ok(())
    }

    /// Fills `bytes` from `offset`, after all work that may write there, and the graphs launched on
    /// `stream`. Blocks until then.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the bytes pass the end. Where the CPU reaches the memory, those of
    /// [`as_slice`](Self::as_slice). Elsewhere those of [`read_on`](Self::read_on), and [`Error::Busy`]
    /// while `stream` is capturing. A copy that fails midway leaves `bytes` partly filled.
    pub fn download(&self, offset: usize, bytes: &mut [u8], stream: &Stream) -> Result<()> {
        let from = self.span().part(offset, bytes.len())?;
        if from.memory.is_cpu_accessible() {
            self.await_launches(stream)?;
            bytes.copy_from_slice(&self.as_slice()?[offset..][..bytes.len()]);
            return Ok(());
        }
        stream.refuse_capture()?;
        let reading = self.read_on(stream)?;
        // SAFETY: the guard keeps the source for this stream.
        unsafe { stream.download(from, bytes) }?;
        reading.end_at(&stream.ending_in_the_past());
        Ok(())
    }

    /// A launch with no guard leaves no fence. A copy by the driver would follow it in stream order, and
    /// so must one by the CPU.
    fn await_launches(&self, stream: &Stream) -> Result<()> {
        if self.lease.uses.is_in_graph() && stream.capture()?.is_none() {
            stream.synchronize()?;
        }
        Ok(())
    }

    fn part(&self, range: Range<usize>) -> Result<Span> {
        let range = resolve_range(range, self.len())?;
        self.span().part(range.start, range.len())
    }
}

/// Enqueues a copy, and has `end_uses` end the uses of both sides with one event.
///
/// # Safety
///
/// The spans have one length and do not overlap, and those uses keep them for `stream`.
pub(super) unsafe fn copy_and_end(
    target: Span,
    from: Span,
    stream: &Stream,
    end_uses: impl FnOnce(&Ending),
) -> Result<()> {
    if target.len == 0 {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe { stream.live_queue()?.copy(target, from) }?;
    let ending = stream.ending(true);
    end_uses(&ending);
    ending.check()
}
