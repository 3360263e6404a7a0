//! Faults that the simulation found, each in its plainest form.

use std::sync::{Arc, Barrier};
use std::thread;

use moorage::backend::sim::{Call, Sim};
use moorage::memory::{Allocation, Source};
use moorage::pool::{Contents, Growth};
use moorage::{ByteSize, Kind, MemoryType, Pool, Result};

use crate::support::*;

const PAGE: usize = 64 * KIB;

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
fn suspending_counts_all_that_went_back_although_a_domain_was_full() -> Result<()> {
    let sim = Sim::builder().page_size(ByteSize(PAGE)).build()?;
    let card = sim.domain_builder().max_keys(2).build()?;
    let builder = on_device(&sim, Growth::Pages).step(ByteSize(PAGE)).thread_cache(ByteSize(0));
    let pool = builder.require(card.domain()).suspendable().build()?;
    pool.warm_up(ByteSize(4 * PAGE))?;
    let mut buffers = (0..4).map(|_| pool.alloc(PAGE)).collect::<Result<Vec<_>>>()?;
    // The idle pages at the end can go. The hole cannot, since its key would become two.
    pool.warm_up(ByteSize(2 * PAGE))?;
    buffers.remove(1);
    let reserved = pool.reserved();
    assert_eq!((pool.suspend(Contents::Discard)?, pool.reserved()), (reserved, 0));
    Ok(())
}

#[test]
fn suspending_reports_idle_memory_that_would_not_go() -> Result<()> {
    let sim = Sim::new();
    let pool = on_device(&sim, Growth::Pages).suspendable().build()?;
    drop(pool.alloc(2 * MIB)?);
    sim.fail_nth_of(Call::Decommit, 0);
    assert_fails(pool.suspend(Contents::Discard), "an injected failure");
    assert_eq!((pool.is_suspended(), pool.reserved()), (true, 2 * MIB));
    Ok(())
}
