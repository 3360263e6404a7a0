//! A stream remembers what it has waited for. So it waits once, and reuses what lies behind it.

use std::time::Duration;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, Growth, Request};
use moorage::{Buffer, ByteSize, Error, Kind, Pool, Result, Stream, Ticket};

use crate::probes::*;
use crate::support::*;

fn streams<const N: usize>(sim: &Sim) -> [Stream; N] {
    std::array::from_fn(|_| sim.stream().unwrap())
}

fn many_busy(sim: &Sim, pool: &Pool, stream: &Stream) -> Result<Vec<Buffer>> {
    (0..40).map(|_| busy(sim, pool, 256, stream)).collect()
}

/// Runs `test` on a pool that has room for just one block of the size that it gives.
fn with_room_for_one(test: impl Fn(&Sim, &Pool, usize) -> Result<()>) -> Result<()> {
    for (growth, len) in GROWTHS.into_iter().flat_map(|it| SIZES.map(|len| (it, len))) {
        let sim = Sim::new();
        let builder = on_device(&sim, growth).limit(ByteSize(2 * MIB));
        // With no patience no stream is waited for, so only order can serve a request.
        let pool = builder.patience(Duration::ZERO).build()?;
        pool.warm_up(ByteSize(2 * MIB))?;
        let _rest = pool.alloc(2 * MIB - len)?;
        test(&sim, &pool, len)?;
        assert!(sim.finish_all());
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn a_stream_waits_once_for_all_the_buffers_of_one_epoch() -> Result<()> {
    for make in [Sim::stream, Sim::foreign_stream] {
        let sim = Sim::new();
        let (pool, writer, taker) = (on_pinned(&sim).build()?, sim.stream()?, make(&sim)?);
        for waits in 1..=3 {
            for (number, buffer) in many_busy(&sim, &pool, &writer)?.iter_mut().enumerate() {
                match number % 2 {
                    0 => launch_reader(&sim, buffer, &taker),
                    _ => launch(&sim, buffer, &taker),
                }?;
            }
            assert_eq!(sim.calls().of(Call::WaitEvent), waits);
        }
        assert_eq!(sim.advance(&taker, 1), 0);
        assert!(sim.finish(&taker) && sim.queued(&writer) == 0);
    }
    Ok(())
}

#[test]
fn a_wait_for_a_fence_covers_the_earlier_ones_and_not_the_later() -> Result<()> {
    let sim = Sim::new();
    let [first, second] = streams(&sim);
    let [early, middle, late] =
        [(); 3].map(|()| sim.enqueue(&first, || ()).and_then(|()| first.fence()).unwrap());
    for (fence, waits) in [(&middle, 1), (&middle, 0), (&early, 0), (&late, 1), (&middle, 0)] {
        assert_eq!(count(&sim, Call::WaitEvent, || second.wait(fence))?, waits);
    }
    assert_eq!(count(&sim, Call::WaitEvent, || first.wait(&late))?, 0);
    Ok(())
}

#[test]
fn each_stream_waits_for_itself_and_in_one_direction() -> Result<()> {
    let sim = Sim::new();
    let (pool, [writer, left, right]) = (on_pinned(&sim).build()?, streams(&sim));
    let (shared, theirs) = (busy(&sim, &pool, 64, &writer)?, busy(&sim, &pool, 64, &left)?);
    for reader in [&left, &right] {
        assert_eq!(count(&sim, Call::WaitEvent, || launch_reader(&sim, &shared, reader))?, 1);
        assert_eq!(count(&sim, Call::WaitEvent, || launch_reader(&sim, &shared, reader))?, 0);
    }
    assert_eq!(count(&sim, Call::WaitEvent, || launch_reader(&sim, &theirs, &writer))?, 1);
    Ok(())
}

#[test]
fn a_wait_that_the_driver_refused_is_not_remembered() -> Result<()> {
    with_room_for_one(|sim, pool, len| {
        let [first, second] = streams(sim);
        drop(busy(sim, pool, len, &first)?);
        let fence = first.fence()?;
        sim.fail_nth_of(Call::WaitEvent, 0);
        assert_fails(second.wait(&fence), "an injected failure");
        assert_eq!(out_of_memory(pool.alloc_on(len, &second)).pending, len);
        assert_eq!(count(sim, Call::WaitEvent, || second.wait(&fence))?, 1);
        Ok(())
    })
}

#[test]
fn a_stream_reuses_a_block_whose_fence_it_has_waited_for() -> Result<()> {
    for drops_first in [true, false] {
        with_room_for_one(|sim, pool, len| {
            let [first, second, stranger] = streams(sim);
            let mut old = Some(busy(sim, pool, len, &first)?);
            drop(old.take_if(|_| drops_first));
            second.wait(&first.fence()?)?;
            drop(old);
            out_of_memory(pool.alloc(len));
            out_of_memory(pool.alloc_on(len, &stranger));
            assert_eq!(count(sim, Call::WaitEvent, || busy(sim, pool, len, &second))?, 0);
            assert_eq!((sim.queued(&first), sim.advance(&second, 1)), (1, 0));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_pool_with_no_limit_reuses_such_a_block_rather_than_grow() -> Result<()> {
    for (growth, len) in GROWTHS.into_iter().flat_map(|it| SIZES.map(|len| (it, len))) {
        let sim = Sim::new();
        let (pool, ring) = (on_device(&sim, growth).build()?, streams::<3>(&sim));
        let address = busy(&sim, &pool, len, &ring[0])?.address();
        for turn in 0..30 {
            let (from, to) = (&ring[turn % 3], &ring[(turn + 1) % 3]);
            to.wait(&from.fence()?)?;
            assert_eq!(busy(&sim, &pool, len, to)?.address(), address);
        }
        assert_eq!((pool.reserved(), sim.calls().of(Call::WaitEvent)), (2 * MIB, 30));
    }
    Ok(())
}

#[test]
fn a_block_whose_work_came_after_the_awaited_fence_is_not_reused() -> Result<()> {
    with_room_for_one(|sim, pool, len| {
        let [first, second] = streams(sim);
        let mut old = busy(sim, pool, len, &first)?;
        second.wait(&first.fence()?)?;
        launch(sim, &mut old, &first)?;
        drop(old);
        assert_eq!(out_of_memory(pool.alloc_on(len, &second)).pending, len);
        second.wait(&first.fence()?)?;
        pool.alloc_on(len, &second).map(drop)
    })
}

#[test]
fn being_waited_for_lets_a_stream_reuse_nothing() -> Result<()> {
    with_room_for_one(|sim, pool, len| {
        let [first, second] = streams(sim);
        first.wait(&second.fence()?)?;
        drop(busy(sim, pool, len, &first)?);
        assert_eq!(out_of_memory(pool.alloc_on(len, &second)).pending, len);
        Ok(())
    })
}

#[test]
fn a_block_with_several_readers_is_reused_only_behind_all_of_them() -> Result<()> {
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
        with_room_for_one(|sim, pool, len| {
            let (readers, heir, old) = (streams::<3>(sim), sim.stream()?, pool.alloc(len)?);
            readers.iter().try_for_each(|reader| launch_reader(sim, &old, reader))?;
            drop(old);
            for reader in order {
                assert_eq!(out_of_memory(pool.alloc_on(len, &heir)).pending, len);
                heir.wait(&readers[reader].fence()?)?;
            }
            assert_eq!(count(sim, Call::WaitEvent, || busy(sim, pool, len, &heir))?, 0);
            assert!(readers.iter().all(|reader| sim.queued(reader) == 1));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn order_frees_no_block_that_a_ticket_holds_too() -> Result<()> {
    with_room_for_one(|sim, pool, len| {
        let ([first, second], (ticket, transfer)) = (streams(sim), Ticket::new());
        busy(sim, pool, len, &first)?.hold_until(transfer);
        second.wait(&first.fence()?)?;
        assert_eq!(out_of_memory(pool.alloc_on(len, &second)).pending, len);
        complete(ticket);
        out_of_memory(pool.alloc(len));
        pool.alloc_on(len, &second).map(drop)
    })
}

#[test]
fn order_frees_no_block_of_a_stream_that_has_failed_since() -> Result<()> {
    with_room_for_one(|sim, pool, len| {
        let [first, second] = streams(sim);
        drop(busy(sim, pool, len, &first)?);
        let fence = first.fence()?;
        second.wait(&fence)?;
        sim.fail_nth_of(Call::Query, 0);
        assert_fails(fence.poll(), "an injected failure");
        assert_eq!(out_of_memory(pool.alloc_on(len, &second)).quarantined, len);
        Ok(())
    })
}

#[test]
fn a_new_stream_with_an_old_handle_remembers_nothing_and_is_not_remembered() -> Result<()> {
    for replaced in [0, 1] {
        with_room_for_one(|sim, pool, len| {
            let mut pair = Vec::from(streams::<2>(sim));
            let early = (replaced == 1).then(|| busy(sim, pool, len, &pair[0])).transpose()?;
            pair[1].wait(&pair[0].fence()?)?;
            let raw = pair.remove(replaced).raw();
            pair.insert(replaced, sim.stream()?);
            assert_eq!(pair[replaced].raw(), raw);
            drop(early.map_or_else(|| busy(sim, pool, len, &pair[0]), Ok)?);
            assert_eq!(out_of_memory(pool.alloc_on(len, &pair[1])).pending, len);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_block_that_order_gave_away_keeps_its_fence_for_everyone_else() -> Result<()> {
    for len in SIZES {
        let sim = Sim::new();
        let (pool, [first, second, third]) = (on_pinned(&sim).build()?, streams(&sim));
        let address = filled(&pool, len, 1, &first).address();
        second.wait(&first.fence()?)?;
        // An owner that never uses it changes nothing.
        assert_eq!(pool.alloc_on(len, &second)?.address(), address);
        let elsewhere = pool.alloc_on(len, &third)?;
        let mut heir = pool.alloc_on(len, &second)?;
        assert!(elsewhere.address() != address && heir.address() == address);
        assert!(matches!(heir.try_as_slice(), Err(Error::Busy(_))));
        heir.fill(2, &third)?;
        assert!(sim.finish(&third) && sim.queued(&first) == 0);
        assert!(heir.try_as_slice()? == vec![2; len]);
    }
    Ok(())
}

#[test]
fn a_block_pool_at_its_quota_reuses_by_order_too() -> Result<()> {
    for cache in [0, MIB] {
        let sim = Sim::new();
        let pool = BlockPool::builder(sim.source(Kind::Device)?, 512).quota(1);
        let pool = pool.thread_cache(ByteSize(cache));
        let (pool, [first, second]) = (pool.patience(Duration::ZERO).build()?, streams(&sim));
        launch(&sim, &mut pool.acquire()?, &first)?;
        assert_eq!(out_of_memory(pool.acquire_on(&second)).pending, 512);
        second.wait(&first.fence()?)?;
        assert!(pool.try_acquire()?.is_none());
        assert_eq!((pool.acquire_on(&second)?.len(), sim.queued(&first)), (512, 1));
    }
    Ok(())
}

#[test]
fn two_streams_that_share_a_buffer_share_their_temporaries_too() -> Result<()> {
    let sim = Sim::new();
    let (pool, [compute, copies]) = (on_device(&sim, Growth::Pages).build()?, streams(&sim));
    let mut result = pool.alloc(2 * MIB)?;
    for byte in 0..10 {
        // Using `result` orders each stream after the other, with no wait by hand.
        result.copy_from(&filled(&pool, 2 * MIB, byte, &copies), &copies)?;
        launch(&sim, &mut result, &compute)?;
        drop(busy(&sim, &pool, 2 * MIB, &compute)?);
        launch(&sim, &mut result, &compute)?;
        launch_reader(&sim, &result, &copies)?;
    }
    assert_eq!(pool.stats().peak_reserved, 4 * MIB);
    assert!(sim.finish_all() && holds(&sim, &result, 9));
    Ok(())
}

#[test]
fn only_its_clones_are_equal_to_a_stream() -> Result<()> {
    let sim = Sim::new();
    let (first, second) = (sim.stream()?, sim.stream()?);
    assert!(first == first.clone() && first != second);
    let hasher = std::hash::RandomState::new();
    let hash = |stream| std::hash::BuildHasher::hash_one(&hasher, stream);
    assert!(hash(first.clone()) == hash(first.clone()) && hash(first) != hash(second));
    Ok(())
}

#[test]
fn a_cached_block_of_a_stream_that_was_waited_for_must_still_be_aligned() -> Result<()> {
    let sim = Sim::new();
    let (pool, [first, second]) = (on_device(&sim, Growth::Pages).build()?, streams(&sim));
    drop(many_busy(&sim, &pool, &first)?);
    second.wait_for_stream(&first)?;
    let request = Request::new(256).aligned(4 * KIB).on(&second);
    let aligned = (0..4).map(|_| pool.alloc_with(request)).collect::<Result<Vec<_>>>()?;
    assert!(aligned.iter().all(|it| it.address().0 % (4 * KIB) == 0), "{aligned:?}");
    Ok(())
}
