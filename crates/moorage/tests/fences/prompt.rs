//! A fence waits for no later work wherever someone may wait for it. Only a plain guard is lazy.

use moorage::backend::host::Host;
use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, Growth, Request};
use moorage::region::Domains;
use moorage::typed::ShadowPool;
use moorage::{Access, Buffer, Error, Kind, Pool, Result, Stream};

use crate::probes::*;
use crate::support::*;

fn rig() -> Result<(Sim, Pool, Stream)> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    Ok((sim, pool, stream))
}

fn exposing(sim: &Sim) -> Domains {
    // SAFETY: there is no peer.
    unsafe { Domains::new().expose(sim.domain().domain(), Access::REMOTE_READ) }
}

#[test]
fn a_plain_guard_calls_no_driver_and_its_fence_lands_behind_later_work() -> Result<()> {
    let (sim, pool, stream) = rig()?;
    let (mut written, mut read) = (pool.alloc(64)?, pool.alloc(64)?);
    let before = sim.calls();
    for _ in 0..50 {
        launch(&sim, &mut written, &stream)?;
        launch_reader(&sim, &written, &stream)?;
    }
    assert_eq!(sim.calls(), before);
    assert!(waits_for_later_work(&sim, &mut written, &stream));
    launch_reader(&sim, &read, &stream)?;
    assert!(waits_for_later_work(&sim, &mut read, &stream));
    assert_eq!(sim.calls().of(Call::Record), 2);
    Ok(())
}

#[test]
fn a_finished_use_records_one_event_and_waits_for_just_its_own_work() -> Result<()> {
    for only_reads in [false, true] {
        let (sim, pool, stream) = rig()?;
        let mut buffer = pool.alloc(64)?;
        let kernel = || sim.enqueue(&stream, || ());
        let fence = match only_reads {
            true => buffer.read_on(&stream).and_then(|guard| kernel().and(guard.finish())),
            false => buffer.use_on(&stream).and_then(|guard| kernel().and(guard.finish())),
        }?;
        assert_eq!((sim.calls().of(Call::Record), fence.poll()?), (1, false));
        assert!(matches!(buffer.try_as_mut_slice(), Err(Error::Busy(_))));
        assert_eq!(buffer.try_as_slice().is_ok(), only_reads);
        assert!(!waits_for_later_work(&sim, &mut buffer, &stream) && fence.poll()?);
        assert_eq!(sim.calls().of(Call::Record), 1);
    }
    Ok(())
}

#[test]
fn finishing_costs_one_event_on_every_kind_of_stream() -> Result<()> {
    let (sim, pool, eager) = rig()?;
    eager.set_eager(true);
    let theirs = sim.foreign_stream()?;
    for stream in [&eager, &theirs, &keep(&sim, &theirs)?, &sim.per_thread_stream()?] {
        let mut buffer = pool.alloc(64)?;
        assert_eq!(count(&sim, Call::Record, || buffer.use_on(stream)?.finish())?, 1);
        assert_eq!(count(&sim, Call::Record, || buffer.read_on(stream)?.finish())?, 1);
    }
    assert!(pool.alloc(64)?.use_on(&Host::stream())?.finish()?.poll()?);
    Ok(())
}

#[test]
fn one_finished_use_covers_the_plain_guards_that_ended_before_it() -> Result<()> {
    let (sim, pool, stream) = rig()?;
    let (mut earlier, mut last) = (busy(&sim, &pool, 64, &stream)?, pool.alloc(64)?);
    last.use_on(&stream)?.finish()?;
    assert!(!waits_for_later_work(&sim, &mut earlier, &stream));
    assert_eq!(sim.calls().of(Call::Record), 1);
    Ok(())
}

#[test]
fn a_full_pool_reuses_a_finished_buffer_while_its_stream_is_in_a_long_kernel() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let (pool, stream) = (fixed(&sim, growth, 2 * MIB), sim.stream()?);
        pool.alloc(2 * MIB)?.use_on(&stream).and_then(|guard| {
            sim.enqueue(&stream, || ())?;
            guard.finish()
        })?;
        assert!(sim.finish(&stream));
        let _long_kernel = sim.stall(&stream);
        assert_eq!(pool.alloc(2 * MIB)?.len(), 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_finish_that_gets_no_event_says_so_and_quarantines_the_buffer() -> Result<()> {
    for call in [Call::Capture, Call::Record] {
        let (sim, pool, stream) = rig()?;
        let mut buffer = pool.alloc(2 * MIB)?;
        sim.fail_nth_of(call, 0);
        assert_fails(buffer.use_on(&stream)?.finish(), "an injected failure");
        assert_fails(buffer.wait(), "an injected failure");
        drop(buffer);
        assert_eq!((pool.trim()?, pool.stats().quarantined), (0, 2 * MIB));
    }
    Ok(())
}

#[test]
fn finishing_a_shadow_pools_guard_records_one_event_for_all_its_slabs() -> Result<()> {
    let (sim, pinned, stream) = rig()?;
    let mut objects = ShadowPool::new(on_device(&sim, Growth::Pages).build()?, pinned)?;
    let other = sim.stream()?;
    for len in [8, 80, 800, 80_000] {
        objects.alloc_bytes(len, 8, &stream)?;
    }
    let (guard, before) = (objects.use_on(&stream)?, sim.calls().of(Call::Record));
    sim.enqueue(&stream, || ())?;
    let fence = guard.finish()?;
    assert_eq!((sim.calls().of(Call::Record) - before, fence.poll()?), (1, false));
    let _later = sim.stall(&stream);
    objects.download_all(&other)?;
    assert!(sim.finish(&other) && fence.poll()?);
    Ok(())
}

#[test]
fn an_eager_stream_ends_every_use_with_an_event_until_it_is_made_lazy_again() -> Result<()> {
    let (sim, pool, owned) = rig()?;
    let theirs = sim.foreign_stream()?;
    for stream in [owned, keep(&sim, &theirs)?] {
        let mut buffer = pool.alloc(64)?;
        for eager in [true, false, true] {
            // The setting is the stream's, and not one handle's.
            stream.clone().set_eager(eager);
            let events = usize::from(eager);
            assert_eq!(count(&sim, Call::Record, || launch(&sim, &mut buffer, &stream))?, events);
            assert_eq!(waits_for_later_work(&sim, &mut buffer, &stream), !eager);
            assert_eq!(
                count(&sim, Call::Record, || launch_reader(&sim, &buffer, &stream))?,
                events
            );
            assert_eq!(waits_for_later_work(&sim, &mut buffer, &stream), !eager);
        }
    }
    Ok(())
}

#[test]
fn a_stream_that_turns_eager_under_a_guard_ends_that_use_with_an_event() -> Result<()> {
    let (sim, pool, stream) = rig()?;
    let (mut earlier, mut buffer) = (pool.alloc(64)?, busy(&sim, &pool, 64, &stream)?);
    let guard = buffer.use_on(&stream)?;
    stream.set_eager(true);
    drop(guard);
    assert!(!waits_for_later_work(&sim, &mut buffer, &stream));

    // A fence that was left lazy can still get its event.
    stream.set_eager(false);
    launch(&sim, &mut earlier, &stream)?;
    stream.set_eager(true);
    assert!(waits_for_later_work(&sim, &mut earlier, &stream));
    Ok(())
}

#[test]
fn a_foreign_stream_cannot_be_made_lazy() -> Result<()> {
    let (sim, pool, _) = rig()?;
    let (foreign, mut buffer) = (sim.foreign_stream()?, pool.alloc(64)?);
    foreign.set_eager(false);
    // SAFETY: nothing is captured.
    unsafe { foreign.report_captures() };
    assert_eq!(count(&sim, Call::Record, || launch(&sim, &mut buffer, &foreign))?, 1);
    Ok(())
}

#[test]
fn a_streams_fence_passes_with_the_work_before_it() -> Result<()> {
    let sim = Sim::new();
    let theirs = sim.foreign_stream()?;
    for stream in [&sim.stream()?, &keep_reported(&sim, &theirs)?, &theirs] {
        let after_a_kernel = |_| sim.enqueue(stream, || ()).and_then(|()| stream.fence());
        let fences = (0..4).map(after_a_kernel).collect::<Result<Vec<_>>>()?;
        for ran in 0..=4 {
            assert_eq!(fences.iter().filter(|fence| fence.poll() == Ok(true)).count(), ran);
            sim.advance(stream, 1);
        }
    }
    assert_eq!(sim.calls().of(Call::Record), 3 * 4);
    Ok(())
}

#[test]
fn each_fill_and_copy_records_one_event_for_both_its_ends() -> Result<()> {
    type Operation = fn(&mut Buffer, &Buffer, &Stream) -> Result<()>;
    let operations: [Operation; 4] = [
        |target, _, stream| target.fill(1, stream),
        |target, _, stream| target.fill_range(8..16, 1, stream),
        |target, source, stream| target.copy_from(source, stream),
        |target, source, stream| target.copy_range_from(1, source, 2..4, stream),
    ];
    for (operation, looks_at_source) in operations.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        let (sim, pool, stream) = rig()?;
        let mut ends = [pool.alloc(64)?, pool.alloc(64)?];
        let [target, source] = &mut ends;
        operation(target, source, &stream)?;
        assert!(!waits_for_later_work(&sim, &mut ends[looks_at_source], &stream));
        assert_eq!(sim.calls().of(Call::Record), 1);
    }
    Ok(())
}

#[test]
fn the_fill_of_a_zeroed_request_waits_for_no_later_work() -> Result<()> {
    let (sim, pool, stream) = rig()?;
    let mut buffer = pool.alloc_with(Request::new(64).on(&stream).zeroed())?;
    assert!(!waits_for_later_work(&sim, &mut buffer, &stream));
    assert_eq!(buffer.try_as_slice()?, [0; 64]);
    Ok(())
}

#[test]
fn once_a_buffer_has_been_on_two_streams_each_use_ends_with_an_event() -> Result<()> {
    for second_only_reads in [false, true] {
        let (sim, pool, first) = rig()?;
        let (second, mut buffer) = (sim.stream()?, busy(&sim, &pool, 64, &first)?);
        match second_only_reads {
            true => launch_reader(&sim, &buffer, &second),
            false => launch(&sim, &mut buffer, &second),
        }?;
        // One event is the first stream's, whose lazy fence the second had to wait for.
        assert_eq!(sim.calls().of(Call::Record), 2);
        assert!(!waits_for_later_work(&sim, &mut buffer, &second));
        for stream in [&second, &first, &first] {
            assert_eq!(count(&sim, Call::Record, || launch(&sim, &mut buffer, stream))?, 1);
            assert!(!waits_for_later_work(&sim, &mut buffer, stream));
        }
    }
    Ok(())
}

#[test]
fn two_buffers_that_take_turns_on_two_streams_let_those_overlap() -> Result<()> {
    let (sim, pool, producer) = rig()?;
    let (consumer, mut buffers) = (sim.stream()?, [pool.alloc(64)?, pool.alloc(64)?]);
    for buffer in &mut buffers {
        launch(&sim, buffer, &producer)?;
        launch_reader(&sim, buffer, &consumer)?;
    }
    assert!(sim.finish_all());
    buffers.iter_mut().try_for_each(|buffer| launch(&sim, buffer, &producer))?;
    launch_reader(&sim, &buffers[0], &consumer)?;
    assert!(sim.finish(&consumer));
    assert_eq!(sim.queued(&producer), 1);
    Ok(())
}

#[test]
fn the_next_owner_of_bytes_that_were_on_two_streams_is_lazy_again() -> Result<()> {
    for len in SIZES {
        let (sim, pool, first) = rig()?;
        let (second, mut shared) = (sim.stream()?, busy(&sim, &pool, len, &first)?);
        launch(&sim, &mut shared, &second)?;
        let (address, before) = ({ shared }.address(), sim.calls());
        let mut heir = busy(&sim, &pool, len, &second)?;
        launch(&sim, &mut heir, &second)?;
        assert_eq!((heir.address(), sim.calls()), (address, before));
    }
    Ok(())
}

#[test]
fn a_pool_that_exposes_its_memory_lends_without_waiting_for_later_work() -> Result<()> {
    let (sim, _, stream) = rig()?;
    let pool = on_pinned(&sim).domains(exposing(&sim)).build()?;
    let blocks =
        BlockPool::builder(sim.source(Kind::Pinned)?, 64).domains(exposing(&sim)).build()?;
    for mut buffer in [pool.alloc(64)?, pool.alloc(2 * MIB)?, blocks.acquire()?] {
        assert_eq!(count(&sim, Call::Record, || launch(&sim, &mut buffer, &stream))?, 1);
        assert_eq!(count(&sim, Call::Record, || launch_reader(&sim, &buffer, &stream))?, 1);
        assert!(sim.finish(&stream));
        let _awaits_the_reply = sim.stall(&stream);
        complete(buffer.try_lend(Access::REMOTE_READ)?.1);
    }
    Ok(())
}

#[test]
fn a_pool_that_opts_out_or_registers_only_for_itself_stays_lazy() -> Result<()> {
    let (sim, _, stream) = rig()?;
    let opted_out = on_pinned(&sim).lazy_fences().domains(exposing(&sim)).build()?;
    let local = on_pinned(&sim).require(sim.domain().domain()).build()?;
    let blocks = BlockPool::builder(sim.source(Kind::Pinned)?, 64);
    let blocks = blocks.domains(exposing(&sim)).lazy_fences().build()?;
    for mut buffer in [opted_out.alloc(64)?, local.alloc(64)?, blocks.acquire()?] {
        let before = sim.calls();
        launch(&sim, &mut buffer, &stream)?;
        launch_reader(&sim, &buffer, &stream)?;
        assert_eq!(sim.calls(), before);
        assert!(waits_for_later_work(&sim, &mut buffer, &stream));

        buffer.use_on(&stream)?.finish()?;
        assert!(!waits_for_later_work(&sim, &mut buffer, &stream));
        buffer.fill(0, &stream)?;
        assert!(!waits_for_later_work(&sim, &mut buffer, &stream));
    }
    Ok(())
}
