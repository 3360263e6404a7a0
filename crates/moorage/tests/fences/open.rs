//! Uses that go on without their guards.

use moorage::backend::sim::{Call, Sim};
use moorage::pool::Contents;
use moorage::{Error, Kind, Pool, Result};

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
