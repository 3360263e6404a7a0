//! Backends, kernels and wakers that panic, or that call back into the pool.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use moorage::backend::sim::Sim;
use moorage::memory::{Allocation, Source};
use moorage::pool::{BlockPool, Budget, Growth};
use moorage::{Buffer, ByteSize, Error, ErrorKind, Kind, MemoryType, Pool, Result};

use crate::support::*;

pub(crate) fn panics<T>(work: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(work)).is_err()
}

/// Panics once it has made this many allocations.
#[derive(Debug)]
struct PanicsOnce(Arc<dyn Source>, AtomicIsize);

// SAFETY: the memory and the answers are the inner source's.
unsafe impl Source for PanicsOnce {
    fn memory_type(&self) -> MemoryType {
        self.0.memory_type()
    }

    fn granularity(&self) -> usize {
        self.0.granularity()
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        assert!(self.1.fetch_sub(1, SeqCst) != 0, "an allocation");
        self.0.allocate(size, alignment)
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.release(allocation) }
    }
}

#[test]
fn a_source_that_panics_costs_neither_the_pool_nor_its_budget() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(2 * MIB)));
    let source = Arc::new(PanicsOnce(sim.source(Kind::Device)?, 0.into()));
    let pool = Pool::builder(source).budget(&budget).build()?;
    assert!(panics(|| pool.alloc(2 * MIB)));
    assert_eq!((budget.used(), pool.alloc(2 * MIB)?.len()), (0, 2 * MIB));
    Ok(())
}

#[test]
fn a_warm_up_whose_source_panics_keeps_the_segments_that_it_had_by_then() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(8 * MIB)));
    let card = sim.domain_builder().max_registration(ByteSize(2 * MIB)).build()?;
    let source = Arc::new(PanicsOnce(sim.source(Kind::Device)?, 2.into()));
    let pool = Pool::builder(source).require(card.domain()).budget(&budget).build()?;
    pool.warm_up(ByteSize(2 * MIB))?;
    assert!(panics(|| pool.warm_up(ByteSize(8 * MIB))));
    assert_eq!([pool.reserved(), budget.used(), sim.allocated_bytes()], [4 * MIB; 3]);
    pool.warm_up(ByteSize(8 * MIB))?;
    assert_eq!((pool.trim()?, budget.used()), (8 * MIB, 0));
    Ok(())
}

#[test]
fn a_block_pool_whose_warm_up_panics_still_reaches_its_quota() -> Result<()> {
    let source = Arc::new(PanicsOnce(Sim::new().source(Kind::Device)?, 1.into()));
    let pool = BlockPool::builder(source, MIB).blocks_per_segment(1).quota(3).build()?;
    assert!(panics(|| pool.warm_up(3)));
    assert_disjoint(&[pool.acquire()?, pool.acquire()?, pool.acquire()?]);
    Ok(())
}

#[test]
fn a_deregistration_that_panics_loses_only_its_own_segment() -> Result<()> {
    let (sim, again) = (Sim::new(), AtomicBool::new(false));
    let once = move |_| assert!(again.swap(true, SeqCst), "the first deregistration");
    let card = sim.domain_builder().on_deregister(once).build()?;
    let pool = on_device(&sim, Growth::Segments).require(card.domain()).build()?;
    drop([(); 3].map(|()| pool.alloc(2 * MIB).unwrap()));
    assert!(panics(|| pool.trim()));
    pool.trim()?;
    let stats = pool.stats();
    assert_eq!([sim.allocated_bytes(), stats.reserved, stats.quarantined], [2 * MIB; 3]);
    Ok(())
}

#[test]
fn a_backend_that_calls_back_may_drop_and_reuse_but_not_grow() -> Result<()> {
    let (sim, (seen, outcomes)) = (Sim::new(), std::sync::mpsc::channel());
    let slot = Arc::new(Mutex::new(None::<(Pool, Buffer)>));
    let inside = Arc::clone(&slot);
    let call_back = move |_| {
        let Some((pool, buffer)) = inside.lock().unwrap().take() else { return };
        drop(buffer);
        let tries =
            [pool.alloc(64).map(drop), pool.alloc(8 * MIB).map(drop), pool.trim().map(drop)];
        seen.send(tries).unwrap();
    };
    let card = sim.domain_builder().on_deregister(call_back).build()?;
    let pool = on_device(&sim, Growth::Segments).require(card.domain()).build()?;
    *slot.lock().unwrap() = Some((pool.clone(), pool.alloc(64)?));
    drop(pool.alloc(2 * MIB)?);
    assert_eq!(pool.trim()?, 2 * MIB);
    let tries = outcomes.try_recv().unwrap();
    assert!(matches!(tries, [Ok(()), Err(Error::Busy(_)), Err(Error::Busy(_))]), "{tries:?}");
    assert!(tries[1..].iter().all(|it| it.as_ref().unwrap_err().kind() == ErrorKind::Reentered));
    Ok(())
}

#[test]
fn a_panic_under_a_guard_still_fences_the_work() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.foreign_stream()?);
    let mut buffer = pool.alloc(256)?;
    assert!(panics(|| {
        let _guard = buffer.use_on(&stream).unwrap();
        sim.enqueue(&stream, || ()).unwrap();
        panic!("after a launch");
    }));
    drop(buffer);
    assert_eq!((pool.trim()?, pool.stats().pending), (0, 256));
    assert!(sim.finish_all() && pool.trim()? == 2 * MIB);
    Ok(())
}

#[test]
fn a_kernel_may_drop_a_buffer_while_the_pool_waits_for_it() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (fixed(&sim, Growth::Pages, 4 * MIB), sim.stream()?);
    let mut owned = Some(pool.alloc(2 * MIB)?);
    sim.enqueue(&stream, move || drop(owned.take()))?;
    drop(filled(&pool, 2 * MIB, 1, &stream));
    assert_eq!(pool.alloc(4 * MIB)?.len(), 4 * MIB);
    Ok(())
}

struct Acquires(BlockPool, Mutex<Option<Result<Option<Buffer>>>>);

impl Wake for Acquires {
    fn wake(self: Arc<Self>) {
        *self.1.lock().unwrap() = Some(self.0.try_acquire());
    }
}

#[test]
fn a_waker_may_use_the_pool_from_inside_a_drop() -> Result<()> {
    let pool = crate::blocks::blocks(&Sim::new(), Kind::Device, 64).quota(1).build()?;
    let (held, thief) = (pool.acquire()?, Arc::new(Acquires(pool.clone(), Mutex::default())));
    let (waker, mut acquire) = (Waker::from(Arc::clone(&thief)), pool.acquire_async());
    assert!(Pin::new(&mut acquire).poll(&mut Context::from_waker(&waker)).is_pending());
    let address = held.address();
    drop(held);
    // Its call came back, and left the block to the task that was first in line.
    assert!(matches!(*thief.1.lock().unwrap(), Some(Ok(None))));
    assert_eq!(Task::new().run(acquire)?.address(), address);
    Ok(())
}
