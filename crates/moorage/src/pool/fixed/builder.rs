//! A block pool's options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::BlockPool;
use super::initialiser::Initialiser;
use crate::error::{Error, Result, round_up};
use crate::memory::Source;
use crate::pool::budget::Budget;
use crate::pool::buffer::Buffer;
use crate::pool::builder::PoolBuilder;
use crate::pool::growth::{Grid, Sizing};
use crate::region::Domains;
use crate::size::ByteSize;

/// The options of a [`BlockPool`].
#[must_use]
pub struct BlockPoolBuilder {
    pool: PoolBuilder,
    len: usize,
    aligned_offset: usize,
    quota: usize,
    per_segment: Option<usize>,
    initialiser: Option<Arc<Initialiser>>,
}

impl BlockPoolBuilder {
    pub(super) fn new(source: Arc<dyn Source>, len: usize) -> Self {
        let pool = PoolBuilder::new(source).alignment(64);
        Self {
            pool,
            len,
            aligned_offset: 0,
            quota: usize::MAX,
            per_segment: None,
            initialiser: None,
        }
    }

    /// The power of two to which each block is aligned: 64 by default.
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
    pub fn initialiser(
        self,
        initialise: impl Fn(&mut Buffer) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { initialiser: Some(Arc::new(Initialiser::new(initialise))), ..self }
    }

    /// Registers every segment with these domains.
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

    /// Makes the pool, which holds no memory yet.
    pub fn build(self) -> Result<BlockPool> {
        let Self { pool, len, aligned_offset, quota, per_segment, initialiser } = self;
        pool.check()?;
        let counts = [("block size", len), ("quota", quota), ("segment", per_segment.unwrap_or(1))];
        if let Some((what, _)) = counts.into_iter().find(|&(_, count)| count == 0) {
            return Err(Error::invalid(what, "it cannot be 0"));
        }
        if aligned_offset >= len {
            let reason = format!("{aligned_offset} is outside a block of {len} bytes");
            return Err(Error::invalid("aligned offset", reason));
        }
        let stride = round_up(len, pool.alignment)?;
        let lead = aligned_offset.wrapping_neg() & (pool.alignment - 1);
        pool.domains.check_size(pool.source.memory_type(), stride.saturating_add(lead))?;
        let backing =
            pool.segments(Sizing::Grid(Grid { stride, lead, quota, per_segment, blocks: 0 }));
        let granularity = pool.source.granularity();
        let (engine, open) = pool.open(backing, initialiser.is_some())?;
        Ok(BlockPool { engine, len, stride, quota, lead, granularity, initialiser, _open: open })
    }
}

impl fmt::Debug for BlockPoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockPoolBuilder")
            .field("len", &self.len)
            .field("quota", &self.quota)
            .finish_non_exhaustive()
    }
}
