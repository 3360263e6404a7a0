//! Uses that go on without their guards, for bindings whose callers cannot hold a borrow.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use super::{Begun, Reading, Writing};
use crate::error::{Error, Result};
use crate::stream::mode::Start;
use crate::stream::stream::Stream;
use crate::stream::uses::{OPEN, Uses};
use crate::sync::{lock, unshared};

/// How a use began whose guard was [set aside](crate::pool::UseGuard::leave_open). It is one word.
#[derive(Clone, Copy, Debug)]
#[must_use = "a use that is never continued counts as a forgotten guard"]
pub struct OpenUse(Start);

impl OpenUse {
    /// The word, to keep in another language's struct.
    #[doc(hidden)]
    pub fn to_bits(self) -> u64 {
        self.0.0
    }

    /// The reverse of [`to_bits`](Self::to_bits).
    #[doc(hidden)]
    pub fn from_bits(bits: u64) -> Self {
        Self(Start(bits))
    }

    fn on(self, stream: &Stream) -> Result<Begun<'_>> {
        if !stream.is_for_this_thread() {
            return Err(Error::WrongThread);
        }
        Ok(Begun { stream, start: self.0, thread: PhantomData })
    }
}

impl Stream {
    /// Whether the calling thread may use it, which is false only for another thread's default stream.
    #[doc(hidden)]
    pub fn is_for_this_thread(&self) -> bool {
        self.timeline.is_for_this_thread()
    }
}

impl Writing<'_> {
    pub(crate) fn leave_open(self) -> OpenUse {
        OpenUse(ManuallyDrop::new(self).begun.start)
    }
}

impl Reading<'_> {
    pub(crate) fn leave_open(self) -> OpenUse {
        OpenUse(ManuallyDrop::new(self).begun.start)
    }
}

impl Uses {
    #[inline]
    pub(crate) fn has_open_write(&self) -> bool {
        self.last.as_ref().is_some_and(|last| last.epoch == OPEN)
    }

    #[inline]
    pub(crate) fn has_open_read(&self) -> bool {
        self.others.get().is_some_and(|others| !lock(others).readers.is_empty())
    }

    /// Whether `stream` has a write that has not ended, and that no reader has taken to be forgotten.
    pub(crate) fn is_written_by(&mut self, stream: &Stream) -> bool {
        self.last.as_ref().is_some_and(|last| last.epoch == OPEN && last.is_on(&stream.timeline))
            && self.others.get_mut().is_none_or(|others| unshared(others).forgotten.is_none())
    }

    /// Whether `stream` has a read that has not ended.
    pub(crate) fn is_read_by(&self, stream: &Stream) -> bool {
        self.others.get().is_some_and(|it| lock(it).readers.contains_key(&stream.timeline.id))
    }

    pub(crate) fn continue_writing<'a>(
        &'a mut self,
        stream: &'a Stream,
        open: OpenUse,
    ) -> Result<Writing<'a>> {
        Ok(Writing { uses: self, begun: open.on(stream)? })
    }

    pub(crate) fn continue_reading<'a>(
        &'a self,
        stream: &'a Stream,
        open: OpenUse,
    ) -> Result<Reading<'a>> {
        Ok(Reading { uses: self, begun: open.on(stream)? })
    }

    /// Counts as one more guard in the pool's activity, or no longer does. The owner's end undoes it.
    pub(crate) fn keep_awake(&mut self, awake: bool) -> Result<()> {
        self.others_mut().awake = if awake { self.report_start()? } else { None };
        Ok(())
    }
}
