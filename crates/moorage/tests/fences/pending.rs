//! A pending block is filed under what it waits for, and comes free with just that.

use moorage::backend::sim::{Call, Sim};
use moorage::pool::Growth;
use moorage::stream::FenceSet;
use moorage::{Pool, Result, Ticket};

use crate::probes::*;
use crate::support::*;

const BLOCK: usize = 2 * MIB;

fn rig() -> Result<(Sim, Pool)> {
    let sim = Sim::builder().address_only().build()?;
    let pool = on_device(&sim, Growth::Pages).build()?;
    Ok((sim, pool))
}

#[test]
fn each_epoch_that_passes_frees_its_own_blocks_for_a_query_or_two() -> Result<()> {
    const EPOCHS: usize = 300;
    let (sim, pool) = rig()?;
    let stream = sim.stream()?;
    let buffers: Vec<_> = (0..EPOCHS).map(|_| filled(&pool, BLOCK, 0, &stream)).collect();
    // The order of the drops is not the order of the epochs.
    buffers.into_iter().rev().for_each(drop);
    for _ in 0..EPOCHS / 3 {
        let before = sim.calls().of(Call::Query);
        assert_eq!((sim.advance(&stream, 3), pool.trim()?), (3, 3 * BLOCK));
        assert!(sim.calls().of(Call::Query) - before <= 3 + 1);
    }
    assert_eq!(pool.reserved(), 0);
    Ok(())
}

#[test]
fn each_ticket_frees_its_own_blocks_and_a_block_with_two_waits_for_both() -> Result<()> {
    let (_sim, pool) = rig()?;
    let [(left, on_left), (right, on_right)] = [(); 2].map(|()| Ticket::new());
    for fences in [&[&on_left][..], &[&on_right], &[&on_right], &[&on_left, &on_right]] {
        let mut buffer = pool.alloc(BLOCK)?;
        fences.iter().for_each(|&fence| buffer.hold_until(fence.clone()));
    }
    assert_eq!(pool.trim()?, 0);
    complete(right);
    assert_eq!(pool.trim()?, 2 * BLOCK);
    complete(left);
    assert_eq!((pool.trim()?, pool.reserved()), (2 * BLOCK, 0));
    Ok(())
}

#[test]
fn a_failed_streams_blocks_are_never_asked_about_again() -> Result<()> {
    let (sim, pool) = rig()?;
    let stream = sim.stream()?;
    drop((0..20).map(|_| busy(&sim, &pool, BLOCK, &stream)).collect::<Result<Vec<_>>>()?);
    sim.fail_nth_of(Call::Query, 0);
    assert_eq!((pool.trim()?, pool.stats().quarantined), (0, 20 * BLOCK));
    let before = sim.calls();
    assert_eq!((pool.trim()?, pool.stats().pending, sim.calls()), (0, 0, before));
    Ok(())
}

#[test]
fn a_fence_set_keeps_the_latest_of_each_stream_and_whatever_has_not_passed() -> Result<()> {
    let (sim, mut set) = (Sim::new(), FenceSet::default());
    let (first, second) = (sim.stream()?, sim.stream()?);
    let after_a_kernel = |stream| sim.enqueue(stream, || ()).and_then(|()| stream.fence());
    let (early, late) = (after_a_kernel(&first)?, after_a_kernel(&first)?);
    let (abandoned, never) = Ticket::new();
    set.extend([late, early, after_a_kernel(&second)?, never]);
    drop(abandoned);
    let unfinished = || {
        set.unfinished().for_each(|fence| drop(fence.poll()));
        set.unfinished().count()
    };
    assert_eq!((sim.advance(&first, 1), unfinished()), (1, 3));
    assert_eq!((sim.advance(&first, 1), unfinished()), (1, 2));
    assert_eq!((sim.advance(&second, 1), unfinished()), (1, 1));
    Ok(())
}
