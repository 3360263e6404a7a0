//! The host memory that uploads and downloads pass through.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use super::staged::zeroed_vec;
use crate::error::Result;
use crate::memory::{Chunk, Source, Span};
use crate::sync::lock;

/// A block has two halves, so that the CPU can work on one while the device works on the other.
pub(super) const HALF: usize = 4 << 20;
/// Drivers copy this little from pageable memory as quickly as from pinned memory.
const SMALL: usize = 64 << 10;
const MOST_BLOCKS: usize = 4;

/// Up to four pinned blocks of 8 MiB, which a device's queues share for uploads and downloads. Each
/// is allocated when it is first needed. See [`Queue::staging_blocks`](super::Queue::staging_blocks).
#[derive(Debug)]
pub struct StagingBlocks {
    source: Arc<dyn Source>,
    shelf: Mutex<Shelf>,
}

#[derive(Debug, Default)]
struct Shelf {
    idle: Vec<Chunk>,
    /// How many blocks are in use, or were leaked.
    taken: usize,
}

impl StagingBlocks {
    /// Blocks from `source`. Unless the CPU can reach its memory, none is ever taken.
    pub fn new(source: Arc<dyn Source>) -> Self {
        Self { source, shelf: Mutex::default() }
    }

    /// Gives the blocks that are not in use back to the source, which may block.
    pub fn trim(&self) -> Result<()> {
        let idle = std::mem::take(&mut lock(&self.shelf).idle);
        idle.into_iter().try_for_each(Chunk::release)
    }

    fn take(&self) -> Option<Chunk> {
        let mut shelf = lock(&self.shelf);
        if shelf.taken == MOST_BLOCKS || !self.source.memory_type().is_cpu_accessible() {
            return None;
        }
        shelf.taken += 1;
        let idle = shelf.idle.pop();
        drop(shelf);
        let block = idle.or_else(|| Chunk::new(Arc::clone(&self.source), 2 * HALF, 256).ok());
        if block.is_none() {
            lock(&self.shelf).taken -= 1;
        }
        block
    }

    fn put_back(&self, block: Chunk) {
        let mut shelf = lock(&self.shelf);
        shelf.taken -= 1;
        shelf.idle.push(block);
    }
}

/// The memory of one upload or download. Unless it is [finished](Self::finish) it leaks, since the
/// device may still be at work on it.
pub(super) struct Passage<'a> {
    span: Span,
    owner: ManuallyDrop<Owner<'a>>,
}

enum Owner<'a> {
    Block(&'a StagingBlocks, Chunk),
    Vector(Vec<u8>),
}

impl<'a> Passage<'a> {
    /// Room for copying `len` bytes: a pinned block if one can be had, and otherwise a vector.
    pub(super) fn new(blocks: Option<&'a StagingBlocks>, len: usize) -> Result<Self> {
        let block =
            blocks.filter(|_| len > SMALL).and_then(|blocks| Some((blocks, blocks.take()?)));
        let mut owner = match block {
            Some((blocks, block)) => Owner::Block(blocks, block),
            None => Owner::Vector(zeroed_vec(len.min(2 * HALF))?),
        };
        let span = match &mut owner {
            Owner::Block(_, block) => block.span(),
            Owner::Vector(vector) => Span::host(&raw mut vector[..]),
        };
        Ok(Self { span, owner: ManuallyDrop::new(owner) })
    }

    /// Where the `index`th piece of the copy goes. It has `len` bytes, up to [`HALF`].
    pub(super) fn piece(&self, index: usize, len: usize) -> Result<Span> {
        self.span.part(index % 2 * HALF, len)
    }

    /// # Safety
    ///
    /// No work on the memory is pending.
    pub(super) unsafe fn finish(self) {
        if let Owner::Block(blocks, block) = ManuallyDrop::into_inner(self.owner) {
            blocks.put_back(block);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Kind;
    use crate::backend::sim::{Call, Sim};

    #[test]
    fn a_block_that_the_source_refuses_leaves_room_for_another() {
        let sim = Sim::new();
        let blocks = StagingBlocks::new(sim.source(Kind::Pinned).unwrap());
        let _failure = sim.fail_nth_of(Call::Allocate, 0);
        assert!(blocks.take().is_none());
        let taken: Vec<_> = std::iter::from_fn(|| blocks.take()).take(10).collect();
        assert_eq!(taken.len(), MOST_BLOCKS);
    }
}
