//! What a pool takes from its driver, what it gives back, and what it reports.

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{Growth, Request};
use moorage::{ByteSize, Result};

use crate::support::*;

#[test]
fn one_byte_past_a_power_of_two_does_not_double_the_reservation() -> Result<()> {
    for growth in MODES {
        let sim = Sim::builder().address_only().build()?;
        let pool = on_device(&sim, growth).build()?;
        for len in (0..38).map(|shift| (1 << shift) + 1) {
            let buffer = pool.alloc(len)?;
            assert!(pool.stats().live <= len + (len / 32).max(256));
            assert!((len..len + 2 * MIB).contains(&sim.allocated_bytes()), "{len} by {growth:?}");
            drop(buffer);
            pool.trim()?;
        }
    }
    Ok(())
}

#[test]
fn pinned_memory_is_rounded_to_a_segment_at_most() -> Result<()> {
    let sim = Sim::new();
    let _buffer = on_pinned(&sim).build()?.alloc(64 * MIB + 1)?;
    assert_eq!(sim.allocated_bytes(), 66 * MIB);
    Ok(())
}

#[test]
fn a_freed_block_never_serves_a_larger_request() -> Result<()> {
    for (growth, alignment) in MODES.into_iter().flat_map(|it| [(it, 1), (it, 256)]) {
        let sim = Sim::builder().address_only().build()?;
        let pool = on_device(&sim, growth).alignment(alignment).build()?;
        for (small, large) in [(150, 200), (4096, 4097), (MIB, MIB + 1), (150 * MIB, 200 * MIB)] {
            let (freed, neighbour) = (pool.alloc(small)?, pool.alloc(small)?);
            drop(freed);
            let larger = pool.alloc(large)?;
            assert_disjoint([&larger, &neighbour]);
            assert!(pool.stats().live >= small + large);
        }
    }
    Ok(())
}

#[test]
fn ever_changing_sizes_do_not_grow_the_pool() -> Result<()> {
    for growth in GROWTHS {
        let pool = on_device(&Sim::new(), growth).build()?;
        for round in 0..10_000 {
            drop(pool.alloc(1 + round * 7919 % MIB)?);
        }
        let stats = pool.stats();
        assert!(stats.cached <= 4 * MIB && stats.peak_reserved <= 8 * MIB, "{stats:?}");
    }
    Ok(())
}

#[test]
fn sizes_around_four_gibibytes_stay_apart() -> Result<()> {
    for growth in MODES {
        let sim = Sim::builder().address_only().build()?;
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        let lens = [2 * GIB - 1, 2 * GIB, 2 * GIB + 1, 4 * GIB - 1, 4 * GIB, 4 * GIB + 1];
        let mut buffers = lens.map(|len| filled(&pool, len, 0, &stream));
        buffers[5].upload(4 * GIB, &[1], &stream)?;
        assert_disjoint(&buffers);
        assert!(buffers.iter().map(|it| it.len()).eq(lens) && pool.stats().live >= 18 * GIB);
        drop((buffers, pool));
        assert_all_released(&sim);
    }
    Ok(())
}

#[test]
fn a_warmed_pool_makes_no_driver_call() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let pool = on_device(&sim, growth).build()?;
        pool.warm_up(ByteSize(32 * MIB))?;
        let (calls, stats) = (sim.calls(), pool.stats());
        assert_eq!((stats.allocations, stats.live, stats.largest_gap), (0, 0, 32 * MIB));
        let _all = [16 * MIB, 15 * MIB, 512 * KIB, 512 * KIB].map(|len| pool.alloc(len).unwrap());
        assert_eq!(sim.calls(), calls);
    }
    let small = on_host(Growth::Pages).limit(ByteSize(MIB)).build()?;
    assert_eq!(out_of_memory(small.warm_up(ByteSize(2 * MIB))).requested, 2 * MIB);
    Ok(())
}

#[test]
fn trim_gives_back_what_is_idle_and_waits_for_nothing() -> Result<()> {
    for growth in MODES {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        let [idle, mut live, busy] = [(); 3].map(|()| pool.alloc(4 * MIB).unwrap());
        live.upload(0, &vec![5; 4 * MIB], &stream)?;
        { busy }.fill(1, &stream)?;
        drop(idle);
        assert_eq!((pool.trim()?, sim.queued(&stream)), (4 * MIB, 1));
        assert!(sim.finish_all());
        assert_eq!((pool.trim()?, pool.trim()?), (4 * MIB, 0));
        assert!(holds(&sim, &live, 5) && sim.allocated_bytes() == 4 * MIB);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn trim_to_keeps_what_it_is_told_to() -> Result<()> {
    for growth in GROWTHS {
        let pool = on_device(&Sim::new(), growth).build()?;
        drop([(); 4].map(|()| pool.alloc(2 * MIB).unwrap()));
        assert_eq!(pool.trim_to(ByteSize(usize::MAX))?, 0);
        assert_eq!((pool.trim_to(ByteSize(6 * MIB))?, pool.reserved()), (2 * MIB, 6 * MIB));
    }
    Ok(())
}

#[test]
fn host_pages_that_were_given_back_work_again() -> Result<()> {
    let pool = on_host(Growth::Pages).build()?;
    let [mut low, mut middle, mut high] = [(); 3].map(|()| pool.alloc(2 * MIB).unwrap());
    for buffer in [&mut low, &mut middle, &mut high] {
        buffer.as_mut_slice()?.fill(3);
    }
    let hole = { middle }.address();
    assert_eq!(pool.trim()?, 2 * MIB);
    let again = pool.alloc(2 * MIB)?;
    assert!(again.address() == hole && again.as_slice()? == vec![0; 2 * MIB]);
    assert!(low.as_slice()? == vec![3; 2 * MIB] && high.as_slice()? == low.as_slice()?);
    Ok(())
}

#[test]
fn statistics_follow_a_buffer_through_its_life() -> Result<()> {
    let sim = Sim::new();
    let pool = on_device(&sim, Growth::Segments).require(sim.domain().domain()).build()?;
    let stream = sim.stream()?;
    let sizes = || Some(pool.stats()).map(|it| [it.live, it.pending, it.cached, it.reserved]);
    let buffer = filled(&pool, 4000, 1, &stream);
    assert_eq!(sizes(), Some([4096, 0, 0, 2 * MIB]));
    drop(buffer);
    assert_eq!(sizes(), Some([0, 4096, 0, 2 * MIB]));
    stream.synchronize()?;
    assert_eq!(sizes(), Some([0, 0, 4096, 2 * MIB]));
    drop(pool.alloc(4096)?);
    pool.trim()?;
    assert_eq!(sizes(), Some([0; 4]));

    let stats = pool.stats();
    assert_eq!((stats.allocations, stats.cache_hits), (2, 1));
    assert_eq!((stats.driver_calls, stats.registrations, stats.peak_reserved), (2, 1, 2 * MIB));
    Ok(())
}

#[test]
fn a_segment_is_registered_once_and_each_buffer_lies_in_one() -> Result<()> {
    let sim = Sim::new();
    let card = sim.domain();
    let pool = on_device(&sim, Growth::Segments).require(card.domain()).build()?;
    let buffers: Vec<_> = (0..100).map(|_| pool.alloc(300 * KIB)).collect::<Result<_>>()?;
    let segments = card.registered();
    assert!(segments.len() < 20 && segments.len() == sim.calls().of(Call::Register));
    for buffer in &buffers {
        let (start, end) = (buffer.address(), buffer.address().offset(buffer.len()));
        let mut spans = segments.iter().map(|(span, _)| span);
        assert!(spans.any(|span| span.address <= start && end <= span.address.offset(span.len)));
    }
    Ok(())
}

#[test]
fn pass_through_sends_each_request_to_the_source() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::PassThrough).build()?, sim.stream()?);
    for _ in 0..10 {
        let _buffer = pool.alloc_with(Request::new(1024).aligned(8192))?;
        assert_eq!((sim.allocations(), sim.allocated_bytes()), (1, 1024));
    }
    assert_eq!([Call::Allocate, Call::Release].map(|call| sim.calls().of(call)), [10, 9]);
    let busy = filled(&pool, 1024, 1, &stream).address();
    assert_ne!(pool.alloc_on(1024, &stream)?.address(), busy);
    drop(pool);
    assert_all_released(&sim);
    Ok(())
}
