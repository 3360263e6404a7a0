//! Faults that the simulation found, each in its plainest form.

use std::sync::{Arc, Barrier};
use std::thread;

use moorage::backend::sim::Sim;
use moorage::memory::{Allocation, Source};
use moorage::pool::Growth;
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
