//! Limits of pools and budgets that change while they are in use.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;

use moorage::backend::sim::{Call, Sim};
use moorage::memory::{Allocation, Source};
use moorage::pool::{BlockPool, Budget, Growth};
use moorage::{ByteSize, Kind, Limit, MemoryType, Pool, Result};

use crate::registered::PAGE;
use crate::support::*;

fn mebibytes(count: usize) -> ByteSize {
    ByteSize(count * MIB)
}

#[test]
fn lowering_gives_back_what_is_idle_above_the_limit_at_once() -> Result<()> {
    for growth in GROWTHS {
        let pool = on_device(&Sim::new(), growth).build()?;
        drop([(); 5].map(|()| pool.alloc(4 * MIB).unwrap()));
        assert_eq!((pool.limit(), pool.set_limit(mebibytes(20))?), (None, 0));
        assert!(pool.set_limit(mebibytes(12))? <= 8 * MIB && pool.reserved() == 12 * MIB);
        let refusal = out_of_memory(pool.alloc(14 * MIB));
        assert_eq!((refusal.met, refusal.limit), (Limit::Pool, pool.limit()));

        pool.set_limit(ByteSize(usize::MAX))?;
        assert_eq!((pool.limit(), pool.alloc(GIB)?.len()), (None, GIB));
    }
    Ok(())
}

#[test]
fn the_rest_goes_at_a_later_call_and_never_in_a_drop() -> Result<()> {
    let calls: [fn(&Pool); 3] = [
        |pool| drop(pool.alloc(KIB)),
        |pool| drop(pool.trim_to(ByteSize(usize::MAX))),
        |_| _ = moorage::collect(),
    ];
    for (growth, later_call) in GROWTHS.into_iter().flat_map(|it| calls.map(|call| (it, call))) {
        let sim = Sim::new();
        // Another test's `collect` may give the memory back at any time, but on its own thread.
        let (here, released_here) = (thread::current().id(), Arc::new(AtomicUsize::new(0)));
        let count = Arc::clone(&released_here);
        let note = move |_| _ = count.fetch_add((thread::current().id() == here).into(), SeqCst);
        let card = sim.domain_builder().on_deregister(note).build()?;
        let pool = on_device(&sim, growth).require(card.domain()).build()?;
        let stream = sim.stream()?;
        let [live, rest @ ..] = [(); 4].map(|()| filled(&pool, 4 * MIB, 1, &stream));
        let small = [(); 4].map(|()| pool.alloc(MIB).unwrap());
        sim.finish_all();
        assert_eq!((pool.set_limit(mebibytes(8))?, pool.reserved()), (0, 20 * MIB));
        released_here.store(0, SeqCst);
        drop((rest, small));
        assert_eq!(released_here.load(SeqCst), 0);
        later_call(&pool);
        assert!(pool.reserved() <= 8 * MIB && holds(&sim, &live, 1), "{growth:?}");
    }
    Ok(())
}

#[test]
fn what_is_dropped_above_the_limit_gets_no_new_owner() -> Result<()> {
    for (growth, len) in GROWTHS.into_iter().flat_map(|it| [(it, MIB), (it, 4 * MIB)]) {
        let pool = on_device(&Sim::new(), growth).build()?;
        let live = pool.alloc(8 * MIB)?;
        let others = [(); 2].map(|()| pool.alloc(len).unwrap());
        pool.set_limit(mebibytes(4))?;
        drop(others);
        assert_eq!(out_of_memory(pool.alloc(len)).reserved, 8 * MIB);

        // Once it is within its limit, it is as quick as before.
        drop(live);
        (0..10).for_each(|_| drop(pool.alloc(KIB).unwrap()));
        assert_eq!(pool.stats().cache_hits, 9);
    }
    Ok(())
}

#[test]
fn pending_memory_goes_once_its_stream_has_finished() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
    drop(filled(&pool, 16 * MIB, 1, &stream));
    assert_eq!(pool.set_limit(mebibytes(4))?, 0);
    let _buffer = pool.alloc(2 * MIB)?;
    assert!(pool.reserved() <= 4 * MIB, "{pool:?}");
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_lowered_budget_takes_idle_memory_from_all_its_pools() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(mebibytes(64)));
    let pools = GROWTHS.map(|growth| on_device(&sim, growth).budget(&budget).build().unwrap());
    let blocks = BlockPool::builder(sim.source(Kind::Device)?, 8 * MIB).budget(&budget).build()?;
    let live = pools.each_ref().map(|pool| [(); 2].map(|()| pool.alloc(8 * MIB).unwrap()));
    let live = live.map(|[kept, _]| kept);
    drop(blocks.acquire()?);
    budget.set_limit(mebibytes(10))?;
    assert_eq!((budget.limit(), budget.used()), (10 * MIB, 16 * MIB));
    assert_eq!(out_of_memory(pools[0].alloc(KIB)).met, Limit::Budget);

    // A request of one pool gives back what was dropped in the others.
    drop(live);
    assert!(blocks.acquire().is_ok() && budget.used() <= 10 * MIB);
    Ok(())
}

#[test]
fn raising_a_limit_serves_a_request_that_waits() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(mebibytes(8)));
    let blocks = BlockPool::builder(sim.source(Kind::Device)?, 8 * MIB).budget(&budget).build()?;
    let (_held, task, mut waiting) = (blocks.acquire()?, Task::new(), blocks.acquire_async());
    assert!(task.poll(&mut waiting).is_pending());
    task.was_woken();
    budget.set_limit(mebibytes(16))?;
    assert!(task.was_woken() && task.run(waiting).is_ok());
    Ok(())
}

#[test]
fn a_pool_that_was_built_small_can_be_raised_far() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    let pool = on_device(&sim, Growth::Pages).limit(mebibytes(8)).build()?;
    let _first = pool.alloc(MIB)?;
    pool.set_limit(ByteSize(100 * GIB))?;
    let _all = Vec::from_iter((0..1000).map(|_| pool.alloc(100 * MIB).unwrap()));
    assert!(sim.calls().of(Call::Reserve) < 8);
    Ok(())
}

#[test]
fn a_budget_takes_idle_memory_from_closed_pools_too() -> Result<()> {
    let budget = Budget::new(ByteSize(64 * MIB));
    let buffer = on_host(Growth::Pages).budget(&budget).build()?.alloc(32 * MIB)?;
    drop(buffer);
    budget.set_limit(ByteSize(MIB))?;
    assert_eq!(budget.used(), 0);
    Ok(())
}

#[test]
fn a_request_is_refused_if_a_full_domain_keeps_an_idle_large_page() -> Result<()> {
    let sim =
        Sim::builder().page_size(ByteSize(PAGE)).large_page_size(ByteSize(4 * PAGE)).build()?;
    let card = sim.domain_builder().max_keys(1).build()?;
    let pool =
        on_device(&sim, Growth::Pages).step(ByteSize(PAGE)).require(card.domain()).build()?;
    drop(pool.alloc(8 * PAGE)?);
    pool.trim_to(ByteSize(8 * PAGE))?;
    let _first = pool.alloc(PAGE)?;
    pool.set_limit(ByteSize(8 * PAGE))?;
    out_of_memory(pool.alloc(8 * PAGE));
    assert_clean(&sim);
    Ok(())
}

/// Meets another thread in each allocation, and then takes its time.
#[derive(Debug)]
struct Slow(Arc<dyn Source>, Barrier);

// SAFETY: the memory and the answers are the inner source's.
unsafe impl Source for Slow {
    fn memory_type(&self) -> MemoryType {
        self.0.memory_type()
    }

    fn granularity(&self) -> usize {
        self.0.granularity()
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        self.1.wait();
        thread::sleep(5 * BRIEFLY);
        self.0.allocate(size, alignment)
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.release(allocation) }
    }
}

#[test]
fn a_limit_that_is_lowered_during_growth_is_heeded() -> Result<()> {
    let source = Arc::new(Slow(Sim::new().source(Kind::Device)?, Barrier::new(2)));
    let pool = Pool::builder(source.clone()).build()?;
    thread::scope(|scope| {
        let request = scope.spawn(|| pool.alloc(MIB));
        source.1.wait();
        pool.set_limit(ByteSize(0)).and(request.join().unwrap()).map(drop)
    })?;
    out_of_memory(pool.alloc(MIB));
    assert_eq!(pool.reserved(), 0);
    Ok(())
}

#[test]
fn a_request_that_lacks_keys_and_room_by_turns_is_refused_at_once() -> Result<()> {
    let sim = Sim::builder().page_size(ByteSize(PAGE)).build()?;
    let card = sim.domain_builder().max_keys(3).build()?;
    let pool = Pool::builder(sim.source(Kind::Device)?).suspendable().require(card.domain());
    let pool = pool.step(ByteSize(PAGE)).thread_cache(ByteSize(0));
    let pool = pool.limit(ByteSize(8 * PAGE)).build()?;
    let alloc = |half_pages: usize| pool.alloc(half_pages * PAGE / 2);
    let (_low, middle, _high) = (alloc(5)?, alloc(3)?, alloc(5)?);
    drop(middle);
    let before = sim.calls().total();
    let outcomes = [6, 3, 3].map(alloc);
    assert!(matches!(outcomes[2], Err(moorage::Error::OutOfMemory(_))), "{outcomes:?}");
    let calls = sim.calls().total() - before;
    assert!(calls < 300, "it made {calls} calls");
    Ok(())
}
