//! An operation beside a large backlog, against the same beside a small one.
//!
//! Each function builds a backlog of `n` things, and times a step that leaves it as large.

use std::collections::VecDeque;
use std::hint::black_box;
use std::pin::Pin;
use std::task::{self, Poll, Waker};

use anyhow::{Context, Result, bail, ensure};
use moorage::backend::sim::Sim;
use moorage::memory::{Chunk, Span};
use moorage::pool::{Acquire, BlockPool};
use moorage::region::{Domains, RegistrationCache};
use moorage::{Access, Buffer, ByteSize, Kind, Pool, Ticket};

use crate::rounds::{Outcome, interleave, time};

const FEW: usize = 100;
const MANY: usize = 10_000;
const STEPS: usize = 2000;
const PAGE: usize = 2 << 20;

pub(crate) fn compare(beside: fn(&Sim, usize) -> Result<f64>) -> Result<Outcome> {
    let round = |n| {
        let sim = Sim::builder().address_only().build()?;
        beside(&sim, n).inspect(|_| _ = (sim.finish_all(), moorage::collect()))
    };
    let times = interleave([&mut || round(MANY), &mut || round(FEW)])?;
    Ok(Outcome::new(format!("a backlog of {FEW}"), times))
}

fn time_warm(mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..STEPS / 10).try_for_each(|_| step())?;
    time(STEPS, || (0..STEPS).try_for_each(|_| step()))
}

fn pool(sim: &Sim) -> Result<Pool> {
    Ok(Pool::builder(sim.source(Kind::Device)?).build()?)
}

fn block_pool(sim: &Sim, quota: usize) -> Result<BlockPool> {
    Ok(BlockPool::builder(sim.source(Kind::Device)?, 4096).quota(quota).build()?)
}

/// Two sets of `n` pages, which alternate in memory.
fn alternating_pages(pool: &Pool, n: usize) -> Result<(Vec<Buffer>, Vec<Buffer>)> {
    (0..n).map(|_| Ok((pool.alloc(PAGE)?, pool.alloc(PAGE)?))).collect()
}

/// Blocks wait for unfinished work on one stream, and the pool grows.
pub(crate) fn pending(sim: &Sim, n: usize) -> Result<f64> {
    growth_beside_pending(sim, n, 1)
}

/// The same, with a stream for each block.
pub(crate) fn streams(sim: &Sim, n: usize) -> Result<f64> {
    growth_beside_pending(sim, n, n)
}

fn growth_beside_pending(sim: &Sim, blocks: usize, streams: usize) -> Result<f64> {
    let pool = pool(sim)?;
    let streams = (0..streams).map(|_| sim.stream()).collect::<Result<Vec<_>, _>>()?;
    let (used, mut live) = alternating_pages(&pool, blocks)?;
    for (mut buffer, stream) in used.into_iter().zip(streams.iter().cycle()) {
        buffer.fill(0, stream)?;
    }
    let time = time_warm(|| {
        live.push(pool.alloc(PAGE)?);
        Ok(())
    });
    sim.finish_all();
    time
}

/// A stream has that many events outstanding. It records one more, and its oldest is polled.
pub(crate) fn events(sim: &Sim, n: usize) -> Result<f64> {
    let stream = sim.stream()?;
    let submit = || sim.enqueue(&stream, || ()).and_then(|()| stream.fence());
    let mut fences = (0..n).map(|_| submit()).collect::<Result<VecDeque<_>, _>>()?;
    time_warm(|| {
        fences.push_back(submit()?);
        sim.advance(&stream, 1);
        black_box(fences.pop_front().context("no fence is out")?.poll()?);
        Ok(())
    })
}

/// A block pool's whole quota is on loan. The oldest loan ends, and its block is sent again.
pub(crate) fn tickets(sim: &Sim, n: usize) -> Result<f64> {
    sends(&block_pool(sim, n)?, n)
}

/// The same with 16 loans, beside blocks whose tickets were lost.
pub(crate) fn quarantine(sim: &Sim, n: usize) -> Result<f64> {
    let pool = block_pool(sim, n + 16)?;
    (0..n).try_for_each(|_| send(&pool).map(drop))?;
    sends(&pool, 16)
}

fn send(pool: &BlockPool) -> Result<Ticket> {
    Ok(pool.acquire()?.lend(Access::LOCAL).map_err(|refused| refused.cause)?.1)
}

fn sends(pool: &BlockPool, window: usize) -> Result<f64> {
    // SAFETY: no ticket here stands for a transfer.
    let complete = |ticket: Ticket| unsafe { ticket.complete() };
    let mut flying = (0..window).map(|_| send(pool)).collect::<Result<VecDeque<_>>>()?;
    let time = time_warm(|| {
        complete(flying.pop_front().context("no loan is out")?);
        flying.push_back(send(pool)?);
        Ok(())
    });
    flying.into_iter().for_each(complete);
    time
}

/// Tasks wait for a block pool's one block. It goes to the first, and another task joins.
pub(crate) fn waiters(sim: &Sim, n: usize) -> Result<f64> {
    let pool = block_pool(sim, 1)?;
    let poll = |it: &mut Acquire| Pin::new(it).poll(&mut task::Context::from_waker(Waker::noop()));
    let join = || {
        let mut task = pool.acquire_async();
        ensure!(poll(&mut task).is_pending(), "a task passed the queue");
        Ok(task)
    };
    let mut block = Some(pool.acquire()?);
    let mut tasks = (0..n).map(|_| join()).collect::<Result<VecDeque<_>>>()?;
    time_warm(|| {
        block.take();
        let mut first = tasks.pop_front().context("no task waits")?;
        let Poll::Ready(granted) = poll(&mut first) else { bail!("the first task got nothing") };
        block = Some(granted?);
        tasks.push_back(join()?);
        Ok(())
    })
}

/// Every other page was given back. One is committed again, and trimmed again.
pub(crate) fn holes(sim: &Sim, n: usize) -> Result<f64> {
    let pool = pool(sim)?;
    let _live = alternating_pages(&pool, n).map(|(_, live)| live)?;
    time_warm(|| Ok(pool.trim().and_then(|_| pool.alloc(PAGE)).map(drop)?))
}

/// A miss in a full registration cache, whose oldest entries are held.
pub(crate) fn cache_entries(sim: &Sim, n: usize) -> Result<f64> {
    let memory = Chunk::new(sim.source(Kind::Device)?, (n + 2 * STEPS) * 8192, 4096)?;
    let cache = RegistrationCache::builder(Domains::new().require(sim.domain().domain()))
        .max_entries(n + 16)
        .max_bytes(ByteSize(usize::MAX))
        .build()?;
    let mut addresses = (0..).map(|page| memory.span().address.offset(page * 8192));
    let mut miss = || {
        let address = addresses.next().context("no page is left")?;
        // SAFETY: the span is in `memory`, which outlives the cache.
        Ok(unsafe { cache.get(Span { address, len: 4096, ..memory.span() }) }?)
    };
    let _held = (0..n).map(|_| miss()).collect::<Result<Vec<_>>>()?;
    time_warm(|| miss().map(drop))
}

/// Pools were dropped before their buffers. Another is built, used and dropped.
pub(crate) fn closed_pools(sim: &Sim, n: usize) -> Result<f64> {
    let outliving = || Ok(pool(sim)?.alloc(4096)?);
    let _buffers = (0..n).map(|_| outliving()).collect::<Result<Vec<_>>>()?;
    time_warm(|| outliving().map(drop))
}
