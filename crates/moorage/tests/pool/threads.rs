//! Many threads, and drops on threads that are ending.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, Growth, Loan};
use moorage::{Batch, Buffer, ByteSize, Fence, Frozen, Peer, Pool, Result, Stream, Ticket};
use moorage::{pool, region, share, stream, symmetric};

use crate::support::*;

const _: () = {
    const fn crosses_threads<T: Send + Sync>() {}
    crosses_threads::<(Pool, BlockPool, Buffer, Loan, Stream, Fence, Ticket)>();
    crosses_threads::<(Frozen, Batch, Peer, pool::BatchLoan, pool::Budget, share::Import)>();
    crosses_threads::<(pool::Acquire, pool::AcquireBatch, pool::LoanFuture, stream::FenceFuture)>();
    crosses_threads::<(
        stream::GraphPool,
        stream::CaptureScope,
        region::Transfer,
        symmetric::Accessor,
    )>();
};

#[test]
fn a_blocked_trim_stalls_neither_drops_nor_warm_requests() -> Result<()> {
    for (growth, free) in GROWTHS.into_iter().zip([Call::Decommit, Call::Release]) {
        let sim = Sim::builder().blocking_free().build()?;
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        let [small, large, idle] = [64, 4 * MIB, 4 * MIB].map(|len| pool.alloc(len).unwrap());
        drop(idle);
        thread::scope(|scope| {
            let stall = sim.stall(&stream);
            let trim = scope.spawn(|| pool.trim());
            eventually(|| sim.calls().of(free) > 0);
            let other = scope.spawn(|| {
                drop((small, large));
                let again = [64, 4 * MIB].map(|len| pool.alloc(len).map(|it| it.len()));
                (again, pool.stats().live)
            });
            eventually(|| other.is_finished());
            assert!(other.join().unwrap() == ([Ok(64), Ok(4 * MIB)], 0) && !trim.is_finished());
            drop(stall);
            assert!(trim.join().unwrap().unwrap() >= 2 * MIB);
        });
    }
    Ok(())
}

#[test]
fn the_cache_of_a_sleeping_thread_is_flushed_under_pressure() -> Result<()> {
    let (pool, meeting) = (fixed(&Sim::new(), Growth::Pages, 2 * MIB), Barrier::new(2));
    let (cached, whole) = thread::scope(|scope| {
        scope.spawn(|| {
            drop(pool.alloc(MIB));
            meeting.wait();
            meeting.wait();
        });
        meeting.wait();
        let seen = (pool.stats().cached, pool.alloc(2 * MIB));
        meeting.wait();
        seen
    });
    assert_eq!((cached, whole?.len()), (MIB, 2 * MIB));
    Ok(())
}

/// Uses its pool as it is dropped.
struct LastWords(Vec<Buffer>, Pool, Stream);

impl Drop for LastWords {
    fn drop(&mut self) {
        self.0.clear();
        self.0.push(filled(&self.1, 64, 1, &self.2));
    }
}

#[test]
fn a_thread_local_may_use_and_drop_a_pool_before_or_after_the_threads_cache_goes() -> Result<()> {
    thread_local!(static KEPT: RefCell<Option<LastWords>> = const { RefCell::new(None) });
    for (cache_first, cache_last) in [(true, false), (false, true), (false, false)] {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
        let life = move || {
            let use_cache = |wanted: bool| drop(wanted.then(|| pool.alloc(64)));
            use_cache(cache_first);
            KEPT.set(Some(LastWords(vec![filled(&pool, 64, 0, &stream)], pool.clone(), stream)));
            use_cache(cache_last);
        };
        thread::spawn(life).join().unwrap();
        assert_all_released(&sim);
    }
    Ok(())
}

#[test]
fn buffers_dropped_while_their_pool_closes_are_all_released() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    for growth in MODES.into_iter().cycle().take(150) {
        let pool = on_device(&sim, growth).build()?;
        let batches = [(); 2].map(|()| [0, 64, 64, 2 * MIB].map(|len| pool.alloc(len).unwrap()));
        let start = &Barrier::new(3);
        thread::scope(|scope| {
            for batch in batches {
                scope.spawn(move || drop((start.wait(), batch)));
            }
            drop((start.wait(), pool));
            moorage::collect();
        });
        assert_all_released(&sim);
    }
    Ok(())
}

/// Each buffer is filled on one thread's stream, and copied and dropped on another's.
fn relay(sim: &Sim, pool: &Pool, id: usize) -> Result<()> {
    let (writer, reader) = (sim.stream()?, sim.foreign_stream()?);
    let (sender, receiver) = mpsc::sync_channel(4);
    thread::scope(|scope| {
        scope.spawn(move || {
            for round in 0..300 {
                let (len, byte) = (1 + (round * 7919 + id) % 20_000, (round * 2 + id) as u8);
                sender.send((filled(pool, len, byte, &writer), byte)).unwrap();
            }
        });
        receiver.into_iter().try_for_each(|(source, byte)| {
            let mut copy = pool.alloc_on(source.len(), &reader)?;
            copy.copy_from(&{ source }, &reader)?;
            copy.wait()?;
            assert!(holds(sim, &copy, byte));
            Ok(())
        })
    })
}

#[test]
fn data_survives_threads_streams_and_a_thread_that_keeps_trimming() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::builder().worker_thread().page_size(ByteSize(64 * KIB)).build()?;
        let pool = on_device(&sim, growth).step(ByteSize(64 * KIB)).build()?;
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            let (sim, pool) = (&sim, &pool);
            let relays = [0, 1].map(|id| scope.spawn(move || relay(sim, pool, id)));
            scope.spawn(|| {
                eventually(|| pool.trim().is_ok_and(|_| done.load(SeqCst)));
            });
            let outcomes = relays.map(|relay| relay.join());
            done.store(true, SeqCst);
            outcomes.into_iter().try_for_each(|outcome| outcome.unwrap())
        })?;
        assert_eq!((pool.stats().live, pool.stats().allocations), (0, 1200));
        drop(pool);
        assert_all_released(&sim);
    }
    Ok(())
}
