//! A block pool's options.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::BlockPool;
use super::initialiser::Initialiser;
use crate::error::{Error, Result, round_up};
use crate::memory::{Source, Span};
use crate::pool::budget::Budget;
use crate::pool::buffer::Buffer;
use crate::pool::builder::PoolBuilder;
use crate::pool::growth::{Grid, Sizing, Store};
use crate::region::{Access, Domain, Domains};
use crate::size::ByteSize;
use crate::stream::Fence;

/// The options of a [`BlockPool`].
#[must_use]
pub struct BlockPoolBuilder {
    pool: PoolBuilder,
    len: usize,
    aligned_offset: usize,
    quota: usize,
    per_segment: Option<usize>,
    initialiser: Option<Arc<Initialiser>>,
    /// The pool's source, if that is adopted memory.
    store: Option<Arc<Store>>,
    earlier_work: Vec<Fence>,
}

impl BlockPoolBuilder {
    pub(super) fn new(source: Arc<dyn Source>, len: usize) -> Self {
        let mut pool = PoolBuilder::new(source).alignment(64);
        pool.has_one_size = true;
        Self {
            pool,
            len,
            aligned_offset: 0,
            quota: usize::MAX,
            per_segment: None,
            initialiser: None,
            store: None,
            earlier_work: Vec::new(),
        }
    }

    pub(super) fn adopting(store: Arc<Store>, len: usize) -> Self {
        let mut builder = Self::new(store.clone(), len).alignment(1);
        builder.pool.is_adopted = true;
        Self { store: Some(store), ..builder }
    }

    /// For a pool that nobody sees. It needs no cache, and must not make a trace file for each buffer.
    pub(super) fn for_one_buffer(self) -> Self {
        self.no_trace().thread_cache(ByteSize(0))
    }

    /// The power of two to which each block is aligned: 64 by default, and 1 in
    /// [adopted](BlockPool::adopt) memory.
    pub fn alignment(self, alignment: usize) -> Self {
        self.alignment_at(alignment, 0)
    }

    /// Aligns the byte at `offset` in each block, such as the payload after a header.
    pub fn alignment_at(self, alignment: usize, offset: usize) -> Self {
        Self { pool: self.pool.alignment(alignment), aligned_offset: offset, ..self }
    }

    /// The most blocks that may exist.
    pub fn quota(self, blocks: usize) -> Self {
        Self { quota: blocks, ..self }
    }

    /// Grows by this many blocks at a time. By default the pool starts at 64 KiB or one block, and
    /// doubles, by at most 256 MiB at a time.
    pub fn blocks_per_segment(self, blocks: usize) -> Self {
        Self { per_segment: Some(blocks), ..self }
    }

    /// Prepares each block once, before it is first handed out. The pool never changes a block's
    /// contents. If this fails, so does the acquisition, and the block is prepared again later.
    #[doc(alias = "initializer")]
    pub fn initialiser(
        self,
        initialise: impl Fn(&mut Buffer) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { initialiser: Some(Arc::new(Initialiser::new(initialise))), ..self }
    }

    /// As [`PoolBuilder::require`].
    pub fn require(self, domain: Arc<dyn Domain>) -> Self {
        Self { pool: self.pool.require(domain), ..self }
    }

    /// As [`PoolBuilder::prefer`].
    pub fn prefer(self, domain: Arc<dyn Domain>) -> Self {
        Self { pool: self.pool.prefer(domain), ..self }
    }

    /// As [`PoolBuilder::expose`].
    ///
    /// # Safety
    ///
    /// A key covers a whole segment. Peers must touch only the blocks that are on loan to them, and only
    /// until the loan's ticket is completed.
    pub unsafe fn expose(self, domain: Arc<dyn Domain>, access: Access) -> Self {
        // SAFETY: the caller's promise.
        Self { pool: unsafe { self.pool.expose(domain, access) }, ..self }
    }

    /// Replaces the domains given so far with a prepared set.
    pub fn domains(self, domains: Domains) -> Self {
        Self { pool: self.pool.domains(domains), ..self }
    }

    /// As [`PoolBuilder::budget`].
    pub fn budget(self, budget: &Budget) -> Self {
        Self { pool: self.pool.budget(budget), ..self }
    }

    /// As [`PoolBuilder::thread_cache`].
    pub fn thread_cache(self, size: ByteSize) -> Self {
        Self { pool: self.pool.thread_cache(size), ..self }
    }

    /// As [`PoolBuilder::patience`].
    pub fn patience(self, patience: Duration) -> Self {
        Self { pool: self.pool.patience(patience), ..self }
    }

    /// As [`PoolBuilder::ticket_patience`].
    pub fn ticket_patience(self, patience: Duration) -> Self {
        Self { pool: self.pool.ticket_patience(patience), ..self }
    }

    /// As [`PoolBuilder::lazy_fences`].
    pub fn lazy_fences(self) -> Self {
        Self { pool: self.pool.lazy_fences(), ..self }
    }

    /// As [`PoolBuilder::trace`].
    pub fn trace(self, path: impl Into<PathBuf>) -> Self {
        Self { pool: self.pool.trace(path), ..self }
    }

    /// As [`PoolBuilder::no_trace`].
    pub fn no_trace(self) -> Self {
        Self { pool: self.pool.no_trace(), ..self }
    }

    /// For a pool that [adopts](BlockPool::adopt) its memory: notes earlier work on that, which ends
    /// with `fence`. Every block starts as if it had been dropped behind that fence.
    pub fn after(mut self, fence: Fence) -> Self {
        self.earlier_work.push(fence);
        self
    }

    /// Makes the pool, which holds no memory yet unless it [adopts](BlockPool::adopt) some.
    ///
    /// # Errors
    ///
    /// Those of [`PoolBuilder::build`]. [`Error::Invalid`] also for a size or a count of 0, an aligned
    /// offset outside the block, or `after` without adopted memory. [`Error::Refused`] if a block is
    /// too large for a required domain. Adopted memory fails as in [`BlockPool::warm_up`], and is
    /// `Invalid` if no block fits in it.
    pub fn build(self) -> Result<BlockPool> {
        self.check()?;
        let Self { mut pool, len, aligned_offset, quota, per_segment, initialiser, .. } = self;
        let stride = round_up(len, pool.alignment)?;
        let start = self.store.as_ref().map_or(0, |store| store.span().address.0);
        let lead = start.wrapping_add(aligned_offset).wrapping_neg() & (pool.alignment - 1);
        let mut grid = Grid { stride, lead, quota, per_segment, blocks: 0 };
        let store = self.store.map(|store| lay_out(&store, &mut grid)).transpose()?;
        if store.is_some() {
            // The grid aligns the blocks, wherever their segments start.
            pool.alignment = 1;
        }
        let (lead, quota, granularity) = (grid.lead, grid.quota, pool.source.granularity());
        pool.domains.check_size(pool.source.memory_type(), stride.saturating_add(lead))?;
        let backing = pool.segments(Sizing::Grid(grid));
        let (engine, _open) = pool.open(backing, initialiser.is_some())?;
        let pool =
            BlockPool { engine, len, stride, quota, lead, granularity, store, initialiser, _open };
        if store.is_some() {
            pool.open_store(&self.earlier_work)?;
        }
        Ok(pool)
    }

    fn check(&self) -> Result<()> {
        let Self { len, aligned_offset, quota, per_segment, .. } = *self;
        self.pool.check()?;
        match &self.store {
            Some(store) => store.span().check_is_range()?,
            None if self.earlier_work.is_empty() => {}
            None => return Err(Error::invalid("fence", "only adopted memory has earlier work")),
        }
        let counts = [("block size", len), ("quota", quota), ("segment", per_segment.unwrap_or(1))];
        if let Some((what, _)) = counts.into_iter().find(|&(_, count)| count == 0) {
            return Err(Error::invalid(what, "it cannot be 0"));
        }
        if aligned_offset >= len {
            let reason = format!("{aligned_offset} is outside a block of {len} bytes");
            return Err(Error::invalid("aligned offset", reason));
        }
        Ok(())
    }
}

/// Fits `grid` to a store, and gives the bytes of its blocks. The store then starts at the first.
fn lay_out(store: &Store, grid: &mut Grid) -> Result<Span> {
    let (span, stride, lead) = (store.span(), grid.stride, std::mem::take(&mut grid.lead));
    grid.quota = grid.quota.min(span.len.saturating_sub(lead) / stride);
    if grid.quota == 0 {
        let aligned = if lead > 0 { format!(", aligned {lead} bytes in") } else { String::new() };
        let reason = format!("{} bytes have no room for a block of {stride}{aligned}", span.len);
        return Err(Error::invalid("span", reason));
    }
    store.skip(lead);
    span.part(lead, grid.quota * stride)
}

impl fmt::Debug for BlockPoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockPoolBuilder")
            .field("len", &self.len)
            .field("quota", &self.quota)
            .finish_non_exhaustive()
    }
}
