//! Lazy and prompt fences on a stream that is capturing a graph, which no event may enter.

use std::time::Duration;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::Growth;
use moorage::{Error, Pool, Result};

use crate::probes::*;
use crate::support::*;

pub(crate) fn rig() -> Result<(Sim, Pool)> {
    let sim = Sim::new();
    let pool = on_device(&sim, Growth::Pages).patience(Duration::ZERO).build()?;
    Ok((sim, pool))
}

#[test]
fn a_kept_stream_notices_a_capture_that_nobody_announced() -> Result<()> {
    for begins_under_the_guard in [false, true] {
        let (sim, pool) = rig()?;
        let theirs = sim.foreign_stream()?;
        let (kept, mut buffer) = (keep(&sim, &theirs)?, pool.alloc(2 * MIB)?);
        let begin = |now: bool| if now { sim.begin_capture(&theirs) } else { Ok(()) };
        begin(!begins_under_the_guard)?;
        let guard = buffer.use_on(&kept)?;
        begin(begins_under_the_guard)?;
        sim.enqueue(&theirs, || ())?;
        drop(guard);
        let address = { buffer }.address();
        assert_ne!(pool.alloc_on(2 * MIB, &kept)?.address(), address);
        assert_eq!(sim.calls().of(Call::Record), 0);

        let graph = sim.end_capture(&theirs)?;
        kept.synchronize()?;
        pool.trim()?;
        assert_eq!((pool.reserved(), pool.stats().pending), (2 * MIB, 2 * MIB));
        drop(graph);
        assert_eq!(pool.trim()?, 2 * MIB);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn a_lazy_fence_from_before_such_a_capture_gets_its_event_after_it() -> Result<()> {
    let (sim, pool) = rig()?;
    let (theirs, other) = (sim.foreign_stream()?, sim.stream()?);
    let kept = keep(&sim, &theirs)?;
    let (mut live, dropped) = (busy(&sim, &pool, 64, &kept)?, busy(&sim, &pool, 4 * MIB, &kept)?);
    drop(dropped);
    assert!(sim.finish(&theirs));
    sim.begin_capture(&theirs)?;
    assert!(matches!(live.wait(), Err(Error::Busy(_))));
    assert!(matches!(live.use_on(&other), Err(Error::Busy(_))));
    assert_eq!((pool.trim()?, sim.calls().of(Call::Record)), (0, 0));
    drop(sim.end_capture(&theirs)?);
    live.wait()?;
    assert_eq!((pool.trim()?, sim.calls().of(Call::Record)), (4 * MIB, 1));
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_buffer_with_a_lazy_fence_enters_such_a_capture_and_keeps_that_fence() -> Result<()> {
    for only_reads in [false, true] {
        let (sim, pool) = rig()?;
        let theirs = sim.foreign_stream()?;
        let kept = keep(&sim, &theirs)?;
        let mut buffer = busy(&sim, &pool, 2 * MIB, &kept)?;
        sim.begin_capture(&theirs)?;
        for _ in 0..2 {
            match only_reads {
                true => launch_reader(&sim, &buffer, &kept),
                false => launch(&sim, &mut buffer, &kept),
            }?;
        }
        drop((sim.end_capture(&theirs)?, buffer));
        assert_eq!((pool.trim()?, sim.queued(&theirs)), (0, 1));
        assert!(sim.finish(&theirs) && pool.trim()? == 2 * MIB);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn a_reported_capture_holds_its_buffers_and_leaves_the_stream_as_cheap_as_before() -> Result<()> {
    let (sim, pool) = rig()?;
    let theirs = sim.foreign_stream()?;
    let kept = keep_reported(&sim, &theirs)?;
    let (mut earlier, mut captured) = (busy(&sim, &pool, 2 * MIB, &kept)?, pool.alloc(2 * MIB)?);
    // Any keeper's scope counts for all of them.
    let scope = keep(&sim, &theirs)?.capture_scope()?;
    sim.begin_capture(&theirs)?;
    launch(&sim, &mut captured, &kept)?;
    earlier.wait()?;
    let graph = sim.end_capture(&theirs)?;
    drop((scope, captured));

    let before = sim.calls();
    launch(&sim, &mut earlier, &kept)?;
    assert_eq!(sim.calls(), before);
    assert_eq!(pool.trim()?, 0);
    drop(graph);
    assert_eq!(pool.trim()?, 2 * MIB);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn finishing_inside_a_capture_gives_no_fence_and_ends_the_use_as_a_drop_would() -> Result<()> {
    let (sim, pool) = rig()?;
    let theirs = sim.foreign_stream()?;
    for stream in [&sim.stream()?, &keep(&sim, &theirs)?, &theirs] {
        let (mut written, read) = (pool.alloc(2 * MIB)?, pool.alloc(2 * MIB)?);
        let scope = stream.capture_scope()?;
        sim.begin_capture(stream)?;
        let before = sim.calls().of(Call::Record);
        assert!(matches!(written.use_on(stream)?.finish(), Err(Error::Busy(_))));
        assert!(matches!(read.read_on(stream)?.finish(), Err(Error::Busy(_))));
        assert_eq!(sim.calls().of(Call::Record), before);
        let graph = sim.end_capture(stream)?;
        written.wait()?;
        drop((scope, written, read));
        assert_eq!(pool.trim()?, 0);
        drop(graph);
        assert_eq!(pool.trim()?, 4 * MIB);
    }
    assert_clean(&sim);
    Ok(())
}

#[test]
fn no_prompt_fence_puts_an_event_into_a_capture_that_has_no_scope() -> Result<()> {
    let (sim, pool) = rig()?;
    let theirs = sim.foreign_stream()?;
    for stream in [sim.stream()?, keep(&sim, &theirs)?] {
        let [mut first, mut second] = [pool.alloc(2 * MIB)?, pool.alloc(2 * MIB)?];
        stream.set_eager(true);
        sim.begin_capture(&stream)?;
        let before = sim.calls().of(Call::Record);
        launch(&sim, &mut first, &stream)?;
        first.fill(1, &stream)?;
        second.copy_from(&first, &stream)?;
        drop((stream.fence(), first, second));
        assert_eq!(sim.calls().of(Call::Record), before);
        let graph = sim.end_capture(&stream)?;
        stream.synchronize()?;
        assert_eq!(pool.trim()?, 0);
        drop(graph);
        assert_eq!(pool.trim()?, 4 * MIB);
    }
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_wait_inside_a_capture_is_the_cpus() -> Result<()> {
    let (sim, pool) = rig()?;
    let (theirs, other) = (sim.foreign_stream()?, sim.stream()?);
    let (kept, mut buffer) = (keep(&sim, &theirs)?, busy(&sim, &pool, 64, &other)?);
    sim.begin_capture(&theirs)?;
    launch(&sim, &mut buffer, &kept)?;
    assert_eq!((sim.queued(&other), sim.calls().of(Call::WaitEvent)), (0, 0));
    drop(sim.end_capture(&theirs)?);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn dropping_a_kept_stream_inside_a_capture_quarantines_what_awaits_it() -> Result<()> {
    let (sim, pool) = rig()?;
    let theirs = sim.foreign_stream()?;
    let kept = keep(&sim, &theirs)?;
    drop(busy(&sim, &pool, 2 * MIB, &kept)?);
    sim.begin_capture(&theirs)?;
    drop(kept);
    drop(sim.end_capture(&theirs)?);
    assert!(sim.finish(&theirs));
    assert_eq!((pool.trim()?, pool.stats().quarantined), (0, 2 * MIB));
    assert_eq!(sim.calls().of(Call::Record), 0);
    keep(&sim, &theirs)?.synchronize()?;
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_scope_with_no_capture_asks_once_and_waits_for_no_work() -> Result<()> {
    let sim = Sim::new();
    let stream = sim.stream()?;
    sim.enqueue(&stream, || ())?;
    assert_eq!(count(&sim, Call::Capture, || stream.capture_scope().map(drop))?, 1);
    assert_eq!(sim.calls().of(Call::Wait), 0);
    Ok(())
}
