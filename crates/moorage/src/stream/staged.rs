//! Blocking copies between a Rust slice and memory that the CPU cannot reach.
//!
//! When one succeeds, all work that the stream had before it has passed too.
//!
//! They go through a vector. If waiting fails, the driver may still be at work, so the vector is
//! leaked; a caller's slice could not be.

use std::mem::ManuallyDrop;

use bytemuck::Pod;

use super::stream::Stream;
use crate::error::{Error, Result};
use crate::memory::Span;

/// Room for `len` elements. A device may hold more than the host can, which must not abort.
fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|cause| Error::Exhausted {
        call: "the global allocator",
        requested: len.saturating_mul(size_of::<T>()),
        detail: format!("{cause}; copy less at a time, or raise `ulimit -v`"),
    })?;
    Ok(vector)
}

/// `len` zeroed elements for a download to land in.
pub(crate) fn zeroed_vec<T: Pod>(len: usize) -> Result<Vec<T>> {
    let mut vector = with_room(len)?;
    vector.resize(len, T::zeroed());
    Ok(vector)
}

/// A copy of `bytes` for an upload to read.
pub(crate) fn copied_vec(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut vector = with_room(bytes.len())?;
    vector.extend_from_slice(bytes);
    Ok(vector)
}

impl Stream {
    /// # Safety
    ///
    /// This stream may write `target`, which is as long as `bytes`.
    pub(crate) unsafe fn upload(&self, target: Span, bytes: &[u8]) -> Result<()> {
        let staged = copied_vec(bytes)?;
        // SAFETY: the caller's promise.
        unsafe { self.copy_staged(staged, |staged| (target, staged)) }.map(drop)
    }

    /// # Safety
    ///
    /// This stream may read `source`, which is as long as `bytes`.
    pub(crate) unsafe fn download(&self, source: Span, bytes: &mut [u8]) -> Result<()> {
        let staged = zeroed_vec(bytes.len())?;
        // SAFETY: the caller's promise.
        let staged = unsafe { self.copy_staged(staged, |staged| (staged, source)) }?;
        bytes.copy_from_slice(&staged);
        Ok(())
    }

    /// `ends` gives the target and the source, of which this stream may use the other one.
    unsafe fn copy_staged(
        &self,
        staged: Vec<u8>,
        ends: impl FnOnce(Span) -> (Span, Span),
    ) -> Result<Vec<u8>> {
        if staged.is_empty() {
            return self.synchronize().map(|()| staged);
        }
        let (queue, mut staged) = (self.live_queue()?, ManuallyDrop::new(staged));
        let (target, source) = ends(Span::host(&raw mut staged[..]));
        // SAFETY: the vector lives until the copy has finished, and the caller answers for the rest.
        let enqueued = unsafe { queue.copy(target, source) };
        self.synchronize()?;
        let staged = ManuallyDrop::into_inner(staged);
        enqueued.map(|()| staged)
    }
}
