//! Requests that wait little or not at all, with a stream and without.

use std::task::Poll;

use moorage::backend::sim::Sim;
use moorage::pool::{BlockPool, Budget, Growth};
use moorage::{Access, Buffer, ByteSize, Error, Kind, Limit, Result, Stream};

use crate::blocks::blocks;
use crate::support::*;

#[test]
fn a_pool_at_its_limit_gives_nothing_and_waits_for_nothing() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let pool = on_device(&sim, growth).limit(ByteSize::mib(4)).build()?;
        let (stream, other) = (sim.stream()?, sim.stream()?);
        let mut all = pool.try_alloc(4 * MIB)?.unwrap();
        assert!(pool.try_alloc(1)?.is_none());
        assert!(pool.try_alloc(0)?.unwrap().is_empty());

        let stall = sim.stall(&stream);
        all.fill(1, &stream)?;
        drop(all);
        assert!(pool.try_alloc(4 * MIB)?.is_none());
        assert!(pool.try_alloc_on(4 * MIB, &other)?.is_none());
        assert!(pool.try_alloc_on(4 * MIB, &stream)?.is_some());
        drop(stall);
        assert!(sim.finish_all());
        assert!(pool.try_alloc(4 * MIB)?.is_some());
    }
    Ok(())
}

#[test]
fn what_no_drop_in_the_pool_could_cure_is_an_error() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize::mib(4)));
    let limited = on_device(&sim, Growth::Segments).limit(ByteSize::mib(4)).build()?;
    assert_eq!(out_of_memory(limited.try_alloc(5 * MIB)).met, Limit::Pool);
    let member = || on_device(&sim, Growth::Segments).budget(&budget).build();
    let _all = member()?.alloc(4 * MIB)?;
    assert_eq!(out_of_memory(member()?.try_alloc(MIB)).met, Limit::Budget);
    Ok(())
}

type Form = fn(&BlockPool, &Stream) -> Result<Option<Buffer>>;

fn unless_late<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Timeout { .. }) => Ok(None),
        other => other.map(Some),
    }
}

fn if_ready<T>(mut future: impl Future<Output = Result<T>> + Unpin) -> Result<Option<T>> {
    match Task::new().poll(&mut future) {
        Poll::Ready(outcome) => outcome.map(Some),
        Poll::Pending => Ok(None),
    }
}

fn only(blocks: Option<Vec<Buffer>>) -> Option<Buffer> {
    blocks.map(|mut blocks| blocks.remove(0))
}

const FORMS: [Form; 6] = [
    |pool, on| pool.try_acquire_on(on),
    |pool, on| unless_late(pool.acquire_timeout_on(BRIEFLY, on)),
    |pool, on| if_ready(pool.acquire_async_on(on)),
    |pool, on| pool.try_acquire_batch_on(1, on).map(only),
    |pool, on| unless_late(pool.acquire_batch_timeout_on(1, BRIEFLY, on)).map(only),
    |pool, on| if_ready(pool.acquire_batch_async_on(1, on)).map(only),
];

#[test]
fn each_form_reuses_a_block_only_for_the_stream_that_has_work_on_it() -> Result<()> {
    for (acquire, cache) in FORMS.into_iter().flat_map(|form| [(form, 0), (form, MIB)]) {
        let sim = Sim::new();
        let pool = blocks(&sim, Kind::Pinned, KIB).quota(1).thread_cache(cache.into()).build()?;
        let (stream, other) = (sim.stream()?, sim.stream()?);
        let stall = sim.stall(&stream);
        let mut block = acquire(&pool, &stream)?.unwrap();
        assert!(acquire(&pool, &stream)?.is_none());
        block.fill(7, &stream)?;
        drop(block);
        drop(acquire(&pool, &stream)?.unwrap());
        assert!(acquire(&pool, &other)?.is_none());

        let block = acquire(&pool, &stream)?.unwrap();
        assert!(matches!(block.try_as_slice(), Err(Error::Busy(_))));
        drop(stall);
        assert_eq!(block.as_slice()?, [7; KIB]);
    }
    Ok(())
}

#[test]
fn the_shortfall_counts_waiters_and_quarantine_but_not_what_is_on_its_way_back() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (blocks(&sim, Kind::Device, 100).quota(8).build()?, sim.stream()?);
    let (mut held, stall) = (pool.acquire_batch(7)?, sim.stall(&stream));
    let mut waiting = pool.acquire_batch_async(3);
    assert!(Task::new().poll(&mut waiting).is_pending());
    assert_eq!((pool.quota(), pool.shortfall(0), pool.shortfall(2)), (Some(8), 2, 4));

    held.pop().unwrap().fill(1, &stream)?;
    assert_eq!(pool.shortfall(0), 1);
    drop(held.pop().unwrap().lend(Access::LOCAL)?);
    assert_eq!((pool.shortfall(0), pool.shortfall(usize::MAX)), (1, usize::MAX - 2));
    drop((held.pop(), stall));
    assert!(sim.finish_all());
    assert_eq!((pool.shortfall(0), Task::new().run(waiting)?.len()), (0, 3));

    let unlimited = blocks(&sim, Kind::Device, 100).build()?;
    assert_eq!((unlimited.quota(), unlimited.shortfall(GIB)), (None, 0));
    Ok(())
}
