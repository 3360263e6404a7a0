//! Requests that wait are served in the order of their arrival, and nobody overtakes them.

use std::task::Poll;
use std::thread;

use moorage::backend::sim::Sim;
use moorage::pool::{BlockPool, Budget};
use moorage::{Access, Buffer, ByteSize, Kind, Limit, Result};

use crate::latch::Latch;
use crate::support::*;

pub(crate) fn blocks(sim: &Sim, len: usize) -> moorage::pool::BlockPoolBuilder {
    BlockPool::builder(sim.source(Kind::Device).unwrap(), len).patience(PATIENTLY)
}

#[track_caller]
pub(crate) fn ready(poll: Poll<Result<Buffer>>) -> Buffer {
    let Poll::Ready(block) = poll else { panic!("the task still waits") };
    block.unwrap()
}

#[test]
fn threads_get_what_comes_free_in_the_order_in_which_they_came() -> Result<()> {
    for growth in GROWTHS {
        let (sim, latch) = (Sim::new(), Latch::default());
        let pool = on_device(&sim, growth).limit(ByteSize(12 * MIB)).build()?;
        let held = [(); 5].map(|()| pool.alloc(2 * MIB).unwrap());
        latch.hold(pool.alloc(2 * MIB)?);
        thread::scope(|scope| {
            let waiters = [(); 5].map(|()| latch.queue(scope, || pool.alloc(2 * MIB)));
            let served = held.into_iter().zip(waiters).map(|(buffer, waiter)| {
                drop(buffer);
                // Had another overtaken it, it would now run out of patience.
                waiter.join().unwrap()
            });
            served.collect::<Result<Vec<_>>>().map(|served| assert_disjoint(&served))
        })?;
        latch.open();
    }
    Ok(())
}

#[test]
fn a_small_request_leaves_alone_the_free_memory_that_a_large_one_is_waiting_to_use() -> Result<()> {
    for growth in GROWTHS {
        let (sim, latch) = (Sim::new(), Latch::default());
        let pool = on_device(&sim, growth).limit(ByteSize(8 * MIB)).build()?;
        latch.hold(pool.alloc(6 * MIB)?);
        thread::scope(|scope| {
            let large = latch.queue(scope, || pool.alloc(8 * MIB));
            let small = latch.queue(scope, || pool.alloc(256));
            latch.open();
            let (large, small) = (large.join().unwrap(), small.join().unwrap());
            assert_eq!((out_of_memory(small).live, large.unwrap().len()), (8 * MIB, 8 * MIB));
        });
    }
    Ok(())
}

#[test]
fn a_thread_cannot_keep_a_block_in_its_cache_while_another_waits() -> Result<()> {
    let (sim, latch) = (Sim::new(), Latch::default());
    let pool = blocks(&sim, 4 * KIB).quota(2).build()?;
    latch.hold(pool.acquire()?);
    (0..1000).try_for_each(|_| pool.acquire().map(drop))?;
    let block = pool.acquire()?;
    thread::scope(|scope| {
        let (waiter, address) = (latch.queue(scope, || pool.acquire()), block.address());
        drop(block);
        assert!(pool.try_acquire()?.is_none());
        assert_eq!(waiter.join().unwrap()?.address(), address);
        latch.open();
        Ok(())
    })
}

#[test]
fn tasks_are_served_in_order_whichever_is_polled_first() -> Result<()> {
    let (pool, task) = (blocks(&Sim::new(), 64).quota(6).build()?, Task::new());
    let held = [(); 6].map(|()| pool.acquire().unwrap());
    let mut line: Vec<_> = (0..6).map(|_| pool.acquire_async()).collect();
    assert!(line.iter_mut().all(|future| task.poll(future).is_pending()));
    let mut served = Vec::new();
    for block in held {
        let address = block.address();
        drop(block);
        assert!(line[1..].iter_mut().rev().all(|future| task.poll(future).is_pending()));
        assert!(pool.try_acquire()?.is_none());
        served.push(ready(task.poll(&mut line.remove(0))));
        assert_eq!(served.last().unwrap().address(), address);
    }
    Ok(())
}

#[test]
fn threads_and_tasks_stand_in_one_line() -> Result<()> {
    let (sim, latch, task) = (Sim::new(), Latch::default(), Task::new());
    let pool = blocks(&sim, 64).quota(4).build()?;
    let [a, b, c] = [(); 3].map(|()| pool.acquire().unwrap());
    let addresses = [&a, &b, &c].map(Buffer::address);
    latch.hold(pool.acquire()?);
    thread::scope(|scope| {
        let first = latch.queue(scope, || pool.acquire_timeout(PATIENTLY));
        let mut second = pool.acquire_async();
        assert!(task.poll(&mut second).is_pending());
        let third = latch.queue(scope, || pool.acquire());
        drop(a);
        let first = first.join().unwrap()?;
        drop(b);
        let second = task.run(second)?;
        drop(c);
        assert_eq!([first, second, third.join().unwrap()?].map(|it| it.address()), addresses);
        latch.open();
        Ok(())
    })
}

#[test]
fn a_task_that_is_never_polled_again_holds_up_nobody_behind_it() -> Result<()> {
    let (sim, latch, task) = (Sim::new(), Latch::default(), Task::new());
    let pool = blocks(&sim, 64).quota(2).build()?;
    [pool.acquire()?, pool.acquire()?].into_iter().for_each(|block| latch.hold(block));
    let mut forgotten = pool.acquire_async();
    assert!(task.poll(&mut forgotten).is_pending());
    let behind = thread::scope(|scope| {
        let behind = latch.queue(scope, || pool.acquire());
        latch.open();
        behind.join().unwrap()
    })?;
    assert_disjoint([&behind, &ready(task.poll(&mut forgotten))]);
    Ok(())
}

#[test]
fn a_block_that_was_set_aside_for_a_cancelled_task_goes_to_the_next() -> Result<()> {
    let pool = blocks(&Sim::new(), 64).quota(1).build()?;
    let (held, [first, second]) = (pool.acquire()?, [Task::new(), Task::new()]);
    let (mut cancelled, mut next) = (pool.acquire_async(), pool.acquire_async());
    assert!(first.poll(&mut cancelled).is_pending() && second.poll(&mut next).is_pending());
    drop(held);
    assert!(second.poll(&mut next).is_pending() && !second.was_woken());
    drop(cancelled);
    assert!(second.was_woken() && second.poll(&mut next).is_ready());
    Ok(())
}

#[test]
fn a_completed_loan_serves_the_head_and_not_a_newcomer() -> Result<()> {
    let (pool, task) = (blocks(&Sim::new(), 64).quota(1).build()?, Task::new());
    let ((_, ticket), mut head) = (pool.acquire()?.lend(Access::LOCAL)?, pool.acquire_async());
    assert!(task.poll(&mut head).is_pending());
    complete(ticket);
    assert!(pool.try_acquire()?.is_none());
    assert_eq!(out_of_memory(pool.acquire()).met, Limit::Quota(1));
    assert!(task.was_woken() && task.poll(&mut head).is_ready());
    Ok(())
}

#[test]
fn a_budget_serves_its_pools_in_the_order_in_which_they_asked() -> Result<()> {
    let (sim, latch, budget) = (Sim::new(), Latch::default(), Budget::new(ByteSize(8 * MIB)));
    let pools = [0, 1, 0].map(|it| on_device(&sim, GROWTHS[it]).budget(&budget).build().unwrap());
    let owner = blocks(&sim, 2 * MIB).blocks_per_segment(1).budget(&budget).build()?;
    let held = [(); 3].map(|()| owner.acquire().unwrap());
    latch.hold(owner.acquire()?);
    thread::scope(|scope| {
        let waiters = pools.each_ref().map(|pool| latch.queue(scope, || pool.alloc(2 * MIB)));
        let served = (1..).zip(held).zip(waiters).map(|((count, block), waiter)| {
            drop(block);
            let buffer = waiter.join().unwrap();
            assert!(pools[count..].iter().all(|later| later.reserved() == 0));
            buffer
        });
        served.collect::<Result<Vec<_>>>()
    })?;
    latch.open();
    Ok(())
}

#[test]
fn tasks_in_several_pools_get_their_budget_in_order() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(10 * MIB)));
    let pool = || blocks(&sim, 2 * MIB).blocks_per_segment(1).budget(&budget).build().unwrap();
    let pools = [pool(), pool()];
    // A task waits without end only in a pool that has a block out.
    let mut served = vec![pools[0].acquire()?, pools[1].acquire()?];
    let held = [0, 1, 0].map(|it| pools[it].acquire().unwrap());
    let mut line = Vec::from([1, 0, 1, 0].map(|it| (Task::new(), pools[it].acquire_async())));
    for block in held {
        assert!(line.iter_mut().all(|(task, future)| task.poll(future).is_pending()));
        drop(block);
        assert!(line[1..].iter_mut().rev().all(|(task, future)| task.poll(future).is_pending()));
        let (task, mut head) = line.remove(0);
        assert!(task.was_woken());
        served.push(ready(task.poll(&mut head)));
    }
    assert_disjoint(&served);
    Ok(())
}

#[test]
fn a_pool_cannot_take_back_the_budget_that_a_rival_is_waiting_for() -> Result<()> {
    for growth in GROWTHS {
        let (sim, latch, budget) = (Sim::new(), Latch::default(), Budget::new(ByteSize(8 * MIB)));
        let [early, late] = [(); 2].map(|()| on_device(&sim, growth).budget(&budget).build());
        let (early, late) = (early?, late?);
        let live = late.alloc(4 * MIB)?;
        latch.hold(late.alloc(4 * MIB)?);
        drop(live);
        thread::scope(|scope| {
            let whole = latch.queue(scope, || early.alloc(8 * MIB));
            let part = latch.queue(scope, || late.alloc(4 * MIB));
            latch.open();
            let (whole, part) = (whole.join().unwrap(), part.join().unwrap());
            assert_eq!((out_of_memory(part).met, whole.unwrap().len()), (Limit::Budget, 8 * MIB));
        });
    }
    Ok(())
}

#[test]
fn whoever_sees_a_ticket_complete_finds_its_block() -> Result<()> {
    let pool = blocks(&Sim::new(), 4096).quota(1).build()?;
    let (sender, tickets) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| tickets.into_iter().for_each(complete));
        for _ in 0..5000 {
            let (ticket, fence) = moorage::Ticket::new();
            pool.try_acquire()?.expect("the block is back").hold_until(fence.clone());
            sender.send(ticket).unwrap();
            while !fence.poll()? {
                thread::yield_now();
            }
        }
        drop(sender);
        Ok(())
    })
}

#[test]
fn a_task_that_was_served_but_not_polled_keeps_no_cache_shut() -> Result<()> {
    let (pool, task) = (blocks(&Sim::new(), 4096).quota(2).build()?, Task::new());
    let (held, mut served) = ([pool.acquire()?, pool.acquire()?], pool.acquire_async());
    assert!(task.poll(&mut served).is_pending());
    drop(held);
    (0..10).try_for_each(|_| pool.acquire().map(drop))?;
    assert_eq!(pool.stats().cache_hits, 9);
    Ok(())
}
