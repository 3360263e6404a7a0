//! Buffers that a graph has captured.

use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::{Error, Result};

use crate::support::*;

#[test]
fn a_buffer_dropped_during_a_capture_is_held_until_the_graph_is_released() -> Result<()> {
    for make in [Sim::stream, Sim::foreign_stream] {
        let sim = Sim::new();
        let (pool, stream, other) = (fixed(&sim, Growth::Pages, 2 * MIB), make(&sim)?, make(&sim)?);
        let mut captured = filled(&pool, MIB, 1, &stream);
        let scope = stream.capture_scope()?;
        sim.begin_capture(&stream)?;
        captured.fill(2, &stream)?;
        drop(captured);

        let elsewhere = filled(&pool, MIB, 3, &other);
        assert_eq!(out_of_memory(pool.alloc_on(MIB, &stream)).pending, MIB);
        let graph = sim.end_capture(&stream)?;
        drop(scope);
        // SAFETY: the pool holds the graph's memory.
        unsafe { graph.launch(&stream) }?;
        stream.synchronize()?;
        assert_eq!(out_of_memory(pool.alloc_on(MIB, &stream)).pending, MIB);
        drop(graph);
        assert_disjoint([&elsewhere, &pool.alloc(MIB)?]);
        assert!(sim.finish_all() && holds(&sim, &elsewhere, 3));
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn a_graph_holds_what_it_only_reads_and_lets_the_owner_go_on_using_it() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.foreign_stream()?);
    let (mut input, mut output) = (pool.alloc(256)?, pool.alloc(256)?);
    sim.begin_capture(&stream)?;
    output.copy_from(&input, &stream)?;
    let graph = sim.end_capture(&stream)?;
    for byte in [1, 2] {
        input.fill(byte, &stream)?;
        let guards = (input.read_on(&stream)?, output.use_on(&stream)?);
        // SAFETY: the guards fence both of its buffers.
        unsafe { graph.launch(&stream) }?;
        drop(guards);
        assert_eq!(output.as_slice()?, [byte; 256]);
    }
    drop((input, output));
    assert_eq!((pool.trim()?, pool.stats().pending), (0, 512));
    drop(graph);
    assert_eq!(pool.trim()?, 2 * MIB);
    Ok(())
}

#[test]
fn a_capture_that_begins_under_a_guard_holds_the_buffer() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
    let mut buffer = pool.alloc(2 * MIB)?;
    let guard = buffer.use_on(&stream)?;
    let scope = stream.capture_scope()?;
    sim.begin_capture(&stream)?;
    drop(guard);
    let graph = sim.end_capture(&stream)?;
    drop((buffer, scope));
    stream.synchronize()?;
    assert_eq!(pool.trim()?, 0);
    drop(graph);
    assert_eq!(pool.trim()?, 2 * MIB);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_capture_with_no_scope_gets_no_event() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (fixed(&sim, Growth::Pages, 2 * MIB), sim.stream()?);
    pool.alloc_on(2 * MIB, &stream)?
        .use_on(&stream)
        .and_then(|_lazy| sim.enqueue(&stream, || ()))?;
    sim.begin_capture(&stream)?;
    assert_eq!(out_of_memory(pool.alloc(1)).pending, 2 * MIB);
    drop(sim.end_capture(&stream)?);
    assert_eq!(pool.alloc(1)?.len(), 1);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_copy_with_a_slice_is_never_captured() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.foreign_stream()?);
    let mut buffer = pool.alloc(4)?;
    sim.begin_capture(&stream)?;
    assert!(matches!(buffer.upload(0, &[1; 4], &stream), Err(Error::Busy(_))));
    assert!(matches!(buffer.download(0, &mut [0; 4], &stream), Err(Error::Busy(_))));
    // SAFETY: the graph is empty.
    unsafe { sim.end_capture(&stream)?.launch(&stream) }?;
    assert_eq!(sim.queued(&stream), 0);
    Ok(())
}
