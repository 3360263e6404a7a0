//! Tasks that wait for blocks which streams hold back.

use std::sync::Arc;
use std::thread;

use moorage::backend::sim::Sim;
use moorage::pool::{BlockPool, BlockPoolBuilder, Budget};
use moorage::{ByteSize, Kind, Limit, Result};

use crate::support::*;

fn blocks(sim: &Sim, len: usize) -> BlockPoolBuilder {
    BlockPool::builder(sim.source(Kind::Pinned).unwrap(), len)
}

/// Polls as an executor would for a while, in which the future must stay pending and mostly asleep.
#[track_caller]
fn assert_sleeps<F: Future + Unpin>(task: &Arc<Task>, future: &mut F) {
    let mut polls = 0;
    for round in 0..50 {
        if task.was_woken() || round == 0 {
            polls += 1;
            assert!(task.poll(future).is_pending());
        }
        thread::sleep(BRIEFLY / 10);
    }
    assert!(polls <= 3, "it was polled {polls} times");
}

/// Runs a future that has fallen asleep, so something must wake it first.
#[track_caller]
fn finish<F: Future + Unpin>(task: &Arc<Task>, future: F) -> F::Output {
    eventually(|| task.was_woken());
    task.run(future)
}

#[test]
fn a_batch_sleeps_until_each_of_its_streams_has_finished() -> Result<()> {
    let (sim, task) = (Sim::new(), Task::new());
    let (pool, streams) = (blocks(&sim, 64).quota(1024).build()?, [sim.stream()?, sim.stream()?]);
    for (number, mut block) in pool.acquire_batch(1024)?.into_iter().enumerate() {
        block.fill(1, &streams[number % 2])?;
    }
    let mut waiting = pool.acquire_batch_async(1024);
    assert_sleeps(&task, &mut waiting);
    sim.finish(&streams[0]);
    eventually(|| task.was_woken());
    assert_sleeps(&task, &mut waiting);
    sim.finish(&streams[1]);
    assert!(finish(&task, waiting)?.iter().all(|block| block.try_as_slice() == Ok(&[1; 64])));
    Ok(())
}

#[test]
fn a_task_wakes_for_the_first_block_and_not_for_the_streams_last() -> Result<()> {
    let (sim, task) = (Sim::new(), Task::new());
    let (pool, stream) = (blocks(&sim, 64).quota(2).build()?, sim.stream()?);
    let [mut early, mut late] = [pool.acquire()?, pool.acquire()?];
    early.fill(1, &stream)?;
    let (_, _stall) = (stream.fence()?, sim.stall(&stream));
    late.fill(2, &stream)?;
    drop((early, late));
    let mut waiting = pool.acquire_async();
    assert_sleeps(&task, &mut waiting);
    sim.finish(&stream);
    assert_eq!(finish(&task, waiting)?.try_as_slice()?, [1; 64]);
    Ok(())
}

#[test]
fn the_next_task_takes_over_the_watch_from_one_that_is_served_or_cancelled() -> Result<()> {
    for is_cancelled in [false, true] {
        let (sim, first, next) = (Sim::new(), Task::new(), Task::new());
        let (pool, streams) = (blocks(&sim, 64).quota(2).build()?, [sim.stream()?, sim.stream()?]);
        let mut held = pool.acquire_batch(2)?;
        held.iter_mut().zip(&streams).try_for_each(|(block, stream)| block.fill(1, stream))?;
        drop(held);
        let (mut head, mut waiting) = (pool.acquire_async(), pool.acquire_async());
        assert_sleeps(&first, &mut head);
        assert_sleeps(&next, &mut waiting);
        let mut served = None;
        if is_cancelled {
            drop(head);
            assert_eq!(Arc::strong_count(&first), 1);
        } else {
            sim.finish(&streams[0]);
            served = Some(finish(&first, head)?);
        }
        assert!(next.was_woken());
        assert_sleeps(&next, &mut waiting);
        sim.finish(&streams[1]);
        assert_disjoint(served.iter().chain([&finish(&next, waiting)?]));
    }
    Ok(())
}

#[test]
fn a_task_sleeps_until_a_rivals_stream_frees_the_budget() -> Result<()> {
    for is_open in [true, false] {
        let (sim, budget, task) = (Sim::new(), Budget::new(ByteSize(4 * MIB)), Task::new());
        let builder = || blocks(&sim, 2 * MIB).budget(&budget).patience(BRIEFLY);
        let (pool, rival, stream) = (builder().build()?, builder().build()?, sim.stream()?);
        let stall = sim.stall(&stream);
        rival.acquire()?.fill_range(0..64, 1, &stream)?;
        let (_rival, mut waiting) = (is_open.then_some(rival), pool.acquire_batch_async(2));
        assert_sleeps(&task, &mut waiting);
        drop(stall);
        sim.finish(&stream);
        assert_eq!(finish(&task, waiting)?.len(), 2);
    }
    Ok(())
}

#[test]
fn a_task_does_not_sleep_on_a_stream_whose_memory_would_not_be_enough() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(4 * MIB)));
    let [pool, rival] = [(); 2].map(|()| blocks(&sim, 2 * MIB).budget(&budget).build().unwrap());
    let (_held, stream) = (rival.acquire()?, sim.stream()?);
    rival.acquire()?.fill_range(0..64, 1, &stream)?;
    assert_eq!(out_of_memory(Task::new().run(pool.acquire_batch_async(2))).met, Limit::Budget);
    Ok(())
}
