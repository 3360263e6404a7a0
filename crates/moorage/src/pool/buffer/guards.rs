//! Guards under which a buffer's address goes to kernels and other work on a stream.

use std::ops::Range;

use crate::error::Result;
use crate::memory::Span;
use crate::pool::buffer::Buffer;
use crate::stream::{Reading, Stream, Writing};

/// A buffer that one stream may read and write. Enqueue the work, and then drop the guard.
#[derive(Debug)]
#[must_use = "only work that is enqueued while the guard lives is fenced"]
pub struct UseGuard<'a> {
    span: Span,
    _use: Writing<'a>,
}

/// A buffer that one stream may read. Enqueue the work, and then drop the guard.
#[derive(Debug)]
#[must_use = "only work that is enqueued while the guard lives is fenced"]
pub struct ReadGuard<'a> {
    span: Span,
    _use: Reading<'a>,
}

impl Buffer {
    /// Orders `stream` after all earlier work on the buffer, and lets it read and write.
    ///
    /// On the stream that used the buffer last, if Moorage owns it, this calls no driver. It blocks
    /// only for fences that a stream cannot wait for, such as tickets.
    #[inline(always)]
    pub fn use_on<'a>(&'a mut self, stream: &'a Stream) -> Result<UseGuard<'a>> {
        let span = self.span();
        stream.check_reaches(span.memory)?;
        Ok(UseGuard { span, _use: self.record.uses.write_on(stream)? })
    }

    /// Orders `stream` after all work that may write, and lets it read alongside other streams.
    pub fn read_on<'a>(&'a self, stream: &'a Stream) -> Result<ReadGuard<'a>> {
        let span = self.span();
        stream.check_reaches(span.memory)?;
        Ok(ReadGuard { span, _use: self.record.uses.read_on(stream)? })
    }
}

impl UseGuard<'_> {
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
