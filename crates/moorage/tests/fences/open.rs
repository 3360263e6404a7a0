//! Uses that go on without their guards.

use moorage::backend::host::Host;
use moorage::backend::sim::{Call, Sim};
use moorage::pool::{Contents, Growth};
use moorage::stream::OpenUse;
use moorage::{Batch, Error, Kind, Pool, Result};

use crate::probes::count;
use crate::support::*;

#[test]
fn a_use_that_is_left_open_ends_as_its_guard_would() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.foreign_stream()?);
    let mut buffer = pool.alloc(KIB)?;
    let write = buffer.use_on(&stream)?.leave_open();
    sim.enqueue(&stream, || ())?;
    assert!(sim.calls().of(Call::Record) == 0 && buffer.has_open_write());
    // SAFETY: it is this buffer's, on this stream.
    drop(unsafe { buffer.continue_use(&stream, write) }?);
    assert!(matches!(buffer.try_as_slice(), Err(Error::Busy(_))));
    buffer.wait()?;

    let read = buffer.read_on(&stream)?.leave_open();
    sim.enqueue(&stream, || ())?;
    assert!(buffer.has_open_use() && !buffer.has_open_write());
    // SAFETY: as above, and it is continued once.
    drop(unsafe { buffer.continue_read(&stream, read) }?);
    assert!(buffer.try_as_slice().is_ok() && buffer.try_as_mut_slice().is_err());
    buffer.wait()
}

#[test]
fn a_use_that_another_call_has_ended_is_fenced_when_it_is_continued() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let mut buffer = pool.alloc(KIB)?;
    let write = buffer.use_on(&stream)?.leave_open();
    buffer.wait()?;
    sim.enqueue(&stream, || ())?;
    // SAFETY: it is this buffer's, on this stream.
    drop(unsafe { buffer.continue_use(&stream, write) }?);
    assert!(matches!(buffer.try_as_slice(), Err(Error::Busy(_))));
    buffer.wait()
}

#[test]
fn a_buffer_keeps_its_pool_awake_until_it_is_told_otherwise_or_dropped() -> Result<()> {
    let pool = Pool::builder(Sim::new().source(Kind::Device)?).suspendable().build()?;
    let (mut told, mut dropped) = (pool.alloc(KIB)?, pool.alloc(KIB)?);
    [true, true].into_iter().try_for_each(|awake| told.keep_awake(awake))?;
    dropped.keep_awake(true)?;
    let refused = pool.suspend(Contents::Discard);
    assert!(matches!(refused, Err(Error::CannotSuspend(obstacles)) if obstacles.guards == 2));
    told.keep_awake(false)?;
    drop(dropped);
    pool.suspend(Contents::Discard)?;
    assert_eq!(told.keep_awake(true), Err(Error::Suspended));
    Ok(())
}

#[test]
fn a_slice_waits_for_a_write_that_was_continued_after_an_earlier_slice() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let mut buffer = pool.alloc(KIB)?;
    let write = buffer.use_on(&stream)?.leave_open();
    buffer.as_slice()?;
    // SAFETY: it is this buffer's, on this stream.
    let _open = unsafe { buffer.continue_use(&stream, write) }?.leave_open();
    sim.enqueue(&stream, || ())?;
    buffer.as_slice()?;
    assert_eq!(sim.queued(&stream), 0);
    Ok(())
}

#[test]
fn a_write_that_is_continued_follows_the_reads_in_between() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream, other) = (on_pinned(&sim).build()?, sim.stream()?, sim.stream()?);
    let mut buffer = pool.alloc(KIB)?;
    let write = Batch::new().write([&mut buffer]).use_on(&stream)?.leave_open();
    buffer.read_on(&other).and_then(|_guard| sim.enqueue(&other, || ()))?;
    // SAFETY: it is this batch's, on this stream.
    let guard = unsafe { Batch::new().write([&mut buffer]).continue_use(&stream, write) }?;
    sim.enqueue(&stream, || ())?;
    guard.finish()?.wait()?;
    assert_eq!(sim.queued(&other), 0);
    Ok(())
}

#[test]
fn a_use_that_went_through_a_word_is_as_lazy_or_prompt_as_it_began() -> Result<()> {
    let sim = Sim::new();
    let pool = on_pinned(&sim).build()?;
    for (stream, events) in [(sim.stream()?, 0), (sim.foreign_stream()?, 1)] {
        let mut buffer = pool.alloc(KIB)?;
        let began = buffer.use_on(&stream)?.leave_open();
        let write = OpenUse::from_bits(began.to_bits());
        assert_eq!(format!("{write:?}"), format!("{began:?}"));
        // SAFETY: it is this buffer's, on this stream.
        let end = || unsafe { buffer.continue_use(&stream, write) }.map(drop);
        assert_eq!(count(&sim, Call::Record, end)?, events);
    }
    Ok(())
}

#[test]
fn a_guard_that_is_forgotten_on_a_synchronous_stream_leaves_no_fence() -> Result<()> {
    let (pool, stream) = (on_host(Growth::Pages).build()?, Host::stream());
    let mut buffer = pool.alloc(KIB)?;
    std::mem::forget(buffer.use_on(&stream)?);
    assert!(!buffer.has_open_write() && buffer.try_as_slice().is_ok());
    Ok(())
}
