//! Allocating, writing and dropping buffers, and taking their keys.

use std::alloc::Layout;
use std::ops::Range;
use std::sync::Barrier;

use moorage::backend::sim::{Call, Graph, Sim};
use moorage::memory::Span;
use moorage::pool::Request;
use moorage::stream::GraphPool;
use moorage::{Access, Buffer, ByteSize, Descriptor, Error, Limit, Stream};

use super::actor::Actor;
use super::shape::{LONGEST, PAGE};
use super::world::World;
use crate::actor::range_of;
use crate::model::Work;
use crate::requests::Host;

const MOST_BUFFERS: usize = 28;
const MOST_SEEN: usize = 16;

pub(super) struct Held {
    pub(super) buffer: Buffer,
    pub(super) facts: Facts,
    /// With the byte that each launch writes.
    pub(super) graph: Option<(GraphPool, Graph, u8)>,
}

/// What the model knows of a buffer, also while that is on loan.
pub(super) struct Facts {
    pub(super) owner: usize,
    pub(super) span: Span,
    /// What may still touch it, under this owner or earlier ones.
    pub(super) works: Vec<Work>,
    pub(super) stamp: Option<Stamp>,
    pub(super) given: Option<Given>,
}

/// The byte at each of a buffer's [`stamped_offsets`], once its work is done.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub(super) byte: u8,
    /// It lasts until the pool discards its contents again.
    pub(super) discards: u64,
}

/// The keys that a buffer gave out.
pub(super) struct Given {
    pub(super) descriptor: Descriptor,
    /// They last until the pool sleeps again.
    pub(super) sleeps: u64,
}

/// A descriptor that a peer may still have.
pub(super) struct Seen {
    pub(super) owner: usize,
    pub(super) given: Given,
    /// The work of its buffer, until the end of which its keys must last.
    pub(super) works: Vec<Work>,
    pub(super) was_stale: bool,
}

/// One in each page that the buffer touches.
pub(super) fn stamped_offsets(span: Span) -> impl Iterator<Item = usize> {
    (0..span.len).step_by(PAGE).chain([span.len - 1])
}

/// A kernel's writes. The simulator reports those to pages that have no memory.
fn write_stamp(sim: &Sim, span: Span, byte: u8) {
    for offset in stamped_offsets(span) {
        // SAFETY: the kernel runs under a guard of the buffer.
        let _ = unsafe { sim.write(span.address.offset(offset), &[byte]) };
    }
}

impl Facts {
    /// With no work, stamp or keys.
    pub(super) fn bare(owner: usize, span: Span) -> Self {
        Self { owner, span, works: Vec::new(), stamp: None, given: None }
    }

    pub(super) fn range(&self) -> Range<usize> {
        range_of(self.span)
    }

    /// Call it before the buffer is dropped.
    pub(super) fn release(&mut self, world: &World) {
        world.model.release(self.range(), self.works.clone());
        if let Some(given) = self.given.take() {
            world.remember(self.owner, given, self.works.clone());
        }
    }
}

impl World {
    pub(super) fn remember(&self, owner: usize, given: Given, works: Vec<Work>) {
        let mut seen = self.seen.lock().unwrap();
        seen.insert(0, Seen { owner, given, works, was_stale: false });
        seen.truncate(MOST_SEEN);
    }
}

impl Actor<'_> {
    pub(super) fn allocate(&mut self) -> Option<()> {
        let (world, owner) = (self.world, self.owner);
        if world.held.lock().unwrap().len() >= MOST_BUFFERS {
            self.drop_buffer()?;
        }
        let (layout, stream) = (self.layout(), self.random.bool().then(|| self.stream()));
        let (buffer, works) = self.request(layout, stream.as_ref())?;
        let may_inherit = |work: &Work| stream.is_some() && !work.bars_reuse;
        assert!(works.iter().all(may_inherit), "memory was reused too early");
        let facts = Facts { works, ..Facts::bare(owner, buffer.span()) };
        let mut held = Held { buffer, facts, graph: None };
        if self.random.u8(..4) > 0 {
            self.write(&mut held);
        }
        world.held.lock().unwrap().push(held);
        Some(())
    }

    pub(super) fn layout(&mut self) -> Layout {
        let octave = LONGEST >> self.random.u32(..8);
        let len = if self.random.bool() { octave } else { self.random.usize(octave / 2..octave) };
        Layout::from_size_align(len, self.random.choice([1, 1, 1, 4096, 2 * PAGE]).unwrap())
            .unwrap()
    }

    /// A new buffer, and the work that must end before its owner touches it.
    pub(super) fn request(
        &self,
        layout: Layout,
        stream: Option<&Stream>,
    ) -> Option<(Buffer, Vec<Work>)> {
        let (len, alignment) = (layout.size(), layout.align());
        let request = stream.into_iter().fold(Request::new(len).aligned(alignment), Request::on);
        let registrations = || self.world.sim.calls().of(Call::Register);
        let (before, outcome) = (registrations(), self.tenant().pool.alloc_with(request));
        outcome.as_ref().err().inspect(|cause| self.judge_refusal(cause, len));
        let is_early = |cause: &Error| match cause {
            Error::OutOfMemory(error) => matches!(error.met, Limit::Pool | Limit::Budget),
            cause => *cause == Error::Suspended,
        };
        // A block that is placed over a dropped temporary, and then gets no key, stays with the graph.
        // The request may still succeed elsewhere.
        let may_refuse = self.world.shape.max_keys.is_some() || !self.world.struck().is_empty();
        let may_have_moved = may_refuse && registrations() > before;
        if (may_have_moved || outcome.as_ref().is_err_and(|cause| !is_early(cause)))
            && stream.is_some_and(|it| it.is_capturing() != Ok(false))
        {
            self.world.for_each_away(self.owner, |it| it.margin += len + len / 32);
        }
        let buffer = self.if_awake(outcome)?;
        assert!(buffer.len() == len && buffer.address().0.is_multiple_of(alignment));
        let works = self.world.model.acquire(range_of(buffer.span()));
        Some((buffer, works))
    }

    pub(super) fn warm_up(&mut self) -> Option<()> {
        let size = ByteSize(self.random.usize(1..3 * LONGEST));
        self.if_awake(self.tenant().pool.warm_up(size))
    }

    /// Two threads contend for the heap, after which the pool may give each thread an arena.
    pub(super) fn rush(&self) -> Option<()> {
        let (pool, start) = (&self.tenant().pool, Barrier::new(2));
        let churn = || {
            start.wait();
            (0..100).try_for_each(|_| pool.alloc(PAGE + 1).map(drop))
        };
        // A world with one thread must repeat exactly.
        (!self.is_alone).then(|| std::thread::scope(|scope| (scope.spawn(churn), churn()).1))?.ok()
    }

    pub(super) fn pick_buffer(&mut self, suits: impl Fn(&Held) -> bool) -> Option<Held> {
        let owner = self.owner;
        self.pick(&self.world.held, |held| held.facts.owner == owner && suits(held))
    }

    pub(super) fn with_buffer(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Held) -> Option<()>,
    ) -> Option<()> {
        let mut held = self.pick_buffer(|_| true)?;
        let outcome = work(self, &mut held);
        self.world.held.lock().unwrap().push(held);
        outcome
    }

    pub(super) fn drop_buffer(&mut self) -> Option<()> {
        let mut held = self.pick_buffer(|_| true)?;
        // A graph is destroyed only after its launches.
        assert!(held.graph.is_none() || self.world.finish_all());
        held.facts.release(self.world);
        Some(())
    }

    pub(super) fn new_stamp(&mut self) -> Stamp {
        Stamp { byte: self.random.u8(..Sim::DIRTY), discards: self.tenant().history().discards }
    }

    pub(super) fn write(&mut self, Held { buffer, facts, .. }: &mut Held) -> Option<()> {
        let (stream, stamp, work) = (self.stream(), self.new_stamp(), Work::default());
        facts.works.retain(|earlier| !earlier.is_done());
        let (sim, model) = (self.world.sim.clone(), self.world.model.clone());
        let (span, earlier, this) = (facts.span, facts.works.clone(), work.clone());
        let kernel = move || {
            model.require(earlier.iter().all(Work::is_done), "a kernel overtook earlier work");
            write_stamp(&sim, span, stamp.byte);
            this.finish();
        };
        let _guard = self.if_awake(buffer.use_on(&stream))?;
        self.world.sim.enqueue(&stream, kernel).unwrap();
        facts.works.push(work);
        facts.stamp = Some(stamp);
        Some(())
    }

    pub(super) fn take_keys(&mut self) -> Option<()> {
        match self.world.shape.only_lends {
            true => self.lend().and(None),
            false => self.with_buffer(Self::describe),
        }
    }

    fn describe(&mut self, Held { buffer, facts, .. }: &mut Held) -> Option<()> {
        let (tenant, sleeps) = (self.tenant(), self.tenant().history().sleeps);
        let registration = self.random.bool().then(|| buffer.registration(tenant.exposed_id));
        let outcome = buffer.describe(Access::REMOTE_ALL);
        if let Some(registration) = registration.filter(|_| self.is_alone) {
            let described = outcome.as_ref().ok().and_then(|it| it.key("card"));
            assert_eq!(registration.map(|it| it.key()), described);
        }
        let given = Given { descriptor: self.if_awake(outcome)?, sleeps };
        match facts.given.replace(given) {
            Some(old) if old.sleeps < sleeps => self.world.remember(self.owner, old, Vec::new()),
            // The audit compares the first with what the buffer gives now.
            Some(old) => facts.given = Some(old),
            None => {}
        }
        Some(())
    }

    /// Gives the buffer a graph that writes it.
    pub(super) fn capture(&mut self, held: &mut Held) -> Option<()> {
        let (sim, graphs, byte) = (&self.world.sim, GraphPool::new(), self.new_stamp().byte);
        // Other threads' work must stay out of the graph, so its stream is its own.
        let stream = held.graph.is_none().then(|| sim.stream().unwrap())?;
        let _scope = graphs.capture_on(&stream).inspect_err(|cause| self.excuse(cause)).ok()?;
        sim.begin_capture(&stream).unwrap();
        let (device, span) = (sim.clone(), held.facts.span);
        let captured = (held.buffer.use_on(&stream))
            .and_then(|_guard| sim.enqueue(&stream, move || write_stamp(&device, span, byte)));
        let graph = sim.end_capture(&stream).unwrap();
        self.if_awake(captured)?;
        held.graph = Some((graphs, graph, byte));
        Some(())
    }

    pub(super) fn launch(&mut self) -> Option<()> {
        let mut held = self.pick_buffer(|held| held.graph.is_some())?;
        let (stream, stamp, sim) = (self.stream(), self.new_stamp(), &self.world.sim);
        let (graphs, graph, byte) = held.graph.as_ref()?;
        let launched = self.if_awake(graphs.launch_on(&stream)).map(|_guard| {
            let launch = Work::default();
            held.facts.works.push(launch.clone());
            held.facts.stamp = Some(Stamp { byte: *byte, ..stamp });
            // SAFETY: the guard orders the graph's buffer.
            unsafe { graph.launch(&stream) }.unwrap();
            sim.enqueue(&stream, move || launch.finish()).unwrap();
        });
        self.world.held.lock().unwrap().push(held);
        launched
    }
}
