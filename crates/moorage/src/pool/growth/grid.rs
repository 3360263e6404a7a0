//! How a block pool cuts its segments into equal blocks.

use super::accounts::Shortage;
use crate::error::{Error, Result};

/// The first segment is small, so that a pool which is barely used costs little.
const FIRST_SEGMENT: usize = 64 << 10;
const LARGEST_SEGMENT: usize = 256 << 20;

pub(in crate::pool) struct Grid {
    /// From one block's start to the next one's.
    pub(in crate::pool) stride: usize,
    /// From a segment's start to its first block.
    pub(in crate::pool) lead: usize,
    pub(in crate::pool) quota: usize,
    /// A fixed number for each segment, in place of doubling.
    pub(in crate::pool) per_segment: Option<usize>,
    /// The blocks in all segments. Never above `quota`.
    pub(in crate::pool) blocks: usize,
}

impl Grid {
    /// The bytes that the next segment should have.
    pub(super) fn next_size(&self) -> Result<usize, Shortage> {
        let doubling =
            self.blocks.saturating_mul(self.stride).clamp(FIRST_SEGMENT, LARGEST_SEGMENT);
        let wanted = self.per_segment.unwrap_or(doubling / self.stride).max(1);
        match wanted.min(self.quota - self.blocks) {
            0 => Err(Shortage::Quota(self.quota)),
            count => Ok(count.saturating_mul(self.stride).saturating_add(self.lead)),
        }
    }

    /// The most bytes of blocks in a segment that may have `len` bytes.
    pub(super) fn most_in_segment_of(&self, len: usize) -> usize {
        let fit = len.saturating_sub(self.lead) / self.stride;
        fit.min(self.per_segment.unwrap_or(usize::MAX)) * self.stride
    }

    /// The bytes of the blocks that it lacks to have `size` bytes of them.
    pub(super) fn missing_of(&self, size: usize) -> Result<usize> {
        let wanted = size / self.stride;
        Self::check_count(wanted, self.quota)?;
        Ok(wanted.saturating_sub(self.blocks) * self.stride)
    }

    /// The bytes of blocks that it would rather add, where it must add `missing`.
    pub(super) fn growth_for(&self, missing: usize) -> Result<usize, Shortage> {
        if missing / self.stride > self.quota - self.blocks {
            return Err(Shortage::Quota(self.quota));
        }
        Ok(missing.max((self.next_size()? - self.lead) / self.stride * self.stride))
    }

    pub(in crate::pool) fn check_count(wanted: usize, quota: usize) -> Result<()> {
        if wanted > quota {
            let reason =
                format!("{wanted} are more than the quota of {quota}, which `quota` raises");
            return Err(Error::invalid("number of blocks", reason));
        }
        Ok(())
    }

    /// Counts a new segment of `len` bytes, and returns the bytes of its blocks.
    pub(super) fn add_segment(&mut self, len: usize) -> usize {
        let count = ((len - self.lead) / self.stride).min(self.quota - self.blocks);
        self.blocks += count;
        count * self.stride
    }
}
