//! The pool of one size.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, BlockPoolBuilder};
use moorage::region::Domains;
use moorage::{Access, Buffer, ByteSize, Error, Kind, Result};

use crate::support::*;

pub(crate) fn blocks(sim: &Sim, kind: Kind, len: usize) -> BlockPoolBuilder {
    BlockPool::builder(sim.source(kind).unwrap(), len)
}

fn acquire_many(pool: &BlockPool, count: usize) -> Result<Vec<Buffer>> {
    (0..count).map(|_| pool.acquire()).collect()
}

#[test]
fn the_byte_at_the_offset_is_aligned_in_every_block() -> Result<()> {
    let layouts = [(100, 64, 0), (1000, 256, 24), (3, 1, 2), (5000, 8192, 4999), (600, 128, 512)];
    for (len, alignment, offset) in layouts {
        let sim = Sim::new();
        let pool = blocks(&sim, Kind::Device, len).alignment_at(alignment, offset).build()?;
        let streams = [sim.stream()?, sim.stream()?];
        // The second round meets blocks that the other stream still uses.
        for stream in &streams {
            let mut all = (0..200).map(|_| pool.acquire_on(stream)).collect::<Result<Vec<_>>>()?;
            assert!(all.iter().all(|block| (block.address().0 + offset) % alignment == 0));
            assert!(all.iter().all(|block| block.len() == len));
            assert_disjoint(&all);
            all.iter_mut().step_by(3).try_for_each(|block| block.fill(1, stream))?;
        }
        drop(pool);
        assert_all_released(&sim);
    }
    Ok(())
}

#[test]
fn settings_that_make_no_sense_are_refused() -> Result<()> {
    let sim = Sim::new();
    let of = |len| blocks(&sim, Kind::Device, len);
    assert_fails(of(0).build(), "block size");
    assert_fails(of(8).quota(0).build(), "quota");
    assert_fails(of(8).blocks_per_segment(0).build(), "segment");
    assert_fails(of(8).alignment_at(64, 8).build(), "outside a block of 8 bytes");
    assert!(matches!(of(usize::MAX).build(), Err(Error::Overflow { .. })));
    let endless = of(MIB).blocks_per_segment(usize::MAX).build()?;
    assert!(matches!(endless.acquire(), Err(Error::Overflow { .. })));
    let small = sim.domain_builder().max_registration(ByteSize(MIB)).build()?;
    assert_fails(of(MIB + 1).domains(Domains::new().require(small.domain())).build(), "refused");
    Ok(())
}

#[test]
fn the_initialiser_runs_once_for_each_block_until_it_is_trimmed() -> Result<()> {
    let (sim, runs) = (Sim::new(), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&runs);
    let stamp = move |block: &mut Buffer| {
        counter.fetch_add(1, SeqCst);
        block.as_mut_slice().map(|bytes| bytes.fill(7))
    };
    let pool = blocks(&sim, Kind::Pinned, 100).quota(5).initialiser(stamp).build()?;
    for total in [5, 10] {
        for _ in 0..3 {
            let all = acquire_many(&pool, 5)?;
            assert!(all.iter().all(|block| block.as_slice() == Ok(&[7; 100])));
        }
        assert_eq!(runs.load(SeqCst), total);
        assert!(pool.trim()? > 0);
    }
    Ok(())
}

#[test]
fn a_block_whose_initialiser_failed_or_panicked_is_prepared_again() -> Result<()> {
    let (sim, runs) = (Sim::new(), AtomicUsize::new(0));
    let stream = sim.stream()?;
    let third_time_lucky = move |block: &mut Buffer| match runs.fetch_add(1, SeqCst) {
        0 => Err(Error::Unsupported("the first time".into())),
        1 => panic!("the second time"),
        _ => block.fill(7, &stream),
    };
    let pool = blocks(&sim, Kind::Pinned, 64).quota(1).initialiser(third_time_lucky).build()?;
    assert_fails(pool.acquire(), "the first time");
    assert!(crate::callbacks::panics(|| pool.acquire()));
    assert_eq!(pool.acquire()?.as_slice()?, [7; 64]);
    Ok(())
}

#[test]
fn the_quota_is_exact_and_comes_back_after_a_trim() -> Result<()> {
    for (quota, per_segment) in [(1, 8), (7, 3), (1500, 1000)] {
        let builder = blocks(&Sim::new(), Kind::Device, 64).blocks_per_segment(per_segment);
        let pool = builder.quota(quota).build()?;
        for _ in 0..2 {
            let all = acquire_many(&pool, quota)?;
            assert!(pool.try_acquire()?.is_none());
            assert_eq!(out_of_memory(pool.acquire()).live, quota * 64);
            drop(all);
            assert!(pool.trim()? >= quota * 64 && pool.stats().reserved == 0);
        }
    }
    Ok(())
}

#[test]
fn at_the_quota_a_busy_block_goes_to_its_own_stream_or_to_a_caller_who_waits() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (blocks(&sim, Kind::Device, 64).quota(1).build()?, sim.stream()?);
    pool.acquire()?.fill(1, &stream)?;
    assert!(pool.try_acquire()?.is_none());
    pool.acquire_on(&stream)?.fill(2, &stream)?;
    assert_eq!(sim.queued(&stream), 2);
    assert!(holds(&sim, &pool.acquire()?, 2));
    Ok(())
}

#[test]
fn the_first_segment_is_small_and_later_ones_grow_and_go_back() -> Result<()> {
    let sim = Sim::new();
    let domains = Domains::new().require(sim.domain().domain());
    let pool = blocks(&sim, Kind::Device, 8 * KIB).domains(domains).build()?;
    let first = pool.acquire()?;
    assert_eq!(sim.allocated_bytes(), 64 * KIB);
    drop(acquire_many(&pool, 1023)?);
    assert_eq!((sim.allocated_bytes(), sim.registrations()), (8 * MIB, 8));
    assert_eq!((pool.trim()?, sim.registrations()), (8 * MIB - 64 * KIB, 1));
    drop((first, pool));
    assert_all_released(&sim);
    Ok(())
}

#[test]
fn a_segment_that_fails_costs_neither_memory_nor_quota() -> Result<()> {
    for call in [Call::Allocate, Call::Register] {
        let sim = Sim::new();
        let domains = Domains::new().require(sim.domain().domain());
        let pool = blocks(&sim, Kind::Device, 64).domains(domains).quota(2).build()?;
        sim.fail_nth_of(call, 0);
        assert_fails(pool.try_acquire(), "an injected failure");
        assert_eq!((sim.allocations(), pool.stats().reserved), (0, 0));
        assert_disjoint(&acquire_many(&pool, 2)?);
    }
    Ok(())
}

#[test]
fn blocks_in_a_segment_of_four_gibibytes_or_more_stay_apart() -> Result<()> {
    for (len, count) in [(32 * MIB, 128), (32 * MIB, 129), (2 * GIB - 1, 3), (4 * GIB + 1, 2)] {
        let sim = Sim::builder().address_only().build()?;
        let pool = blocks(&sim, Kind::Device, len).blocks_per_segment(count).build()?;
        assert_disjoint(&acquire_many(&pool, count)?);
        assert!(sim.allocations() == 1 && sim.allocated_bytes() >= len * count);
    }
    Ok(())
}

#[test]
fn it_trims_to_a_size_and_takes_the_options_of_any_pool() -> Result<()> {
    let (sim, path) = (Sim::new(), format!("{}/blocks.csv", env!("CARGO_TARGET_TMPDIR")));
    let [local, spare, remote] = ["local", "spare", "remote"]
        .map(|name| sim.domain_builder().name(name).build().unwrap().domain());
    let builder = blocks(&sim, Kind::Device, 2 * MIB).blocks_per_segment(1).trace(&path);
    // SAFETY: there is no peer.
    let builder =
        unsafe { builder.require(local).prefer(spare).expose(remote, Access::REMOTE_READ) };
    let pool = builder.build()?;
    drop(acquire_many(&pool, 3)?);
    assert_eq!((pool.reserved(), sim.registrations()), (6 * MIB, 9));
    assert_eq!((pool.trim_to(ByteSize::mib(2))?, pool.reserved()), (4 * MIB, 2 * MIB));
    pool.flush_trace()?;
    assert_eq!(std::fs::read_to_string(path).unwrap().matches("free").count(), 3);
    Ok(())
}
