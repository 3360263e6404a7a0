//! Pools that share a budget or a device take each other's idle memory, and wait for what is pending.

use std::thread;
use std::time::{Duration, Instant};

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{Budget, Growth, PoolBuilder};
use moorage::{Access, ByteSize, Pool, Result, Ticket};

use crate::caches::{churn, on_threads};
use crate::latch::Latch;
use crate::order::{blocks, ready};
use crate::support::*;

/// Pools that share `size`: through a budget, and through a device that has no more.
fn sharing(size: usize, growth: Growth) -> [(Sim, PoolBuilder); 2] {
    let device = || Sim::builder().address_only();
    let (large, small) = (device().build(), device().capacity(ByteSize(size)).build());
    let (large, small) = (large.unwrap(), small.unwrap());
    let budgeted = on_device(&large, growth).budget(&Budget::new(ByteSize(size)));
    [(large, budgeted), (small.clone(), on_device(&small, growth))]
}

/// Asks for 4 MiB, and completes the ticket while that waits.
fn assert_served_after(ticket: Ticket, pool: &Pool) -> Result<()> {
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.alloc(4 * MIB));
        thread::sleep(5 * BRIEFLY);
        complete(ticket);
        waiter.join().unwrap().map(|it| assert_eq!(it.len(), 4 * MIB))
    })
}

#[test]
fn what_a_rivals_threads_have_cached_comes_before_waiting_for_a_stream() -> Result<()> {
    for (sim, builder) in GROWTHS.into_iter().flat_map(|growth| sharing(8 * MIB, growth)) {
        let (pool, rival, stream) = (builder.clone().build()?, builder.build()?, sim.stream()?);
        drop(filled(&pool, 4 * MIB, 1, &stream));
        let cache = || drop([(); 4].map(|()| rival.alloc(MIB).unwrap()));
        thread::scope(|scope| scope.spawn(cache).join()).unwrap();
        assert_eq!(rival.stats().cached, 4 * MIB);
        let _served = pool.alloc(4 * MIB)?;
        assert_eq!((sim.calls().of(Call::Wait), sim.queued(&stream), rival.reserved()), (0, 1, 0));
    }
    Ok(())
}

#[test]
fn a_block_pool_takes_a_rivals_idle_memory_in_each_form_of_request() -> Result<()> {
    let (sim, budget, task) = (Sim::new(), Budget::new(ByteSize(4 * MIB)), Task::new());
    let pool = blocks(&sim, 2 * MIB).budget(&budget).build()?;
    let (rival, stream) = (on_device(&sim, Growth::Pages).budget(&budget).build()?, sim.stream()?);
    pool.acquire()?.fill(1, &stream)?;
    for form in 0..4 {
        drop(rival.alloc(2 * MIB)?);
        let _block = match form {
            0 => pool.acquire()?,
            1 => pool.try_acquire()?.unwrap(),
            2 => pool.acquire_timeout(PATIENTLY)?,
            _ => ready(task.poll(&mut pool.acquire_async())),
        };
        assert_eq!((sim.calls().of(Call::Wait), rival.reserved()), (0, 0));
    }
    Ok(())
}

#[test]
fn one_attempt_takes_from_a_rival_for_the_budget_and_from_another_for_the_device() -> Result<()> {
    let (size, elsewhere) = (ByteSize(4 * MIB), Sim::new());
    let (sim, budget) = (Sim::builder().capacity(size).build()?, Budget::new(size));
    let rivals =
        [on_device(&elsewhere, Growth::Pages).budget(&budget), on_device(&sim, Growth::Pages)];
    let rivals = rivals.map(|builder| builder.build().unwrap());
    rivals.iter().try_for_each(|rival| rival.warm_up(size))?;
    assert!(blocks(&sim, size.0).budget(&budget).build()?.try_acquire()?.is_some());
    assert_eq!(rivals.map(|rival| rival.reserved()), [0; 2]);
    Ok(())
}

#[test]
fn a_request_waits_for_memory_that_is_pending_in_an_open_or_a_closed_rival() -> Result<()> {
    for (_, builder) in GROWTHS.into_iter().flat_map(|growth| sharing(8 * MIB, growth)) {
        let (pool, open) = (builder.clone().build()?, builder.clone().build()?);
        let (latch, outlived) = (Latch::default(), builder.build()?.alloc(4 * MIB)?);
        latch.hold(outlived);
        latch.hold(open.alloc(4 * MIB)?);
        thread::scope(|scope| {
            let waiter = latch.queue(scope, || pool.alloc(8 * MIB));
            latch.open();
            waiter.join().unwrap().map(|_| assert_eq!(open.reserved(), 0))
        })?;
    }
    Ok(())
}

#[test]
fn a_request_waits_for_each_stream_that_reads_a_rivals_block() -> Result<()> {
    for (sim, builder) in GROWTHS.into_iter().flat_map(|growth| sharing(4 * MIB, growth)) {
        let (pool, rival) = (builder.clone().build()?, builder.build()?);
        let (buffer, streams) = (rival.alloc(4 * MIB)?, [sim.stream()?, sim.stream()?]);
        for stream in &streams {
            let _reading = buffer.read_on(stream)?;
            sim.enqueue(stream, || ())?;
        }
        drop(buffer);
        assert_eq!(pool.alloc(4 * MIB)?.len(), 4 * MIB);
    }
    Ok(())
}

#[test]
fn a_request_waits_for_a_rivals_ticket_and_then_for_the_same_blocks_stream() -> Result<()> {
    for (sim, builder) in sharing(4 * MIB, Growth::Segments) {
        let (pool, rival) = (builder.clone().ticket_patience(PATIENTLY).build()?, builder.build()?);
        let (mut buffer, stream) = (rival.alloc(4 * MIB)?, sim.stream()?);
        let (ticket, fence) = Ticket::new();
        buffer.fill(1, &stream)?;
        buffer.hold_until(fence);
        drop(buffer);
        assert_served_after(ticket, &pool)?;
    }
    Ok(())
}

#[test]
fn a_request_waits_for_a_ticket_in_an_open_or_a_closed_rival() -> Result<()> {
    for is_open in [true, false] {
        for (_, builder) in sharing(4 * MIB, Growth::Segments) {
            let pool = builder.clone().ticket_patience(PATIENTLY).build()?;
            let rival = builder.build()?;
            let (_, ticket) = rival.alloc(4 * MIB)?.lend(Access::LOCAL)?;
            let _rival = is_open.then_some(rival);
            assert_served_after(ticket, &pool)?;
        }
    }
    Ok(())
}

#[test]
fn a_drop_in_an_open_or_a_closed_rival_wakes_a_task_that_waits_for_the_budget() -> Result<()> {
    for is_open in [true, false] {
        let (sim, budget, task) = (Sim::new(), Budget::new(ByteSize(4 * MIB)), Task::new());
        let pool = blocks(&sim, 2 * MIB).budget(&budget).build()?;
        let rival = on_device(&sim, Growth::Pages).budget(&budget).build()?;
        let (_own, small, mut waiting) = (pool.acquire()?, rival.alloc(64)?, pool.acquire_async());
        let _rival = is_open.then_some(rival);
        assert!(task.poll(&mut waiting).is_pending() && !task.was_woken());
        drop(small);
        assert!(task.was_woken());
        assert_eq!(ready(task.poll(&mut waiting)).len(), 2 * MIB);
    }
    Ok(())
}

#[test]
fn rivals_that_keep_their_whole_budget_pending_starve_none_of_their_threads() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(12 * MIB)));
    let pools = GROWTHS.map(|it| on_device(&sim, it).budget(&budget).build().unwrap());
    let fixed = blocks(&sim, 2 * MIB).blocks_per_segment(1).budget(&budget).build()?;
    on_threads(6, |id| {
        let (stream, task) = (sim.stream()?, Task::new());
        for _ in 0..150 {
            let mut buffer = match id {
                0..4 => pools[id % 2].alloc(2 * MIB),
                4 => fixed.acquire_timeout(PATIENTLY),
                _ => task.run(fixed.acquire_async()),
            }?;
            buffer.fill_range(0..64, 1, &stream)?;
            // A task only polls, so someone else must run what it waits for.
            sim.advance(&stream, usize::from(id == 5));
        }
        sim.finish(&stream);
        Ok(())
    })?;
    drop((pools, fixed));
    assert_all_released(&sim);
    Ok(())
}

#[test]
fn busy_rivals_are_never_refused_what_exactly_suffices_for_all() -> Result<()> {
    const THREADS: usize = 6;
    let (page, share) = (2 * MIB, 16 * MIB);
    for (sim, builder) in sharing(THREADS * share, Growth::Pages) {
        let pools = [(); 3].map(|()| builder.clone().patience(Duration::ZERO).build().unwrap());
        on_threads(THREADS, |id| churn(&pools[id % 3], share, page, id))?;
        drop(pools);
        assert_all_released(&sim);
    }
    Ok(())
}

#[test]
fn a_pool_with_room_serves_while_a_rival_waits_for_the_budget() -> Result<()> {
    let (sim, budget, task) = (Sim::new(), Budget::new(ByteSize(4 * MIB)), Task::new());
    let pool = blocks(&sim, 2 * MIB).budget(&budget).build()?;
    let rival = on_device(&sim, Growth::Segments).budget(&budget);
    for (patience, stream) in [(PATIENTLY, None), (Duration::ZERO, Some(sim.stream()?))] {
        let rival = rival.clone().patience(patience).ticket_patience(patience).build()?;
        let (_own, _live) = (pool.acquire()?, rival.alloc(64)?);
        let (_, ticket) = rival.alloc(64)?.lend(Access::LOCAL)?;
        stream.iter().for_each(|stream| drop(filled(&rival, 64, 1, stream)));
        let mut waiting = pool.acquire_async();
        assert!(task.poll(&mut waiting).is_pending());
        let start = Instant::now();
        assert_eq!(rival.alloc(4096)?.len(), 4096);
        assert!(start.elapsed() < PATIENTLY / 2);
        complete(ticket);
        sim.finish_all();
    }
    Ok(())
}

#[test]
fn a_request_too_large_for_the_device_does_not_wait_for_a_rivals_later_work() -> Result<()> {
    let sim = Sim::builder().address_only().capacity(ByteSize(16 * MIB)).build()?;
    let builder = on_device(&sim, Growth::Pages);
    let (pool, rival, stream) = (builder.clone().build()?, builder.build()?, sim.stream()?);
    let _live = rival.alloc(8 * MIB)?;
    drop(filled(&rival, 2 * MIB, 1, &stream));
    let start = Instant::now();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.alloc(12 * MIB));
        // The rival's stream is always one fill behind.
        while !waiter.is_finished() {
            drop(filled(&rival, 2 * MIB, 1, &stream));
            sim.advance(&stream, 1);
        }
        assert_eq!(out_of_memory(waiter.join().unwrap()).requested, 12 * MIB);
    });
    assert!(start.elapsed() < PATIENTLY / 2 && sim.finish_all());
    Ok(())
}

#[test]
fn a_forgotten_request_loses_its_claim_when_its_pool_closes() -> Result<()> {
    let (sim, budget, task) = (Sim::new(), Budget::new(ByteSize(4 * MIB)), Task::new());
    let [first, second] = [(); 2].map(|()| blocks(&sim, 2 * MIB).budget(&budget).build().unwrap());
    let (held, _own) = (first.acquire()?, second.acquire()?);
    let mut forgotten = first.acquire_async();
    assert!(Task::new().poll(&mut forgotten).is_pending());
    std::mem::forget(forgotten);
    let mut waiting = second.acquire_async();
    assert!(task.poll(&mut waiting).is_pending());
    drop((first, held));
    assert!(task.was_woken());
    assert_eq!(ready(task.poll(&mut waiting)).len(), 2 * MIB);
    Ok(())
}
