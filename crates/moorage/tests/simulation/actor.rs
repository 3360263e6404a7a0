//! One thread's random program. Any call may fail, and must then leave everything in order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use moorage::backend::sim::Call;
use moorage::memory::Span;
use moorage::pool::{BlockPool, Loan, Request};
use moorage::{Access, Awaited, Buffer, Descriptor, Error, Fence, Limit, Result, Stream, Ticket};

use crate::graphs::Graphs;
use crate::model::{Block, Work};
use crate::oracle::{Ask, BLOCK_LEN, BLOCKS, POOLS};
use crate::requests::{Client, Contents, Host, Piece};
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
    pub(crate) random: fastrand::Rng,
    pub(crate) held: Vec<Held>,
    pub(crate) graphs: Graphs,
    /// The latest pool that it has made of a framework's tensor.
    pub(crate) adopted: Option<BlockPool>,
    transfers: Vec<Transfer>,
    /// The latest kernel whose guard it finished, and the fence that it got.
    finished: Option<(Work, Fence)>,
    /// Whether no other thread takes a step meanwhile.
    pub(crate) is_alone: bool,
}

pub(crate) fn range_of(span: Span) -> Range<usize> {
    span.address.0..span.address.0 + span.len
}

impl Held {
    pub(crate) fn drop_in(self, world: &World) {
        world.model.release(range_of(self.buffer.span()), self.works);
        world.oracle.end([self.block], || drop(self.buffer));
    }
}

impl<'a> Actor<'a> {
    pub(crate) fn new(world: &'a World, seed: u64) -> Self {
        Self {
            world,
            random: fastrand::Rng::with_seed(seed),
            held: Vec::new(),
            graphs: Graphs::default(),
            adopted: None,
            transfers: Vec::new(),
            finished: None,
            is_alone: false,
        }
    }

    pub(crate) fn run(mut self, operations: u64) {
        for _ in 0..operations {
            if self.world.threads > 1 && self.random.u32(..500) == 0 {
                self.world.rush(&self.world.pools[self.random.usize(..3)]);
            }
            self.is_alone = self.world.threads == 1 || self.random.u8(..16) == 0;
            let _alone = self.is_alone.then(|| self.world.floor.write().unwrap());
            let _beside = (!self.is_alone).then(|| self.world.floor.read().unwrap());
            self.step();
        }
        let _beside = self.world.floor.read().unwrap();
        self.destroy_graphs();
        while self.end_transfer().is_some() {}
        self.adopted = None;
        self.held.into_iter().for_each(|held| held.drop_in(self.world));
    }

    fn step(&mut self) -> Option<()> {
        let world = self.world;
        match self.random.u32(..356) {
            0..60 if self.held.len() < MOST_HELD => self.allocate()?,
            0..105 => self.pick()?.drop_in(world),
            105..150 => self.launch()?,
            150..162 => drop(world.sim.advance(&self.stream(), self.random.usize(1..6))),
            162..170 => self.lend()?,
            170..179 => self.end_transfer()?,
            179..182 => self.transfers.last_mut().map(|it| give_up(world, it))?,
            182..185 => {
                let mut held = self.pick()?;
                let waited = held.buffer.wait().is_ok();
                world
                    .model
                    .require(!waited || held.works.iter().all(Work::is_done), "a wait ended early");
                self.held.push(held);
            }
            185..190 => self.pick().map(|held| world.mailbox.lock().unwrap().push(held))?,
            190..196 => self.held.extend(world.mailbox.lock().unwrap().pop()),
            196 => drop(world.pools[self.random.usize(..3)].trim()),
            197 => drop(world.blocks.trim()),
            198..200 => world.streams.replace_one(&world.sim, &mut self.random).ok()?,
            200 => self.stream().set_eager(self.random.u8(..3) == 0),
            201..206 => self.stream().wait(&self.stream().fence().ok()?).ok()?,
            206..211 => self.follow_finished()?,
            211..213 => self.capture()?,
            213..218 => self.launch_graph()?,
            218..223 => self.use_beside_graphs()?,
            223 => self.drop_from_graphs()?,
            224 => self.destroy_graphs()?,
            225..241 => self.shelve()?,
            241..249 => self.unshelve()?,
            249..339 => self.client().step()?,
            339..344 => self.acquire_batch()?,
            344..346 => self.await_batches()?,
            346..349 => self.split_in_graphs()?,
            349..352 => self.adopt()?,
            352..355 => self.acquire_adopted()?,
            _ => {
                let injections = world.injections.as_ref()?;
                let failure =
                    world.sim.fail_nth_of(self.random.choice(FALLIBLE)?, self.random.usize(1..4));
                injections.lock().unwrap().push(if self.random.bool() {
                    failure.exhausted()
                } else {
                    failure
                });
            }
        }
        Some(())
    }

    pub(crate) fn stream(&mut self) -> Stream {
        self.world.streams.any(&mut self.random)
    }

    pub(crate) fn pick(&mut self) -> Option<Held> {
        (!self.held.is_empty()).then(|| self.held.swap_remove(self.random.usize(..self.held.len())))
    }

    fn client(&mut self) -> Client<'a> {
        Client { host: self.world, random: self.random.fork(), is_alone: self.is_alone }
    }

    fn shelve(&mut self) -> Option<()> {
        let Held { buffer, works, block } = self.pick()?;
        self.client().shelve([Piece::new(buffer, block, works, Contents::default())]);
        Some(())
    }

    /// It may get a part, which its other steps then treat as any buffer.
    fn unshelve(&mut self) -> Option<()> {
        let (buffer, block, works) = self.client().pick(Piece::is_plain)?.into_buffer();
        self.held.push(Held { buffer, works, block });
        Some(())
    }

    fn allocate(&mut self) -> Option<()> {
        let stream = (self.random.u8(..3) > 0).then(|| self.stream());
        let held = self.allocate_on(stream.as_ref())?;
        self.keep(held, stream.as_ref());
        Some(())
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
        let (pool, octave) = (self.random.usize(..POOLS), 1 << self.random.u32(..22));
        let (len, alignment) = match (pool, self.random.bool()) {
            (BLOCKS, _) => (BLOCK_LEN, 64),
            (_, is_round) => (
                if is_round { octave } else { self.random.usize(octave..2 * octave) },
                self.random.choice([1, 1, 1, 4096, 1 << 17])?,
            ),
        };
        let ask = Ask { pool, len, count: 1, alignment, began: world.oracle.tick() };
        let buffer = match self.request(ask, stream) {
            Ok(buffer) => buffer?,
            Err(_) if world.injections.is_some() => return None,
            Err(Error::OutOfMemory(error)) if error.awaited != Some(Awaited::Streams) => {
                world.oracle.refused(ask, error.met);
                return None;
            }
            Err(cause) => panic!("{cause}"),
        };
        Some(self.take(ask, buffer))
    }

    /// Tells the model and the oracle of a new buffer.
    pub(crate) fn take(&self, ask: Ask, buffer: Buffer) -> Held {
        let (world, start, model) = (self.world, buffer.address().0, &self.world.model);
        let mut segments = world.card.registered().into_iter().map(|(span, _)| range_of(span));
        let block =
            world.oracle.served(ask, buffer.span(), segments.find(|it| it.contains(&start)));
        let works = model.acquire(range_of(buffer.span()));
        let has_its_shape = buffer.len() == ask.len && start.is_multiple_of(ask.alignment);
        model.require(has_its_shape, "a buffer has the wrong shape");
        Held { buffer, works, block }
    }

    fn request(&mut self, ask: Ask, stream: Option<&Stream>) -> Result<Option<Buffer>> {
        let world = self.world;
        let request = Request::new(ask.len).aligned(ask.alignment);
        match (world.pools.get(ask.pool), stream) {
            (Some(pool), _) => pool.alloc_with(stream.into_iter().fold(request, Request::on)),
            (None, Some(stream)) => world.blocks.acquire_on(stream),
            (None, None) if self.random.bool() => world.blocks.acquire(),
            // It waits for nothing, so the oracle can judge it only if nothing is pending.
            (None, None)
                if world.threads == 1 && world.injections.is_none() && self.random.bool() =>
            {
                assert!(world.sim.finish_all());
                let block = world.blocks.try_acquire()?;
                if block.is_none() {
                    world.oracle.refused(ask, Limit::Quota(0));
                }
                return Ok(block);
            }
            (None, None) => return Ok(world.blocks.try_acquire().unwrap_or(None)),
        }
        .map(Some)
    }

    fn launch(&mut self) -> Option<()> {
        let mut held = self.pick()?;
        self.launch_kernel(&mut held);
        self.held.push(held);
        Some(())
    }

    /// Enqueues a kernel which, when it runs, checks what must have run before it.
    pub(crate) fn launch_kernel(&mut self, held: &mut Held) {
        let (stream, work) = (self.stream(), Work::new(false, self.random.u8(..3) == 0));
        held.works.retain(|earlier| !earlier.is_done());
        let earlier: Vec<_> =
            held.works.iter().filter(|it| !(it.only_reads && work.only_reads)).cloned().collect();
        let (model, this) = (self.world.model.clone(), work.clone());
        let kernel = move || {
            model.require(earlier.iter().all(Work::is_done), "a kernel overtook earlier work");
            this.finish();
        };
        let enqueue = || self.world.sim.enqueue(&stream, kernel);
        let finishes = self.random.u8(..4) == 0;
        let launched = match work.only_reads {
            true => (held.buffer.read_on(&stream))
                .and_then(|guard| enqueue().map(|()| finishes.then(|| guard.finish()))),
            false => (held.buffer.use_on(&stream))
                .and_then(|guard| enqueue().map(|()| finishes.then(|| guard.finish()))),
        };
        if let Ok(Some(Ok(fence))) = &launched {
            self.finished = Some((work.clone(), fence.clone()));
        }
        // A fill records an event, so the other fences stay lazy only without one.
        if launched.is_ok() && !work.only_reads && self.random.u8(..3) == 0 {
            // The simulator reports a fill of memory that was released meanwhile.
            let _ = held.buffer.fill(0, &stream);
        }
        held.works.extend(launched.ok().map(|_| work));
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
        let Held { buffer, works, block } = self.pick()?;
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
            }
            Err(refused) => self.held.push(Held { buffer: refused.value, works, block }),
        }
        Some(())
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
        if world.injections.is_some() && self.random.u8(..20) == 0 {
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

fn give_up(world: &World, transfer: &mut Transfer) {
    if let Some(loan) = transfer.loan.take() {
        world.model.release(range_of(loan.span()), vec![transfer.work.clone()]);
    }
}
