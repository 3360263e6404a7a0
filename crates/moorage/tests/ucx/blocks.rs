//! Pools of blocks, and the two sides of a list's transfer.

use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Instant;

use moorage::backend::{host::Host, ucx::Ucx};
use moorage::pool::{Batch, BlockPool};
use moorage::region::{Domains, ListDescriptor, Rma, Transfer};
use moorage::{Access, Buffer, Kind};

use crate::harness::*;

pub(crate) const BLOCK: usize = 64 << 10;

/// Up to `quota` blocks that peers may read and write, in segments of 32.
pub(crate) fn block_pool(ucx: &Ucx, backing: Backing, quota: usize) -> BlockPool {
    // SAFETY: peers touch only what is on loan to them.
    let (source, domains) = unsafe {
        let source = match backing {
            Backing::Allocated => ucx.exposed_source(Access::REMOTE_ALL),
            Backing::Registered => Host::source(Kind::Host).unwrap(),
        };
        (source, Domains::new().expose(ucx.domain(), Access::REMOTE_ALL))
    };
    let builder = BlockPool::builder(source, BLOCK).domains(domains);
    builder.quota(quota).blocks_per_segment(quota.min(32)).build().unwrap()
}

fn contents(seed: usize, index: usize) -> &'static [u8] {
    static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(BLOCK + 251));
    &PATTERN[(seed + 7 * index) % 251..][..BLOCK]
}

/// Blocks whose bytes depend on `seed` and on their place.
pub(crate) fn filled(pool: &BlockPool, count: usize, seed: usize) -> Vec<Buffer> {
    let fill = |index| {
        let mut block = pool.try_acquire().unwrap().expect("a free block");
        block.as_mut_slice().unwrap().copy_from_slice(contents(seed, index));
        block
    };
    (0..count).map(fill).collect()
}

pub(crate) fn hold(blocks: &[Buffer], seed: usize) -> bool {
    let holds = |(index, block): (_, &Buffer)| block.as_slice().unwrap() == contents(seed, index);
    blocks.iter().enumerate().all(holds)
}

/// How many blocks the pool can give now.
pub(crate) fn free_blocks(pool: &BlockPool) -> usize {
    std::iter::from_fn(|| pool.try_acquire().unwrap()).collect::<Vec<_>>().len()
}

/// A list of blocks that no loan protects. The test keeps them until its transfers have ended.
pub(crate) fn list_of(blocks: &[Buffer]) -> ListDescriptor {
    let each: Vec<_> = blocks.iter().map(|it| it.describe(Access::REMOTE_ALL).unwrap()).collect();
    ListDescriptor::from_descriptors(Access::REMOTE_ALL, &each).unwrap()
}

pub(crate) fn get(blocks: &mut [Buffer], list: &ListDescriptor, rma: &dyn Rma) -> Transfer {
    // SAFETY: the list is the peer's, which keeps those blocks while it lives.
    unsafe { Batch::new().write(blocks).get(list, rma) }.unwrap()
}

pub(crate) fn put(blocks: &[Buffer], list: &ListDescriptor, rma: &dyn Rma) -> Transfer {
    // SAFETY: the list is the peer's, which keeps those blocks while it lives.
    unsafe { Batch::new().read(blocks).put(list, rma) }.unwrap()
}

pub(crate) fn connect(ucx: &Ucx, peer: &Ucx) -> Arc<dyn Rma> {
    // SAFETY: the address is a worker's.
    unsafe { ucx.connect(&peer.address()) }.unwrap()
}

/// Makes progress for these workers until `is_done`.
pub(crate) fn drive(workers: &[&Ucx], mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < LONG, "it never happened");
        workers.iter().for_each(|ucx| ucx.progress().unwrap());
        thread::yield_now();
    }
}

/// Serves a transfer for its `peer` until it has succeeded.
pub(crate) fn finish(peer: &Ucx, transfer: Transfer) {
    drive(&[peer], || transfer.poll().unwrap());
}
