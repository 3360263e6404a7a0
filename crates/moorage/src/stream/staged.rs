//! Blocking copies between a Rust slice and memory that the CPU cannot reach.
//!
//! When one succeeds, all work that the stream had before it has passed too.
//!
//! They go piece by piece through a [`Passage`]. If waiting fails, the driver may still be at work, so
//! that is leaked; a caller's slice could not be.

use bytemuck::Pod;

use super::fence::Fence;
use super::queue::Queue;
use super::staging_blocks::{HALF, Passage};
use super::stream::Stream;
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::sync::interrupt::uninterrupted;

/// `len` zeroed elements. A device may hold more than the host can, which must not abort.
pub(crate) fn zeroed_vec<T: Pod>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|cause| Error::Exhausted {
        call: "the global allocator",
        requested: len.saturating_mul(size_of::<T>()),
        detail: format!("{cause}; copy less at a time, or raise `ulimit -v`"),
    })?;
    vector.resize(len, T::zeroed());
    Ok(vector)
}

impl Stream {
    /// # Safety
    ///
    /// This stream may write `target`, which is as long as `bytes`.
    pub(crate) unsafe fn upload(&self, target: Span, bytes: &[u8]) -> Result<()> {
        self.through_passage(bytes.len(), |queue, passage| {
            let mut fences: [Option<Fence>; 2] = [None, None];
            for (index, piece) in bytes.chunks(HALF).enumerate() {
                let (to, half) =
                    (target.part(index * HALF, piece.len())?, passage.piece(index, piece.len())?);
                fences[index % 2].iter().try_for_each(Fence::wait)?;
                // SAFETY: the half's last copy is over, and the passage outlives its next one. The
                // caller answers for the target.
                unsafe {
                    half.address.as_ptr::<u8>().copy_from(piece.as_ptr(), piece.len());
                    queue.copy(to, half)?;
                }
                fences[index % 2] = Some(self.fence()?);
            }
            fences.iter().flatten().try_for_each(Fence::wait)
        })
    }

    /// # Safety
    ///
    /// This stream may read `source`, which is as long as `bytes`.
    pub(crate) unsafe fn download(&self, source: Span, bytes: &mut [u8]) -> Result<()> {
        self.through_passage(bytes.len(), |queue, passage| {
            let arrive = |(fence, half, piece): (Fence, Span, &mut [u8])| {
                fence.wait()?;
                // SAFETY: the copy to the half is over, and the two have one length.
                unsafe { piece.as_mut_ptr().copy_from(half.address.as_ptr(), half.len) };
                Ok(())
            };
            let mut on_its_way = None;
            for (index, piece) in bytes.chunks_mut(HALF).enumerate() {
                let (from, half) =
                    (source.part(index * HALF, piece.len())?, passage.piece(index, piece.len())?);
                // SAFETY: the half's last piece has been read, and the passage outlives this copy.
                // The caller answers for the source.
                unsafe { queue.copy(half, from) }?;
                on_its_way.replace((self.fence()?, half, piece)).map_or(Ok(()), arrive)?;
            }
            on_its_way.map_or(Ok(()), arrive)
        })
    }

    /// Runs `copy`, which has waited for all that it enqueued if it succeeds.
    fn through_passage(
        &self,
        len: usize,
        copy: impl FnOnce(&dyn Queue, &Passage) -> Result<()>,
    ) -> Result<()> {
        if len == 0 {
            return self.synchronize();
        }
        let queue = self.live_queue()?;
        let passage = Passage::new(queue.staging_blocks(), len)?;
        let copied = copy(queue, &passage);
        if copied.is_err() {
            uninterrupted(|| self.synchronize())?;
        }
        // SAFETY: one way or the other, the stream has passed the copies.
        unsafe { passage.finish() };
        copied
    }
}
