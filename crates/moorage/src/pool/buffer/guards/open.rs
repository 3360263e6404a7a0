//! Uses that go on without their guards, for bindings whose callers cannot hold a borrow.

use super::{Buffer, ReadGuard, UseGuard};
use crate::error::Result;
use crate::stream::{OpenUse, Stream};

impl UseGuard<'_> {
    /// Gives up the borrow, and lets the use go on until [`Buffer::continue_use`] gives a guard for it
    /// again. To any other call on the buffer meanwhile, the guard was forgotten.
    pub fn leave_open(self) -> OpenUse {
        self.using.leave_open()
    }
}

impl ReadGuard<'_> {
    /// As [`UseGuard::leave_open`], until [`Buffer::continue_read`]. Other reads may go on beside it.
    pub fn leave_open(self) -> OpenUse {
        self.using.leave_open()
    }
}

impl Buffer {
    /// Whether a use that may write was left open, or its guard forgotten. One load.
    #[inline]
    #[doc(hidden)]
    pub fn has_open_write(&self) -> bool {
        self.lease.uses.has_open_write()
    }

    /// Whether any use has begun and not ended.
    #[inline]
    #[doc(hidden)]
    pub fn has_open_use(&self) -> bool {
        self.has_open_write() || self.lease.uses.has_open_read()
    }

    /// The guard of a use that was [left open](UseGuard::leave_open) on `stream`. If another call has
    /// ended that use, this begins a new one, so that the work so far is fenced all the same.
    ///
    /// # Safety
    ///
    /// `open` is from a [`UseGuard`] of this buffer and this stream.
    pub unsafe fn continue_use<'a>(
        &'a mut self,
        stream: &'a Stream,
        open: OpenUse,
    ) -> Result<UseGuard<'a>> {
        if !self.lease.uses.is_written_by(stream) {
            return self.use_on(stream);
        }
        Ok(UseGuard { span: self.span(), using: self.lease.uses.continue_writing(stream, open)? })
    }

    /// As [`continue_use`](Self::continue_use), for a read.
    ///
    /// # Safety
    ///
    /// `open` is from a [`ReadGuard`] of this buffer and this stream, and is continued once. If another
    /// call has ended that read, no other read guard of the stream is alive.
    pub unsafe fn continue_read<'a>(
        &'a self,
        stream: &'a Stream,
        open: OpenUse,
    ) -> Result<ReadGuard<'a>> {
        if !self.lease.uses.is_read_by(stream) {
            return self.read_on(stream);
        }
        Ok(ReadGuard { span: self.span(), using: self.lease.uses.continue_reading(stream, open)? })
    }

    /// Keeps its pool from [sleeping](crate::Pool::suspend), as an open guard does, until this is
    /// called with `false` or the buffer is dropped. In a pool that cannot sleep it does nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Suspended`](crate::Error::Suspended) if it is too late for that.
    #[inline]
    #[doc(hidden)]
    pub fn keep_awake(&mut self, awake: bool) -> Result<()> {
        if self.activity().is_none() {
            return Ok(());
        }
        self.report_guards();
        self.lease.uses.keep_awake(awake)
    }
}
