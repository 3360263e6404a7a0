//! Counting calls, and making them fail.

use moorage::backend::sim::{Call, Sim};
use moorage::region::{Domains, Region};
use moorage::{Access, Error, Kind, Result};

use crate::support::*;

/// Makes each kind of call once, in the order of [`TOUR`].
fn tour(sim: &Sim) -> Result<()> {
    use moorage::memory::RemoteAddress;
    use moorage::stream::Queue;

    let chunk = try_chunk(sim, Kind::Device, 512)?;
    let (low, high) = (chunk.span().part(0, 256)?, chunk.span().part(256, 256)?);
    sim.inspector().inspect(low.address)?;
    let pages = Pages::reserve(sim, 1)?;
    pages.commit(0, 1)?;
    pages.decommit(0, 1)?;

    let stream = sim.stream()?;
    let enqueued = fill(&stream, low, 1).and_then(|()| copy(&stream, high, low));
    assert!(sim.finish(&stream));
    enqueued?;
    let event = queue(&stream).record()?;
    event.query()?;
    event.wait(None)?;
    queue(&stream).wait_event(&*event)?;
    queue(&stream).capture()?;

    let key = register(&sim.domain(), low, Access::REMOTE_ALL)?;
    // SAFETY: the key is for `low`, and the chunk outlives the window.
    let moved = unsafe {
        let address = RemoteAddress(low.address.0 as u64);
        sim.domain().rma().open(key.key(), address, low.len).and_then(|window| {
            window.put(high, 0)?;
            window.get(high, 0)?;
            window.fetch_add(0, 1, PATIENTLY)?;
            window.flush(PATIENTLY)
        })
    };
    if let Err(cause) = key.deregister() {
        std::mem::forget(chunk);
        return Err(cause);
    }
    moved?;
    chunk.release()
}

const TOUR: [Call; 21] = {
    use Call::*;
    [
        Allocate,
        Inspect,
        Reserve,
        Commit,
        Decommit,
        CreateStream,
        Fill,
        Copy,
        Record,
        Query,
        Wait,
        WaitEvent,
        Capture,
        Register,
        Open,
        Put,
        Get,
        Atomic,
        Flush,
        Deregister,
        Release,
    ]
};

#[test]
fn every_call_is_counted_under_its_kind() {
    let sim = Sim::new();
    tour(&sim).unwrap();
    assert_eq!(TOUR.map(|call| sim.calls().of(call)), [1; TOUR.len()]);
    assert_eq!(sim.calls().total(), TOUR.len());
    assert_clean(&sim);
}

#[test]
fn every_call_can_be_made_to_fail() {
    for (n, call) in TOUR.into_iter().enumerate() {
        let sim = Sim::new();
        let failure = sim.fail_nth(n);
        assert_fails(tour(&sim), "an injected failure");
        assert_eq!(failure.struck(), Some(call));
        let lost = (matches!(call, Call::Deregister | Call::Release), call == Call::Deregister);
        assert_eq!((sim.allocations(), sim.registrations()), (lost.0.into(), lost.1.into()));
        assert_eq!(tour(&sim), Ok(()), "a failure strikes once");
        assert_clean(&sim);
    }
    let sim = Sim::new();
    let beyond = sim.fail_nth(TOUR.len());
    assert_eq!((tour(&sim), beyond.fired()), (Ok(()), false));
}

#[test]
fn a_failure_can_wait_for_one_kind_of_call_and_has_no_effect() {
    let sim = Sim::new();
    let failure = sim.fail_nth_of(Call::Fill, 1);
    let (stream, chunk) = (sim.stream().unwrap(), chunk(&sim, 256));
    fill(&stream, chunk.span(), 1).unwrap();
    assert!(!failure.fired());
    assert!(!fill(&stream, chunk.span(), 2).unwrap_err().is_exhaustion());
    stream.synchronize().unwrap();
    assert!(holds(&sim, chunk.span(), 1));
    assert_eq!(sim.calls().of(Call::Fill), 2);
}

#[test]
fn a_failure_can_be_exhaustion_or_be_withdrawn() {
    let sim = Sim::new();
    let withdrawn = sim.fail_nth(0);
    withdrawn.disarm();
    drop(sim.fail_nth(1).exhausted());
    let _first = chunk(&sim, 256);
    let second = try_chunk(&sim, Kind::Device, 512);
    assert!(matches!(second, Err(Error::Exhausted { requested: 512, .. })) && !withdrawn.fired());
}

#[test]
fn controls_are_not_calls_and_a_fence_is_two() {
    let sim = Sim::new();
    let (owned, foreign, chunk) =
        (sim.stream().unwrap(), sim.foreign_stream().unwrap(), chunk(&sim, 256));
    let before = sim.calls();
    sim.enqueue(&owned, || ()).unwrap();
    drop(sim.stall(&owned));
    assert!(sim.advance(&owned, 1) == 1 && holds(&sim, chunk.span(), Sim::DIRTY));
    assert_eq!(sim.calls(), before);
    for (fences, stream) in (1..).zip([&owned, &foreign]) {
        stream.fence().unwrap();
        assert_eq!([Call::Capture, Call::Record].map(|call| sim.calls().of(call)), [fences; 2]);
        assert_eq!(sim.calls().total(), before.total() + 2 * fences);
    }
}

#[test]
fn the_core_makes_no_call_after_a_shutdown() {
    let sim = Sim::new();
    let (stream, pinned) = (sim.stream().unwrap(), try_chunk(&sim, Kind::Pinned, 256).unwrap());
    let region = Region::new(chunk(&sim, 256), &Domains::new().require(sim.domain().domain()));
    sim.enqueue(&stream, || ()).unwrap();
    let (fence, span) = (stream.fence().unwrap(), pinned.span());
    assert_eq!(fence.poll(), Ok(false));
    sim.shut_down();
    let before = sim.calls();
    assert_eq!(fence.poll(), Err(Error::ShutDown));
    drop((stream, fence, pinned, region.unwrap()));
    assert_eq!(sim.calls(), before);
    assert!(holds(&sim, span, Sim::DIRTY));
    assert_clean(&sim);
}
