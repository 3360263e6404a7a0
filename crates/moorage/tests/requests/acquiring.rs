//! Acquiring many blocks at once.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use moorage::backend::host::Host;
use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, BlockPoolBuilder, Budget};
use moorage::{Access, Awaited, Buffer, ByteSize, Error, Kind, Limit, Result};

use crate::capturing::capture;
use crate::support::*;

const BLOCK: usize = 4 * KIB;

fn blocks(sim: &Sim, len: usize) -> BlockPoolBuilder {
    BlockPool::builder(sim.source(Kind::Pinned).unwrap(), len).patience(PATIENTLY)
}

/// A pool that has all of its quota in one segment.
fn store(sim: &Sim, quota: usize) -> Result<BlockPool> {
    let pool = blocks(sim, BLOCK).quota(quota).build()?;
    pool.warm_up(quota).map(|()| pool)
}

#[track_caller]
fn runs_in(batch: &[Buffer]) -> usize {
    assert!(batch.is_sorted_by(|a, b| a.address().offset(a.len()) <= b.address()));
    batch.chunk_by(|a, b| a.address().offset(a.len()) == b.address()).count()
}

#[track_caller]
fn ready<T>(poll: Poll<Result<T>>) -> T {
    match poll {
        Poll::Ready(outcome) => outcome.unwrap(),
        Poll::Pending => panic!("it is still waiting"),
    }
}

/// A request for `count` blocks in each form.
fn every_form(pool: &BlockPool, sim: &Sim, count: usize) -> [Result<usize>; 5] {
    [
        pool.acquire_batch(count).map(|it| it.len()),
        pool.acquire_batch_on(count, &sim.stream().unwrap()).map(|it| it.len()),
        pool.try_acquire_batch(count).map(|it| it.unwrap().len()),
        pool.acquire_batch_timeout(count, Duration::MAX).map(|it| it.len()),
        Task::new().run(pool.acquire_batch_async(count)).map(|it| it.len()),
    ]
}

#[test]
fn every_form_gives_as_many_blocks_as_were_asked_for() -> Result<()> {
    let sim = Sim::new();
    let pool = blocks(&sim, BLOCK).quota(100).build()?;
    for count in [0, 1, 2, 37, 100] {
        assert_eq!(
            every_form(&pool, &sim, count),
            [const { Ok(()) }; 5].map(|it| it.map(|()| count))
        );
    }
    assert_eq!(pool.stats().live, 0);
    drop(pool);
    assert_all_released(&sim);
    Ok(())
}

#[test]
fn a_batch_that_can_never_fit_fails_at_once_and_names_the_cause() -> Result<()> {
    let sim = Sim::builder().capacity(ByteSize(64 * MIB)).build()?;
    let (limited, budget) = (store(&sim, 8)?, Budget::new(ByteSize(4 * MIB)));
    let budgeted = blocks(&sim, BLOCK).budget(&budget).build()?;
    let _held = (limited.acquire()?, budgeted.acquire()?);
    for outcome in every_form(&limited, &sim, 9) {
        assert_fails(outcome, "9 are more than the quota of 8");
    }
    for outcome in every_form(&budgeted, &sim, 1025) {
        let error = out_of_memory(outcome);
        assert_eq!((error.met, error.requested), (Limit::Budget, 1025 * BLOCK));
    }
    let on_device = BlockPool::builder(sim.source(Kind::Device)?, MIB).build()?;
    for outcome in every_form(&on_device, &sim, 65) {
        assert_eq!(out_of_memory(outcome).met, Limit::Driver);
    }
    Ok(())
}

#[test]
fn absurd_counts_are_errors() -> Result<()> {
    for len in [1, BLOCK] {
        let pool = BlockPool::builder(Host::source(Kind::Host)?, len).alignment(1).build()?;
        for count in [usize::MAX, usize::MAX / 2, 1 << 50, 1 << 42] {
            assert!(every_form(&pool, &Sim::new(), count).iter().all(Result::is_err));
        }
        assert_eq!((pool.stats().reserved, pool.acquire_batch(2)?.len()), (0, 2));
    }
    Ok(())
}

#[test]
fn a_fresh_pool_grows_once_and_small_batches_still_double_it() -> Result<()> {
    let sim = Sim::new();
    let pool = blocks(&sim, 64 * KIB).build()?;
    assert_eq!((runs_in(&pool.acquire_batch(1024)?), sim.calls().of(Call::Allocate)), (1, 1));
    let held = (0..1024).map(|_| pool.acquire_batch(2)).collect::<Result<Vec<_>>>()?;
    assert_disjoint(held.iter().flatten());
    assert_eq!(sim.calls().of(Call::Allocate), 2);
    Ok(())
}

#[test]
fn blocks_that_were_dropped_in_any_order_on_any_thread_are_one_run_again() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (store(&sim, 1100)?, sim.stream()?);
    for (seed, is_written) in [(1, false), (2, true), (3, false)] {
        let mut batch = pool.acquire_batch(1024)?;
        assert_eq!(runs_in(&batch), 1);
        batch.iter_mut().filter(|_| is_written).try_for_each(|it| it.fill(1, &stream))?;
        fastrand::Rng::with_seed(seed).shuffle(&mut batch);
        let half = batch.split_off(512);
        thread::spawn(|| drop(half)).join().unwrap();
        drop(batch);
        sim.finish_all();
    }
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_batch_takes_the_hole_that_fits_or_else_the_largest() -> Result<()> {
    let pool = store(&Sim::new(), 64)?;
    let mut held: Vec<_> = pool.acquire_batch(64)?.into_iter().map(Some).collect();
    for hole in [0..1, 2..3, 4..12, 13..14, 20..24, 30..46] {
        held[hole].fill_with(|| None);
    }
    assert_eq!(
        [8, 16, 17, 24, 28, 31].map(|it| runs_in(&pool.acquire_batch(it).unwrap())),
        [1, 1, 2, 2, 3, 6]
    );
    Ok(())
}

#[test]
fn a_batch_spans_segments_and_a_failure_to_grow_adds_none() -> Result<()> {
    let sim = Sim::builder().capacity(ByteSize(16 * MIB)).build()?;
    let pool = BlockPool::builder(sim.source(Kind::Device)?, MIB).blocks_per_segment(4).build()?;
    let held = pool.acquire_batch(10)?;
    assert_disjoint(&held);
    assert_eq!(out_of_memory(pool.acquire_batch(10)).met, Limit::Driver);
    assert_eq!((pool.stats().live, pool.stats().reserved), (10 * MIB, 10 * MIB));
    Ok(())
}

#[test]
fn a_refused_batch_takes_nothing() -> Result<()> {
    let pool = store(&Sim::new(), 8)?;
    let _held = pool.acquire_batch(3)?;
    assert!(pool.try_acquire_batch(6)?.is_none());
    let error = out_of_memory(pool.acquire_batch(6));
    assert_eq!((error.met, error.live, error.quarantine), (Limit::Quota(8), 3 * BLOCK, None));
    let late = pool.acquire_batch_timeout(6, BRIEFLY);
    assert!(matches!(late, Err(Error::Timeout { after: BRIEFLY, .. })));
    assert_eq!(pool.try_acquire_batch(5)?.map(|it| it.len()), Some(5));
    Ok(())
}

#[test]
fn a_batch_waits_for_streams_and_tickets_but_inherits_its_own_streams_work() -> Result<()> {
    let sim = Sim::new();
    let pool = blocks(&sim, BLOCK).quota(600).patience(BRIEFLY).build()?;
    let (stream, other) = (sim.stream()?, sim.stream()?);
    let stall = sim.stall(&stream);
    for mut block in pool.acquire_batch(600)? {
        block.fill(1, &stream)?;
        drop(block.use_on(&stream)?.finish()?);
    }
    assert!(pool.try_acquire_batch(2)?.is_none());
    assert_eq!(out_of_memory(pool.acquire_batch_on(2, &other)).awaited, Some(Awaited::Streams));
    let inherited = pool.acquire_batch_on(600, &stream)?;
    assert_eq!(runs_in(&inherited), 1);
    assert!(inherited.iter().all(|block| block.try_as_slice().is_err()));
    drop((inherited, stall));
    let mut idle = pool.acquire_batch_timeout(600, PATIENTLY)?;
    assert!(idle.iter().all(|block| block.try_as_slice() == Ok(&[1; BLOCK])));

    let (_, ticket) = idle.remove(7).lend(Access::LOCAL)?;
    drop(idle);
    assert_eq!(out_of_memory(pool.acquire_batch(600)).awaited, Some(Awaited::Tickets));
    complete(ticket);
    assert_eq!(runs_in(&pool.acquire_batch(600)?), 1);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn batches_and_single_blocks_are_served_in_order_of_arrival() -> Result<()> {
    let (pool, task) = (store(&Sim::new(), 8)?, Task::new());
    let mut held = pool.acquire_batch(8)?;
    let (mut large, mut single) = (pool.acquire_batch_async(6), pool.acquire_async());
    let mut small = pool.acquire_batch_async(2);
    while held.len() > 2 {
        assert!(task.poll(&mut large).is_pending() && task.poll(&mut single).is_pending());
        assert!(task.poll(&mut small).is_pending() && pool.try_acquire()?.is_none());
        held.pop();
    }
    assert!(task.poll(&mut small).is_pending());
    let large = ready(task.poll(&mut large));
    held.clear();
    assert!(task.poll(&mut small).is_pending());
    let _single = ready(task.poll(&mut single));
    drop(large);
    assert_eq!(ready(task.poll(&mut small)).len(), 2);
    Ok(())
}

#[test]
fn a_cancelled_batch_loses_nothing_and_wakes_the_next() -> Result<()> {
    for was_served in [false, true] {
        let (pool, first, next) = (store(&Sim::new(), 8)?, Task::new(), Task::new());
        let mut held = Some(pool.acquire_batch(4)?);
        let (mut cancelled, mut waiting) =
            (pool.acquire_batch_async(8), pool.acquire_batch_async(4));
        assert!(first.poll(&mut cancelled).is_pending());
        drop(held.take_if(|_| was_served));
        assert!(next.poll(&mut waiting).is_pending() && !next.was_woken());
        drop(cancelled);
        assert!(next.was_woken());
        drop((ready(next.poll(&mut waiting)), held));
        assert_eq!(pool.try_acquire_batch(8)?.map(|it| runs_in(&it)), Some(1));
    }
    Ok(())
}

#[test]
fn a_batch_that_times_out_wakes_the_next() -> Result<()> {
    let (pool, task) = (store(&Sim::new(), 8)?, Task::new());
    let _held = pool.acquire_batch(4)?;
    thread::scope(|scope| {
        let late = scope.spawn(|| pool.acquire_batch_timeout(8, 10 * BRIEFLY));
        eventually(|| pool.try_acquire().unwrap().is_none() || late.is_finished());
        assert_eq!(task.run(pool.acquire_batch_async(4))?.len(), 4);
        assert!(matches!(late.join().unwrap(), Err(Error::Timeout { .. })));
        Ok(())
    })
}

#[test]
fn a_waiting_batch_places_each_block_once() -> Result<()> {
    let sim = Sim::new();
    let (pool, task, stream) = (store(&sim, 2048)?, Task::new(), sim.stream()?);
    let mut held = pool.acquire_batch(2048)?;
    fastrand::Rng::with_seed(4).shuffle(&mut held);
    let (mut waiting, stall) = (pool.acquire_batch_async(1024), sim.stall(&stream));
    for (index, mut block) in held.into_iter().enumerate() {
        assert!(task.poll(&mut waiting).is_pending());
        // From here on it is always one block short.
        if index >= 1023 {
            block.fill(1, &stream)?;
        }
    }
    drop(stall);
    sim.finish_all();
    assert_eq!(runs_in(&task.run(waiting)?), 1);
    assert_eq!(pool.stats().allocations, 2048 + 1024);
    Ok(())
}

#[test]
fn random_batches_get_every_idle_block_and_none_that_a_stream_will_write() -> Result<()> {
    const QUOTA: usize = 200;
    for seed in 0..10 {
        let (sim, mut random) = (Sim::new(), fastrand::Rng::with_seed(seed));
        let pool = blocks(&sim, 64).quota(QUOTA).blocks_per_segment(64).patience(Duration::ZERO);
        let (pool, streams) = (pool.build()?, [sim.stream()?, sim.stream()?]);
        let mut held: Vec<(Buffer, u8)> = Vec::new();
        for byte in 0..200 {
            let (count, stream) = (random.usize(1..80), &streams[random.usize(..2)]);
            let is_idle = random.u8(..8) == 0 && sim.finish_all();
            let is_on_stream = random.bool();
            let batch = match is_on_stream {
                true => pool.acquire_batch_on(count, stream).ok(),
                false => pool.try_acquire_batch(count)?,
            };
            assert!(!is_idle || batch.is_some() == (held.len() + count <= QUOTA), "seed {seed}");
            for mut block in batch.into_iter().flatten() {
                match is_on_stream {
                    true => block.fill(byte, stream)?,
                    false => block.try_as_mut_slice()?.fill(byte),
                }
                held.push((block, byte));
            }
            sim.advance(&streams[random.usize(..2)], random.usize(..100));
            random.shuffle(&mut held);
            for (mut block, byte) in held.split_off(random.usize(held.len() / 2..=held.len())) {
                assert!(block.try_as_slice().ok().is_none_or(|it| it == [byte; 64]), "seed {seed}");
                block.fill(u8::MAX, &streams[random.usize(..2)])?;
            }
        }
        assert!(held.iter().all(|(block, byte)| block.as_slice() == Ok(&[*byte; 64])));
        drop(held);
        sim.finish_all();
        assert_eq!(pool.try_acquire_batch(QUOTA)?.map(|it| it.len()), Some(QUOTA));
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn threads_and_tasks_that_each_want_most_of_the_quota_all_finish() -> Result<()> {
    let pool = blocks(&Sim::new(), 64).quota(64).build()?;
    let work = |id: u8| {
        for round in 0..100 {
            let count = [1, 3, 40, 64][(round + usize::from(id)) % 4];
            let mut batch = match id % 2 {
                0 => Task::new().run(pool.acquire_batch_async(count)),
                _ => pool.acquire_batch_timeout(count, PATIENTLY),
            }?;
            batch.iter_mut().try_for_each(|it| it.as_mut_slice().map(|it| it.fill(id)))?;
            thread::yield_now();
            assert!(batch.len() == count && batch.iter().all(|it| it.as_slice() == Ok(&[id; 64])));
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers = [1, 2, 3, 4, 5].map(|id| scope.spawn(move || work(id)));
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}

#[test]
fn pools_that_each_want_most_of_one_budget_all_finish() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(16 * MIB)));
    let pools = [(); 2].map(|()| blocks(&sim, 2 * MIB).budget(&budget).build().unwrap());
    let work = |id: usize| {
        (0..50).try_for_each(|round| {
            let batch = pools[id % 2].acquire_batch_timeout([2, 5, 8][(id + round) % 3], PATIENTLY);
            thread::yield_now();
            batch.map(drop)
        })
    };
    thread::scope(|scope| {
        let workers = [0, 1, 2, 3].map(|id| scope.spawn(move || work(id)));
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}

#[test]
fn a_batch_of_the_whole_budget_replaces_segments_that_waste_some() -> Result<()> {
    let source = Sim::new().source(Kind::Device)?;
    let len = MIB + source.granularity() / 2;
    let budget = Budget::new(ByteSize(4 * len));
    let pool = BlockPool::builder(source, len).budget(&budget).build()?;
    drop((pool.acquire()?, pool.acquire()?));
    assert!(budget.used() > 2 * len);
    assert_eq!(runs_in(&pool.acquire_batch(4)?), 1);
    Ok(())
}

#[test]
fn each_block_is_prepared_once_and_a_failure_gives_all_back() -> Result<()> {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&calls);
    let prepare = move |block: &mut Buffer| match counted.fetch_add(1, SeqCst) {
        5 => Err(Error::Unsupported("not now".into())),
        _ => block.as_mut_slice().map(|it| it.fill(9)),
    };
    let sim = Sim::new();
    let pool = blocks(&sim, 64).quota(8).initialiser(prepare).build()?;
    assert_fails(pool.acquire_batch(8), "not now");
    assert_eq!(pool.stats().live, 0);
    assert!(pool.acquire_batch(8)?.iter().all(|block| block.as_slice() == Ok(&[9; 64])));
    assert!(every_form(&pool, &sim, 8).iter().all(Result::is_ok));
    assert_eq!(calls.load(SeqCst), 9);
    Ok(())
}

#[test]
fn a_capture_reuses_the_batches_that_it_has_dropped() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (store(&sim, 4)?, sim.stream()?);
    let step =
        || pool.acquire_batch_on(4, &stream)?.iter_mut().try_for_each(|it| it.fill(1, &stream));
    let graph = capture(&sim, &stream, || step().and_then(|()| step()))?;
    assert!(pool.try_acquire()?.is_none());
    drop(graph);
    assert_eq!(runs_in(&pool.acquire_batch(4)?), 1);
    Ok(())
}

#[test]
fn the_future_moves_to_another_thread_while_it_waits() -> Result<()> {
    let pool = store(&Sim::new(), 4)?;
    let held = pool.acquire()?;
    let mut spawned = Box::pin(async move { pool.acquire_batch_async(4).await });
    assert!(Task::new().poll(&mut spawned).is_pending());
    let worker = thread::spawn(|| Task::new().run(spawned));
    drop(held);
    assert_eq!(worker.join().unwrap()?.len(), 4);
    Ok(())
}

#[test]
fn blocks_for_a_task_that_leaves_while_it_is_served_go_to_the_next_in_line() -> Result<()> {
    thread_local!(static WAITING: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) });
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(6 * MIB)));
    // The task leaves as the rival gives way to it.
    let card = sim.domain_builder().on_deregister(|_| drop(WAITING.take())).build()?;
    let builder = || blocks(&sim, 2 * MIB).blocks_per_segment(1).budget(&budget);
    let pool: &BlockPool = Box::leak(Box::new(builder().quota(3).build()?));
    let rival = builder().require(card.domain()).build()?;
    let (_own, theirs) = (pool.acquire()?, rival.acquire_batch(2)?);
    let mut batch = pool.acquire_batch_async(2);
    assert!(Task::new().poll(&mut batch).is_pending());
    WAITING.set(Some(Box::new(batch)));
    drop(theirs);
    assert_eq!(pool.acquire()?.len(), 2 * MIB);
    assert!(WAITING.take().is_none());
    Ok(())
}
