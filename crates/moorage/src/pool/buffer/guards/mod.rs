//! Guards under which a buffer's address goes to kernels and other work on a stream.

mod open;

use std::ops::Range;

use super::Buffer;
use crate::error::Result;
use crate::memory::Span;
use crate::stream::{Ending, Fence, Reading, Stream, TakenTickets, Writing};

/// A buffer that one stream may read and write. Enqueue the work, and then drop the guard.
///
/// On a stream that Moorage owns or keeps, dropping it usually leaves a *lazy* fence: no event is
/// recorded until someone asks, and whoever does then waits for the stream's later work too. If the
/// CPU, a peer or another stream will wait for this buffer, end with [`finish`](Self::finish).
#[derive(Debug)]
#[must_use = "only work that is enqueued while the guard lives is fenced"]
pub struct UseGuard<'a> {
    span: Span,
    using: Writing<'a>,
}

/// A buffer that one stream may read. Enqueue the work, and then drop the guard.
///
/// Its fence is as lazy as a [`UseGuard`]'s.
#[derive(Debug)]
#[must_use = "only work that is enqueued while the guard lives is fenced"]
pub struct ReadGuard<'a> {
    span: Span,
    using: Reading<'a>,
}

impl Buffer {
    /// Orders `stream` after all earlier work on the buffer, and lets it read and write.
    ///
    /// On the stream that used the buffer last, if Moorage owns it, this calls no driver, though the
    /// end of the guard may: see [`UseGuard`]. It blocks only for fences that a stream cannot wait
    /// for, such as tickets. Another GPU's stream needs the pool's
    /// [grant](crate::Pool::grant_access).
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) if `stream` cannot reach the memory, and
    /// [`Error::Suspended`](crate::Error::Suspended) while the pool sleeps. Earlier work can fail it as
    /// it does [`wait`](Self::wait), except for a launch guard on `stream` itself. No use has begun
    /// then.
    #[inline(always)]
    pub fn use_on<'a>(&'a mut self, stream: &'a Stream) -> Result<UseGuard<'a>> {
        let (span, prompt) = (self.span(), self.lease.engine.settings().prompt_fences);
        self.check_reached_by(stream)?;
        self.report_guards();
        Ok(UseGuard { span, using: self.lease.uses.write_on(stream, prompt)? })
    }

    /// Notes that the work which `stream` has so far may touch the buffer, as a stream-ordered free does.
    /// It is an empty [`use_on`](Self::use_on), except that it waits for no ticket.
    #[doc(alias = "record_stream")]
    #[inline(always)]
    pub fn hold_for_stream(&mut self, stream: &Stream) -> Result<()> {
        if self.lease.uses.may_have_tickets() {
            return self.hold_beside_tickets(stream);
        }
        self.use_on(stream).map(drop)
    }

    #[inline(never)]
    fn hold_beside_tickets(&mut self, stream: &Stream) -> Result<()> {
        /// Puts them back even if a backend panics.
        struct Aside<'a>(&'a mut Buffer, TakenTickets);

        impl Drop for Aside<'_> {
            fn drop(&mut self) {
                self.0.lease.uses.put_back(std::mem::take(&mut self.1));
            }
        }

        let tickets = self.lease.uses.take_tickets();
        Aside(self, tickets).0.use_on(stream).map(drop)
    }

    /// Makes a temporary of an earlier graph one of the graph that `stream` is capturing, if both are of one
    /// [`GraphPool`](crate::stream::GraphPool). Returns whether it did. Call it before that graph uses it.
    ///
    /// Once it is dropped, this graph's later steps may then have its bytes. So launch the earlier graph
    /// before each launch of this one, as a forward pass comes before its backward pass.
    pub fn pass_to_capture(&mut self, stream: &Stream) -> Result<bool> {
        stream.check()?;
        Ok(stream.capture()?.is_some_and(|track| self.lease.uses.pass_to(&track)))
    }

    /// A pool that can sleep must know of every guard, and refuses them while it does.
    #[inline(always)]
    pub(super) fn report_guards(&self) {
        if let Some(activity) = self.activity() {
            self.lease.uses.report_to(activity);
        }
    }

    #[inline(always)]
    pub(super) fn check_reached_by(&self, stream: &Stream) -> Result<()> {
        if stream.last_reached(self.memory_type()) {
            Ok(())
        } else {
            self.ask_if_reached_by(stream)
        }
    }

    #[inline(never)]
    fn ask_if_reached_by(&self, stream: &Stream) -> Result<()> {
        let reached = stream.check_reaches(self.memory_type());
        reached.or_else(|refusal| self.lease.engine.admit_peer(stream, refusal))
    }

    pub(super) fn check_copied_by(&self, stream: &Stream) -> Result<()> {
        self.check_has_pages()?;
        let copied = stream.check_copies(self.memory_type());
        copied.or_else(|refusal| self.lease.engine.admit_peer(stream, refusal))
    }

    /// As [`use_on`](Self::use_on) for a copy, which may also be by another GPU's stream.
    pub(super) fn copy_target_on<'a>(&'a mut self, stream: &'a Stream) -> Result<UseGuard<'a>> {
        let span = self.span();
        self.check_copied_by(stream)?;
        self.report_guards();
        Ok(UseGuard { span, using: self.lease.uses.write_on(stream, true)? })
    }

    /// As [`read_on`](Self::read_on) for a copy, which may also be by another GPU's stream.
    pub(super) fn copy_source_on<'a>(&'a self, stream: &'a Stream) -> Result<ReadGuard<'a>> {
        let span = self.span();
        self.check_copied_by(stream)?;
        self.report_guards();
        Ok(ReadGuard { span, using: self.lease.uses.read_on(stream, true)? })
    }

    /// Orders `stream` after all work that may write, and lets it read alongside other streams.
    ///
    /// # Errors
    ///
    /// As for [`use_on`](Self::use_on), but only earlier work that may write can stand in the way.
    pub fn read_on<'a>(&'a self, stream: &'a Stream) -> Result<ReadGuard<'a>> {
        let (span, prompt) = (self.span(), self.lease.engine.settings().prompt_fences);
        self.check_reached_by(stream)?;
        self.report_guards();
        Ok(ReadGuard { span, using: self.lease.uses.read_on(stream, prompt)? })
    }
}

impl UseGuard<'_> {
    /// Ends the use with an event, so that nothing which waits for the buffer waits for later work.
    /// Returns the fence of the work so far.
    ///
    /// ```
    /// use moorage::{Kind, Pool, backend::sim::Sim};
    ///
    /// let gpu = Sim::new();
    /// let (pool, stream) = (Pool::builder(gpu.source(Kind::Pinned)?).build()?, gpu.stream()?);
    /// let mut buffer = pool.alloc_on(4096, &stream)?;
    /// let guard = buffer.use_on(&stream)?;
    /// gpu.enqueue(&stream, || ())?;
    /// guard.finish()?;
    /// let _later_work_that_never_ends = gpu.stall(&stream);
    /// buffer.wait()?;
    /// # Ok::<(), moorage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The driver's, after which the buffer is quarantined. During a graph capture the work has no
    /// fence, which is [`Error::Busy`](crate::Error::Busy); the use has then ended as a drop ends it.
    pub fn finish(self) -> Result<Fence> {
        let ending = self.using.stream().ending(true);
        self.end_at(&ending);
        ending.fence()
    }

    /// Holds the buffer for the graph that the stream is capturing, if any. Calls the driver.
    ///
    /// A guard looks for a capture when it begins and when it ends. Call this during a capture that
    /// lies wholly in between, since no driver tells of a capture that is over.
    ///
    /// # Errors
    ///
    /// The driver's, after which the buffer is quarantined.
    pub fn note_capture(&self) -> Result<()> {
        self.using.note_capture()
    }

    /// `ending` is of its stream, and was taken after its work was enqueued.
    pub(crate) fn end_at(self, ending: &Ending) {
        self.using.end_at(ending);
    }

    pub(crate) fn narrow(self, bytes: Range<usize>) -> Result<Self> {
        Ok(Self { span: self.span.part(bytes.start, bytes.len())?, ..self })
    }

    /// The address, for a kernel's arguments.
    #[inline]
    pub fn as_mut_ptr<T>(&self) -> *mut T {
        self.span.address.as_ptr::<u8>().cast()
    }

    /// The bytes that the stream may use.
    pub fn span(&self) -> Span {
        self.span
    }
}

impl ReadGuard<'_> {
    /// As [`UseGuard::finish`].
    pub fn finish(self) -> Result<Fence> {
        let ending = self.using.stream().ending(true);
        self.end_at(&ending);
        ending.fence()
    }

    /// As [`UseGuard::note_capture`].
    pub fn note_capture(&self) -> Result<()> {
        self.using.note_capture()
    }

    /// As [`UseGuard::end_at`].
    pub(super) fn end_at(self, ending: &Ending) {
        self.using.end_at(ending);
    }

    pub(crate) fn narrow(self, bytes: Range<usize>) -> Result<Self> {
        Ok(Self { span: self.span.part(bytes.start, bytes.len())?, ..self })
    }

    /// The address, for a kernel's arguments.
    #[inline]
    pub fn as_ptr<T>(&self) -> *const T {
        self.span.address.as_ptr::<u8>().cast()
    }

    /// The bytes that the stream may read.
    pub fn span(&self) -> Span {
        self.span
    }
}
