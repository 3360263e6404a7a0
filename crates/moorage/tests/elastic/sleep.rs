//! What a pool does while it sleeps, and what it has afterwards.

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{Budget, Contents, Growth};
use moorage::region::DomainId;
use moorage::stream::GraphPool;
use moorage::typed::ShadowPool;
use moorage::{Access, Buffer, ByteSize, Error, Pool, Result};

use crate::capturing::*;
use crate::registered::*;
use crate::support::*;

const SIZES: [usize; 5] = [1, 3 * MIB, 700 * KIB, 40 * MIB + 1, 5 * KIB];

/// Buffers with idle pages between them, each filled with its number.
pub(crate) fn numbered(rig: &Rig, pool: &Pool) -> Vec<Buffer> {
    let with_spacer = |(byte, len)| (filled(pool, len, byte, &rig.stream), pool.alloc(5 * MIB));
    let all: Vec<_> = (1..).zip(SIZES).map(with_spacer).collect();
    all.into_iter().map(|(buffer, _)| buffer).collect()
}

#[track_caller]
pub(crate) fn assert_numbered(rig: &Rig, buffers: &[Buffer]) {
    assert!((1..).zip(buffers).all(|(byte, buffer)| holds(&rig.sim, buffer, byte)));
    rig.assert_keyed(buffers);
    assert_clean(&rig.sim);
}

#[test]
fn contents_are_kept_at_their_addresses_while_all_memory_and_keys_go() -> Result<()> {
    let large_pages = Sim::builder().large_page_size(ByteSize(8 * MIB)).build()?;
    for rig in Rig::both().into_iter().chain([Rig::with(large_pages, |card| card)]) {
        let budget = Budget::new(ByteSize(1 << 40));
        let pool = rig.builder().suspendable().budget(&budget).build()?;
        let buffers = numbered(&rig, &pool);
        for _ in 0..3 {
            let reserved = pool.reserved();
            assert_eq!(pool.suspend(rig.keep())?, reserved);
            let held = [pool.reserved(), budget.used(), rig.sim.device_bytes(), rig.keys().len()];
            assert!(held == [0; 4] && pool.is_suspended(), "{held:?}");
            let needed = pool.stats().suspended;
            // Large holes in the pages are not kept.
            assert!((44 * MIB - 400 * KIB..45 * MIB).contains(&rig.store.stats().live));

            pool.resume()?;
            assert_eq!([pool.reserved(), budget.used(), rig.sim.device_bytes()], [needed; 3]);
            assert_eq!((rig.store.stats().live, pool.stats().suspended), (0, 0));
            assert_numbered(&rig, &buffers);
        }
        drop((buffers, pool));
        assert_all_released(&rig.sim);
    }
    Ok(())
}

#[test]
fn discarding_copies_nothing() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.sleeper();
    let mut buffer = filled(&pool, 4 * MIB, 1, &rig.stream);
    pool.suspend(Contents::Discard)?;
    pool.resume()?;
    assert_eq!(rig.sim.calls().of(Call::Copy), 0);
    buffer.upload(0, &[2], &rig.stream)?;
    assert_eq!(first_byte(&buffer, &rig.stream)?, 2);
    Ok(())
}

#[test]
fn every_use_and_allocation_says_that_the_pool_is_asleep() -> Result<()> {
    let rig = Rig::new();
    let (pool, awake, stream) = (rig.sleeper(), rig.sleeper(), &rig.stream);
    let (mut buffer, mut other) = (filled(&pool, KIB, 1, stream), awake.alloc(KIB)?);
    drop(filled(&pool, KIB, 1, stream));
    pool.suspend(Contents::Discard)?;
    let calls = rig.sim.calls();
    let outcomes = [
        buffer.use_on(stream).map(drop),
        buffer.read_on(stream).map(drop),
        buffer.fill(0, stream),
        buffer.upload(0, &[0], stream),
        buffer.download(0, &mut [0], stream),
        buffer.copy_from(&other, stream),
        buffer.describe(Access::REMOTE_READ).map(drop),
        other.copy_from(&buffer, stream),
        pool.alloc(0).map(drop),
        pool.alloc(KIB).map(drop),
        pool.alloc_on(100 * MIB, stream).map(drop),
        pool.warm_up(ByteSize(MIB)),
        pool.suspend(Contents::Discard).map(drop),
    ];
    assert_eq!(outcomes, [const { Err(Error::Suspended) }; 13]);
    assert!(buffer.registration(DomainId(0)).is_none());
    assert_eq!(rig.sim.calls().of(Call::Commit), calls.of(Call::Commit));
    let refused = buffer.lend(Access::LOCAL).unwrap_err();
    assert_eq!(refused.cause, Error::Suspended);

    // None of them has left a guard or a loan behind.
    pool.resume()?;
    { refused.value }.fill(0, stream)?;
    [pool, awake].iter().try_for_each(|pool| pool.suspend(Contents::Discard).map(drop))
}

#[test]
fn host_memory_sleeps_only_on_the_callers_word() -> Result<()> {
    let pool = on_host(Growth::Pages).suspendable().build()?;
    let (store, stream) =
        (on_host(Growth::Pages).build()?, moorage::Device::open("host")?.stream()?);
    let mut buffer = pool.alloc(5 * MIB)?;
    buffer.upload(0, &pattern(5 * MIB), &stream)?;
    let before = buffer.describe(Access::LOCAL)?;
    assert_fails(pool.suspend(Contents::Discard), "suspend_unchecked");

    // SAFETY: no slice is alive.
    unsafe { pool.suspend_unchecked(Contents::Keep { store: &store, stream: &stream }) }?;
    assert_eq!(buffer.as_slice(), Err(Error::Suspended));
    assert_eq!(buffer.try_as_mut_slice(), Err(Error::Suspended));
    assert_eq!(buffer.fill(0, &stream), Err(Error::Suspended));
    pool.resume()?;
    assert!(buffer.as_slice()? == pattern(5 * MIB));
    assert!(!pool.is_current(&before) && pool.is_current(&buffer.describe(Access::LOCAL)?));
    Ok(())
}

#[test]
fn what_is_dropped_during_sleep_is_not_woken() -> Result<()> {
    for rig in Rig::both() {
        let pool = rig.sleeper();
        let mut buffers = numbered(&rig, &pool);
        pool.suspend(rig.keep())?;
        let (needed, calls) = (pool.stats().suspended, rig.sim.calls());
        buffers.truncate(3);
        assert_eq!(rig.sim.calls(), calls);
        assert_eq!(pool.trim()?, 0);
        pool.resume()?;
        assert!(pool.reserved() <= needed - 38 * MIB);
        assert_numbered(&rig, &buffers);
    }
    Ok(())
}

#[test]
fn a_pool_that_is_dropped_asleep_leaves_nothing() -> Result<()> {
    for rig in Rig::both() {
        let pool = rig.sleeper();
        let mut buffers = numbered(&rig, &pool);
        pool.suspend(rig.keep())?;
        drop(pool);
        assert_eq!(rig.store.stats().live, 0);
        assert_eq!(buffers[0].fill(0, &rig.stream), Err(Error::Suspended));
        drop(buffers);
        assert_all_released(&rig.sim);
    }
    Ok(())
}

#[test]
fn keys_from_before_a_sleep_are_stale_and_their_objects_live_on() -> Result<()> {
    for rig in Rig::both() {
        let pool = rig.sleeper();
        let (mut watch, buffer) = (pool.watch_keys(), filled(&pool, MIB, 1, &rig.stream));
        let old = buffer.describe(Access::REMOTE_WRITE)?;
        let handle = buffer.registration(DomainId(0)).unwrap();
        let (key, _) = (handle.key().to_vec(), watch.changes());

        pool.suspend(rig.keep())?;
        assert!(!pool.is_current(&old) && rig.keys().is_empty());
        pool.resume()?;
        let (new, changes) = (buffer.describe(Access::REMOTE_WRITE)?, watch.changes());
        assert!(!pool.is_current(&old) && rig.put(&old, 2).is_err() && holds(&rig.sim, &buffer, 1));
        assert!(pool.is_current(&new) && rig.put(&new, 3).is_ok());
        assert_eq!(first_byte(&buffer, &rig.stream)?, 3);
        let generations = [&changes.removed[0], &changes.added[0]].map(|it| it.generation());
        assert_eq!(generations, [old.generation(), new.generation()]);
        assert!(handle.key() == key && buffer.registration(DomainId(0)).unwrap().key() != key);
        drop((buffer, pool));
        assert_all_released(&rig.sim);
    }
    Ok(())
}

#[test]
fn a_graph_and_its_temporaries_work_after_a_sleep() -> Result<()> {
    let (rig, graphs) = (Rig::new(), GraphPool::new());
    let (pool, stream) = (rig.sleeper(), &rig.stream);
    let (mut input, mut output) = (filled(&pool, 4 * MIB, 1, stream), pool.alloc(4 * MIB)?);
    let dropped = filled(&pool, 4 * MIB, 0, stream);
    let (graph, ()) = capture_in(&graphs, &rig.sim, stream, || {
        drop(copy_of(&pool, &dropped, stream)?);
        output.copy_from(&copy_of(&pool, &copy_of(&pool, &input, stream)?, stream)?, stream)
    })?;
    drop(dropped);
    for (byte, contents) in [(2, rig.keep()), (3, Contents::Discard)] {
        pool.suspend(contents)?;
        assert_eq!((rig.sim.device_bytes(), pool.trim()?), (0, 0));
        assert_eq!(graphs.launch_on(stream).map(drop), Err(Error::Suspended));
        pool.resume()?;
        input.fill(byte, stream)?;
        launch_guarded(&graphs, &graph, stream)?;
        assert_eq!(first_byte(&output, stream)?, byte);
    }
    assert_clean(&rig.sim);
    Ok(())
}

#[test]
fn a_peer_keeps_its_access() -> Result<()> {
    for rig in Rig::both() {
        let (pool, peer) = (rig.sleeper(), Sim::new());
        pool.grant_access(&peer)?;
        let buffer = pool.alloc(KIB)?;
        pool.suspend(Contents::Discard)?;
        pool.resume()?;
        assert!(buffer.read_on(&peer.stream()?).is_ok());
    }
    Ok(())
}

#[test]
fn threads_either_finish_their_work_or_are_told_that_the_pool_sleeps() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.sleeper();
    let work = |byte: u8| -> Result<()> {
        let (stream, mut rounds) = (rig.sim.stream()?, 0);
        while rounds < 300 {
            let round = pool.alloc_on((rounds + 1) * 4 * KIB, &stream).and_then(|mut buffer| {
                buffer.fill(byte, &stream)?;
                first_byte(&buffer, &stream)
            });
            if round != Err(Error::Suspended) {
                assert_eq!(round, Ok(byte));
                rounds += 1;
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1, 2].map(|byte| scope.spawn(move || work(byte)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            match pool.suspend(rig.keep()) {
                Err(Error::CannotSuspend(obstacles)) => assert!(obstacles.guards > 0),
                slept => slept.and_then(|_| pool.resume())?,
            }
            std::thread::sleep(BRIEFLY / 20);
        }
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    drop(pool);
    assert_all_released(&rig.sim);
    Ok(())
}

#[test]
fn a_twin_cannot_be_read_while_its_pool_sleeps() -> Result<()> {
    let stream = moorage::Device::open("host")?.stream()?;
    let host = on_host(Growth::Pages).suspendable().build()?;
    let mut shadows = ShadowPool::new(on_host(Growth::Pages).build()?, host.clone())?;
    let object = shadows.alloc::<u64>(&stream)?;
    *shadows.get_mut(object)? = 7;
    // SAFETY: no slice is alive.
    unsafe { host.suspend_unchecked(Contents::Discard) }?;
    assert_eq!(shadows.get(object).map(drop), Err(Error::Suspended));
    Ok(())
}

#[test]
fn the_store_waits_for_its_pending_memory_as_for_any_request() -> Result<()> {
    let rig = Rig::new();
    let (pool, stream, busy) = (rig.sleeper(), &rig.stream, rig.sim.stream()?);
    let _buffer = filled(&pool, 8 * MIB, 1, stream);
    let store = on_pinned(&rig.sim).limit(ByteSize(8 * MIB)).build()?;
    drop(filled(&store, 8 * MIB, 2, &busy));
    assert_eq!(pool.suspend(Contents::Keep { store: &store, stream })?, 8 * MIB);
    Ok(())
}

#[test]
fn a_domains_callback_cannot_put_a_pool_to_sleep_or_wake_it() -> Result<()> {
    let (other, (sender, outcomes)) = (Rig::new().sleeper(), std::sync::mpsc::channel());
    let rig = Rig::with(Sim::new(), |card| {
        let (other, sender) = (other.clone(), sender.clone());
        let call_back = move |_| [other.suspend(Contents::Discard).map(drop), other.resume()];
        card.on_deregister(move |span| sender.send(call_back(span)).unwrap())
    });
    drop(rig.sleeper().alloc(KIB)?);
    assert_all_released(&rig.sim);
    assert!(matches!(outcomes.try_recv(), Ok([Err(Error::Busy(_)), Err(Error::Busy(_))])));
    Ok(())
}

#[test]
fn suspending_counts_all_that_went_back_although_a_domain_was_full() -> Result<()> {
    let sim = Sim::builder().page_size(ByteSize(PAGE)).build()?;
    let card = sim.domain_builder().max_keys(2).build()?;
    let builder = on_device(&sim, Growth::Pages).step(ByteSize(PAGE)).thread_cache(ByteSize(0));
    let pool = builder.require(card.domain()).suspendable().build()?;
    pool.warm_up(ByteSize(4 * PAGE))?;
    let mut buffers = (0..4).map(|_| pool.alloc(PAGE)).collect::<Result<Vec<_>>>()?;
    // The idle pages at the end can go. The hole cannot, since its key would become two.
    pool.warm_up(ByteSize(2 * PAGE))?;
    buffers.remove(1);
    let reserved = pool.reserved();
    assert_eq!((pool.suspend(Contents::Discard)?, pool.reserved()), (reserved, 0));
    Ok(())
}

#[test]
fn suspending_reports_idle_memory_that_would_not_go() -> Result<()> {
    let sim = Sim::new();
    let pool = on_device(&sim, Growth::Pages).suspendable().build()?;
    drop(pool.alloc(2 * MIB)?);
    sim.fail_nth_of(Call::Decommit, 0);
    assert_fails(pool.suspend(Contents::Discard), "an injected failure");
    assert_eq!((pool.is_suspended(), pool.reserved()), (true, 2 * MIB));
    Ok(())
}
