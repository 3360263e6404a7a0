//! Pipelined copies between pageable memory and a buffer, through a pool of pinned blocks.

use std::collections::VecDeque;

use super::BlockPool;
use crate::error::{Result, check_bounds};
use crate::pool::buffer::Buffer;
use crate::stream::Stream;

/// The blocks in flight: enough for the CPU to fill one while the stream moves others.
const DEPTH: usize = 3;

impl BlockPool {
    /// Copies `bytes` to `offset` in `target`, one block at a time, while the CPU fills the next.
    /// It returns once `bytes` is read, with the last blocks still on their way.
    ///
    /// The CPU must reach this pool's memory, and it should be pinned.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`](crate::Error::OutOfBounds) if the bytes do not fit in `target`,
    /// [`Error::Busy`](crate::Error::Busy) while `stream` is capturing, and
    /// [`Error::NotCpuAccessible`](crate::Error::NotCpuAccessible) if the CPU cannot reach this pool. A
    /// later failure to acquire or copy a block leaves `target` partly written.
    pub fn stage_upload(
        &self,
        target: &mut Buffer,
        offset: usize,
        bytes: &[u8],
        stream: &Stream,
    ) -> Result<()> {
        check_bounds(offset, bytes.len(), target.len())?;
        stream.refuse_capture()?;
        let mut flying = VecDeque::new();
        for (index, piece) in bytes.chunks(self.block_len()).enumerate() {
            let spare = self.spare_block(flying.len())?;
            let Some(mut block) = spare.or_else(|| flying.pop_front()) else { break };
            // An initialiser may have swapped the block for a shorter buffer.
            check_bounds(0, piece.len(), block.len())?;
            block.as_mut_slice()?[..piece.len()].copy_from_slice(piece);
            let at = offset + index * self.block_len();
            target.copy_range_from(at, &block, 0..piece.len(), stream)?;
            flying.push_back(block);
        }
        Ok(())
    }

    /// Fills `bytes` from `offset` in `source`, one block at a time, while the stream fetches the
    /// next. Blocks until all have arrived.
    ///
    /// # Errors
    ///
    /// As for [`stage_upload`](Self::stage_upload), with `source` for `target`. A failure midway leaves
    /// `bytes` partly filled.
    pub fn stage_download(
        &self,
        source: &Buffer,
        offset: usize,
        bytes: &mut [u8],
        stream: &Stream,
    ) -> Result<()> {
        check_bounds(offset, bytes.len(), source.len())?;
        stream.refuse_capture()?;
        let land = |(block, piece): (Buffer, &mut [u8])| {
            piece.copy_from_slice(&block.as_slice()?[..piece.len()]);
            Ok(block)
        };
        let mut flying = VecDeque::new();
        for (index, piece) in bytes.chunks_mut(self.block_len()).enumerate() {
            let spare = self.spare_block(flying.len())?.map(Ok);
            let Some(block) = spare.or_else(|| flying.pop_front().map(land)) else { break };
            let (mut block, at): (Buffer, _) = (block?, offset + index * self.block_len());
            block.copy_range_from(0, source, at..at + piece.len(), stream)?;
            flying.push_back((block, piece));
        }
        flying.into_iter().try_for_each(|last| land(last).map(drop))
    }

    /// Another block for the pipeline. `None`, only if some are `flying`, means reuse the oldest.
    fn spare_block(&self, flying: usize) -> Result<Option<Buffer>> {
        match flying {
            0 => self.acquire().map(Some),
            DEPTH.. => Ok(None),
            _ => match self.try_acquire() {
                Err(cause) if cause.is_exhaustion() => Ok(None),
                spare => spare,
            },
        }
    }
}
