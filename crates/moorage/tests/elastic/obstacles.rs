//! What a pool waits for before it sleeps, and what keeps it awake.

use std::sync::Arc;

use moorage::backend::sim::Call;
use moorage::pool::{Contents, Growth};
use moorage::region::DomainId;
use moorage::stream::GraphPool;
use moorage::typed::ShadowPool;
use moorage::{Access, ByteSize, Error, Obstacles, Pool, Result, Ticket};

use crate::capturing::*;
use crate::registered::*;
use crate::support::*;

/// What is in the way. The pool must still work.
#[track_caller]
fn obstacles(pool: &Pool) -> Obstacles {
    let refused = pool.suspend(Contents::Discard);
    assert!(!pool.is_suspended() && pool.alloc(KIB).is_ok());
    match refused {
        Err(Error::CannotSuspend(obstacles)) => obstacles,
        other => panic!("{other:?} names no obstacle"),
    }
}

#[test]
fn it_waits_for_the_streams_of_live_and_dropped_buffers() -> Result<()> {
    let rig = Rig::new();
    let pool = on_device(&rig.sim, Growth::Pages).suspendable().build()?;
    let streams = [rig.sim.stream()?, rig.sim.foreign_stream()?, rig.sim.stream()?];
    let mut live = pool.alloc(MIB)?;
    let guard = live.use_on(&streams[0])?;
    rig.sim.enqueue(&streams[0], || ())?;
    drop((guard, filled(&pool, 4 * MIB, 1, &streams[1])));
    rig.sim.enqueue(&streams[2], || ())?;
    live.hold_until(streams[2].fence()?);
    let unrelated = rig.sim.stream()?;
    let _stall = rig.sim.stall(&unrelated);

    pool.suspend(Contents::Discard)?;
    assert_eq!(streams.each_ref().map(|stream| rig.sim.queued(stream)), [0; 3]);
    assert_clean(&rig.sim);
    Ok(())
}

#[test]
fn it_waits_for_launches_with_or_without_a_guard() -> Result<()> {
    let (rig, graphs) = (Rig::new(), GraphPool::new());
    let (pool, other) = (rig.sleeper(), rig.sim.stream()?);
    let mut buffer = pool.alloc(KIB)?;
    let (graph, ()) = capture_in(&graphs, &rig.sim, &rig.stream, || buffer.fill(1, &rig.stream))?;
    let guard = graphs.launch_on(&other)?;
    assert_eq!(obstacles(&pool).guards, 1);
    launch(&graph, &other)?;
    drop(guard);
    launch(&graph, &rig.stream)?;

    pool.suspend(Contents::Discard)?;
    assert_eq!([&other, &rig.stream].map(|stream| rig.sim.queued(stream)), [0; 2]);
    assert_clean(&rig.sim);
    Ok(())
}

#[test]
fn a_stream_that_is_stalled_capturing_or_failed_keeps_it_awake() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().suspendable().patience(BRIEFLY).build()?;
    let stall = rig.sim.stall(&rig.stream);
    let mut buffer = filled(&pool, KIB, 1, &rig.stream);
    assert!(matches!(pool.suspend(Contents::Discard), Err(Error::Timeout { .. })));
    drop(stall);

    capture(&rig.sim, &rig.stream, || {
        buffer.fill(2, &rig.stream)?;
        assert_fails(pool.suspend(Contents::Discard), "capturing");
        Ok(())
    })?;

    let _failure = rig.sim.fail_nth_of(Call::Record, 0);
    let failure = buffer.fill(3, &rig.stream).unwrap_err();
    assert_eq!((pool.suspend(Contents::Discard), pool.is_suspended()), (Err(failure), false));
    Ok(())
}

#[test]
fn loans_and_tickets_are_counted() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.sleeper();
    let (_loan, first) = pool.alloc(KIB)?.lend(Access::REMOTE_READ)?;
    let (_, second) = pool.alloc(KIB)?.lend(Access::LOCAL)?;
    let ((third, fence), mut held) = (Ticket::new(), pool.alloc(KIB)?);
    held.hold_until(fence);
    assert_eq!(obstacles(&pool).loans, 3);
    assert_fails(pool.suspend(Contents::Discard), "loans that have not ended: 3");

    [first, second, third].into_iter().for_each(complete);
    pool.suspend(Contents::Discard)?;
    pool.resume()?;
    drop(held.lend(Access::LOCAL)?);
    assert_eq!(obstacles(&pool).abandoned, 1);
    Ok(())
}

#[test]
fn guards_are_counted_until_their_buffer_shows_that_they_are_gone() -> Result<()> {
    let rig = Rig::new();
    let (pool, stream) = (rig.builder().lazy_fences().suspendable().build()?, &rig.stream);
    // The second time, the buffers come from the cache and their stream is the same.
    for _ in 0..2 {
        let (mut written, read) = (pool.alloc_on(KIB, stream)?, pool.alloc_on(KIB, stream)?);
        let guards = (written.use_on(stream)?, read.read_on(stream)?, read.read_on(stream)?);
        assert_eq!(obstacles(&pool).guards, 3);
        std::mem::forget(guards);
        drop(written.use_on(stream)?);
        assert_eq!(obstacles(&pool).guards, 2);
        rig.sim.enqueue(stream, || ())?;
    }
    pool.suspend(Contents::Discard)?;
    assert_eq!(rig.sim.queued(stream), 0);
    Ok(())
}

#[test]
fn a_registration_that_cannot_be_revoked_is_in_the_way_only_once_it_is_given_out() -> Result<()> {
    let (rig, domain) = (Rig::new(), Arc::new(PlainDomain::default()));
    let pool = rig.builder().require(domain.clone()).suspendable().build()?;
    let buffer = pool.alloc(KIB)?;
    assert!(buffer.describe(Access::REMOTE_READ).is_ok() && buffer.refusals().is_empty());
    pool.suspend(Contents::Discard)?;
    assert!(domain.keys.lock().unwrap().is_empty());
    pool.resume()?;

    assert!(buffer.registration(DomainId(1)).is_some());
    assert_eq!(obstacles(&pool).handles, 1);
    drop(buffer);
    let _next_owner = pool.alloc(KIB)?;
    pool.suspend(Contents::Discard).map(drop)
}

#[test]
fn contents_that_cannot_be_kept_stay_where_they_are() -> Result<()> {
    let rig = Rig::new();
    let (pool, stream) = (rig.sleeper(), &rig.stream);
    let buffer = filled(&pool, 4 * MIB, 1, stream);
    let descriptor = buffer.describe(Access::REMOTE_READ)?;
    let small = on_pinned(&rig.sim).limit(ByteSize(MIB)).build()?;
    let of_host = &moorage::Device::open("host")?.stream()?;

    assert_fails(pool.suspend(Contents::Keep { store: &pool, stream }), "could lose the contents");
    assert_fails(pool.suspend(Contents::Keep { store: &small, stream }), "out of memory");
    assert_fails(pool.suspend(Contents::Keep { store: &small, stream: of_host }), "cannot reach");
    let failure = rig.sim.fail_nth_of(Call::Copy, 0);
    assert!(pool.suspend(rig.keep()).is_err() && failure.fired());
    assert!(!pool.is_suspended() && pool.is_current(&descriptor) && holds(&rig.sim, &buffer, 1));
    assert_eq!(rig.store.stats().live, 0);
    Ok(())
}

#[test]
fn a_pool_that_was_not_built_to_sleep_says_how_to() -> Result<()> {
    let pool = Rig::new().builder().build()?;
    assert_fails(pool.suspend(Contents::Discard), "`suspendable`");
    assert_fails(on_pinned(&Rig::new().sim).suspendable().build(), "cannot grow by pages");
    Ok(())
}

#[test]
fn a_request_that_waits_is_told_that_the_pool_sleeps() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().suspendable().limit(ByteSize(4 * MIB)).build()?;
    let stall = rig.sim.stall(&rig.stream);
    drop(filled(&pool, 4 * MIB, 1, &rig.stream));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.alloc(4 * MIB).map(drop));
        std::thread::sleep(BRIEFLY);
        let sleeper = scope.spawn(|| pool.suspend(Contents::Discard));
        assert_eq!(waiter.join().unwrap(), Err(Error::Suspended));
        drop(stall);
        assert_eq!(sleeper.join().unwrap(), Ok(4 * MIB));
    });
    Ok(())
}

#[test]
fn a_guard_that_is_forgotten_in_a_capture_hides_no_launch() -> Result<()> {
    let (rig, graphs) = (Rig::new(), GraphPool::new());
    let (pool, stream) = (rig.sleeper(), &rig.stream);
    let mut buffer = pool.alloc(4 * MIB)?;
    let forget = || buffer.use_on(stream).map(std::mem::forget);
    let _graph = capture_in(&graphs, &rig.sim, stream, forget)?;
    drop(buffer);
    let _guard = graphs.launch_on(stream)?;
    assert_eq!(obstacles(&pool).guards, 1);
    Ok(())
}

#[test]
fn a_launch_guard_from_before_the_capture_counts_too() -> Result<()> {
    let (rig, graphs) = (Rig::new(), GraphPool::new());
    let (pool, stream, other) = (rig.sleeper(), &rig.stream, rig.sim.stream()?);
    let (mut buffer, guard) = (pool.alloc(4 * MIB)?, graphs.launch_on(&other)?);
    let (graph, ()) = capture_in(&graphs, &rig.sim, stream, || buffer.fill(1, stream))?;
    launch(&graph, &other)?;
    assert_eq!(obstacles(&pool).guards, 1);
    drop(guard);
    pool.suspend(Contents::Discard)?;
    assert_eq!(rig.sim.queued(&other), 0);
    Ok(())
}

#[test]
fn a_launch_with_no_guard_is_not_lost_with_its_stream() -> Result<()> {
    for fails in [false, true] {
        let rig = Rig::new();
        let (pool, launcher) = (rig.sleeper(), rig.sim.stream()?);
        let mut buffer = filled(&pool, 4 * MIB, 0, &launcher);
        buffer.wait()?;
        let (graph, ()) = capture(&rig.sim, &rig.stream, || buffer.fill(1, &rig.stream))?;
        launch(&graph, &launcher)?;
        let failure = fails.then(|| rig.sim.fail_nth_of(Call::Record, 0));
        drop((launcher, failure));
        // Other streams come and go meanwhile.
        (0..8).try_for_each(|_| filled(&pool, KIB, 0, &rig.sim.stream()?).wait())?;
        assert_eq!(pool.suspend(Contents::Discard).is_err(), fails);
        rig.sim.finish_all();
        assert_clean(&rig.sim);
    }
    Ok(())
}

#[test]
fn a_stalled_stream_for_the_copy_times_out() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().suspendable().patience(BRIEFLY).build()?;
    let (_buffer, stall) = (pool.alloc(MIB)?, rig.sim.stall(&rig.stream));
    assert_fails(pool.suspend(rig.keep()), "timed out");
    drop(stall);
    pool.suspend(rig.keep())?;
    let _stall = rig.sim.stall(&rig.stream);
    assert_fails(pool.resume(), "timed out");
    Ok(())
}

#[test]
fn streams_that_were_dropped_and_have_finished_are_forgotten() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.sleeper();
    let mut buffer = pool.alloc(KIB)?;
    for _ in 0..200 {
        buffer.fill(1, &rig.sim.stream()?)?;
        rig.sim.finish_all();
    }
    pool.suspend(Contents::Discard)?;
    assert!(rig.sim.calls().of(Call::Wait) < 10);
    Ok(())
}

#[test]
fn a_ticket_that_a_buffer_was_dropped_after_is_in_the_way() -> Result<()> {
    let rig = Rig::new();
    let pool = on_device(&rig.sim, Growth::Pages).suspendable().build()?;
    let (ticket, transferred) = Ticket::new();
    pool.alloc(KIB)?.drop_after([transferred]);
    assert_eq!(obstacles(&pool).loans, 1);
    complete(ticket);
    pool.suspend(Contents::Discard).map(drop)
}

#[test]
fn the_pool_of_twins_stays_awake_for_the_work_that_may_read_them() -> Result<()> {
    let rig = Rig::new();
    let (twins, stream) = (on_host(Growth::Pages).suspendable().build()?, rig.sim.stream()?);
    let mut objects = ShadowPool::new(on_device(&rig.sim, Growth::Pages).build()?, twins.clone())?;
    objects.alloc::<u64>(&stream)?;
    // SAFETY: nothing here touches a twin.
    let suspend = || unsafe { twins.suspend_unchecked(Contents::Discard) };

    let guard = objects.use_on(&stream)?;
    rig.sim.enqueue(&stream, || ())?;
    assert_fails(suspend(), "guards that have not ended: 1");
    drop(guard);
    suspend()?;
    assert_eq!(rig.sim.queued(&stream), 0);
    assert_eq!(objects.use_on(&stream).unwrap_err(), Error::Suspended);
    twins.resume()?;

    let (ticket, copied) = Ticket::new();
    objects.hold_until(&copied);
    assert_fails(suspend(), "loans that have not ended: 1");
    complete(ticket);
    suspend().map(drop)
}
