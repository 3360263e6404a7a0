//! Each bad argument gets a typed error, and the pool goes on working.

use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::pool::{BlockPool, Growth, Request};
use moorage::{ByteSize, Error, Kind, Pool, Result};

use crate::support::*;

#[test]
fn an_alignment_must_be_a_power_of_two() -> Result<()> {
    let pool = on_host(Growth::Pages).build()?;
    for alignment in [0, 24, usize::MAX] {
        let refusal = Error::Alignment(alignment);
        assert_eq!(pool.alloc_with(Request::new(8).aligned(alignment)).unwrap_err(), refusal);
        assert_eq!(on_host(Growth::Pages).alignment(alignment).build().unwrap_err(), refusal);
        let blocks = BlockPool::builder(Host::source(Kind::Host)?, 8).alignment(alignment);
        assert_eq!(blocks.build().unwrap_err(), refusal);
    }
    assert_eq!(pool.alloc(8)?.address().0 % 256, 0);
    Ok(())
}

#[test]
fn every_alignment_is_honoured_or_out_of_memory() -> Result<()> {
    for growth in MODES {
        let sim = Sim::builder().address_only().build()?;
        let pool = on_device(&sim, growth).build()?;
        for alignment in (0..usize::BITS).map(|shift| 1 << shift) {
            let _spoiler = pool.alloc(1)?;
            match pool.alloc_with(Request::new(100).aligned(alignment)) {
                Ok(buffer) => assert_eq!(buffer.address().0 % alignment.max(256), 0),
                Err(cause) => assert!(alignment > 1 << 32 && cause.is_exhaustion(), "{cause}"),
            }
        }
        drop(pool);
        assert_all_released(&sim);
    }
    Ok(())
}

#[test]
fn sizes_that_overflow_are_errors() {
    // Running out of host memory trims every host pool in the process.
    crate::process::alone(|| {
        let largest = isize::MAX as usize;
        for growth in MODES {
            for builder in [on_host(growth), on_device(&Sim::new(), growth)] {
                let pool = builder.build()?;
                for len in [largest, largest + 1, usize::MAX - 255, usize::MAX] {
                    assert!(matches!(pool.alloc(len), Err(Error::Overflow { .. })));
                    assert!(matches!(pool.warm_up(ByteSize(len)), Err(Error::Overflow { .. })));
                }
                assert_eq!(out_of_memory(pool.alloc(1 << 62)).requested, 1 << 62);
                assert_eq!((pool.reserved(), pool.alloc(8)?.len()), (0, 8));
            }
        }
        Ok(())
    });
}

#[test]
fn extreme_settings_work_or_are_errors() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    for growth in MODES {
        for size in [0, 1, 1 << 31, 1 << 32, 1 << 63, usize::MAX].map(ByteSize) {
            let plain = || on_device(&sim, growth).patience(std::time::Duration::MAX);
            let (limit, step) = (plain().limit(size), plain().step(size));
            for builder in [limit, step, plain().thread_cache(size), plain().alignment(size.0)] {
                match builder.build().and_then(|pool| pool.alloc(1000)) {
                    Ok(buffer) => assert_eq!(buffer.len(), 1000),
                    Err(Error::Overflow { .. } | Error::Alignment(_) | Error::Invalid { .. }) => {}
                    Err(cause) => assert!(cause.is_exhaustion(), "{cause}"),
                }
            }
        }
    }
    assert_all_released(&sim);
    Ok(())
}

#[test]
fn size_zero_is_an_empty_buffer_that_costs_nothing() -> Result<()> {
    for growth in MODES {
        let (pool, stream) = (on_host(growth).limit(ByteSize(0)).build()?, Host::stream());
        let mut empty = pool.alloc_with(Request::new(0).aligned(4096).zeroed())?;
        empty.fill(1, &stream)?;
        empty.copy_from(&pool.alloc(0)?, &stream)?;
        assert!(empty.as_slice()?.is_empty() && empty.address().0 % 4096 == 0);
        assert_eq!(pool.stats(), Default::default());
    }
    Ok(())
}

#[test]
fn a_range_outside_the_buffer_enqueues_nothing() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
    let (mut buffer, other) = (pool.alloc(100)?, pool.alloc(50)?);
    let before = sim.calls();
    for outcome in [
        buffer.fill_range(0..101, 0, &stream),
        buffer.fill_range(usize::MAX..usize::MAX, 0, &stream),
        buffer.copy_range_from(51, &other, 0..50, &stream),
        buffer.copy_range_from(usize::MAX, &other, 0..50, &stream),
        buffer.copy_range_from(0, &other, 1..51, &stream),
        buffer.upload(100, &[0], &stream),
        buffer.download(usize::MAX, &mut [0], &stream),
    ] {
        assert!(matches!(outcome, Err(Error::OutOfBounds { .. })), "{outcome:?}");
    }
    let reversed = std::ops::Range { start: 2, end: 1 };
    assert_fails(buffer.fill_range(reversed, 0, &stream), "ends before it starts");
    assert_fails(buffer.copy_from(&other, &stream), "50 bytes and the target 100");
    assert_eq!(sim.calls(), before);
    Ok(())
}

#[test]
fn the_cpu_and_other_devices_are_kept_off_device_memory() -> Result<()> {
    let (sim, other) = (Sim::new(), Sim::new());
    let pool = on_device(&sim, Growth::Pages).build()?;
    let (mut buffer, unreachable) = (pool.alloc(8)?, Error::NotCpuAccessible(pool.memory_type()));
    assert_eq!(buffer.as_slice().unwrap_err(), unreachable);
    assert_eq!(buffer.try_as_mut_slice().unwrap_err(), unreachable);
    assert_eq!(pool.alloc_with(Request::new(8).zeroed()).unwrap_err(), unreachable);
    for stream in [Host::stream(), other.stream()?] {
        assert!(matches!(buffer.fill(0, &stream), Err(Error::WrongDevice { .. })));
        assert!(matches!(buffer.read_on(&stream), Err(Error::WrongDevice { .. })));
        assert!(matches!(buffer.upload(0, &[1], &stream), Err(Error::WrongDevice { .. })));
    }
    assert_eq!(pool.stats().live, 256);
    Ok(())
}

#[test]
fn settings_that_cannot_work_are_refused_when_the_pool_is_built() -> Result<()> {
    let sim = Sim::new();
    assert_fails(on_device(&sim, Growth::Segments).suspendable().build(), "only by pages");
    assert_fails(on_pinned(&sim).growth(Growth::Pages).build(), "cannot grow by pages");
    assert_fails(on_host(Growth::Pages).step(ByteSize(3 * MIB)).build(), "no power of two");
    let picky = sim.domain_builder().name("picky").kinds(&[Kind::Pinned]).build()?;
    assert_fails(Pool::builder(sim.source(Kind::Device)?).require(picky.domain()).build(), "picky");
    assert_eq!(sim.allocations(), 0);
    Ok(())
}
