//! `mem::forget` may leak, and may do nothing worse.

use std::mem::forget;

use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::{Access, Error, Result};

use crate::support::*;

#[test]
fn work_under_a_forgotten_guard_is_still_waited_for() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let (mut written, mut read) = (pool.alloc(64)?, pool.alloc(64)?);
    forget(written.use_on(&stream)?);
    forget(read.read_on(&stream)?);
    sim.enqueue(&stream, || ())?;
    assert!(matches!(written.try_as_slice(), Err(Error::Busy(_))));
    assert!(matches!(read.try_as_mut_slice(), Err(Error::Busy(_))));
    assert_eq!((written.as_slice()?.len(), sim.queued(&stream)), (64, 0));
    assert_eq!(read.try_as_mut_slice()?.len(), 64);
    Ok(())
}

#[test]
fn a_buffer_with_a_forgotten_guard_comes_back_even_after_its_stream_is_gone() -> Result<()> {
    for stream_goes_first in [false, true] {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
        let mut buffer = pool.alloc(64)?;
        forget(buffer.use_on(&stream)?);
        sim.enqueue(&stream, || ())?;
        if stream_goes_first {
            drop(stream);
        }
        drop(buffer);
        assert_eq!(pool.trim()?, 0);
        assert!(sim.finish_all());
        assert_eq!(pool.trim()?, 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_forgotten_guard_on_a_foreign_stream_quarantines_the_buffer() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.foreign_stream()?);
    let mut buffer = pool.alloc(256)?;
    forget(buffer.use_on(&stream)?);
    assert_eq!(buffer.as_slice().unwrap_err(), Error::Abandoned);
    drop(buffer);
    assert_eq!((pool.trim()?, pool.stats().quarantined), (0, 256));
    Ok(())
}

#[test]
fn a_forgotten_buffer_loan_or_ticket_keeps_its_segment_registered() -> Result<()> {
    let sim = Sim::new();
    let pool = on_device(&sim, Growth::Segments).require(sim.domain().domain()).build()?;
    forget(pool.alloc(2 * MIB)?);
    let (loan, ticket) = pool.alloc(2 * MIB)?.lend(Access::LOCAL)?;
    forget(loan);
    complete(ticket);
    forget(pool.alloc(2 * MIB)?.lend(Access::LOCAL)?.1);
    drop(pool);
    moorage::collect();
    assert_eq!((sim.allocated_bytes(), sim.registrations()), (6 * MIB, 3));
    Ok(())
}

#[test]
fn a_forgotten_capture_scope_leaves_the_stream_working() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let before = filled(&pool, 4, 1, &stream);
    forget(stream.capture_scope()?);
    let after = filled(&pool, 4, 2, &stream);
    assert_eq!([before.as_slice()?, after.as_slice()?], [[1; 4], [2; 4]]);
    Ok(())
}
