//! The peak of live bytes, and the census.

use std::sync::Barrier;
use std::thread;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{Census, Contents, Growth, RangeLending};
use moorage::{Access, Batch, ByteSize, Kind, Peer, Pool, Result};

use crate::blocks::blocks;
use crate::support::*;

/// A census, once it is known to agree with the statistics.
#[track_caller]
fn census_of(pool: &Pool) -> Census {
    let (it, stats) = (pool.census(), pool.stats());
    let on_streams: usize = it.pending_on_streams.iter().map(|stream| stream.bytes).sum();
    let pending = on_streams + it.pending_on_tickets;
    let quarantined =
        it.quarantined_by_tickets + it.quarantined_by_streams + it.quarantined_by_driver;
    assert_eq!((it.live, pending, quarantined), (stats.live, stats.pending, stats.quarantined));
    assert_eq!(it.live + it.cached + it.free + pending + quarantined, it.reserved + it.suspended);
    it
}

fn loans_of(pool: &Pool) -> Vec<usize> {
    census_of(pool).loans.iter().map(|loan| loan.bytes).collect()
}

#[test]
fn the_peak_of_live_bytes_stays_until_it_is_reset() -> Result<()> {
    for growth in MODES {
        let pool = on_device(&Sim::new(), growth).build()?;
        pool.warm_up(ByteSize(64 * MIB))?;
        assert_eq!(pool.stats().peak_live, 0);
        let kept = pool.alloc(4 * MIB)?;
        drop([pool.alloc(6 * MIB)?, pool.alloc(8 * MIB)?]);
        drop(pool.alloc(10 * MIB)?);
        pool.trim()?;
        assert_eq!(pool.stats().peak_live, 18 * MIB);
        pool.reset_peaks();
        let stats = pool.stats();
        assert_eq!((stats.peak_live, stats.peak_reserved), (kept.len(), stats.reserved));
        drop(pool.alloc(2 * MIB)?);
        assert_eq!(pool.stats().peak_live, 6 * MIB);
    }
    Ok(())
}

#[test]
fn a_cache_hit_after_a_reset_is_within_the_peak() -> Result<()> {
    let pool = blocks(&Sim::new(), Kind::Device, 4096).build()?;
    drop(pool.acquire_batch(3)?);
    pool.reset_peaks();
    drop([pool.acquire()?, pool.acquire()?]);
    assert!((2 * 4096..=3 * 4096).contains(&pool.stats().peak_live));
    assert_eq!(pool.census().cached + pool.census().free, pool.stats().reserved);
    Ok(())
}

#[test]
#[cfg_attr(miri, ignore = "needs more speed than Miri has")]
fn threads_that_take_turns_do_not_add_up_their_peaks() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    let pool = on_device(&sim, Growth::Pages).thread_cache(ByteSize(0)).build()?;
    let barrier = Barrier::new(2);
    let work = |own_turn| {
        // Contention gives each thread an arena of its own.
        barrier.wait();
        (0..200_000).for_each(|_| drop(pool.alloc(4096).unwrap()));
        for turn in 0..2 {
            barrier.wait();
            drop((turn == own_turn).then(|| pool.alloc(100 * MIB).unwrap()));
        }
        barrier.wait();
        let after_turns = pool.stats().peak_live;
        barrier.wait();
        let together = pool.alloc(60 * MIB).unwrap();
        barrier.wait();
        drop(together);
        after_turns
    };
    let found =
        thread::scope(|scope| [0, 1].map(|it| scope.spawn(move || work(it))).map(|it| it.join()));
    assert_eq!(found.map(Result::unwrap), [100 * MIB; 2]);
    assert_eq!(pool.stats().peak_live, 120 * MIB);
    Ok(())
}

#[test]
fn pending_bytes_name_their_stream() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let (pool, first, second) =
            (on_device(&sim, growth).build()?, sim.stream()?, sim.stream()?);
        let kept = pool.alloc(256)?;
        let dropped = [(4096, &first), (2 * MIB, &first), (4 * MIB, &second)];
        drop(dropped.map(|(len, stream)| filled(&pool, len, 1, stream)));
        let expected = [(&second, 4 * MIB), (&first, 2 * MIB + 4096)];
        let expected = expected.map(|(stream, bytes)| (stream.id(), stream.raw(), bytes));
        let listed = || -> Vec<_> {
            let streams = census_of(&pool).pending_on_streams;
            streams.iter().map(|it| (it.stream, it.raw, it.bytes)).collect()
        };
        assert_eq!(listed(), expected);
        // A request that runs into those bytes sets them aside.
        let _other = pool.alloc(2 * MIB)?;
        assert_eq!(listed(), expected);
        sim.finish(&second);
        pool.trim()?;
        assert_eq!(listed(), expected[1..]);
        drop(kept);
        assert_eq!(census_of(&pool).cached, 256);
    }
    Ok(())
}

#[test]
fn loans_are_listed_by_age_until_they_end() -> Result<()> {
    let (pool, other) = (on_host(Growth::Pages).build()?, on_host(Growth::Pages).build()?);
    let (loan, oldest) = pool.alloc(1000)?.lend(Access::LOCAL)?;
    thread::sleep(BRIEFLY);
    let buffers = [pool.alloc(10)?, other.alloc(20)?, pool.alloc(30)?];
    let (_, of_batch) = Batch::new().read(&buffers).lend(Access::LOCAL)?;
    let (mut lending, mut between) = (RangeLending::new(0), Vec::new());
    for buffer in [&buffers[0], &buffers[2]] {
        // SAFETY: the descriptor goes unused.
        unsafe { lending.add(buffer, 1, 2, Access::LOCAL) }?;
        // Another loan comes between the two ranges.
        between.push(pool.alloc(7)?.lend(Access::LOCAL)?.1);
    }
    assert_eq!((loans_of(&pool), loans_of(&other)), (vec![1000, 40, 4, 7, 7], vec![20]));
    let ages: Vec<_> = pool.census().loans.iter().map(|loan| loan.age).collect();
    assert!(ages[0] >= ages[1] + BRIEFLY && ages[1] >= ages[2], "{ages:?}");

    between.into_iter().chain([of_batch]).for_each(complete);
    drop(lending);
    let peer = Peer::new();
    peer.owes(&oldest)?;
    drop((loan, oldest));
    let census = census_of(&pool);
    assert_eq!((census.pending_on_tickets, census.loans.len()), (1024, 1));
    assert!(census.loans[0].is_left_to_peer);
    drop(peer);
    assert_eq!((loans_of(&pool), census_of(&pool).quarantined_by_tickets), (vec![], 1024));
    Ok(())
}

#[test]
#[cfg_attr(miri, ignore = "needs sockets")]
fn ranges_that_other_processes_may_map_are_one_loan_too() -> Result<()> {
    // SAFETY: nobody is told of the loan.
    let pool = unsafe { on_host(Growth::Pages).shareable() }.build()?;
    let (buffer, mut lending, peer) = (pool.alloc(4096)?, RangeLending::new(0), Peer::new());
    for offset in [0, 100] {
        // SAFETY: the descriptor goes unused.
        unsafe { lending.add(&buffer, offset, 10, Access::REMOTE_READ) }?;
    }
    peer.owes(&lending.begin().0)?;
    assert_eq!((loans_of(&pool), pool.census().loans[0].is_left_to_peer), (vec![20], true));
    Ok(())
}

#[test]
fn quarantine_names_its_cause() -> Result<()> {
    for (growth, release) in GROWTHS.into_iter().zip([Call::Decommit, Call::Release]) {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        let (abandoned, refused) = (pool.alloc(2 * MIB)?, pool.alloc(6 * MIB)?);
        let late = filled(&pool, 8 * MIB, 1, &stream);
        drop(filled(&pool, 4 * MIB, 1, &stream));
        drop(abandoned.lend(Access::LOCAL)?);
        sim.fail_nth_of(Call::Query, 0);
        assert_eq!(pool.trim()?, 0);
        drop((late, refused));
        sim.fail_nth_of(release, 0);
        assert_fails(pool.trim(), "an injected failure");
        let it = census_of(&pool);
        let causes =
            [it.quarantined_by_tickets, it.quarantined_by_streams, it.quarantined_by_driver];
        assert_eq!(causes, [2 * MIB, 12 * MIB, 6 * MIB]);
    }
    Ok(())
}

#[test]
fn a_sleeping_pool_keeps_its_live_bytes_and_their_peak() -> Result<()> {
    let pool = on_device(&Sim::new(), Growth::Pages).suspendable().build()?;
    let _kept = pool.alloc(4 * MIB)?;
    pool.suspend(Contents::Discard)?;
    pool.reset_peaks();
    let it = census_of(&pool);
    assert_eq!([it.reserved, it.suspended, it.live], [0, 4 * MIB, 4 * MIB]);
    assert_eq!((pool.stats().peak_live, pool.stats().peak_reserved), (4 * MIB, 0));
    Ok(())
}
