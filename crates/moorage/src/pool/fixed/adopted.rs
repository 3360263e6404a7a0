//! Blocks and buffers in memory that a framework owns.

use std::sync::Arc;

use super::batch::check_records_fit;
use super::{BlockPool, BlockPoolBuilder};
use crate::error::Result;
use crate::memory::Span;
use crate::pool::buffer::Buffer;
use crate::pool::cache::UNCACHED;
use crate::pool::engine::{Wait, Want};
use crate::pool::growth::Store;
use crate::region::Domains;
use crate::stream::Fence;

impl BlockPool {
    /// Starts to describe a pool whose blocks of `len` bytes lie in `span`, such as a framework's tensor.
    ///
    /// Block `i` starts `i * len` bytes into the span, unless you ask for an
    /// [alignment](BlockPoolBuilder::alignment). Bytes too few for another block stay unused. The pool
    /// registers the blocks when it is built, never changes their contents, and keeps them through any
    /// trim or pressure. If the framework still has work on them, give its fence to
    /// [`after`](BlockPoolBuilder::after).
    ///
    /// `owner` is dropped once the pool and its buffers are gone, their fences have passed, and the span
    /// is deregistered. That happens in the pool's drop, or later as other pools grow or in
    /// [`collect`](crate::collect), on whichever thread that is. Its destructor may call Moorage, and a
    /// panic in it is caught. If the build fails, it is dropped at once. It is never dropped in a forked
    /// child, if a block is in quarantine, or if a domain fails to deregister.
    ///
    /// ```
    /// use moorage::{memory::Span, pool::BlockPool};
    ///
    /// let mut tensor = vec![0_u8; 100 * 4096];
    /// let span = Span::host(&raw mut tensor[..]);
    /// // SAFETY: the vector keeps its bytes where they are, and nothing else uses them.
    /// let pool = unsafe { BlockPool::adopt(span, tensor, 4096) }.build()?;
    /// let blocks = pool.acquire_batch(3)?;
    /// let table: Option<Vec<_>> = blocks.iter().map(|block| pool.number_of(block)).collect();
    /// assert_eq!(table, Some(vec![0, 1, 2]));
    /// # Ok::<(), moorage::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// - The span has the memory type that it states, and stays mapped for as long as `owner` lives.
    ///   If the CPU can reach it, its bytes are initialised, and the CPU may read and write them.
    /// - Until `owner` is dropped, others touch a block only as its buffer would let you: under a guard,
    ///   a loan or a fence that the pool was given.
    pub unsafe fn adopt(span: Span, owner: impl Send + 'static, len: usize) -> BlockPoolBuilder {
        // SAFETY: the caller's promise.
        BlockPoolBuilder::adopting(Arc::new(unsafe { Store::new(span, Box::new(owner)) }), len)
    }

    /// How many blocks it has, if it [adopted](Self::adopt) its memory.
    pub fn block_count(&self) -> Option<usize> {
        self.store.map(|_| self.quota)
    }

    /// The number of the block in which `buffer` starts, if that is in the memory which this pool
    /// [adopted](Self::adopt). Numbers count from 0 in order of address, and never change.
    pub fn number_of(&self, buffer: &Buffer) -> Option<usize> {
        let store = self.store.filter(|store| store.memory == buffer.memory_type())?;
        let offset = buffer.address().0.checked_sub(store.address.0)?;
        (offset < store.len).then(|| offset / self.stride)
    }

    /// The bytes of the block that has this [number](Self::number_of), if there is one.
    pub fn span_of(&self, number: usize) -> Option<Span> {
        self.store?.part(number.checked_mul(self.stride)?, self.len).ok()
    }

    /// Registers all of a new pool's store, and puts `fences` on every block.
    pub(super) fn open_store(&self, fences: &[Fence]) -> Result<()> {
        self.warm_up(self.quota)?;
        if !fences.is_empty() {
            check_records_fit(self.quota)?;
            // These are no buffers of the caller's, so no initialiser, cache or trace sees them.
            let want = Want { len: 0, class: UNCACHED, count: self.quota, ..self.want(None) };
            let blocks = self.engine.alloc_batch(&want, Wait::ForPending);
            for block in blocks.map_err(|refusal| self.engine.explain(refusal, &want))? {
                let mut block = Buffer::new(block);
                fences.iter().for_each(|fence| block.hold_until(fence.clone()));
            }
        }
        Ok(())
    }
}

impl Buffer {
    /// A buffer of memory that `owner` keeps, such as a framework's tensor, registered with `domains`.
    ///
    /// If the framework still has work on it, give that work's fence to [`hold_until`](Self::hold_until)
    /// before any use.
    ///
    /// Dropping the buffer does not drop `owner`. Once the buffer's fences have passed, a later
    /// adoption, any pool's growth or [`collect`](crate::collect) deregisters the span and then drops
    /// it, as [`BlockPool::adopt`] describes.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) for an empty span, and
    /// [`Error::Refused`](crate::Error::Refused) if a required domain will not register it, or
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if that is for lack of room. `owner` is then
    /// dropped at once.
    ///
    /// # Safety
    ///
    /// As for [`BlockPool::adopt`], with the span as one block.
    pub unsafe fn adopt(span: Span, owner: impl Send + 'static, domains: &Domains) -> Result<Self> {
        // SAFETY: the caller's promise.
        let builder = unsafe { BlockPool::adopt(span, owner, span.len) };
        builder.domains(domains.clone()).for_one_buffer().build()?.acquire()
    }
}
