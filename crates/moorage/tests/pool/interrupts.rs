//! Waits that end when their thread is told to stop.

use std::cell::Cell;
use std::time::Duration;

use moorage::backend::sim::Sim;
use moorage::pool::{Contents, Growth};
use moorage::{Access, ByteSize, Error, Result, Ticket, interruptible};

use crate::support::*;

#[test]
fn each_wait_stops_and_fails_no_stream_and_no_buffer() -> Result<()> {
    let sim = Sim::new();
    let (builder, stream) = (on_device(&sim, Growth::Pages), sim.stream()?);
    let pool = builder.limit(ByteSize(2 * MIB)).suspendable().build()?;
    let stall = sim.stall(&stream);
    let mut kept = filled(&pool, MIB, 1, &stream);
    drop(filled(&pool, MIB, 2, &stream));
    let stop = || true;
    assert_eq!(interruptible(stop, || stream.synchronize()), Err(Error::Interrupted));
    assert_eq!(interruptible(stop, || kept.wait()), Err(Error::Interrupted));
    assert_eq!(interruptible(stop, || pool.alloc(MIB)).err(), Some(Error::Interrupted));
    assert_eq!(interruptible(stop, || pool.suspend(Contents::Discard)), Err(Error::Interrupted));
    let refused = interruptible(stop, || kept.lend(Access::LOCAL)).unwrap_err();
    assert_eq!(refused.cause, Error::Interrupted);

    drop(stall);
    let _second = pool.alloc(MIB)?;
    assert!(holds(&sim, &refused.value, 1) && pool.stats().quarantined == 0);
    Ok(())
}

#[test]
fn a_wait_that_is_not_stopped_keeps_its_timeout_and_asks_only_inside_the_call() {
    thread_local!(static QUESTIONS: Cell<usize> = const { Cell::new(0) });
    let go_on = || {
        QUESTIONS.set(QUESTIONS.get() + 1);
        false
    };
    let ((_ticket, fence), timeout) = (Ticket::new(), Duration::from_millis(300));
    assert_eq!(interruptible(go_on, || fence.wait_timeout(timeout)), Ok(false));
    assert!(QUESTIONS.take() > 0);
    assert_eq!((fence.wait_timeout(timeout), QUESTIONS.get()), (Ok(false), 0));
}
