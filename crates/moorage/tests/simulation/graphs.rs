//! One thread's graphs: capturing them on two streams, launching them, and destroying them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use moorage::backend::sim::{Graph, SimQueue};
use moorage::stream::{GraphPool, Queue};
use moorage::{Batch, Buffer, Result, Stream};

use crate::actor::{Actor, Held, range_of};
use crate::adopted::ADOPTED;
use crate::model::{Block, Work};

/// The writes of the running launch, in their order: the bytes, and the number of the step.
type Writes = Arc<Mutex<Vec<(Range<usize>, u64)>>>;

/// The graphs of one graph pool, which are destroyed together.
#[derive(Default)]
pub(crate) struct Graphs {
    pool: GraphPool,
    all: Vec<Graph>,
    buffers: Vec<InGraph>,
    /// Those of the buffers that were dropped, which the graphs keep.
    claims: Vec<Arc<Block>>,
    /// What keeps a dropped temporary from all but these graphs.
    over_temporaries: Work,
    /// What keeps any other dropped buffer from everyone.
    over_others: Work,
    writes: Writes,
    steps: u64,
    /// The pools whose buffers they have, with how often each had slept when they got the first.
    sleeps: BTreeMap<usize, u64>,
}

struct InGraph {
    held: Held,
    is_temporary: bool,
    is_written: bool,
    /// The step of the capture in progress that wrote it last.
    last_write: Option<u64>,
}

/// Joins two streams through the driver, whatever failures are injected.
fn join(main: &Stream, side: &Stream) {
    let [main, side] = [main, side].map(|it| it.downcast::<SimQueue>().unwrap());
    while side.record_in_capture().and_then(|event| main.wait_event(&*event)).is_err() {}
}

impl Actor<'_> {
    pub(crate) fn capture(&mut self) -> Option<()> {
        if self.graphs.all.len() == 3 {
            self.destroy_graphs();
        }
        // Other threads' work must stay out of the graph, so its streams are its own.
        let sim = &self.world.sim;
        let mut new = || if self.random.bool() { sim.stream() } else { sim.foreign_stream() };
        let streams = [new().ok()?, new().ok()?];
        let _scope = self.graphs.pool.capture_on(&streams[0]).ok()?;
        sim.begin_capture(&streams[0]).unwrap();
        let branches = 1 + usize::from(streams[1].wait_for_stream(&streams[0]).is_ok());
        let is_forked =
            || streams[1].downcast::<SimQueue>().unwrap().capture().map(|it| it.is_some());
        for _ in 0..self.random.u8(..24) {
            let (one, other) = (self.random.usize(..branches), self.random.usize(..branches));
            match self.random.u8(..12) {
                0..3 => self.add_temporary(&streams[one]),
                3 => self.add_input(&streams[one]),
                4..6 => self.drop_from_graphs(),
                6 => streams[one].wait_for_stream(&streams[other]).ok(),
                7 => self.split_in_graphs(),
                _ => self.capture_step(&streams[one]),
            };
        }
        if std::iter::repeat_with(is_forked).find_map(Result::ok)? {
            join(&streams[0], &streams[1]);
        }
        self.graphs.all.push(sim.end_capture(&streams[0]).unwrap());
        self.graphs.buffers.iter_mut().for_each(|buffer| buffer.last_write = None);
        Some(())
    }

    fn add_temporary(&mut self, stream: &Stream) -> Option<()> {
        // Most go to the tenants, whose sleep must keep the pages of those that were dropped.
        let mut held = match self.world.setup.has_tenants && self.random.bool() {
            true => self.host.allocate_of_tenant(self.client(), Some(stream)),
            false => self.allocate_on(Some(stream)),
        }?;
        let is_ours = |work: &Work| work.is(&self.graphs.over_temporaries);
        let may_have = held.works.iter().all(|work| !work.bars_reuse || is_ours(work));
        self.world.model.require(may_have, "a capture got bytes that are not its graph pool's");
        let is_recycled = held.works.iter().any(is_ours)
            || self.graphs.claims.iter().any(|it| self.world.oracle.overlap(it, &held.block));
        held.works.retain(|work| !is_ours(work));
        let mut buffer = InGraph { held, is_temporary: true, is_written: false, last_write: None };
        // Some are never used.
        if self.random.u8(..8) > 0 && self.step_on(&mut buffer, true, stream).is_ok() {
            if is_recycled && buffer.held.block.pool > ADOPTED {
                self.world.model.count("temporaries that a tenant recycled");
            }
            self.graphs.buffers.push(buffer);
        } else {
            if is_recycled {
                buffer.held.works.push(self.graphs.over_temporaries.barring());
                // The graphs now keep all its bytes, which may be more than they had.
                self.graphs.claims.push(buffer.held.block.clone());
            }
            buffer.held.drop_in(self.world);
        }
        Some(())
    }

    fn add_input(&mut self, stream: &Stream) -> Option<()> {
        let (held, writes) = (self.pick()?, self.random.u8(..4) == 0);
        let mut buffer = InGraph { held, is_temporary: false, is_written: false, last_write: None };
        match self.step_on(&mut buffer, writes, stream) {
            Ok(()) => self.graphs.buffers.push(buffer),
            Err(_) => self.held.push(buffer.held),
        }
        Some(())
    }

    fn pick_from_graphs(&mut self) -> Option<InGraph> {
        let place = self.random.choice(0..self.graphs.buffers.len())?;
        Some(self.graphs.buffers.swap_remove(place))
    }

    /// Splits one of the graphs' buffers, and may join the parts again. No part is a temporary.
    pub(crate) fn split_in_graphs(&mut self) -> Option<()> {
        let InGraph { held: Held { buffer, works, block }, is_written, last_write, .. } =
            self.pick_from_graphs()?;
        let len = buffer.len().div_ceil(2);
        let parts = buffer.split(len).unwrap();
        let parts = if self.random.bool() { parts } else { vec![Buffer::join(parts).unwrap()] };
        for buffer in parts {
            let held = Held { buffer, works: works.clone(), block: block.clone() };
            self.graphs.buffers.push(InGraph { held, is_temporary: false, is_written, last_write });
        }
        Some(())
    }

    /// A kernel on one buffer, or on a batch of several.
    fn capture_step(&mut self, stream: &Stream) -> Option<()> {
        let count = self.random.choice([1, 1, 2, 3])?;
        let mut buffers: Vec<_> = (0..count).filter_map(|_| self.pick_from_graphs()).collect();
        // A second capture expects the contents to last.
        let is_of_another: Vec<_> = buffers.iter().map(|it| it.last_write.is_none()).collect();
        let writes = self.random.usize(..=buffers.len());
        let outcome = match &mut buffers[..] {
            [buffer] => self.step_on(buffer, writes == 1, stream),
            batch => self.step_on_batch(batch, writes, stream),
        };
        for (mut buffer, is_of_another) in buffers.into_iter().zip(is_of_another) {
            buffer.is_temporary &= !(is_of_another && outcome.is_ok());
            self.graphs.buffers.push(buffer);
        }
        Some(())
    }

    /// A kernel which checks, at each launch, that the buffer has what the step before left.
    fn kernel(&self, buffer: &InGraph, writes: bool) -> impl FnMut() + use<> {
        let (step, expected) = (self.graphs.steps, buffer.last_write);
        let (model, log) = (self.world.model.clone(), self.graphs.writes.clone());
        let range = range_of(buffer.held.buffer.span());
        let touch = self.touch(buffer.held.buffer.span());
        move || {
            touch();
            let mut log = log.lock().unwrap();
            let found = log.iter().rfind(|(it, _)| it.start < range.end && range.start < it.end);
            let is_right =
                found.map(|&(_, step)| step) == expected || (writes && expected.is_none());
            model.require(is_right, "a step of a graph found other contents");
            log.extend(writes.then(|| (range.clone(), step)));
        }
    }

    fn step_on(&mut self, buffer: &mut InGraph, writes: bool, stream: &Stream) -> Result<()> {
        self.graphs.steps += 1;
        let kernel = self.kernel(buffer, writes);
        let enqueue = || self.world.sim.enqueue(stream, kernel);
        match writes {
            true => buffer.held.buffer.use_on(stream).and_then(|_guard| enqueue()),
            false => buffer.held.buffer.read_on(stream).and_then(|_guard| enqueue()),
        }?;
        self.note_step(buffer, writes);
        Ok(())
    }

    /// It writes the first `writes` buffers, and reads the others.
    fn step_on_batch(&mut self, all: &mut [InGraph], writes: usize, stream: &Stream) -> Result<()> {
        self.graphs.steps += 1;
        let kernels = all.iter().enumerate().map(|(at, buffer)| self.kernel(buffer, at < writes));
        let (mut kernels, (written, read)): (Vec<_>, _) =
            (kernels.collect(), all.split_at_mut(writes));
        let batch = Batch::new().write(written.iter_mut().map(|it| &mut it.held.buffer));
        let guard = batch.read(read.iter().map(|it| &it.held.buffer)).use_on(stream)?;
        self.world.sim.enqueue(stream, move || kernels.iter_mut().for_each(|kernel| kernel()))?;
        drop(guard);
        all.iter_mut().enumerate().for_each(|(at, buffer)| self.note_step(buffer, at < writes));
        self.world.model.count("batches in graphs");
        Ok(())
    }

    fn note_step(&mut self, buffer: &mut InGraph, writes: bool) {
        let is_over = |work: &Work| work.is_done() || (work.only_reads && !writes);
        let has_waited = buffer.held.works.iter().all(is_over);
        self.world.model.require(has_waited, "a capture overtook earlier work");
        let pool = buffer.held.block.pool;
        self.graphs.sleeps.entry(pool).or_insert_with(|| self.host.sleeps(pool));
        buffer.is_written |= writes;
        buffer.last_write = if writes { Some(self.graphs.steps) } else { buffer.last_write };
    }

    pub(crate) fn drop_from_graphs(&mut self) -> Option<()> {
        let InGraph { held: Held { buffer, mut works, block }, is_temporary, .. } =
            self.pick_from_graphs()?;
        let Graphs { over_temporaries, over_others, claims, .. } = &mut self.graphs;
        works.push(if is_temporary { over_temporaries.barring() } else { over_others.barring() });
        self.world.model.release(range_of(buffer.span()), works);
        claims.push(block);
        Some(())
    }

    /// Ordinary work on one of the graphs' buffers.
    pub(crate) fn use_beside_graphs(&mut self) -> Option<()> {
        let mut buffer = self.pick_from_graphs()?;
        let launched = self.launch_kernel(&mut buffer.held);
        self.graphs.buffers.push(buffer);
        launched
    }

    pub(crate) fn launch_graph(&mut self) -> Option<()> {
        let (stream, sim, model) = (self.stream(), &self.world.sim, self.world.model.clone());
        let client = self.client();
        let Graphs { pool, all, buffers, writes, sleeps, .. } = &mut self.graphs;
        let (graph, launch) = (self.random.choice(&*all)?, Work::default());
        let _guard =
            client.judge(&Vec::from_iter(sleeps.keys().copied()), pool.launch_on(&stream))?;
        if sleeps.iter().any(|(&pool, &then)| self.host.sleeps(pool) > then) {
            model.count("launches of graphs that slept");
        }
        let mut earlier = Vec::new();
        for InGraph { held, is_written, .. } in buffers {
            held.works.retain(|work| !work.is_done());
            earlier.extend(held.works.iter().filter(|it| *is_written || !it.only_reads).cloned());
            held.works.push(launch.reading_if(!*is_written));
        }
        let writes = writes.clone();
        let begin = move || {
            model.require(earlier.iter().all(Work::is_done), "a launch overtook earlier work");
            writes.lock().unwrap().clear();
        };
        sim.enqueue(&stream, begin).unwrap();
        // SAFETY: its kernels touch no memory.
        unsafe { graph.launch(&stream) }.unwrap();
        sim.enqueue(&stream, move || launch.finish()).ok()
    }

    pub(crate) fn destroy_graphs(&mut self) -> Option<()> {
        let Graphs { all, buffers, claims, over_temporaries, over_others, .. } =
            std::mem::take(&mut self.graphs);
        assert!(self.host.finish_all());
        [over_temporaries, over_others].iter().for_each(Work::finish);
        let had_any = !all.is_empty();
        self.world.oracle.end(claims, || drop(all));
        self.held.extend(buffers.into_iter().map(|buffer| buffer.held));
        had_any.then_some(())
    }
}
