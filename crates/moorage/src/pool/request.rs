//! An allocation with options.

use crate::stream::Stream;

/// What [`Pool::alloc_with`](crate::pool::Pool::alloc_with) is to allocate.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(super) len: usize,
    pub(super) alignment: usize,
    pub(super) stream: Option<&'a Stream>,
    pub(super) zeroed: bool,
    pub(super) lasting: bool,
}

impl<'a> Request<'a> {
    /// `len` bytes with unspecified contents, at the pool's alignment.
    #[inline]
    pub fn new(len: usize) -> Self {
        Self { len, alignment: 1, stream: None, zeroed: false, lasting: false }
    }

    /// At a multiple of this power of two, and never less aligned than the pool's buffers.
    #[inline]
    pub fn aligned(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    /// For use on `stream`, as in [`Pool::alloc_on`](crate::pool::Pool::alloc_on).
    #[inline]
    pub fn on(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// For contents that must last from one launch of a graph to the next, as those of an input do.
    /// Even while its stream is capturing, it shares no bytes with the graph's temporaries.
    #[inline]
    pub fn lasting(self) -> Self {
        Self { lasting: true, ..self }
    }

    /// Filled with zeros: by the stream if there is one, or else by the CPU, which must then be
    /// able to reach the memory.
    #[inline]
    pub fn zeroed(self) -> Self {
        Self { zeroed: true, ..self }
    }
}
