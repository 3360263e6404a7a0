//! What a request waits for when all memory is pending, and how long it and a pool's drop wait.

use std::thread;
use std::time::{Duration, Instant};

use moorage::backend::sim::Sim;
use moorage::pool::{Budget, Growth};
use moorage::{Access, Awaited, Buffer, ByteSize, Error, Kind, Limit, Pool, Result};

use crate::caches::on_threads;
use crate::latch::Latch;
use crate::order::blocks;
use crate::support::*;

const TIMEOUT: Duration = Duration::from_millis(200);
/// One timeout for each of these would be 100 seconds.
const BUSY_STREAMS: usize = 500;

/// Checks that `call` lasts for `least`, and for far less than the default patience.
#[track_caller]
fn lasting<T>(least: Duration, call: impl FnOnce() -> T) -> T {
    let (start, outcome) = (Instant::now(), call());
    let took = start.elapsed();
    assert!((least..Duration::from_secs(20)).contains(&took), "it took {took:?}");
    outcome
}

#[test]
fn threads_that_leave_all_memory_pending_are_never_refused() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let pool = on_device(&sim, growth).limit(ByteSize(8 * MIB)).build()?;
        on_threads(4, |id| {
            let stream = if id % 2 == 0 { sim.stream() } else { sim.foreign_stream() }?;
            // Nothing runs the work but a request that waits for it.
            (0..100).try_for_each(|_| pool.alloc(2 * MIB)?.fill_range(0..64, 1, &stream))
        })?;
        assert_eq!(pool.alloc(8 * MIB)?.len(), 8 * MIB);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn small_pending_blocks_in_many_caches_merge_for_one_request() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let pool = on_device(&sim, growth).limit(ByteSize(4 * MIB)).build()?;
        on_threads(8, |_| {
            let stream = sim.stream()?;
            drop([(); 64].map(|()| filled(&pool, 8 * KIB, 1, &stream)));
            Ok(())
        })?;
        assert_eq!(pool.alloc(4 * MIB)?.len(), 4 * MIB);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn senders_whose_blocks_are_all_on_loan_wait_for_the_thread_that_completes_them() -> Result<()> {
    let pool = blocks(&Sim::new(), 4 * KIB).quota(4).ticket_patience(PATIENTLY).build()?;
    let (sent, in_flight) = std::sync::mpsc::channel();
    let completer = thread::spawn(move || in_flight.into_iter().map(complete).count());
    on_threads(3, |_| {
        let send = || Ok(pool.acquire()?.lend(Access::LOCAL)?.1);
        (0..500).try_for_each(|_| send().map(|ticket| sent.send(ticket).unwrap()))
    })?;
    drop(sent);
    assert_eq!(completer.join().unwrap(), 1500);
    Ok(())
}

#[test]
fn a_timeout_bounds_the_whole_call_however_many_streams_are_busy() -> Result<()> {
    let (sim, latch, size) = (Sim::new(), Latch::default(), ByteSize(BUSY_STREAMS * 4 * KIB));
    let hold_all = |alloc: &dyn Fn() -> Result<Buffer>| {
        (0..BUSY_STREAMS).try_for_each(|_| alloc().map(|buffer| latch.hold(buffer)))
    };
    let at_quota = blocks(&sim, 4 * KIB).quota(BUSY_STREAMS).build()?;
    hold_all(&|| at_quota.acquire())?;
    let refused = lasting(TIMEOUT, || at_quota.acquire_timeout(TIMEOUT));
    assert!(matches!(refused, Err(Error::Timeout { after: TIMEOUT, .. })), "{refused:?}");

    let budget = Budget::new(size);
    let pool = on_device(&sim, Growth::Segments).budget(&budget).patience(TIMEOUT).build()?;
    let rival = blocks(&sim, 4 * KIB).budget(&budget).build()?;
    hold_all(&|| pool.alloc(4 * KIB))?;
    let own = out_of_memory(lasting(TIMEOUT, || pool.alloc(4 * KIB)));
    let rivals = out_of_memory(lasting(TIMEOUT, || rival.acquire_timeout(TIMEOUT)));
    for error in [own, rivals] {
        assert_eq!((error.met, error.awaited), (Limit::Budget, Some(Awaited::Streams)));
    }
    lasting(TIMEOUT, || drop(pool));
    assert_eq!(budget.used(), size.0);
    latch.open();
    Ok(())
}

#[test]
fn a_timeout_ends_on_time_behind_a_request_that_waits_longer() -> Result<()> {
    let (pool, task) = (blocks(&Sim::new(), 64).quota(1).build()?, Task::new());
    let (held, mut head) = (pool.acquire()?, pool.acquire_async());
    assert!(task.poll(&mut head).is_pending());
    on_threads(4, |_| {
        let refused = lasting(TIMEOUT, || pool.acquire_timeout(TIMEOUT));
        assert!(matches!(refused, Err(Error::Timeout { .. })), "{refused:?}");
        Ok(())
    })?;
    drop(held);
    assert!(task.was_woken() && task.poll(&mut head).is_ready());
    Ok(())
}

#[test]
fn a_request_that_pending_memory_cannot_serve_fails_early_and_lets_the_next_through() -> Result<()>
{
    let (sim, latch) = (Sim::new(), Latch::default());
    let pool = on_device(&sim, Growth::Pages).limit(ByteSize(8 * MIB)).build()?;
    let _live = pool.alloc(4 * MIB)?;
    latch.hold(pool.alloc(2 * MIB)?);
    thread::scope(|scope| {
        let hopeless = latch.queue(scope, || lasting(Duration::ZERO, || pool.alloc(6 * MIB)));
        let small: Vec<_> = (0..8).map(|_| scope.spawn(|| pool.alloc(64))).collect();
        assert_eq!(out_of_memory(hopeless.join().unwrap()).awaited, None);
        small.into_iter().try_for_each(|small| small.join().unwrap().map(drop))
    })?;
    latch.open();
    Ok(())
}

#[test]
fn by_default_a_request_outwaits_a_drop_but_a_patience_that_was_set_governs_both() -> Result<()> {
    let (sim, latch) = (Sim::new(), Latch::default());
    let busy = |patience: Option<Duration>| -> Result<_> {
        let budget = Budget::new(ByteSize(2 * MIB));
        let builder = Pool::builder(sim.source(Kind::Device)?).budget(&budget);
        let pool = patience.into_iter().fold(builder, |it, set| it.patience(set)).build()?;
        latch.hold(pool.alloc(2 * MIB)?);
        Ok((pool, budget))
    };
    let ((asked, _), (default, kept)) = (busy(None)?, busy(None)?);
    let (patient, released) = busy(Some(PATIENTLY))?;
    thread::scope(|scope| {
        let request = latch.queue(scope, || asked.alloc(2 * MIB));
        let closing = latch.queue(scope, move || drop(patient));
        lasting(Duration::from_secs(2), || drop(default));
        thread::sleep(5 * BRIEFLY);
        let seen = (kept.used(), request.is_finished(), closing.is_finished());
        latch.open();
        assert_eq!(seen, (2 * MIB, false, false));
        closing.join().unwrap();
        assert_eq!((request.join().unwrap()?.len(), released.used()), (2 * MIB, 0));
        Ok(())
    })
}

#[test]
fn no_patience_means_that_neither_a_request_nor_a_drop_waits() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (blocks(&sim, 64).quota(1).patience(Duration::ZERO), sim.stream()?);
    let pool = pool.build()?;
    pool.acquire()?.fill(1, &stream)?;
    assert_eq!(out_of_memory(pool.acquire()).pending, 64);
    drop(pool);
    // Any wait would have run the work.
    assert_eq!(sim.queued(&stream), 1);
    Ok(())
}

#[test]
fn an_endless_timeout_ends_at_once_on_a_device_that_is_too_small() -> Result<()> {
    let sim = Sim::builder().capacity(moorage::ByteSize(MIB)).build()?;
    let pool = crate::order::blocks(&sim, 2 * MIB).build()?;
    assert_eq!(out_of_memory(pool.acquire_timeout(Duration::MAX)).requested, 2 * MIB);
    Ok(())
}
