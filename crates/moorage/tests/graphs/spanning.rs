//! Guards that begin or end on the other side of a capture's edge.

use moorage::backend::sim::{Call, Sim};
use moorage::stream::GraphPool;
use moorage::{Error, Kind, Result};

use crate::capturing::*;
use crate::support::*;

#[test]
fn a_guard_around_a_capture_holds_its_buffer_if_anything_saw_the_capture() -> Result<()> {
    for (make, is_told) in
        [Sim::stream, Sim::foreign_stream].map(|it| [(it, true), (it, false)]).concat()
    {
        let sim = Sim::new();
        let (pool, stream) = (pool_of(&sim, Kind::Device)?, make(&sim)?);
        let [mut written, read, mut other] = [0; 3].map(|_| filled(&pool, 2 * MIB, 0, &stream));
        stream.synchronize()?;
        let guards = (written.use_on(&stream)?, read.read_on(&stream)?);
        let see = || if is_told { guards.0.note_capture() } else { other.fill(1, &stream) };
        let graph = capture(&sim, &stream, see)?;
        drop(guards);
        drop((written, read));
        stream.synchronize()?;
        assert_eq!((pool.trim()?, pool.stats().pending), (0, 4 * MIB));
        drop(graph);
        assert_eq!(pool.trim()?, 4 * MIB);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn a_guard_around_a_scope_whose_graph_is_unknown_holds_its_buffer_for_good() -> Result<()> {
    for make in [Sim::stream, Sim::foreign_stream] {
        let sim = Sim::new();
        let (pool, stream) = (pool_of(&sim, Kind::Device)?, make(&sim)?);
        let [mut buffer, mut later] = [0; 2].map(|_| filled(&pool, 2 * MIB, 0, &stream));
        let guard = buffer.use_on(&stream)?;
        let _graph = capture(&sim, &stream, || sim.enqueue(&stream, || ()))?;
        drop(guard);
        buffer.fill(1, &stream)?;
        later.fill(1, &stream)?;
        drop((buffer, later));
        stream.synchronize()?;
        assert_eq!((pool.trim()?, pool.stats().pending), (2 * MIB, 2 * MIB));
    }
    Ok(())
}

#[test]
fn a_guard_that_was_told_of_a_capture_holds_its_buffer_even_if_it_is_forgotten() -> Result<()> {
    let (sim, graphs) = (Sim::new(), GraphPool::new());
    let (pool, stream) = (pool_of(&sim, Kind::Device)?, sim.stream()?);
    let mut buffer = pool.alloc(2 * MIB)?;
    let guard = buffer.use_on(&stream)?;
    let graph = capture_in(&graphs, &sim, &stream, || guard.note_capture())?;
    std::mem::forget(guard);
    drop(buffer);
    stream.synchronize()?;
    assert_eq!(pool.trim()?, 0);
    drop(graph);
    assert_eq!(pool.trim()?, 2 * MIB);
    Ok(())
}

#[test]
fn the_work_from_before_a_capture_under_one_guard_gets_its_event_afterwards() -> Result<()> {
    let makers = [Sim::stream, Sim::foreign_stream, Sim::per_thread_stream];
    for (make, only_reads) in makers.map(|it| [(it, true), (it, false)]).concat() {
        let sim = Sim::new();
        let (pool, stream) = (pool_of(&sim, Kind::Pinned)?, make(&sim)?);
        let (_scope, mut buffer) = (stream.capture_scope()?, pool.alloc(64)?);
        let begin = || sim.enqueue(&stream, || ()).and_then(|()| sim.begin_capture(&stream));
        match only_reads {
            true => buffer.read_on(&stream).and_then(|_guard| begin()),
            false => buffer.use_on(&stream).and_then(|_guard| begin()),
        }?;
        assert_fails(buffer.wait(), "capturing");
        drop(sim.end_capture(&stream)?);
        buffer.wait()?;
        assert_eq!(sim.queued(&stream), 0);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn that_event_is_recorded_before_a_foreign_stream_goes() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (pool_of(&sim, Kind::Device)?, sim.foreign_stream()?);
    pool.alloc(2 * MIB)?.use_on(&stream).and_then(|_guard| sim.begin_capture(&stream))?;
    drop((sim.end_capture(&stream)?, stream));
    assert_eq!(pool.trim()?, 2 * MIB);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn only_its_own_thread_can_record_that_event_on_a_per_thread_stream() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (pool_of(&sim, Kind::Device)?, sim.per_thread_stream()?);
    let mut buffer = pool.alloc(64)?;
    buffer.use_on(&stream).and_then(|_guard| sim.begin_capture(&stream))?;
    drop(sim.end_capture(&stream)?);
    let elsewhere = std::thread::scope(|scope| scope.spawn(|| buffer.wait()).join().unwrap());
    assert!(matches!(elsewhere, Err(Error::Busy(why)) if why.contains("another thread")));
    buffer.wait()?;
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_capture_whose_stream_is_gone_leaves_its_buffers_as_cheap_as_before() -> Result<()> {
    let sim = Sim::new();
    let (pool, theirs, owned) =
        (pool_of(&sim, Kind::Device)?, sim.foreign_stream()?, sim.stream()?);
    let weights = pool.alloc(64)?;
    drop((capture_unannounced(&sim, &theirs, || weights.read_on(&theirs).map(drop))?, theirs));
    let before = sim.calls();
    let _guard = weights.read_on(&owned)?;
    assert_eq!(sim.calls(), before);
    Ok(())
}

#[test]
fn a_guard_that_cannot_learn_of_a_capture_quarantines_its_buffer() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (pool_of(&sim, Kind::Device)?, sim.stream()?);
    let mut buffer = pool.alloc(2 * MIB)?;
    let guard = buffer.use_on(&stream)?;
    let _armed = sim.fail_nth_of(Call::Capture, 0);
    assert!(guard.note_capture().is_err());
    drop(guard);
    drop(buffer);
    assert_eq!((pool.trim()?, pool.stats().quarantined), (0, 2 * MIB));
    Ok(())
}

#[test]
fn a_forgotten_guard_around_a_capture_holds_its_buffer_while_the_graph_lives() -> Result<()> {
    for stream_goes_first in [false, true] {
        let sim = Sim::new();
        let (pool, stream) = (pool_of(&sim, Kind::Device)?, sim.stream()?);
        let [mut written, read, mut other] = [0; 3].map(|_| filled(&pool, 2 * MIB, 0, &stream));
        let guards = (written.use_on(&stream)?, read.read_on(&stream)?);
        let graph = capture(&sim, &stream, || other.fill(1, &stream))?;
        std::mem::forget(guards);
        let _kept = (!stream_goes_first).then_some(stream);
        drop((written, read));
        assert!(sim.finish_all());
        assert_eq!((pool.trim()?, pool.stats().pending), (0, 4 * MIB));
        drop(graph);
        assert_eq!(pool.trim()?, if stream_goes_first { 0 } else { 4 * MIB });
    }
    Ok(())
}

#[test]
fn a_read_follows_the_launches_of_a_graph_that_a_forgotten_guard_spans() -> Result<()> {
    let (sim, graphs) = (Sim::new(), GraphPool::new());
    let (pool, stream, other) = (pool_of(&sim, Kind::Pinned)?, sim.stream()?, sim.stream()?);
    let (mut buffer, mut seen) = (pool.alloc(64)?, pool.alloc(64)?);
    std::mem::forget(buffer.use_on(&stream)?);
    let (graph, ()) = capture_in(&graphs, &sim, &stream, || seen.fill(1, &stream))?;
    launch_guarded(&graphs, &graph, &other)?;
    buffer.read_on(&stream)?.finish()?.wait()?;
    assert_eq!(sim.queued(&other), 0);
    Ok(())
}
