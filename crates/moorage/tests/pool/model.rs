//! Random use of a pool, against a model that knows only what each owner has enqueued.
//!
//! The model keeps every piece of work until it has run, and checks each new buffer against it.
//! Contents and the device's own checks catch what that would miss.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use moorage::backend::sim::Sim;
use moorage::pool::{Growth, Request};
use moorage::{Access, Buffer, ByteSize, Error, Pool, Result, Stream, Ticket};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::*;

const PAGE: usize = 64 * KIB;
const LIMIT: usize = 3 * MIB;
const STREAMS: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Alloc { len: usize, alignment: usize, stream: Option<usize> },
    Fill(Index, usize),
    Launch(Index, usize),
    Copy { target: Index, source: Index, stream: usize },
    Check(Index),
    Drop(Index),
    LendAndDrop(Index),
    Complete,
    Advance(usize, usize),
    ReplaceStream(usize),
    Trim(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let (stream, buffer) = (|| 0..STREAMS, any::<Index>);
    let len =
        prop_oneof![4 => 1..600usize, 4 => 1..3 * PAGE, 2 => Just(PAGE), 1 => MIB..3 * MIB / 2];
    let alignment = prop_oneof![4 => Just(0), 1 => 9..18];
    prop_oneof![
        8 => (len, alignment, prop::option::weighted(0.7, stream()))
            .prop_map(|(len, shift, stream)| Step::Alloc { len, alignment: 1 << shift, stream }),
        5 => (buffer(), stream()).prop_map(|(buffer, stream)| Step::Fill(buffer, stream)),
        4 => (buffer(), stream()).prop_map(|(buffer, stream)| Step::Launch(buffer, stream)),
        3 => (buffer(), buffer(), stream())
            .prop_map(|(target, source, stream)| Step::Copy { target, source, stream }),
        1 => buffer().prop_map(Step::Check),
        7 => buffer().prop_map(Step::Drop),
        1 => buffer().prop_map(Step::LendAndDrop),
        1 => Just(Step::Complete),
        2 => (stream(), 1..6usize).prop_map(|(stream, steps)| Step::Advance(stream, steps)),
        1 => stream().prop_map(Step::ReplaceStream),
        1 => prop_oneof![Just(0), 0..LIMIT].prop_map(Step::Trim),
    ]
}

struct Owned {
    buffer: Buffer,
    /// What it will hold, once it has been filled.
    contents: Option<Vec<u8>>,
}

/// A kernel, a fill or one end of a copy.
struct Work {
    bytes: Range<usize>,
    over: Arc<AtomicBool>,
}

struct Model {
    sim: Sim,
    pool: Pool,
    streams: [Stream; STREAMS],
    owned: Vec<Owned>,
    work: Vec<Work>,
    lent: Vec<(Range<usize>, Ticket)>,
    stamp: u8,
}

fn bytes_of(buffer: &Buffer) -> Range<usize> {
    buffer.address().0..buffer.address().0 + buffer.len()
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn make_stream(sim: &Sim, number: usize) -> Stream {
    if number == 0 { sim.foreign_stream() } else { sim.stream() }.unwrap()
}

impl Model {
    fn new(growth: Growth, cache: usize) -> Result<Self> {
        let sim = Sim::builder().page_size(ByteSize(PAGE)).build()?;
        let builder = on_device(&sim, growth).limit(ByteSize(LIMIT)).step(ByteSize(2 * PAGE));
        let pool = builder.thread_cache(ByteSize(cache)).ticket_patience(Duration::ZERO).build()?;
        let streams = std::array::from_fn(|number| make_stream(&sim, number));
        let (owned, work, lent) = Default::default();
        Ok(Self { sim, pool, streams, owned, work, lent, stamp: 0 })
    }

    /// Notes work that is about to be enqueued. Its flag rises just before it runs, which is
    /// exact enough: only `Advance` stops in between, and contents cover that case.
    fn note(&mut self, ranges: &[Range<usize>], stream: usize) -> Result<()> {
        let over = Arc::new(AtomicBool::new(false));
        self.work.extend(ranges.iter().map(|it| Work { bytes: it.clone(), over: over.clone() }));
        self.sim.enqueue(&self.streams[stream], move || over.store(true, SeqCst))
    }

    fn is_busy(&self, bytes: &Range<usize>) -> bool {
        self.work.iter().any(|work| !work.over.load(SeqCst) && overlap(&work.bytes, bytes))
    }

    fn alloc(&mut self, len: usize, alignment: usize, stream: Option<usize>) -> Result<()> {
        let request = Request::new(len).aligned(alignment);
        let request = stream.map_or(request, |stream| request.on(&self.streams[stream]));
        let buffer = match self.pool.alloc_with(request) {
            Err(Error::OutOfMemory(error)) => {
                assert!(!self.owned.is_empty() || !self.lent.is_empty(), "{error}");
                assert!(error.pending == 0 || !self.lent.is_empty(), "{error}");
                assert!(error.reserved + len + 4 * PAGE > LIMIT, "{error}");
                return Ok(());
            }
            outcome => outcome?,
        };
        let bytes = bytes_of(&buffer);
        assert!(buffer.len() == len && bytes.start.is_multiple_of(alignment.max(256)));
        assert!(!self.owned.iter().any(|other| overlap(&bytes_of(&other.buffer), &bytes)));
        assert!(!self.lent.iter().any(|(lent, _)| overlap(lent, &bytes)));
        assert!(stream.is_some() || !self.is_busy(&bytes));
        self.owned.push(Owned { buffer, contents: None });
        Ok(())
    }

    fn fill(&mut self, place: usize, stream: usize) -> Result<()> {
        self.stamp = self.stamp.wrapping_add(1);
        self.note(&[bytes_of(&self.owned[place].buffer)], stream)?;
        let Owned { buffer, contents } = &mut self.owned[place];
        *contents = Some(vec![self.stamp; buffer.len()]);
        buffer.fill(self.stamp, &self.streams[stream])
    }

    /// A kernel under a plain guard. Unlike a fill, that may leave a lazy fence.
    fn launch(&mut self, place: usize, stream: usize) -> Result<()> {
        let (mut owned, on) = (self.owned.remove(place), self.streams[stream].clone());
        let bytes = bytes_of(&owned.buffer);
        owned.buffer.use_on(&on).and_then(|_guard| self.note(&[bytes], stream))?;
        self.owned.insert(place, owned);
        Ok(())
    }

    fn copy(&mut self, places: [usize; 2], stream: usize) -> Result<()> {
        if places[0] == places[1] || places.iter().any(|&it| self.owned[it].contents.is_none()) {
            return Ok(());
        }
        self.note(&places.map(|place| bytes_of(&self.owned[place].buffer)), stream)?;
        let [target, source] = self.owned.get_disjoint_mut(places).unwrap();
        let len = target.buffer.len().min(source.buffer.len());
        let copied = &source.contents.as_ref().unwrap()[..len];
        target.contents.as_mut().unwrap()[..len].copy_from_slice(copied);
        target.buffer.copy_range_from(0, &source.buffer, 0..len, &self.streams[stream])
    }

    fn check(&mut self, place: usize) -> Result<()> {
        self.owned[place].buffer.wait()?;
        let Owned { buffer, contents } = &self.owned[place];
        assert!(!self.is_busy(&bytes_of(buffer)));
        let mut seen = vec![0; buffer.len()];
        self.sim.read(buffer.address(), &mut seen)?;
        assert!(contents.as_ref().is_none_or(|contents| *contents == seen));
        Ok(())
    }

    fn apply(&mut self, step: Step) -> Result<()> {
        let count = self.owned.len();
        match step {
            Step::Alloc { len, alignment, stream } => self.alloc(len, alignment, stream)?,
            Step::Complete => self.lent.pop().into_iter().for_each(|(_, it)| complete(it)),
            Step::Advance(stream, steps) => _ = self.sim.advance(&self.streams[stream], steps),
            Step::ReplaceStream(stream) => self.streams[stream] = make_stream(&self.sim, stream),
            Step::Trim(keep) => {
                let before = self.pool.reserved();
                assert_eq!(self.pool.trim_to(ByteSize(keep))?, before - self.pool.reserved());
            }
            _ if count == 0 => {}
            Step::Fill(buffer, stream) => self.fill(buffer.index(count), stream)?,
            Step::Launch(buffer, stream) => self.launch(buffer.index(count), stream)?,
            Step::Copy { target, source, stream } => {
                self.copy([target.index(count), source.index(count)], stream)?;
            }
            Step::Check(buffer) => self.check(buffer.index(count))?,
            Step::Drop(buffer) => drop(self.owned.swap_remove(buffer.index(count))),
            Step::LendAndDrop(buffer) => {
                let buffer = self.owned.swap_remove(buffer.index(count)).buffer;
                let bytes = bytes_of(&buffer);
                let (_, ticket) = buffer.lend(Access::LOCAL)?;
                assert!(!self.is_busy(&bytes));
                self.lent.push((bytes, ticket));
            }
        }
        self.compare_books();
        Ok(())
    }

    fn compare_books(&self) {
        let stats = self.pool.stats();
        let asked: usize = self.owned.iter().map(|it| it.buffer.len()).sum();
        let lent: usize = self.lent.iter().map(|(bytes, _)| bytes.len()).sum();
        assert!((asked..=asked + asked / 32 + 256 * self.owned.len()).contains(&stats.live));
        assert!(stats.pending >= lent && stats.quarantined == 0);
        assert!(stats.live + stats.pending + stats.cached + stats.largest_gap <= stats.reserved);
        assert!(stats.reserved == self.sim.allocated_bytes() && stats.peak_reserved <= LIMIT);
    }

    fn finish(mut self) -> Result<()> {
        assert!(self.sim.finish_all());
        (0..self.owned.len()).try_for_each(|place| self.check(place))?;
        self.owned.clear();
        self.lent.drain(..).for_each(|(_, ticket)| complete(ticket));
        self.pool.trim()?;
        assert_eq!((self.pool.reserved(), self.sim.allocated_bytes()), (0, 0));
        assert_clean(&self.sim);
        Ok(())
    }
}

fn agrees_with_the_model(growth: Growth) {
    let rng_seed = RngSeed::Fixed(growth as u64);
    let mut runner =
        TestRunner::new(Config { rng_seed, failure_persistence: None, ..Config::default() });
    let cache = prop::sample::select(&[0, PAGE, 4 * MIB][..]);
    let run = |(cache, steps): (usize, Vec<Step>)| {
        let mut model = Model::new(growth, cache)?;
        steps.into_iter().try_for_each(|step| model.apply(step))?;
        Ok(model.finish()?)
    };
    runner.run(&(cache, prop::collection::vec(step(), 0..150)), run).unwrap();
}

#[test]
fn growth_by_pages_agrees_with_the_model() {
    agrees_with_the_model(Growth::Pages);
}

#[test]
fn growth_by_segments_agrees_with_the_model() {
    agrees_with_the_model(Growth::Segments);
}

#[test]
fn pass_through_agrees_with_the_model() {
    agrees_with_the_model(Growth::PassThrough);
}
