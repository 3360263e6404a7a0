//! The block pool against UCX's pool and sharded-slab.

use std::hint::black_box;

use anyhow::{Context, Result};
use moorage::Kind;
use moorage::backend::host::Host;
use moorage::pool::BlockPool;
use sharded_slab::Slab;

use crate::rounds::{Outcome, hand_over, interleave, time, time_threads};
use crate::ucx::UcxPeer;

const PAIRS: usize = 2_000_000;
const BLOCK: usize = 8192;

fn pool() -> Result<BlockPool> {
    Ok(BlockPool::builder(Host::source(Kind::Host)?, BLOCK).build()?)
}

fn pairs(pool: &BlockPool) -> Result<()> {
    for _ in 0..PAIRS {
        black_box(pool.acquire()?.address());
    }
    Ok(())
}

pub(crate) fn one_thread() -> Result<Outcome> {
    let (pool, ucx) = (pool()?, UcxPeer::build()?);
    let times = interleave([&mut || time(PAIRS, || pairs(&pool)), &mut || {
        time(PAIRS, || ucx.pool_pairs(BLOCK, PAIRS))
    }])?;
    Ok(Outcome::new(format!("{} ucs_mpool", ucx.name), times))
}

/// The slab holds a word for each block, so that neither side touches a block's bytes.
pub(crate) fn two_threads() -> Result<Outcome> {
    let (pool, slab) = (pool()?, Slab::new());
    let slab_pairs = |_| {
        for word in 0..PAIRS {
            slab.remove(black_box(slab.insert(word).context("the slab is full")?));
        }
        Ok(())
    };
    let times = interleave([&mut || time_threads(2, PAIRS, |_| pairs(&pool)), &mut || {
        time_threads(2, PAIRS, slab_pairs)
    }])?;
    Ok(Outcome::new("sharded-slab", times))
}

/// One thread acquires, and another releases.
pub(crate) fn handoff() -> Result<Outcome> {
    let (pool, slab) = (pool()?, Slab::new());
    let times = interleave([&mut || hand_over(PAIRS, || Ok(pool.acquire()?), drop), &mut || {
        hand_over(
            PAIRS,
            || slab.insert(0usize).context("the slab is full"),
            |key| _ = slab.remove(key),
        )
    }])?;
    Ok(Outcome::new("sharded-slab", times))
}
