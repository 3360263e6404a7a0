//! When bytes get a new owner, and what that owner then waits for.

use std::thread;

use moorage::backend::host::Host;
use moorage::backend::sim::{Call, Sim};
use moorage::pool::{Growth, Request};
use moorage::{Buffer, Error, Result, Stream, Ticket};

use crate::support::*;

/// One size that thread caches take, and one that goes to the heap.
const SIZES: [usize; 2] = [4 * KIB, 2 * MIB];

/// Drops a buffer under a slow kernel, and says whether the kernel damaged the next owner's data.
fn next_owner_is_damaged(growth: Growth, len: usize, fenced: bool) -> Result<bool> {
    let sim = Sim::new();
    let (pool, slow, fast) = (on_device(&sim, growth).build()?, sim.stream()?, sim.stream()?);
    let mut first = pool.alloc_on(len, &slow)?;
    let (device, address) = (sim.clone(), first.address());
    let guard = fenced.then(|| first.use_on(&slow)).transpose()?;
    // SAFETY: the device checks its own memory, to which no reference exists.
    sim.enqueue(&slow, move || unsafe { device.write(address, &[1; 64]) }.unwrap())?;
    drop(guard);
    drop(first);
    let second = filled(&pool, len, 2, &fast);
    assert!(sim.finish(&fast) && sim.finish(&slow));
    Ok(!holds(&sim, &second, 2))
}

#[test]
fn a_kernel_that_bypasses_the_fence_damages_the_next_owner() -> Result<()> {
    for (growth, len) in GROWTHS.into_iter().flat_map(|it| SIZES.map(|len| (it, len))) {
        assert!(next_owner_is_damaged(growth, len, false)?);
    }
    Ok(())
}

#[test]
fn a_kernel_under_a_guard_never_meets_the_next_owner() -> Result<()> {
    for (growth, len) in MODES.into_iter().flat_map(|it| SIZES.map(|len| (it, len))) {
        assert!(!next_owner_is_damaged(growth, len, true)?);
    }
    Ok(())
}

#[test]
fn the_same_stream_reuses_at_once_with_no_driver_call() -> Result<()> {
    for (growth, len) in GROWTHS.into_iter().flat_map(|it| SIZES.map(|len| (it, len))) {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        let address = filled(&pool, len, 1, &stream).address();
        let before = sim.calls();
        for _ in 0..100 {
            let mut buffer = pool.alloc_on(len, &stream)?;
            assert_eq!(buffer.use_on(&stream)?.span().address, address);
        }
        assert_eq!(sim.calls(), before);
    }
    Ok(())
}

#[test]
fn a_buffer_inherits_the_fence_of_the_bytes_it_reuses() -> Result<()> {
    for len in SIZES {
        let sim = Sim::new();
        let (pool, first, second) = (on_pinned(&sim).build()?, sim.stream()?, sim.stream()?);
        let address = filled(&pool, len, 1, &first).address();
        let mut heir = pool.alloc_on(len, &first)?;
        assert_eq!(heir.address(), address);
        assert!(matches!(heir.try_as_mut_slice(), Err(Error::Busy(_))));
        heir.fill(2, &second)?;
        assert!(sim.finish(&second) && sim.queued(&first) == 0);
        assert_eq!(heir.try_as_slice()?, vec![2; len]);
    }
    Ok(())
}

#[test]
fn an_inherited_fence_survives_an_owner_that_never_uses_the_buffer() -> Result<()> {
    for len in SIZES {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
        let address = filled(&pool, len, 1, &stream).address();
        drop(pool.alloc_on(len, &stream)?);
        assert_ne!(pool.alloc(len)?.address(), address);
    }
    Ok(())
}

#[test]
fn reuse_waits_for_every_stream_that_reads() -> Result<()> {
    let sim = Sim::new();
    let (pool, copies) = (fixed(&sim, Growth::Pages, 2 * MIB), on_pinned(&sim).build()?);
    let (writer, readers) = (sim.stream()?, [sim.stream()?, sim.foreign_stream()?]);
    let shared = filled(&pool, 2 * MIB, 7, &writer);
    let mut targets = [copies.alloc(2 * MIB)?, copies.alloc(2 * MIB)?];
    targets[0].copy_from(&shared, &readers[0])?;
    let stall = sim.stall(&readers[1]);
    targets[1].copy_from(&shared, &readers[1])?;
    drop(shared);

    assert_eq!(out_of_memory(pool.alloc_on(256, &readers[0])).pending, 2 * MIB);
    drop(stall);
    filled(&pool, 2 * MIB, 8, &writer).wait()?;
    for target in &targets {
        assert!(target.as_slice()? == vec![7; 2 * MIB]);
    }
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_reader_delays_a_mutable_slice_but_not_a_shared_one() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let (mut source, mut target) = (pool.alloc(64)?, pool.alloc(64)?);
    source.as_mut_slice()?.fill(1);
    target.copy_from(&source, &stream)?;
    assert_eq!(source.try_as_slice()?, [1; 64]);
    assert!(matches!(source.try_as_mut_slice(), Err(Error::Busy(_))));
    assert!(matches!(target.try_as_slice(), Err(Error::Busy(_))));
    source.as_mut_slice()?.fill(2);
    assert_eq!(target.as_slice()?, [1; 64]);
    Ok(())
}

#[test]
fn the_host_stream_and_another_devices_stream_wait_for_earlier_work() -> Result<()> {
    let (sim, other) = (Sim::new(), Sim::new());
    let (pool, stream) = (on_host(Growth::Pages).build()?, sim.stream()?);
    for later in [Host::stream(), other.stream()?] {
        let mut buffer = filled(&pool, 4, 1, &stream);
        buffer.fill_range(1..3, 2, &later)?;
        assert!(other.finish_all() && sim.finish_all());
        assert_eq!(buffer.as_slice()?, [1, 2, 2, 1]);
    }
    Ok(())
}

#[test]
fn two_threads_default_streams_are_not_taken_for_one() -> Result<()> {
    for len in SIZES {
        let sim = Sim::new();
        let (pool, ours) = (on_device(&sim, Growth::Pages).build()?, sim.per_thread_stream()?);
        let elsewhere = || -> Result<(Buffer, Stream)> {
            let theirs = sim.per_thread_stream()?;
            Ok((filled(&pool, len, 1, &theirs), theirs))
        };
        let (busy, theirs) = thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())?;
        assert_eq!(ours.raw(), theirs.raw());
        let address = busy.address();
        drop(busy);
        assert_ne!(pool.alloc_on(len, &ours)?.address(), address);
        assert_eq!(pool.alloc_on(len, &theirs).unwrap_err(), Error::WrongThread);
        drop(pool);
        assert_all_released(&sim);
    }
    Ok(())
}

#[test]
fn a_recycled_stream_handle_inherits_nothing() -> Result<()> {
    for (make, len) in [Sim::stream, Sim::foreign_stream].into_iter().zip(SIZES) {
        let sim = Sim::new();
        let (pool, old) = (on_device(&sim, Growth::Pages).build()?, make(&sim)?);
        let (address, raw) = (filled(&pool, len, 1, &old).address(), old.raw());
        drop(old);
        let new = make(&sim)?;
        assert_eq!(new.raw(), raw);
        assert_ne!(pool.alloc_on(len, &new)?.address(), address);
        assert!(sim.finish_all());
        pool.trim()?;
        assert_eq!(pool.reserved(), 0);
    }
    Ok(())
}

#[test]
fn only_a_foreign_stream_records_an_event_for_each_plain_guard() -> Result<()> {
    let sim = Sim::new();
    let pool = on_device(&sim, Growth::Pages).build()?;
    for (stream, events) in [(sim.stream()?, 0), (sim.foreign_stream()?, 1)] {
        let mut buffer = pool.alloc(64)?;
        let before = sim.calls().of(Call::Record);
        drop(buffer.use_on(&stream)?);
        assert_eq!(sim.calls().of(Call::Record) - before, events);
    }
    Ok(())
}

#[test]
fn stream_order_never_satisfies_a_ticket() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (fixed(&sim, Growth::Segments, MIB), sim.stream()?);
    let (ticket, fence) = Ticket::new();
    filled(&pool, MIB, 1, &stream).hold_until(fence);
    assert_eq!(out_of_memory(pool.alloc_on(MIB, &stream)).pending, MIB);
    complete(ticket);
    assert_eq!(pool.alloc_on(MIB, &stream)?.len(), MIB);
    Ok(())
}

#[test]
fn a_zeroed_request_clears_recycled_bytes() -> Result<()> {
    let sim = Sim::new();
    let (device, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
    let host = on_host(Growth::Pages).build()?;
    for len in SIZES {
        let dirty = filled(&device, len, 9, &stream).address();
        let mut zeroed = device.alloc_with(Request::new(len).on(&stream).zeroed())?;
        zeroed.wait()?;
        assert!(zeroed.address() == dirty && holds(&sim, &zeroed, 0));

        let dirty = filled(&host, len, 9, &Host::stream()).address();
        let zeroed = host.alloc_with(Request::new(len).zeroed())?;
        assert!(zeroed.address() == dirty && zeroed.as_slice()? == vec![0; len]);
    }
    Ok(())
}

#[test]
fn an_empty_buffer_leaves_its_fences_to_nobody() -> Result<()> {
    let pool = on_host(Growth::Pages).build()?;
    let (abandoned, fence) = Ticket::new();
    drop(abandoned);
    pool.alloc(0)?.hold_until(fence);
    assert_eq!(pool.alloc(64)?.try_as_mut_slice()?.len(), 64);
    Ok(())
}

#[test]
fn growth_spares_a_cache_in_use_for_a_small_request_but_not_for_a_large_one() -> Result<()> {
    let pool = on_device(&Sim::new(), Growth::Pages).build()?;
    (0..20).try_for_each(|_| pool.alloc(4 * KIB).map(drop))?;
    let _small = [pool.alloc(MIB)?, pool.alloc(MIB)?];
    assert_eq!((pool.stats().cached, pool.reserved()), (4 * KIB, 4 * MIB));
    let _large = pool.alloc(8 * MIB)?;
    assert_eq!(pool.stats().cached, 0);
    Ok(())
}
