//! Usual operations, each set up beside a backlog of a given size.

use std::collections::VecDeque;
use std::task::{Context, Waker};
use std::time::Duration;

use moorage::backend::sim::Sim;
use moorage::memory::{Chunk, Span};
use moorage::pool::{BlockPool, Budget, Growth, PoolBuilder};
use moorage::region::{Domains, RegistrationCache};
use moorage::{Access, Buffer, ByteSize, Kind, Pool, Stream, Ticket};

use crate::support::*;

/// It owns its backlog, and leaves that about as large each time that it runs.
pub(crate) type Operation = Box<dyn FnMut()>;

const BLOCK: usize = 4 * KIB;

fn impatient(sim: &Sim, growth: Growth) -> PoolBuilder {
    on_device(sim, growth).patience(Duration::ZERO)
}

fn with_quota(sim: &Sim, quota: usize) -> BlockPool {
    let builder = BlockPool::builder(sim.source(Kind::Device).unwrap(), BLOCK).quota(quota);
    builder.patience(Duration::ZERO).build().unwrap()
}

fn many<T>(count: usize, make: impl FnMut() -> T) -> VecDeque<T> {
    std::iter::repeat_with(make).take(count).collect()
}

fn send(buffer: Buffer) -> Ticket {
    buffer.lend(Access::LOCAL).unwrap().1
}

/// An allocation that makes `pool` grow, with `backlog` kept alive.
fn growth_beside(pool: Pool, backlog: impl Sized + 'static) -> Operation {
    let mut state = (backlog, Vec::new());
    Box::new(move || {
        let (_, held) = &mut state;
        held.push(pool.alloc(4 * MIB).unwrap());
    })
}

/// A pool with `count` pending blocks, on `streams` busy streams, between blocks that are live.
fn pending(sim: &Sim, count: usize, streams: usize) -> (Pool, VecDeque<Stream>, VecDeque<Buffer>) {
    let pool = impatient(sim, Growth::Pages).build().unwrap();
    let streams = many(streams, || sim.stream().unwrap());
    let pairs = many(count, || [(); 2].map(|()| pool.alloc(BLOCK).unwrap()));
    let live = pairs.into_iter().zip(streams.iter().cycle()).map(|([mut used, live], stream)| {
        used.fill(1, stream).unwrap();
        live
    });
    let live = live.collect();
    (pool, streams, live)
}

pub(crate) fn growth_beside_pending_blocks(sim: &Sim, size: usize) -> Operation {
    let (pool, streams, live) = pending(sim, size, 1);
    growth_beside(pool, (streams, live))
}

pub(crate) fn growth_beside_busy_streams(sim: &Sim, size: usize) -> Operation {
    let (pool, streams, live) = pending(sim, size, size);
    growth_beside(pool, (streams, live))
}

pub(crate) fn reuse_on_one_of_many_busy_streams(sim: &Sim, size: usize) -> Operation {
    let (pool, streams, live) = pending(sim, size, size);
    Box::new(move || {
        let _ = &live;
        drop(pool.alloc_on(2 * MIB, &streams[0]).unwrap().use_on(&streams[0]).unwrap());
    })
}

/// Each block has an event of its own, and the stream finishes one for each request.
pub(crate) fn a_window_of_pending_blocks(sim: &Sim, size: usize) -> Operation {
    let (sim, pool, stream) = (sim.clone(), with_quota(sim, size), sim.foreign_stream().unwrap());
    many(size, || pool.acquire().unwrap())
        .into_iter()
        .for_each(|mut it| it.fill(1, &stream).unwrap());
    Box::new(move || {
        assert_eq!(sim.advance(&stream, 1), 1);
        pool.acquire().unwrap().fill(1, &stream).unwrap();
    })
}

pub(crate) fn a_use_beside_unfinished_events(sim: &Sim, size: usize) -> Operation {
    let (sim, stream) = (sim.clone(), sim.foreign_stream().unwrap());
    let pool = impatient(&sim, Growth::Pages).build().unwrap();
    (0..size).for_each(|_| drop(filled(&pool, BLOCK, 1, &stream)));
    Box::new(move || {
        sim.advance(&stream, 1);
        drop(filled(&pool, BLOCK, 1, &stream));
    })
}

pub(crate) fn a_window_of_loans(sim: &Sim, size: usize) -> Operation {
    let pool = with_quota(sim, size);
    let mut tickets = many(size, || send(pool.acquire().unwrap()));
    Box::new(move || {
        complete(tickets.pop_front().unwrap());
        tickets.push_back(send(pool.acquire().unwrap()));
    })
}

pub(crate) fn a_refusal_beside_loans(sim: &Sim, size: usize) -> Operation {
    let pool = with_quota(sim, size);
    let tickets = many(size, || send(pool.acquire().unwrap()));
    Box::new(move || assert!(pool.try_acquire().unwrap().is_none() && tickets.len() == size))
}

pub(crate) fn a_window_of_tickets_on_one_buffer(sim: &Sim, size: usize) -> Operation {
    let mut buffer = with_quota(sim, 1).acquire().unwrap();
    let mut hold = move || {
        let (ticket, fence) = Ticket::new();
        buffer.hold_until(fence);
        ticket
    };
    let mut tickets = many(size, &mut hold);
    Box::new(move || {
        complete(tickets.pop_front().unwrap());
        tickets.push_back(hold());
    })
}

pub(crate) fn a_loan_beside_quarantined_blocks(sim: &Sim, size: usize) -> Operation {
    let pool = with_quota(sim, size + 1);
    drop(many(size, || send(pool.acquire().unwrap())));
    Box::new(move || {
        let ticket = send(pool.acquire().unwrap());
        assert!(pool.try_acquire().unwrap().is_none());
        complete(ticket);
    })
}

pub(crate) fn a_turn_in_a_line_of_tasks(sim: &Sim, size: usize) -> Operation {
    let pool = with_quota(sim, 1);
    let mut held = Some(pool.acquire().unwrap());
    let join = move || {
        let pool = pool.clone();
        let mut task = Box::pin(async move { pool.acquire_async().await });
        assert!(task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        task
    };
    let mut line = many(size, &join);
    Box::new(move || {
        drop(held.take());
        let mut head = line.pop_front().unwrap();
        let polled = head.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        assert!(polled.map(|block| held = block.ok()).is_ready());
        line.push_back(join());
    })
}

/// A pool with `count` free runs of `len` bytes, and the blocks that keep them apart.
fn holes(builder: PoolBuilder, count: usize, len: usize) -> (Pool, Vec<Buffer>) {
    let pool = builder.build().unwrap();
    let pairs = many(count, || [(); 2].map(|()| pool.alloc(len).unwrap()));
    (pool, pairs.into_iter().map(|[_, live]| live).collect())
}

pub(crate) fn growth_beside_small_holes(sim: &Sim, size: usize) -> Operation {
    let (pool, live) = holes(impatient(sim, Growth::Pages), size, BLOCK);
    growth_beside(pool, live)
}

pub(crate) fn growth_beside_holes_in_segments(sim: &Sim, size: usize) -> Operation {
    let (pool, live) = holes(impatient(sim, Growth::Segments), size, MIB);
    growth_beside(pool, live)
}

pub(crate) fn a_commit_and_a_trim_beside_unmapped_holes(sim: &Sim, size: usize) -> Operation {
    let (pool, live) = holes(impatient(sim, Growth::Pages), size, 2 * MIB);
    pool.trim().unwrap();
    Box::new(move || {
        drop(pool.alloc(2 * MIB).unwrap());
        assert_eq!((pool.trim(), live.len()), (Ok(2 * MIB), size));
    })
}

/// Two pools take the budget's last page from each other.
pub(crate) fn a_request_at_the_limit_beside_unmapped_holes(sim: &Sim, size: usize) -> Operation {
    let budget = Budget::new(ByteSize(size * 4 * MIB));
    let builder = impatient(sim, Growth::Pages).step(ByteSize(2 * MIB)).budget(&budget);
    let ((pool, live), rival) = (holes(builder.clone(), size, 2 * MIB), builder.build().unwrap());
    let ballast = rival.alloc((size - 1) * 2 * MIB).unwrap();
    Box::new(move || {
        let _ = (&live, &ballast);
        [&pool, &rival].into_iter().for_each(|pool| drop(pool.alloc(2 * MIB).unwrap()));
    })
}

pub(crate) fn a_refusal_beside_unmapped_holes(sim: &Sim, size: usize) -> Operation {
    let builder = impatient(sim, Growth::Pages).limit(ByteSize(size * 4 * MIB));
    let (pool, live) = holes(builder.step(ByteSize(2 * MIB)), size, 2 * MIB);
    let ballast = pool.alloc(size * 2 * MIB).unwrap();
    Box::new(move || {
        let _ = (&live, &ballast);
        out_of_memory(pool.alloc(2 * MIB));
    })
}

pub(crate) fn growth_beside_pools_that_their_buffers_outlive(sim: &Sim, size: usize) -> Operation {
    let orphans = many(size, || with_quota(sim, 1).acquire().unwrap());
    growth_beside(impatient(sim, Growth::Pages).build().unwrap(), orphans)
}

pub(crate) fn growth_beside_closed_pools_with_busy_streams(sim: &Sim, size: usize) -> Operation {
    let stream = sim.stream().unwrap();
    (0..size).for_each(|_| with_quota(sim, 1).acquire().unwrap().fill(1, &stream).unwrap());
    growth_beside(impatient(sim, Growth::Pages).build().unwrap(), stream)
}

pub(crate) fn growth_beside_a_closed_pool_with_many_busy_streams(
    sim: &Sim,
    size: usize,
) -> Operation {
    let (_, streams, live) = pending(sim, size, size);
    growth_beside(impatient(sim, Growth::Pages).build().unwrap(), (streams, live))
}

/// Two pools take one page from each other, in a budget that closed pools have nearly filled.
pub(crate) fn a_tight_budget_beside_closed_pools(sim: &Sim, size: usize) -> Operation {
    let budget = Budget::new(ByteSize((size + 1) * 2 * MIB));
    let pool = || impatient(sim, Growth::Segments).budget(&budget).build().unwrap();
    let (stream, orphan) = (sim.stream().unwrap(), || pool().alloc(2 * MIB).unwrap());
    let (orphans, tickets) = (many(size / 3, orphan), many(size / 3, || send(orphan())));
    (size / 3 * 2..size).for_each(|_| orphan().fill(1, &stream).unwrap());
    let pools = [pool(), pool()];
    Box::new(move || {
        let _ = (&orphans, &tickets);
        pools.iter().for_each(|pool| drop(pool.alloc(2 * MIB).unwrap()));
    })
}

/// A miss in a full registration cache, after `keep` has had `size` of its entries.
fn a_miss<T: 'static>(
    sim: &Sim,
    size: usize,
    keep: impl Fn(&'static RegistrationCache, Span) -> T,
) -> Operation {
    let chunk = Chunk::new(sim.source(Kind::Device).unwrap(), 64 * GIB, BLOCK).unwrap();
    let cache = RegistrationCache::builder(Domains::new().require(sim.domain().domain()));
    let cache = &*Box::leak(Box::new(cache.max_entries(size + 8).build().unwrap()));
    let whole = Box::leak(Box::new(chunk)).span();
    let mut spans = (0..).map(move |index| whole.part(index * BLOCK, BLOCK).unwrap());
    let kept = many(size, || keep(cache, spans.next().unwrap()));
    Box::new(move || {
        let _ = &kept;
        drop(look_up(cache, spans.next().unwrap()));
    })
}

fn look_up(cache: &RegistrationCache, span: Span) -> moorage::region::Cached<'_> {
    // SAFETY: the span is of a chunk that is never released.
    unsafe { cache.get(span) }.unwrap()
}

pub(crate) fn a_miss_beside_idle_entries(sim: &Sim, size: usize) -> Operation {
    a_miss(sim, size, |cache, span| drop(look_up(cache, span)))
}

pub(crate) fn a_miss_beside_held_entries(sim: &Sim, size: usize) -> Operation {
    a_miss(sim, size, look_up)
}

pub(crate) fn a_miss_beside_entries_on_loan(sim: &Sim, size: usize) -> Operation {
    a_miss(sim, size, |cache, span| look_up(cache, span).lend(Access::LOCAL).unwrap())
}

pub(crate) fn a_miss_beside_invalidated_entries_on_loan(sim: &Sim, size: usize) -> Operation {
    a_miss(sim, size, |cache, span| {
        let loan = look_up(cache, span).lend(Access::LOCAL).unwrap();
        cache.invalidate(span);
        loan
    })
}
