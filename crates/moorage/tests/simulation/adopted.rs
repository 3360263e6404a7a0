//! A framework's tensors, which are adopted as buffers or as block pools, and when their owners are dropped.

use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use moorage::backend::sim::{Sim, SimDomain};
use moorage::memory::{Chunk, Span};
use moorage::pool::BlockPool;
use moorage::region::Domains;
use moorage::{Access, Buffer, Error, Fence, Kind, Pool};

use crate::actor::{Actor, Held, MOST_HELD, range_of};
use crate::model::{Block, Model, Work};
use crate::oracle::POOLS;

/// The number that stands for every adopted pool. The oracle does not follow those.
pub(crate) const ADOPTED: usize = POOLS;
const TENSORS: usize = 8;
const BLOCKS_PER_TENSOR: usize = 4;
const TENSOR_LEN: usize = 4000;
/// What the framework has of the device.
pub(crate) const FRAMEWORK_BYTES: usize = 64 << 10;

thread_local! {
    static IS_GIVING_BACK: Cell<bool> = const { Cell::new(false) };
}

/// Drops buffers, or ends their loans or graphs. No owner may be dropped inside that.
pub(crate) fn without_owners(give_back: impl FnOnce()) {
    IS_GIVING_BACK.set(true);
    give_back();
    IS_GIVING_BACK.set(false);
}

pub(crate) struct Framework {
    /// Of its own, so that adopted memory takes no key from the pools.
    pub(crate) card: SimDomain,
    /// The tensors that have no owner.
    free: Arc<Mutex<Vec<Span>>>,
    _memory: Chunk,
}

/// What keeps a tensor from the framework's other uses.
struct Owner {
    tensor: Span,
    card: SimDomain,
    model: Arc<Model>,
    free: Arc<Mutex<Vec<Span>>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let (model, range) = (&self.model, range_of(self.tensor));
        model.require(!IS_GIVING_BACK.get(), "an owner was dropped inside a buffer's drop");
        model.require(model.acquire(range.clone()).is_empty(), "an owner was dropped under work");
        let has_key = self.card.registered().iter().any(|(key, _)| range.contains(&key.address.0));
        model.require(!has_key, "an owner was dropped under a key");
        model.release(range, Vec::new());
        model.count("owners that were dropped");
        self.free.lock().unwrap().push(self.tensor);
    }
}

impl Framework {
    pub(crate) fn new(sim: &Sim) -> Self {
        let card = sim.domain_builder().name("card").build().unwrap();
        card.pause_transfers();
        let memory = Chunk::new(sim.source(Kind::Device).unwrap(), FRAMEWORK_BYTES, 256).unwrap();
        let tensors =
            (0..TENSORS).map(|at| memory.span().part(at * TENSOR_LEN, TENSOR_LEN).unwrap());
        Self { card, free: Arc::new(Mutex::new(tensors.collect())), _memory: memory }
    }

    fn domains(&self) -> Domains {
        // SAFETY: the peer is this test, which touches only what is on loan.
        unsafe { Domains::new().expose(self.card.domain(), Access::REMOTE_ALL) }
    }

    fn owner(&self, model: &Arc<Model>) -> Option<Owner> {
        let (tensor, card) = (self.free.lock().unwrap().pop()?, self.card.clone());
        Some(Owner { tensor, card, model: model.clone(), free: self.free.clone() })
    }

    /// Every owner goes as pools grow. `collect` would also trim the pools of other tests.
    pub(crate) fn await_owners(&self) {
        let (source, start) = (Sim::new().source(Kind::Device).unwrap(), Instant::now());
        while self.free.lock().unwrap().len() < TENSORS {
            assert!(start.elapsed().as_secs() < 10, "an owner was never dropped");
            drop(Pool::builder(source.clone()).build().unwrap().alloc(1).unwrap());
        }
    }
}

impl Actor<'_> {
    pub(crate) fn adopt(&mut self) -> Option<()> {
        let (world, is_one_buffer) = (self.world, self.random.bool());
        let earlier = self.random.bool().then(|| self.framework_kernel()).flatten();
        let owner = world.framework.owner(&world.model)?;
        let (tensor, domains) = (owner.tensor, world.framework.domains());
        if is_one_buffer {
            // SAFETY: the owner keeps the tensor from other uses, and the framework keeps it mapped.
            let buffer = unsafe { Buffer::adopt(tensor, owner, &domains) };
            let mut held = self.take_adopted(buffer.inspect_err(|it| self.host.excuse(it)).ok()?);
            assert_eq!(held.buffer.span(), tensor);
            if let Some((work, fence)) = earlier {
                held.buffer.hold_until(fence);
                held.works.push(work);
            }
            self.held.push(held);
            world.model.count("adopted buffers");
            return Some(());
        }
        // SAFETY: as above.
        let builder = unsafe { BlockPool::adopt(tensor, owner, TENSOR_LEN / BLOCKS_PER_TENSOR) };
        let builder = builder.domains(domains).patience(Duration::ZERO);
        let builder = earlier.iter().fold(builder, |it, (_, fence)| it.after(fence.clone()));
        let pool = builder.build().inspect_err(|cause| self.host.excuse(cause)).ok()?;
        world.model.acquire(range_of(tensor));
        world.model.release(range_of(tensor), earlier.into_iter().map(|(it, _)| it).collect());
        // The pool that it replaces may still have buffers, loans and graphs.
        self.adopted = Some(pool);
        Some(())
    }

    /// Work that the framework has started before it hands a tensor over.
    fn framework_kernel(&mut self) -> Option<(Work, Fence)> {
        let (stream, work) = (self.stream(), Work::default());
        let this = work.clone();
        self.world.sim.enqueue(&stream, move || this.finish()).unwrap();
        Some((work, stream.fence().ok()?))
    }

    pub(crate) fn acquire_adopted(&mut self) -> Option<()> {
        let stream = self.random.bool().then(|| self.stream());
        let pool = self.adopted.as_ref().filter(|_| self.held.len() < MOST_HELD)?;
        let count = self.random.usize(1..=BLOCKS_PER_TENSOR);
        let blocks = match &stream {
            Some(stream) => pool.acquire_batch_on(count, stream),
            None => pool.acquire_batch(count),
        };
        let is_full = |cause: &Error| matches!(cause, Error::OutOfMemory(_));
        blocks.as_ref().err().filter(|it| !is_full(it)).inspect(|cause| self.host.excuse(cause));
        let blocks = blocks.ok()?;
        for block in &blocks {
            assert_eq!(pool.number_of(block).and_then(|it| pool.span_of(it)), Some(block.span()));
        }
        for block in blocks {
            self.keep(self.take_adopted(block), stream.as_ref());
        }
        Some(())
    }

    fn take_adopted(&self, buffer: Buffer) -> Held {
        let block = Arc::new(Block { pool: ADOPTED, span: buffer.span(), hold: None });
        Held { works: self.world.model.acquire(range_of(block.span)), buffer, block }
    }
}
