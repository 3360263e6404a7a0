//! Copies between pageable and device memory, through a few pinned blocks.

use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::{Error, Kind, Result};

use crate::blocks::blocks;
use crate::support::*;

#[test]
fn any_length_arrives_under_any_quota() -> Result<()> {
    for quota in [1, 2, 100] {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
        let staging = blocks(&sim, Kind::Pinned, 1000).quota(quota).build()?;
        for len in [0, 1, 1000, 1001, 10_500] {
            let mut buffer = filled(&pool, len + 10, 0, &stream);
            staging.stage_upload(&mut buffer, 7, &pattern(len), &stream)?;
            let (mut whole, mut part) = (vec![1; len + 10], vec![1; len]);
            staging.stage_download(&buffer, 7, &mut part, &sim.foreign_stream()?)?;
            buffer.download(0, &mut whole, &stream)?;
            assert!(part == pattern(len) && whole == [vec![0; 7], part, vec![0; 3]].concat());
        }
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn an_upload_returns_with_its_last_blocks_on_their_way() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
    let (staging, mut buffer) = (blocks(&sim, Kind::Pinned, KIB).build()?, pool.alloc(10 * KIB)?);
    staging.stage_upload(&mut buffer, 0, &[6; 10 * KIB], &stream)?;
    assert_eq!((sim.queued(&stream), staging.stats().pending), (3, 3 * KIB));
    staging.acquire()?.as_mut_slice()?.fill(0);
    assert!(sim.finish_all() && holds(&sim, &buffer, 6));
    Ok(())
}

#[test]
fn a_copy_that_cannot_work_enqueues_nothing() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.foreign_stream()?);
    let (staging, mut buffer) = (blocks(&sim, Kind::Pinned, 4).build()?, pool.alloc(16)?);
    assert_fails(staging.stage_upload(&mut buffer, 1, &[0; 16], &stream), "out of bounds");
    assert_fails(staging.stage_download(&buffer, usize::MAX, &mut [0], &stream), "out of bounds");
    let unreachable = blocks(&sim, Kind::Device, 4).build()?;
    let outcome = unreachable.stage_upload(&mut buffer, 0, &[0; 16], &stream);
    assert!(matches!(outcome, Err(Error::NotCpuAccessible(_))));
    sim.begin_capture(&stream)?;
    assert_fails(staging.stage_upload(&mut buffer, 0, &[0; 16], &stream), "graph capture");
    assert_eq!(sim.queued(&stream), 0);
    Ok(())
}

#[test]
fn a_block_that_its_initialiser_has_shortened_is_an_error() -> Result<()> {
    let sim = Sim::new();
    let (others, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let mut target = others.alloc(KIB)?;
    let shorten = move |block: &mut _| others.alloc(8).map(|short| *block = short);
    let pool = blocks(&sim, Kind::Pinned, KIB).initialiser(shorten).build()?;
    assert_fails(pool.stage_upload(&mut target, 0, &[0; KIB], &stream), "out of bounds");
    assert_fails(pool.stage_download(&target, 0, &mut [0; KIB], &stream), "out of bounds");
    Ok(())
}

#[test]
fn a_budget_of_one_block_is_enough() -> Result<()> {
    let (sim, budget) = (Sim::new(), moorage::pool::Budget::new(moorage::ByteSize::mib(2)));
    let pool = blocks(&sim, Kind::Pinned, 2 * MIB).budget(&budget).build()?;
    let (mut target, stream) = (on_pinned(&sim).build()?.alloc(5 * MIB)?, sim.stream()?);
    let (sent, mut received) = (vec![7; 5 * MIB], vec![0; 5 * MIB]);
    pool.stage_upload(&mut target, 0, &sent, &stream)?;
    pool.stage_download(&target, 0, &mut received, &stream)?;
    assert!(sent == received);
    Ok(())
}
