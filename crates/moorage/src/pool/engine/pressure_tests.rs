//! Growth and pressure in states that only a test from the inside can ensure, such as a pool that has spread.

use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use super::Aftermath;
use crate::backend::sim::{Call, Sim};
use crate::pool::engine::waiting::Waiter;
use crate::pool::engine::{Engine, Wait, Want};
use crate::pool::growth::{Backing, Sizing};
use crate::pool::heap::Effort;
use crate::pool::{BlockPool, Budget, Buffer, Pool, PoolBuilder};
use crate::{Access, ByteSize, Kind};

const MIB: usize = 1 << 20;
const THREADS: usize = 4;
const BLOCK: usize = 64 << 10;
const BLOCKS: usize = 256;

/// A pool with room for exactly [`BLOCKS`], at whose lock two threads have met often enough.
fn spread_pool(sim: &Sim) -> (Pool, Arc<Engine>) {
    let builder = Pool::builder(sim.source(Kind::Device).unwrap()).limit(ByteSize(BLOCKS * BLOCK));
    let segments = builder.segments(Sizing::Adaptive);
    spread(builder, segments)
}

fn spread(builder: PoolBuilder, backing: Backing) -> (Pool, Arc<Engine>) {
    let (engine, open) = builder.open(backing, false).unwrap();
    while !engine.arenas.is_spread() {
        keep_a_thread_waiting(&engine, Duration::from_millis(1));
    }
    (Pool::new((Arc::clone(&engine), open)), engine)
}

fn keep_a_thread_waiting(engine: &Engine, time: Duration) {
    let start = Barrier::new(2);
    thread::scope(|scope| {
        let _held = engine.arenas.base().lock().unwrap();
        scope.spawn(|| drop((start.wait(), engine.arenas.lock_own())));
        start.wait();
        thread::sleep(time);
    });
}

#[test]
fn a_few_long_waits_spread_a_pool_and_one_does_not() {
    let builder = Pool::builder(Sim::new().source(Kind::Device).unwrap());
    let segments = builder.segments(Sizing::Adaptive);
    let (engine, _open) = builder.open(segments, false).unwrap();
    let spreads = |_: &u32| {
        keep_a_thread_waiting(&engine, Duration::from_millis(20));
        engine.arenas.is_spread()
    };
    // It takes 64 short waits.
    let waits = (1..64).find(spreads);
    assert!(waits.is_some_and(|waits| waits > 1), "{waits:?}");
}

/// Each thread gets a few blocks from an arena of its own, and lets go of them through `end`. Then
/// one request must get the whole pool.
fn all_comes_back(sim: &Sim, end: impl Fn(Buffer) + Sync) {
    let ((pool, engine), together) = (spread_pool(sim), Barrier::new(THREADS));
    let work = || {
        let blocks: Vec<_> = (0..8).map(|_| pool.alloc(BLOCK)).collect();
        together.wait();
        blocks.into_iter().map(Result::unwrap).for_each(&end);
    };
    thread::scope(|scope| (0..THREADS).for_each(|_| drop(scope.spawn(work))));
    assert!(engine.arenas.borrowers().any(|arena| arena.lock().unwrap().heap.borrowed() > 0));
    assert_eq!(pool.alloc(BLOCKS * BLOCK).unwrap().len(), BLOCKS * BLOCK);
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn what_other_arenas_have_borrowed_or_cached_serves_one_request() {
    all_comes_back(&Sim::new(), drop);
}

#[test]
fn what_other_arenas_keep_for_streams_serves_one_request() {
    let sim = Sim::new();
    all_comes_back(&sim, |mut block| block.fill(1, &sim.stream().unwrap()).unwrap());
}

#[test]
fn what_other_arenas_kept_for_tickets_serves_one_request() {
    all_comes_back(&Sim::new(), |block| {
        let (loan, ticket) = block.lend(Access::LOCAL).unwrap();
        drop(loan);
        // SAFETY: there was no transfer.
        unsafe { ticket.complete() };
    });
}

#[test]
fn threads_in_arenas_of_their_own_can_fill_the_limit_unevenly() {
    for _ in 0..20 {
        let (pool, _) = spread_pool(&Sim::new());
        let fill = |count| (0..count).map(|_| pool.alloc(BLOCK).unwrap()).collect::<Vec<_>>();
        let _held = thread::scope(|scope| {
            [1, 3, 60, BLOCKS - 64]
                .map(|it| scope.spawn(move || fill(it)))
                .map(|it| it.join().unwrap())
        });
        assert_eq!(pool.stats().live, BLOCKS * BLOCK);
    }
}

#[test]
fn threads_that_run_side_by_side_leave_each_other_their_caches() {
    let ((pool, _), (ask, asked), (answer, answered)) =
        (spread_pool(&Sim::new()), mpsc::channel(), mpsc::channel());
    let reuse = |len| (0..20).for_each(|_| drop(pool.alloc(len).unwrap()));
    thread::scope(|scope| {
        scope.spawn(|| {
            for () in asked {
                reuse(4096);
                answer.send(()).unwrap();
            }
        });
        let (ask, mut held) = (ask, Vec::new());
        for round in 0..BLOCKS / 4 {
            reuse(BLOCK);
            ask.send(()).map(|()| answered.recv()).unwrap().unwrap();
            // The first rounds put both caches to use.
            if round >= 2 {
                held.extend([(); 2].map(|()| pool.alloc(BLOCK).unwrap()));
                assert_eq!(pool.stats().cached, 4096, "in round {round}");
            }
        }
    });
}

#[test]
fn a_threads_arena_grows_by_no_more_than_the_largest_registration() {
    let sim = Sim::new();
    let card = sim.domain_builder().max_registration(ByteSize(2 * MIB)).build().unwrap();
    let builder = Pool::builder(sim.source(Kind::Device).unwrap()).require(card.domain());
    let (pool, _) = spread(builder.clone(), builder.segments(Sizing::Adaptive));
    assert!(pool.alloc(4 * MIB).is_err());
    assert_eq!((pool.reserved(), sim.calls().of(Call::Register)), (0, 0));
    let _small = pool.alloc(BLOCK).unwrap();
    assert_eq!(pool.reserved(), 2 * MIB);
}

#[test]
fn a_threads_arena_gets_large_pages_only_for_large_buffers() {
    let sim = Sim::builder().address_only().large_page_size(ByteSize::mib(32)).build().unwrap();
    let builder = Pool::builder(sim.source(Kind::Device).unwrap());
    let by_pages = || spread(builder.clone(), builder.pages().unwrap()).0;
    let pool = by_pages();
    let mut small: Vec<_> = (0..256).map(|_| pool.alloc(2 * MIB).unwrap()).collect();
    let _survivor = small.pop();
    drop(small);
    pool.trim().unwrap();
    assert_eq!(pool.reserved(), 2 * MIB);

    let pool = by_pages();
    drop(pool.alloc(32 * MIB).unwrap());
    assert_eq!(pool.trim_to(ByteSize(pool.reserved() - 1)), Ok(32 * MIB));
}

#[test]
fn a_threads_arena_in_a_block_pool_grows_by_one_segment() {
    let builder = BlockPool::builder(Sim::new().source(Kind::Device).unwrap(), BLOCK);
    let pool = builder.blocks_per_segment(2).build().unwrap();
    while !pool.engine.arenas.is_spread() {
        keep_a_thread_waiting(&pool.engine, Duration::from_millis(1));
    }
    let _block = pool.acquire().unwrap();
    assert_eq!(pool.stats().reserved, 2 * BLOCK);
}

#[test]
fn a_quick_gathering_takes_from_a_busy_arena_only_if_that_is_mostly_empty() {
    let builder = Pool::builder(Sim::new().source(Kind::Device).unwrap());
    let (pool, engine) = spread(builder.clone(), builder.pages().unwrap());
    let borrowed = || engine.arenas.lock_own().unwrap().heap.borrowed();
    let mut held = vec![pool.alloc(BLOCK).unwrap()];
    let run = borrowed();
    held.extend((1..run / BLOCK - 1).map(|_| pool.alloc(BLOCK).unwrap()));
    engine.gather(Effort::Quick).unwrap();
    assert_eq!(borrowed(), run);

    // Its drop leaves another run empty.
    drop(pool.alloc(3 * run).unwrap());
    engine.gather(Effort::Quick).unwrap();
    assert_eq!(borrowed(), held.len() * BLOCK);
}

#[test]
fn a_graph_keeps_only_its_own_bytes_of_a_run_that_an_arena_has_borrowed() {
    let sim = Sim::new();
    let builder = Pool::builder(sim.source(Kind::Device).unwrap());
    let (pool, engine) = spread(builder.clone(), builder.pages().unwrap());
    let stream = sim.foreign_stream().unwrap();
    sim.begin_capture(&stream).unwrap();
    let temporaries = [(); 2].map(|()| {
        let mut temporary = pool.alloc_on(BLOCK, &stream).unwrap();
        temporary.fill(1, &stream).unwrap();
        let address = temporary.address();
        drop(temporary);
        // The next request borrows these bytes again, with the graph's mark.
        engine.gather(Effort::Quick).unwrap();
        address
    });
    let graph = sim.end_capture(&stream).unwrap();
    assert_eq!(temporaries[0], temporaries[1]);
    pool.trim().unwrap();
    assert_eq!(pool.reserved(), 2 * MIB);
    drop(graph);
    assert_eq!((pool.trim(), pool.reserved()), (Ok(2 * MIB), 0));
}

#[test]
fn memory_that_comes_free_between_two_pools_turns_is_the_earlier_ones() {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(8 * MIB)));
    let builder = Pool::builder(sim.source(Kind::Device).unwrap()).budget(&budget);
    let open = || builder.clone().open(builder.pages().unwrap(), false).unwrap();
    let ((early, _open), (late, open), stream) = (open(), open(), sim.stream().unwrap());
    let pool = Pool::new((Arc::clone(&late), open));
    pool.alloc(4 * MIB).unwrap().fill(1, &stream).unwrap();
    let _whole = Waiter::join(&early, &Want::reserve(8 * MIB, 256), Wait::AsTask);
    let _part = Waiter::join(&late, &Want::reserve(4 * MIB, 256), Wait::AsTask);

    let mut aftermath = Aftermath::default();
    let ahead = early.serve_head(None, &mut aftermath).unwrap();
    assert!(ahead.outlook.has_streams());
    stream.synchronize().unwrap();
    // It is neither served nor put to sleep, so the other looks again.
    assert!(late.serve_head(Some(&ahead), &mut aftermath).is_none());
    assert!(late.waiters.head().is_some());
}
