//! Waiting at a block pool's quota.

use std::sync::Arc;
use std::task::Poll;
use std::thread;

use moorage::backend::sim::Sim;
use moorage::pool::BlockPool;
use moorage::{Access, Error, Kind, Result};

use crate::blocks::blocks;
use crate::support::*;

fn with_quota(sim: &Sim, quota: usize) -> Result<BlockPool> {
    blocks(sim, Kind::Pinned, 64).quota(quota).build()
}

#[test]
fn a_timed_wait_ends_in_an_error_or_with_a_block_from_another_thread() -> Result<()> {
    let pool = with_quota(&Sim::new(), 1)?;
    let held = pool.acquire()?;
    assert!(matches!(pool.acquire_timeout(BRIEFLY), Err(Error::Timeout { after: BRIEFLY, .. })));
    let (address, waiter) = (held.address(), pool.clone());
    let waiter = thread::spawn(move || waiter.acquire_timeout(std::time::Duration::MAX));
    thread::sleep(BRIEFLY);
    drop(held);
    eventually(|| waiter.is_finished());
    assert_eq!(waiter.join().unwrap()?.address(), address);
    Ok(())
}

#[test]
fn a_timed_wait_waits_for_a_stream_and_gives_up_on_a_stalled_one() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (with_quota(&sim, 1)?, sim.stream()?);
    let stall = sim.stall(&stream);
    pool.acquire()?.fill(3, &stream)?;
    assert!(matches!(pool.acquire_timeout(BRIEFLY), Err(Error::Timeout { .. })));
    drop(stall);
    assert_eq!(pool.acquire_timeout(PATIENTLY)?.try_as_slice()?, [3; 64]);
    Ok(())
}

#[test]
fn a_task_sleeps_until_a_block_is_dropped_or_its_ticket_completes() -> Result<()> {
    let (pool, task) = (with_quota(&Sim::new(), 1)?, Task::new());
    let (held, mut acquire) = (pool.acquire()?, pool.acquire_async());
    assert!(task.poll(&mut acquire).is_pending() && !task.was_woken());
    let (loan, ticket) = held.lend(Access::LOCAL)?;
    drop(loan);
    assert!(task.was_woken() && task.poll(&mut acquire).is_pending() && !task.was_woken());
    complete(ticket);
    assert!(task.was_woken() && matches!(task.poll(&mut acquire), Poll::Ready(Ok(_))));
    Ok(())
}

#[test]
fn a_task_that_waits_for_a_stream_is_woken_by_it() -> Result<()> {
    let (sim, task) = (Sim::new(), Task::new());
    let (pool, stream) = (with_quota(&sim, 1)?, sim.stream()?);
    pool.acquire()?.fill(3, &stream)?;
    let mut acquire = pool.acquire_async();
    assert!(task.poll(&mut acquire).is_pending() && sim.finish_all());
    eventually(|| task.was_woken());
    assert_eq!(task.run(acquire)?.try_as_slice()?, [3; 64]);
    Ok(())
}

#[test]
fn a_future_that_moves_to_another_task_wakes_that_one() -> Result<()> {
    let (pool, first, last) = (with_quota(&Sim::new(), 1)?, Task::new(), Task::new());
    let (held, mut acquire) = (pool.acquire()?, pool.acquire_async());
    assert!(first.poll(&mut acquire).is_pending() && last.poll(&mut acquire).is_pending());
    drop(held);
    assert!(last.was_woken() && !first.was_woken());
    Ok(())
}

#[test]
fn cancelling_one_of_a_tasks_two_futures_leaves_the_other_waiting() -> Result<()> {
    for (cancelled, block_comes_first) in [(0, false), (0, true), (1, false), (1, true)] {
        let (pool, task) = (with_quota(&Sim::new(), 1)?, Task::new());
        let mut held = Some(pool.acquire()?);
        let mut futures = vec![pool.acquire_async(), pool.acquire_async()];
        assert!(futures.iter_mut().all(|future| task.poll(future).is_pending()));
        drop(held.take_if(|_| block_comes_first));
        drop(futures.remove(cancelled));
        if let Some(held) = held {
            task.was_woken();
            assert!(task.poll(&mut futures[0]).is_pending() && !task.was_woken());
            drop(held);
        }
        assert!(task.was_woken() && matches!(task.poll(&mut futures[0]), Poll::Ready(Ok(_))));
    }
    Ok(())
}

#[test]
fn a_cancelled_future_lets_go_of_its_task_and_of_the_thread_caches() -> Result<()> {
    let (pool, task) = (with_quota(&Sim::new(), 2)?, Task::new());
    let (held, (_, ticket)) = (pool.acquire()?, pool.acquire()?.lend(Access::LOCAL)?);
    assert!(task.poll(&mut pool.acquire_async()).is_pending());
    assert_eq!(Arc::strong_count(&task), 1);
    drop(held);
    assert_eq!(pool.stats().cached, 64);
    complete(ticket);
    assert!(!task.was_woken());
    Ok(())
}

#[test]
fn threads_and_tasks_share_a_small_quota_without_losing_a_wake_up() -> Result<()> {
    let pool = with_quota(&Sim::new(), 2)?;
    let work = |id: u8| {
        for round in 0..200 {
            let mut block = match round % 2 {
                0 => Task::new().run(pool.acquire_async()),
                _ => pool.acquire_timeout(PATIENTLY),
            }?;
            block.as_mut_slice()?.fill(id);
            thread::yield_now();
            assert_eq!(block.as_slice()?, [id; 64]);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers = [1, 2, 3, 4, 5].map(|id| scope.spawn(move || work(id)));
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}
