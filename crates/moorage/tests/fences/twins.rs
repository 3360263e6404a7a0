//! A freed object's twin stays as it is until the caller's own copies of it have run.

use std::sync::mpsc::{self, Receiver};

use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::typed::{Shadow, ShadowPool};
use moorage::{Address, Pool, Result, Stream, Ticket};

use crate::probes::*;
use crate::support::*;

const OLD: u8 = 0x11;
const NEW: u8 = 0x22;

struct Rig {
    objects: ShadowPool,
    pinned: Pool,
    stream: Stream,
    sim: Sim,
}

impl Rig {
    fn new() -> Result<Self> {
        let sim = Sim::new();
        let pinned = on_pinned(&sim).build()?;
        let objects = ShadowPool::new(on_device(&sim, Growth::Pages).build()?, pinned.clone())?;
        Ok(Self { objects, pinned, stream: sim.stream()?, sim })
    }

    /// An object whose twin has only `byte`, and the address of that twin.
    fn object(&mut self, len: usize, byte: u8) -> Result<(Shadow<[u8]>, Address)> {
        let object = self.objects.alloc_bytes(len, 8, &self.stream)?;
        let twin = self.objects.twin_mut(object.address())?;
        twin.fill(byte);
        Ok((object, Address::of(twin.as_mut_ptr())))
    }

    /// Enqueues the caller's own copy of a twin's first byte, under the pool's guard.
    fn copy_out(&mut self, twin: Address, stream: &Stream) -> Result<Receiver<u8>> {
        let (target, copied) = mpsc::channel();
        // SAFETY: the pinned pool keeps the twin mapped, and no slice of it is alive as streams run.
        let copy = move || target.send(unsafe { twin.as_ptr::<u8>().read() }).unwrap();
        self.objects.use_on(stream).and_then(|_guard| self.sim.enqueue(stream, copy))?;
        Ok(copied)
    }
}

#[test]
fn no_later_object_changes_a_twin_that_a_copy_is_yet_to_read() -> Result<()> {
    // Among neighbours, as the last of its slab, and with a slab to itself.
    for (len, neighbours) in [(24, 1), (4096, 15), (24, 0), (100_000, 0)] {
        for kind in 0..4 {
            let mut rig = Rig::new()?;
            let theirs = rig.sim.foreign_stream()?;
            let copier = match kind {
                0 => rig.stream.clone(),
                1 => rig.sim.stream()?,
                2 => keep(&rig.sim, &theirs)?,
                _ => theirs.clone(),
            };
            (0..neighbours).try_for_each(|_| rig.object(len, 0).map(drop))?;
            let (old, twin) = rig.object(len, OLD)?;
            let copied = rig.copy_out(twin, &copier)?;
            rig.objects.free(old, &rig.stream)?;
            for _ in 0..20 {
                assert_ne!(rig.object(len, NEW)?.1, twin);
            }
            assert!(copied.try_recv().is_err() && rig.sim.finish_all());
            assert_eq!(copied.try_recv(), Ok(OLD));
            assert_clean(&rig.sim);
        }
    }
    Ok(())
}

#[test]
fn the_slot_comes_back_once_the_copy_has_run() -> Result<()> {
    let mut rig = Rig::new()?;
    // These fill one slab.
    let all = (0..8).map(|_| rig.object(8192, OLD)).collect::<Result<Vec<_>>>()?;
    let ((old, twin), stream) = (all[3], rig.stream.clone());
    let copied = rig.copy_out(twin, &stream)?;
    rig.objects.free(old, &stream)?;
    assert!(rig.sim.finish_all());
    let live = rig.pinned.stats().live;
    assert_eq!((rig.object(8192, NEW)?.1, rig.pinned.stats().live), (twin, live));
    assert_eq!(copied.try_recv(), Ok(OLD));
    Ok(())
}

#[test]
fn a_twin_that_was_never_under_a_guard_is_reused_at_once() -> Result<()> {
    let mut rig = Rig::new()?;
    let (_neighbour, (old, twin)) = (rig.object(24, 0)?, rig.object(24, OLD)?);
    rig.objects.free(old, &rig.stream)?;
    assert_eq!((rig.object(24, NEW)?.1, rig.sim.queued(&rig.stream)), (twin, 3));
    Ok(())
}

#[test]
fn a_graph_that_copies_a_twin_keeps_it_until_the_graph_is_released() -> Result<()> {
    let mut rig = Rig::new()?;
    let all = (0..8).map(|_| rig.object(8192, OLD)).collect::<Result<Vec<_>>>()?;
    let ((old, twin), capturer) = (all[0], rig.sim.foreign_stream()?);
    rig.sim.begin_capture(&capturer)?;
    let copied = rig.copy_out(twin, &capturer)?;
    let graph = rig.sim.end_capture(&capturer)?;
    rig.objects.free(old, &rig.stream)?;
    rig.stream.synchronize()?;
    for _ in 0..8 {
        assert_ne!(rig.object(8192, NEW)?.1, twin);
    }
    // SAFETY: the pool keeps the twin for the graph.
    unsafe { graph.launch(&capturer) }?;
    drop(graph);
    assert!(rig.sim.finish_all());
    assert_eq!((copied.try_recv(), rig.object(8192, NEW)?.1), (Ok(OLD), twin));
    Ok(())
}

#[test]
fn the_twins_of_a_dropped_shadow_pool_stay_pending_in_the_host_pool() -> Result<()> {
    let (mut rig, (ticket, transfer)) = (Rig::new()?, Ticket::new());
    let ((_, twin), stream) = (rig.object(100_000, OLD)?, rig.stream.clone());
    let (copied, held) = (rig.copy_out(twin, &stream)?, rig.pinned.stats().live);
    rig.objects.hold_until(&transfer);
    drop(rig.objects);
    assert!(rig.sim.finish_all());
    assert_eq!((copied.try_recv(), rig.pinned.trim()?), (Ok(OLD), 0));
    assert_eq!(rig.pinned.stats().pending, held);
    complete(ticket);
    assert!(rig.pinned.trim()? >= held);
    Ok(())
}

#[test]
fn a_loop_that_frees_under_guards_needs_a_bounded_number_of_slabs() -> Result<()> {
    let mut rig = Rig::new()?;
    let stream = rig.stream.clone();
    for round in 0..400 {
        let (object, twin) = rig.object(8192, OLD)?;
        let copied = rig.copy_out(twin, &stream)?;
        // One object in forty stays, so the slabs never go back whole.
        if round % 40 != 0 {
            rig.objects.free(object, &stream)?;
        }
        assert!(rig.sim.finish_all() && copied.try_recv() == Ok(OLD));
    }
    assert!(rig.pinned.stats().live <= 2 * 64 * KIB);
    Ok(())
}

#[test]
fn slabs_that_a_graph_holds_do_not_hide_the_free_slots_of_others() -> Result<()> {
    let mut rig = Rig::new()?;
    let (stream, capturer) = (rig.stream.clone(), rig.sim.foreign_stream()?);
    let captured = (0..20 * 8).map(|_| rig.object(8192, OLD)).collect::<Result<Vec<_>>>()?;
    rig.sim.begin_capture(&capturer)?;
    drop(rig.objects.use_on(&capturer)?);
    let _graph = rig.sim.end_capture(&capturer)?;
    captured.iter().step_by(8).try_for_each(|&(object, _)| rig.objects.free(object, &stream))?;

    // In each round, eight objects come and seven of them go.
    let before = rig.pinned.stats().live;
    for _ in 0..40 {
        let objects = (0..8).map(|_| rig.object(8192, NEW)).collect::<Result<Vec<_>>>()?;
        rig.objects.use_on(&stream).and_then(|_guard| rig.sim.enqueue(&stream, || ()))?;
        objects[1..].iter().try_for_each(|&(object, _)| rig.objects.free(object, &stream))?;
        assert!(rig.sim.finish_all());
    }
    let slabs = (rig.pinned.stats().live - before) / (64 * KIB);
    assert!(slabs <= 10, "{slabs} slabs for 40 objects");
    Ok(())
}
