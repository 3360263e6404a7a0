//! One guard, and one call that copies, for many buffers.

use moorage::backend::sim::{Call, Sim, SimQueue};
use moorage::pool::{Contents, Growth};
use moorage::stream::Queue;
use moorage::{Batch, Buffer, Error, Kind, Result, Stream};

use crate::capturing::*;
use crate::rig::*;
use crate::support::*;

const COSTS: [Call; 3] = [Call::WaitEvent, Call::Record, Call::Capture];

/// Runs `test` with an owned, a kept and a foreign stream.
fn on_each_kind(test: impl Fn(&Rig, &Stream) -> Result<()>) -> Result<()> {
    let rig = Rig::new();
    let theirs = rig.sim.foreign_stream()?;
    // SAFETY: `theirs` is dropped last, and graphs are launched on it.
    let kept = unsafe { rig.sim.kept_stream(theirs.raw()) }?;
    [rig.sim.stream()?, kept, rig.sim.foreign_stream()?]
        .iter()
        .try_for_each(|it| test(&rig, it))?;
    assert_clean(&rig.sim);
    Ok(())
}

#[test]
fn a_guard_waits_once_for_each_other_stream_and_records_one_event() -> Result<()> {
    on_each_kind(|rig, stream| {
        let pool = rig.blocks(Kind::Device, 16).build()?;
        let mut blocks = take(&pool, 64);
        // Each has an event of its own, and a later one than the block before.
        for (index, block) in blocks.iter_mut().enumerate() {
            block.fill(1, [&rig.compute, &rig.other][index % 2])?;
        }
        let (prefix, own) = blocks.split_at_mut(48);
        let [waits, records, questions] = rig.count(COSTS, || {
            let step = Batch::new().read(&*prefix).write(own).use_on(stream)?;
            rig.enqueue_check(step.spans(), 1, stream)?;
            rig.enqueue_write(&step.spans()[48..], 2, stream)
        })?;
        assert!((waits, records) == (2, 1) && questions <= 2, "{waits}, {records}, {questions}");

        blocks[0].fill(3, &rig.other)?;
        rig.expect(&blocks[63], 2, &rig.compute)?;
        [&rig.other, &rig.compute, stream].into_iter().try_for_each(Stream::synchronize)
    })
}

#[test]
fn on_one_plain_stream_a_guard_calls_no_driver_unless_it_is_finished() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.blocks(Kind::Device, 16).build()?;
    let (prefix, mut own) = (take(&pool, 8), take(&pool, 8));
    let mut step = |finishes: bool| {
        rig.count(COSTS, || {
            let guard = Batch::new().read(&prefix).write(&mut own).use_on(&rig.compute)?;
            if finishes { guard.finish().map(drop) } else { Ok(()) }
        })
    };
    assert_eq!([step(false)?, step(false)?, step(true)?], [[0; 3], [0; 3], [0, 1, 1]]);
    assert!(Batch::new().use_on(&rig.compute)?.finish()?.wait().is_ok());
    Ok(())
}

#[test]
fn no_block_is_reused_under_a_guards_work_even_if_the_guard_is_forgotten() -> Result<()> {
    for forgets in [false, true] {
        let rig = Rig::new();
        let pool = rig.blocks(Kind::Device, 2).quota(2).build()?;
        let (read, mut written) = (pool.acquire()?, pool.acquire()?);
        let guard = Batch::new().read([&read]).write([&mut written]).use_on(&rig.compute)?;
        rig.sim.enqueue(&rig.compute, || ())?;
        if forgets {
            std::mem::forget(guard)
        } else {
            drop(guard)
        }
        drop((read, written));
        assert!(pool.try_acquire()?.is_none() && rig.sim.finish_all());
        assert_eq!(take(&pool, 2).len(), 2);
    }
    Ok(())
}

#[test]
fn a_guard_that_cannot_begin_leaves_no_guard_open() -> Result<()> {
    let (rig, elsewhere) = (Rig::new(), Sim::new());
    let [awake, asleep] = [(); 2].map(|()| rig.pool(Growth::Pages).suspendable().build().unwrap());
    let (mut fine, sleeping) = (awake.alloc(BLOCK)?, asleep.alloc(BLOCK)?);
    let far = on_device(&elsewhere, Growth::Pages).build()?.alloc(BLOCK)?;
    asleep.suspend(Contents::Discard)?;
    let mut begin =
        |with| Batch::new().write([&mut fine]).read([with]).use_on(&rig.compute).map(drop);
    assert_eq!(begin(&sleeping), Err(Error::Suspended));
    assert!(matches!(begin(&far), Err(Error::WrongDevice { .. })));

    let guard = Batch::new().write([&mut fine]).use_on(&rig.compute)?;
    assert_fails(awake.suspend(Contents::Discard), "guards that have not ended: 1");
    drop(guard);
    awake.suspend(Contents::Discard).map(drop)
}

#[test]
fn a_captured_guard_and_a_captured_copy_hold_every_block_for_the_graph() -> Result<()> {
    on_each_kind(|rig, stream| {
        let pool = rig.blocks(Kind::Device, 2).quota(8).build()?;
        let (mut sources, mut targets) = (take(&pool, 4), take(&pool, 4));
        let (graph, ()) = capture(&rig.sim, stream, || {
            let step = Batch::new().write(&mut sources).use_on(stream)?;
            rig.enqueue_write(step.spans(), 7, stream)?;
            drop(step);
            Buffer::copy_batch(&mut targets, &sources, stream)
        })?;
        launch(&graph, stream)?;
        stream.synchronize()?;
        assert!(targets.iter().all(|target| holds(&rig.sim, target, 7)));
        drop((sources, targets));
        assert!(pool.try_acquire()?.is_none());
        drop(graph);
        assert_eq!(take(&pool, 8).len(), 8);
        Ok(())
    })
}

#[test]
fn a_guard_that_spans_a_capture_is_told_of_it_once() -> Result<()> {
    let rig = Rig::new();
    let (pool, stream) = (rig.blocks(Kind::Device, 4).quota(4).build()?, rig.sim.foreign_stream()?);
    let (read, mut written) = (take(&pool, 2), take(&pool, 2));
    let guard = Batch::new().read(&read).write(&mut written).use_on(&stream)?;
    let note = || rig.count([Call::Capture], || guard.note_capture());
    let (_graph, questions) = capture_unannounced(&rig.sim, &stream, note)?;
    drop(guard);
    drop((read, written));
    assert!(questions == [1] && rig.sim.finish_all() && pool.try_acquire()?.is_none());
    Ok(())
}

fn copy_on_a_stream_that_joined_through_the_driver(as_batch: bool) -> Result<()> {
    let rig = Rig::new();
    let (main, side, third) = (&rig.compute, &rig.other, rig.sim.stream()?);
    let pool = rig.pool(Growth::Segments).build()?;
    let edge = |from: &Stream, to: &Stream| {
        let event = from.downcast::<SimQueue>().unwrap().record_in_capture()?;
        to.downcast::<SimQueue>().unwrap().wait_event(&*event).map(drop)
    };
    let (mut input, mut output) = (pool.alloc(64)?, filled(&pool, 64, 0, &third));
    let (graph, ()) = capture(&rig.sim, main, || {
        edge(main, side)?;
        input.fill(1, main)?;
        match as_batch {
            true => Buffer::copy_batch([&mut output], [&input], side),
            false => output.copy_from(&input, side),
        }?;
        edge(side, main)
    })?;
    launch(&graph, main)?;
    assert_eq!(first_byte(&output, main)?, 1);
    Ok(())
}

#[test]
fn a_batch_sees_that_its_stream_joined_a_capture_through_the_driver() -> Result<()> {
    copy_on_a_stream_that_joined_through_the_driver(false)?;
    copy_on_a_stream_that_joined_through_the_driver(true)
}
