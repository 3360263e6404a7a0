//! Blocking copies between a Rust slice and memory that the CPU cannot reach.
//!
//! They go through a vector. If waiting fails, the driver may still be at work, so the vector is
//! leaked; a caller's slice could not be.

use std::mem::ManuallyDrop;

use super::handle::Stream;
use crate::error::Result;
use crate::memory::Span;

impl Stream {
    /// # Safety
    ///
    /// This stream may write `target`, which is as long as `bytes`.
    pub(crate) unsafe fn upload(&self, target: Span, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_staged(bytes.to_vec(), |staged| (target, staged)) }.map(drop)
    }

    /// # Safety
    ///
    /// This stream may read `source`, which is as long as `bytes`.
    pub(crate) unsafe fn download(&self, source: Span, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        let staged = unsafe { self.copy_staged(vec![0; bytes.len()], |staged| (staged, source)) }?;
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
            return Ok(staged);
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
