//! One thread's random program. Any call may fail, and must then leave everything in order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use moorage::backend::sim::{Call, Sim};
use moorage::memory::Span;
use moorage::pool::{BlockPool, Loan, Request, Warm};
use moorage::{Access, Awaited, Buffer, Descriptor, Error, Fence, Pool, Result, Stream, Ticket};

use crate::adopted::ADOPTED;
use crate::graphs::Graphs;
use crate::model::{Block, Work};
use crate::oracle::{Ask, BLOCK_LEN, BLOCKS, POOLS};
use crate::requests::{Client, Contents, Host, Piece};
use crate::steps::{Step, draw};
use crate::world::World;

/// The calls of pools and streams. The peer's transfers are left alone, since they are a check.
const FALLIBLE: [Call; 14] = [
    Call::Allocate,
    Call::Release,
    Call::Commit,
    Call::Decommit,
    Call::Register,
    Call::Deregister,
    Call::Record,
    Call::Query,
    Call::WaitEvent,
    Call::Capture,
    Call::Fill,
    Call::Copy,
    Call::CopyBatch,
    Call::Callback,
];

pub(crate) const MOST_HELD: usize = 24;

type Action = fn(&mut Actor) -> Option<()>;

pub(crate) const STEPS: &[Step<Action>] = &[
    ("allocations", 60, |it| it.allocate()),
    ("drops", 45, |it| it.pick().map(|held| held.drop_in(it.world))),
    ("warm cycles", 3, |it| it.cycle_warm()),
    ("kernels", 45, |it| it.launch()),
    ("advances", 12, |it| it.advance()),
    ("loans", 8, |it| it.lend()),
    ("ended loans", 9, |it| it.end_transfer()),
    ("dropped loans", 3, |it| give_up(it.world, it.transfers.last_mut()?)),
    ("waits", 3, |it| it.wait()),
    ("buffers kept by address", 5, |it| it.send()),
    ("buffers found by address", 6, |it| it.receive()),
    ("trims", 1, |it| it.world.pools[it.random.usize(..3)].trim().ok().map(drop)),
    ("trims of blocks", 1, |it| it.world.blocks.trim().ok().map(drop)),
    ("warm-ups of blocks", 1, |it| it.warm_up_blocks()),
    ("new streams", 2, |it| it.world.streams.replace_one(&it.world.sim, &mut it.random).ok()),
    ("changes of fence mode", 1, |it| it.change_fence_mode()),
    ("waits of streams", 5, |it| it.stream().wait(&it.stream().fence().ok()?).ok()),
    ("waits for guards", 5, |it| it.follow_finished()),
    ("captures", 4, |it| it.capture()),
    ("launches of graph pools", 6, |it| it.launch_graph()),
    ("kernels beside graphs", 5, |it| it.use_beside_graphs()),
    ("drops from graphs", 1, |it| it.drop_from_graphs()),
    ("splits in graphs", 3, |it| it.split_in_graphs()),
    ("ends of graphs", 1, |it| it.destroy_graphs()),
    ("shelvings", 16, |it| it.shelve()),
    ("unshelvings", 8, |it| it.unshelve()),
    ("requests", 90, |it| it.client().step()),
    ("batches at once", 5, |it| it.acquire_batch()),
    ("awaited batches", 2, |it| it.await_batches()),
    ("adoptions", 3, |it| it.adopt()),
    ("batches of adopted blocks", 3, |it| it.acquire_adopted()),
    ("cached loans", 3, |it| it.lend_cached()),
    ("invalidations", 1, |it| it.invalidate_cached()),
    ("grants", 1, |it| it.grant_access()),
    ("allocations for a neighbour", 4, |it| it.allocate_for_neighbour()),
    ("kernels of a neighbour", 12, |it| it.launch_on_neighbour()),
    ("injections", 1, |it| it.inject()),
];

pub(crate) struct Held {
    pub(crate) buffer: Buffer,
    /// What may still touch it, under this owner or earlier ones.
    pub(crate) works: Vec<Work>,
    pub(crate) block: Arc<Block>,
}

/// A peer's write, which may come long after the loan was given up.
struct Transfer {
    descriptor: Descriptor,
    ticket: Ticket,
    work: Work,
    loan: Option<Loan>,
    block: Arc<Block>,
}

pub(crate) struct Actor<'a> {
    pub(crate) world: &'a World,
    /// The world itself, or the elastic one of which it is part.
    pub(crate) host: &'a dyn Host,
    pub(crate) random: fastrand::Rng,
    pub(crate) held: Vec<Held>,
    pub(crate) graphs: Graphs,
    /// The latest pool that it has made of a framework's tensor.
    pub(crate) adopted: Option<BlockPool>,
    transfers: Vec<Transfer>,
    /// Its thread's default stream.
    own_stream: Stream,
    /// The latest kernel whose guard it finished, and the fence that it got.
    finished: Option<(Work, Fence)>,
    /// Whether no other thread takes a step meanwhile.
    pub(crate) is_alone: bool,
}

pub(crate) fn range_of(span: Span) -> Range<usize> {
    span.address.0..span.address.0 + span.len
}

/// A cache has its fastest path only after 255 calls that no other thread, trim or audit has disturbed.
pub(crate) fn win_bias(pool: &Pool, len: usize) {
    let _ = (0..130).try_for_each(|_| pool.alloc_if_warm(len).map(drop));
}

impl Held {
    pub(crate) fn drop_in(self, world: &World) {
        world.model.release(range_of(self.buffer.span()), self.works);
        world.oracle.end([self.block], || drop(self.buffer));
    }

    /// As a binding does. If that gives up, it is an ordinary drop.
    fn drop_warm(self, world: &World) -> Option<()> {
        let mut was_warm = false;
        world.model.release(range_of(self.buffer.span()), self.works);
        world.oracle.end([self.block], || was_warm = Warm::get().free(self.buffer).is_none());
        was_warm.then_some(())
    }
}

impl<'a> Actor<'a> {
    /// Call it on the thread that will run it.
    pub(crate) fn new(world: &'a World, host: &'a dyn Host, seed: u64) -> Self {
        Self {
            world,
            host,
            own_stream: world.sim.per_thread_stream().unwrap(),
            random: fastrand::Rng::with_seed(seed),
            held: Vec::new(),
            graphs: Graphs::default(),
            adopted: None,
            transfers: Vec::new(),
            finished: None,
            is_alone: false,
        }
    }

    /// Gives the number of steps that succeeded.
    pub(crate) fn run(mut self, operations: u64) -> u64 {
        let (world, mut successes) = (self.world, 0);
        for _ in 0..operations {
            if world.setup.threads > 1 && self.random.u32(..500) == 0 {
                // A pool that passes requests through has no arenas.
                let pools = if world.setup.passes_through { 2 } else { 3 };
                world.rush(&world.pools[self.random.usize(..pools)]);
            }
            self.is_alone = world.setup.threads == 1 || self.random.u8(..16) == 0;
            let _alone = self.is_alone.then(|| world.floor.write().unwrap());
            let _beside = (!self.is_alone).then(|| world.floor.read().unwrap());
            successes += u64::from(self.step().is_some());
        }
        self.leave();
        successes
    }

    /// Gives back all that it has.
    pub(crate) fn leave(mut self) {
        let _beside = self.world.floor.read().unwrap();
        self.destroy_graphs();
        while self.end_transfer().is_some() {}
        self.adopted = None;
        self.held.into_iter().for_each(|held| held.drop_in(self.world));
    }

    pub(crate) fn step(&mut self) -> Option<()> {
        let (name, step) = draw(STEPS, &mut self.random);
        self.world.model.count_if(name, step(self))
    }

    fn inject(&mut self) -> Option<()> {
        let world = self.world;
        let injections = world.injections.as_ref().filter(|_| !world.setup.has_tenants)?;
        let failure = world.sim.fail_nth_of(self.random.choice(FALLIBLE)?, self.random.usize(1..4));
        injections.lock().unwrap().push(if self.random.bool() {
            failure.exhausted()
        } else {
            failure
        });
        Some(())
    }

    pub(crate) fn stream(&mut self) -> Stream {
        match self.random.u8(..12) {
            0 => self.own_stream.clone(),
            _ => self.world.streams.any(&mut self.random),
        }
    }

    fn advance(&mut self) -> Option<()> {
        (self.world.sim.advance(&self.stream(), self.random.usize(1..6)) > 0).then_some(())
    }

    fn change_fence_mode(&mut self) -> Option<()> {
        self.stream().set_eager(self.random.u8(..3) == 0);
        Some(())
    }

    fn wait(&mut self) -> Option<()> {
        let mut held = self.pick()?;
        let waited = held.buffer.wait().ok();
        let is_over = waited.is_none() || held.works.iter().all(Work::is_done);
        self.world.model.require(is_over, "a wait ended early");
        self.held.push(held);
        waited
    }

    pub(crate) fn pick(&mut self) -> Option<Held> {
        (!self.held.is_empty()).then(|| self.held.swap_remove(self.random.usize(..self.held.len())))
    }

    pub(crate) fn client(&mut self) -> Client<'a> {
        Client { host: self.host, random: self.random.fork(), is_alone: self.is_alone }
    }

    fn shelve(&mut self) -> Option<()> {
        let Held { buffer, works, block } = self.pick()?;
        self.client().shelve([Piece::new(buffer, block, works, Contents::default())]);
        Some(())
    }

    /// It may get a part, which its other steps then treat as any buffer.
    fn unshelve(&mut self) -> Option<()> {
        // Only the shelf can tell a pool that would sleep of a forgotten guard.
        let suits =
            |it: &Piece| it.is_plain() && (it.block.pool <= ADOPTED || !it.may_have_guard());
        let (buffer, block, works) = self.client().pick(suits)?.into_buffer();
        self.held.push(Held { buffer, works, block });
        Some(())
    }

    fn allocate(&mut self) -> Option<()> {
        if self.held.len() >= MOST_HELD {
            self.pick()?.drop_in(self.world);
        }
        let stream = (self.random.u8(..3) > 0).then(|| self.stream());
        let held = self.allocate_on(stream.as_ref())?;
        self.keep(held, stream.as_ref());
        Some(())
    }

    /// Drops a small buffer, and then allocates and drops it as a binding would.
    fn cycle_warm(&mut self) -> Option<()> {
        let (world, pool, len) = (self.world, self.random.usize(..2), self.random.usize(1..4096));
        let stream = self.random.bool().then(|| self.stream());
        let ask = || Ask { pool, len, count: 1, alignment: 1, began: world.oracle.tick() };
        let first = self.serve(ask(), stream.as_ref())?;
        self.keep(first, stream.as_ref());
        self.held.pop()?.drop_in(world);
        let churn = ask();
        win_bias(&world.pools[pool], len);
        world.oracle.withdrawn(churn);
        let (ask, stream) = (ask(), self.random.bool().then(|| self.stream()));
        let buffer = Warm::get().alloc(&world.pools[pool], len, 0, stream.as_ref())?;
        self.keep(self.take(ask, buffer), stream.as_ref());
        let mut held = self.held.pop()?;
        if self.random.bool() {
            self.launch_kernel(&mut held);
        }
        held.drop_warm(world)
    }

    /// Keeps a buffer that was just allocated, outside any capture.
    pub(crate) fn keep(&mut self, held: Held, stream: Option<&Stream>) {
        let (is_barred, model) = (held.works.iter().any(|it| it.bars_reuse), &self.world.model);
        model.require(!is_barred, "memory was reused in a transfer or a graph");
        model.require(stream.is_some() || held.works.is_empty(), "memory was reused too early");
        self.held.push(held);
    }

    pub(crate) fn allocate_on(&mut self, stream: Option<&Stream>) -> Option<Held> {
        let world = self.world;
        if world.setup.has_tenants && self.random.u8(..3) == 0 {
            return self.host.allocate_of_tenant(self.client(), stream);
        }
        // Beside tenants the memory may have contents, and a long fill would take the most time.
        let octaves = if world.setup.has_tenants { 17 } else { 22 };
        let (pool, octave) = (self.random.usize(..POOLS), 1 << self.random.u32(..octaves));
        let (len, alignment) = match (pool, self.random.bool()) {
            (BLOCKS, _) => (BLOCK_LEN, 64),
            (_, is_round) => (
                if is_round { octave } else { self.random.usize(octave..2 * octave) },
                self.random.choice([1, 1, 1, 4096, 1 << 17])?,
            ),
        };
        self.serve(Ask { pool, len, count: 1, alignment, began: world.oracle.tick() }, stream)
    }

    /// Makes a request, and tells the oracle if it is refused.
    fn serve(&mut self, ask: Ask, stream: Option<&Stream>) -> Option<Held> {
        let world = self.world;
        let buffer = match self.request(ask, stream) {
            Ok(buffer) => buffer?,
            Err(_) if world.injections.is_some() => return None,
            Err(Error::OutOfMemory(error)) if error.awaited != Some(Awaited::Streams) => {
                world.oracle.refused(ask, &error);
                return None;
            }
            Err(cause) => panic!("{cause}"),
        };
        Some(self.take(ask, buffer))
    }

    /// Tells the model and the oracle of a new buffer.
    pub(crate) fn take(&self, ask: Ask, buffer: Buffer) -> Held {
        let (world, start, model) = (self.world, buffer.address().0, &self.world.model);
        let segment = || {
            let mut segments = world.card.registered().into_iter().map(|(span, _)| range_of(span));
            segments.find(|it| it.contains(&start)).expect("every segment has a key")
        };
        let block = world.oracle.served(ask, buffer.span(), segment);
        let works = model.acquire(range_of(buffer.span()));
        let has_its_shape = buffer.len() == ask.len && start.is_multiple_of(ask.alignment);
        model.require(has_its_shape, "a buffer has the wrong shape");
        Held { buffer, works, block }
    }

    fn request(&mut self, ask: Ask, stream: Option<&Stream>) -> Result<Option<Buffer>> {
        let world = self.world;
        let request = Request::new(ask.len).aligned(ask.alignment);
        match (world.pools.get(ask.pool), stream) {
            (Some(pool), _) if ask.alignment == 1 && self.random.u8(..8) == 0 => {
                let outcome = match stream {
                    Some(stream) => pool.try_alloc_on(ask.len, stream),
                    None => pool.try_alloc(ask.len),
                };
                return self.unjudged(ask, outcome);
            }
            (Some(pool), _) => pool.alloc_with(stream.into_iter().fold(request, Request::on)),
            (None, Some(stream)) if self.random.u8(..4) == 0 => {
                return self.unjudged(ask, world.blocks.try_acquire_on(stream));
            }
            (None, Some(stream)) => world.blocks.acquire_on(stream),
            (None, None) if self.random.bool() => world.blocks.acquire(),
            // It waits for nothing, so the oracle can judge it only if nothing is pending.
            (None, None)
                if world.setup.threads == 1 && world.injections.is_none() && self.random.bool() =>
            {
                assert!(world.finish_all());
                let block = world.blocks.try_acquire()?;
                if block.is_none() {
                    world.oracle.met_quota(ask);
                }
                return Ok(block);
            }
            (None, None) => return Ok(world.blocks.try_acquire().unwrap_or(None)),
        }
        .map(Some)
    }

    /// For a request that waits for nothing, and so may be refused while memory is pending.
    fn unjudged(&self, ask: Ask, outcome: Result<Option<Buffer>>) -> Result<Option<Buffer>> {
        if matches!(outcome, Ok(None) | Err(Error::OutOfMemory(_))) {
            self.world.oracle.withdrawn(ask);
            return Ok(None);
        }
        outcome.inspect(|_| self.world.model.count("requests that did not wait"))
    }

    fn launch(&mut self) -> Option<()> {
        let mut held = self.pick()?;
        let launched = self.launch_kernel(&mut held);
        self.held.push(held);
        launched
    }

    pub(crate) fn launch_kernel(&mut self, held: &mut Held) -> Option<()> {
        let stream = self.stream();
        self.launch_kernel_on(&self.world.sim, &stream, held).ok()
    }

    /// Enqueues a kernel which, when it runs, checks what must have run before it.
    pub(crate) fn launch_kernel_on(
        &mut self,
        device: &Sim,
        stream: &Stream,
        held: &mut Held,
    ) -> Result<()> {
        let work = Work::new(false, self.random.u8(..3) == 0);
        held.works.retain(|earlier| !earlier.is_done());
        let earlier: Vec<_> =
            held.works.iter().filter(|it| !(it.only_reads && work.only_reads)).cloned().collect();
        let (model, this) = (self.world.model.clone(), work.clone());
        let touch = self.touch(held.buffer.span());
        let kernel = move || {
            model.require(earlier.iter().all(Work::is_done), "a kernel overtook earlier work");
            touch();
            this.finish();
        };
        let enqueue = || device.enqueue(stream, kernel);
        let finishes = self.random.u8(..4) == 0;
        let launched = match work.only_reads {
            false if self.random.u8(..6) == 0 => {
                (held.buffer.use_on(stream).map(|it| it.leave_open())).and_then(|open| {
                    enqueue()?;
                    self.world.model.count("uses that were left open");
                    // SAFETY: the use is of this buffer and this stream.
                    let guard = unsafe { held.buffer.continue_use(stream, open) };
                    // The kernel is on its way, even if the stream has failed meanwhile.
                    Ok(finishes.then(|| guard?.finish()))
                })
            }
            true => (held.buffer.read_on(stream))
                .and_then(|guard| enqueue().map(|()| finishes.then(|| guard.finish()))),
            false => (held.buffer.use_on(stream))
                .and_then(|guard| enqueue().map(|()| finishes.then(|| guard.finish()))),
        };
        if let Ok(Some(Ok(fence))) = &launched {
            self.finished = Some((work.clone(), fence.clone()));
        }
        // A fill records an event, so the other fences stay lazy only without one.
        if launched.is_ok() && !work.only_reads && self.random.u8(..3) == 0 {
            // The simulator reports a fill of memory that was released meanwhile.
            let _ = held.buffer.fill(0, stream);
        }
        launched.map(|_| held.works.push(work))
    }

    /// A kernel's read of the last byte. The simulator reports it if that page has no memory.
    pub(crate) fn touch(&self, span: Span) -> impl Fn() + use<> {
        let sim = self.world.sim.clone();
        move || _ = sim.read(span.address.offset(span.len - 1), &mut [0])
    }

    /// Polls the fence of a finished guard, and has a stream wait for it.
    fn follow_finished(&mut self) -> Option<()> {
        let ((work, fence), model) = (self.finished.take()?, self.world.model.clone());
        model.require(fence.poll() != Ok(true) || work.is_done(), "a fence passed early");
        let stream = self.stream();
        stream.wait(&fence).ok()?;
        let kernel = move || model.require(work.is_done(), "a kernel overtook an awaited fence");
        self.world.sim.enqueue(&stream, kernel).ok()
    }

    fn lend(&mut self) -> Option<()> {
        // Tenants have their own steps for loans, which their sleep knows of.
        let can_lend = |held: &Held| self.world.card(held.block.pool).is_some();
        let Held { buffer, works, block } =
            self.held.swap_remove(self.held.iter().position(can_lend)?);
        match buffer.lend(Access::REMOTE_WRITE) {
            Ok((loan, ticket)) => {
                self.world
                    .model
                    .require(works.iter().all(Work::is_done), "a buffer was lent while in use");
                let descriptor = Descriptor::from_bytes(&loan.descriptor().to_bytes()).unwrap();
                self.transfers.push(Transfer {
                    descriptor,
                    ticket,
                    work: Work::new(true, false),
                    loan: Some(loan),
                    block,
                });
                Some(())
            }
            Err(refused) => {
                self.host.excuse(&refused.cause);
                self.held.push(Held { buffer: refused.value, works, block });
                None
            }
        }
    }

    fn end_transfer(&mut self) -> Option<()> {
        let (world, place) = (self.world, self.random.choice(0..self.transfers.len())?);
        let mut transfer = self.transfers.swap_remove(place);
        let card = world.card(transfer.block.pool).unwrap();
        // SAFETY: the descriptor is of a loan whose ticket is still out, and the byte is static.
        let written = unsafe {
            transfer.descriptor.open(&*card.rma()).and_then(|window| {
                window.put(Span::host(b"!".as_slice()), transfer.descriptor.len() - 1)?;
                window.flush(Duration::from_secs(60))
            })
        };
        world.model.require(written.is_ok(), "a key went stale during its loan");
        if self.host.may_quarantine() && self.random.u8(..20) == 0 {
            world.model.count("abandoned tickets");
            give_up(world, &mut transfer);
            return Some(());
        }
        transfer.work.finish();
        let Transfer { ticket, loan, block, .. } = transfer;
        // SAFETY: the write was flushed.
        let complete = || unsafe { ticket.complete() };
        match loan {
            Some(loan) => {
                complete();
                self.held.push(Held { buffer: loan.wait().unwrap(), works: Vec::new(), block });
            }
            None => world.oracle.end([block], complete),
        }
        Some(())
    }
}

fn give_up(world: &World, transfer: &mut Transfer) -> Option<()> {
    let loan = transfer.loan.take()?;
    world.model.release(range_of(loan.span()), vec![transfer.work.clone()]);
    Some(())
}
