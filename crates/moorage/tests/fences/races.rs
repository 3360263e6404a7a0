//! What another thread may do in the middle of Moorage's call to record an event.

use std::mem::forget;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use moorage::backend::sim::{Call, SimQueue};
use moorage::memory::Span;
use moorage::stream::{Event, Ownership, Queue};
use moorage::{Fence, MemoryType, Result, Stream};

use crate::captures::rig;
use crate::support::*;

/// A kept stream that runs some code just before it records an event.
struct Raced {
    theirs: Stream,
    race: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl Raced {
    fn keep(theirs: &Stream) -> Stream {
        Stream::new(Self { theirs: theirs.clone(), race: Mutex::default() })
    }

    fn at_next_event(kept: &Stream, race: impl FnOnce() + Send + 'static) {
        *kept.downcast::<Self>().unwrap().race.lock().unwrap() = Some(Box::new(race));
    }

    fn queue(&self) -> &SimQueue {
        self.theirs.downcast().unwrap()
    }
}

impl std::fmt::Debug for Raced {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.theirs.fmt(f)
    }
}

// SAFETY: all work and all events are those of one simulated queue, which it keeps alive.
unsafe impl Queue for Raced {
    fn device_name(&self) -> String {
        self.queue().device_name()
    }

    fn ownership(&self) -> Ownership {
        Ownership::Kept
    }

    fn raw(&self) -> usize {
        self.queue().raw()
    }

    fn reaches(&self, memory: MemoryType) -> bool {
        self.queue().reaches(memory)
    }

    unsafe fn fill(&self, _: Span, _: u8) -> Result<()> {
        unreachable!("the test fills nothing")
    }

    unsafe fn copy(&self, _: Span, _: Span) -> Result<()> {
        unreachable!("the test copies nothing")
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        let race = self.race.lock().unwrap().take();
        race.into_iter().for_each(|race| race());
        self.queue().record()
    }

    fn wait_event(&self, event: &dyn Event) -> Result<bool> {
        self.queue().wait_event(event)
    }

    fn capture(&self) -> Result<Option<Fence>> {
        self.queue().capture()
    }
}

#[test]
fn an_event_that_a_capture_caught_in_a_race_is_never_polled() -> Result<()> {
    let (sim, pool) = rig()?;
    let theirs = sim.foreign_stream()?;
    let (kept, driver, captured) = (Raced::keep(&theirs), sim.clone(), theirs.clone());
    Raced::at_next_event(&kept, move || driver.begin_capture(&captured).unwrap());
    pool.alloc(2 * MIB)?.use_on(&kept).and_then(|_guard| sim.enqueue(&theirs, || ()))?;
    assert!(sim.finish(&theirs));
    assert_eq!((pool.trim()?, sim.calls().of(Call::Query)), (0, 0));
    drop(sim.end_capture(&theirs)?);
    assert_eq!(pool.trim()?, 2 * MIB);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_buffer_with_a_forgotten_guard_comes_back_if_it_is_dropped_just_as_its_stream_is() -> Result<()>
{
    for only_reads in [false, true] {
        let (sim, pool) = rig()?;
        let theirs = sim.foreign_stream()?;
        let (kept, mut buffer) = (Raced::keep(&theirs), pool.alloc(2 * MIB)?);
        match only_reads {
            true => forget(buffer.read_on(&kept)?),
            false => forget(buffer.use_on(&kept)?),
        }
        sim.enqueue(&theirs, || ())?;
        Raced::at_next_event(&kept, move || drop(buffer));
        drop(kept);
        assert_eq!((pool.stats().live, pool.trim()?), (0, 0));
        assert!(sim.finish(&theirs));
        assert_eq!(pool.trim()?, 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_backend_that_panics_in_hold_for_stream_loses_no_ticket() -> Result<()> {
    let (sim, pool) = rig()?;
    let (theirs, (ticket, fence)) = (sim.foreign_stream()?, moorage::Ticket::new());
    let (kept, mut buffer) = (Raced::keep(&theirs), pool.alloc(2 * MIB)?);
    buffer.hold_until(fence);
    kept.set_eager(true);
    Raced::at_next_event(&kept, || panic!("a backend"));
    assert!(catch_unwind(AssertUnwindSafe(|| buffer.hold_for_stream(&kept))).is_err());
    drop(buffer);
    pool.trim()?;
    assert!(sim.finish_all());
    assert_eq!((pool.trim()?, pool.reserved()), (0, 2 * MIB));
    complete(ticket);
    Ok(())
}
