//! The warmest case of each call, alone.

use super::engine::free_as_latest;
use super::{BlockPool, Buffer, ByAddress, Pool};
use crate::memory::Address;
use crate::stream::Stream;
use crate::sync::thread_index::OwnIndex;

/// The calling thread, with the one case of each call that a binding to another language wants inline:
/// the thread gets back the block that it dropped last.
///
/// No method calls a function, waits, fails or panics, so a caller needs no stack frame. Each gives up
/// where the ordinary call would have to do more, and that says nothing about the pool. Rust programs
/// gain nothing here, since the ordinary calls begin with the same steps.
///
/// It is laid out as one pointer that is never null, and is good for as long as its thread runs. In a
/// shared library, keeping it is cheaper than [`get`](Self::get).
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
#[repr(transparent)]
pub struct Warm(OwnIndex);

impl Warm {
    /// That of the calling thread.
    #[inline(always)]
    pub fn get() -> Self {
        Self(OwnIndex::get())
    }

    /// As [`Pool::alloc_with`]. An `alignment` of 0 is the pool's own.
    #[inline(always)]
    pub fn alloc(
        self,
        pool: &Pool,
        len: usize,
        alignment: usize,
        stream: Option<&Stream>,
    ) -> Option<Buffer> {
        let low_bits = alignment.saturating_sub(1);
        if alignment & low_bits != 0 || stream.is_some_and(|stream| !stream.is_plain()) {
            return None;
        }
        let stream = stream.map(|stream| &stream.timeline);
        pool.engine.pop_latest(self.0, len, low_bits + 1, stream).map(Buffer::new)
    }

    /// As [`BlockPool::acquire`].
    #[inline(always)]
    pub fn acquire(self, pool: &BlockPool) -> Option<Buffer> {
        pool.engine.pop_latest(self.0, pool.block_len(), 1, None).map(Buffer::new)
    }

    /// As [`Buffer::hold_for_stream`]. Returns whether it did.
    #[inline(always)]
    #[must_use]
    pub fn hold_for_stream(self, buffer: &mut Buffer, stream: &Stream) -> bool {
        let settings = buffer.lease.engine.settings();
        !settings.prompt_fences && settings.activity.is_none() && buffer.lease.uses.renew_on(stream)
    }

    /// Drops `buffer`, or gives it back.
    #[inline(always)]
    #[must_use]
    pub fn free(self, buffer: Buffer) -> Option<Buffer> {
        free_as_latest(self.0, buffer.lease).map(Buffer::new)
    }

    /// As [`ByAddress::insert`], or it gives `buffer` back.
    #[inline(always)]
    #[must_use]
    pub fn insert(self, table: &ByAddress, buffer: Buffer) -> Option<Buffer> {
        table.insert_in_free_slot(self.0, buffer)
    }

    /// As [`ByAddress::remove`], among the buffers that this thread put in lately.
    #[inline(always)]
    pub fn remove(self, table: &ByAddress, address: Address) -> Option<Buffer> {
        table.remove_from_slot(self.0, address)
    }
}
