//! The fences on free bytes.
//!
//! While there are few marks they stay when their bytes are reused, which does no harm, since the new
//! owner inherits them. A steady loop on one stream then never changes the map, and finds the same
//! mark each time, through a memo.

use std::ops::Range;
use std::sync::Arc;

use super::run_map::RunMap;
use crate::stream::{Point, State, Timeline, Uses};

/// With more marks than this, those under a new block are removed.
const FEW_MARKS: usize = 64;
/// With this many, a freed block becomes pending at once. That bounds what one search can run into.
const MOST_MARKS: usize = 256;
const MEMOS: usize = 256;
/// Addresses that agree above this bit share a memo.
const MEMO_SHIFT: u32 = 23;

/// The points up to which streams may touch some bytes. Nearly always there is just one.
#[derive(Clone)]
pub(super) struct Mark {
    first: Point,
    rest: Option<Arc<[Point]>>,
}

impl From<Point> for Mark {
    fn from(first: Point) -> Self {
        Self { first, rest: None }
    }
}

impl Mark {
    pub(super) fn of(mut points: impl Iterator<Item = Point>) -> Option<Self> {
        let (first, rest) = (points.next()?, points.collect::<Vec<_>>());
        Some(Self { first, rest: (!rest.is_empty()).then(|| rest.into()) })
    }

    pub(super) fn any_point(&self) -> &Point {
        &self.first
    }

    pub(super) fn unpassed(&self) -> impl Iterator<Item = &Point> {
        let rest = self.rest.as_deref().unwrap_or_default();
        std::iter::once(&self.first).chain(rest).filter(|point| !point.has_passed())
    }

    pub(super) fn state(&self) -> State {
        self.unpassed().map(Point::state).max().unwrap_or(State::Passed)
    }

    /// A point that keeps the bytes from a request on `stream`.
    pub(super) fn obstacle(&self, stream: Option<&Arc<Timeline>>) -> Option<&Point> {
        self.unpassed().find(|point| !stream.is_some_and(|stream| point.is_behind(stream)))
    }

    fn is_same_point(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.first, &other.first);
        (self.rest.is_none() && other.rest.is_none())
            && (ours.epoch == theirs.epoch && ours.is_on(&theirs.timeline))
    }
}

/// A run that had the mark of one point, when the map had `version`.
#[derive(Clone, Copy, Default)]
struct Memo {
    start: u64,
    end: u64,
    stream: u64,
    epoch: u64,
    version: u64,
}

struct Memos([Memo; MEMOS]);

impl Default for Memos {
    fn default() -> Self {
        Self([Memo::default(); MEMOS])
    }
}

#[derive(Default)]
pub(super) struct Marks {
    runs: RunMap<Mark>,
    /// Rises whenever bytes lose a mark or get another.
    version: u64,
    /// The frees until the marks that have passed are next forgotten.
    frees_to_sweep: usize,
    memos: Memos,
}

fn memo_of(address: u64) -> usize {
    (address >> MEMO_SHIFT) as usize % MEMOS
}

impl Marks {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.runs.len() == 0
    }

    /// The epoch of `stream` that is the only fence on all of `run`, if one mark says so.
    #[inline(always)]
    pub(super) fn recall(&mut self, run: Range<u64>, stream: &Timeline) -> Option<u64> {
        let memo = &self.memos.0[memo_of(run.start)];
        let holds = memo.stream == stream.id && memo.version == self.version;
        if holds && memo.start <= run.start && run.end <= memo.end {
            return Some(memo.epoch);
        }
        self.look_up(run, stream)
    }

    #[inline(never)]
    fn look_up(&mut self, run: Range<u64>, stream: &Timeline) -> Option<u64> {
        let (Range { start, end }, mark) = self.runs.get(run.start)?;
        let (stream, epoch, version) = (stream.id, mark.first.epoch, self.version);
        let is_all = run.end <= end && mark.rest.is_none() && mark.first.timeline.id == stream;
        // One that has passed is left to be removed.
        (is_all && !mark.first.has_passed()).then(|| {
            self.memos.0[memo_of(run.start)] = Memo { start, end, stream, epoch, version };
            epoch
        })
    }

    /// Whether `run` has the mark of `point` already.
    #[inline(always)]
    pub(super) fn has(&mut self, run: Range<u64>, point: &Point) -> bool {
        self.recall(run, &point.timeline) == Some(point.epoch)
    }

    fn memorise(&mut self, near: u64, Range { start, end }: Range<u64>, mark: &Mark) {
        if mark.rest.is_none() {
            let (stream, epoch, version) = (mark.first.timeline.id, mark.first.epoch, self.version);
            self.memos.0[memo_of(near)] = Memo { start, end, stream, epoch, version };
        }
    }

    /// Whether a block that is being freed may leave a mark.
    pub(super) fn has_room(&mut self) -> bool {
        if self.frees_to_sweep == 0 {
            self.runs.retain(|mark| mark.state() != State::Passed);
            self.frees_to_sweep = self.runs.len() + FEW_MARKS;
        }
        self.frees_to_sweep -= 1;
        self.runs.len() < MOST_MARKS
    }

    /// Gives `run` a mark, which is ordered after whatever it had.
    pub(super) fn set(&mut self, run: Range<u64>, mark: Mark) {
        let same_at = |address: Option<u64>| {
            let (run, other) = self.runs.get(address?)?;
            other.is_same_point(&mark).then_some(run)
        };
        let whole = match same_at(Some(run.start)) {
            Some(whole) if run.end <= whole.end => whole,
            inside => {
                let below = inside.or_else(|| same_at(run.start.checked_sub(1)));
                let end = same_at(Some(run.end)).map_or(run.end, |above| above.end);
                let whole = below.map_or(run.start, |below| below.start)..end;
                self.version += 1;
                self.runs.insert(whole.clone(), mark.clone());
                whole
            }
        };
        self.memorise(run.start, whole, &mark);
    }

    /// A mark on `run` that `stream` may not inherit, with all of that mark's bytes.
    #[inline]
    pub(super) fn barring(
        &self,
        run: Range<u64>,
        stream: Option<&Arc<Timeline>>,
    ) -> Option<(Range<u64>, Mark)> {
        let barring = self.runs.overlapping(run).find(|(_, mark)| mark.obstacle(stream).is_some());
        barring.map(|(marked, mark)| (marked, mark.clone()))
    }

    /// Gives `uses` the fences on `run`, if `stream` may inherit all of them. Otherwise returns
    /// the mark that [bars](Self::barring) it.
    pub(super) fn inherit(
        &mut self,
        run: Range<u64>,
        stream: Option<&Arc<Timeline>>,
        uses: &mut Uses,
    ) -> Result<(), (Range<u64>, Mark)> {
        if let Some(barring) = self.barring(run.clone(), stream) {
            return Err(barring);
        }
        let (mut lowest, mut any_passed) = (None, false);
        for (marked, mark) in self.runs.overlapping(run.clone()) {
            any_passed |= mark.unpassed().map(|it| uses.hold(it.clone().into())).count() == 0;
            lowest = Some((marked, mark));
        }
        match lowest {
            Some(_) if any_passed || self.runs.len() > FEW_MARKS => self.remove(run),
            Some((marked, mark)) => self.memorise(run.start, marked, &mark.clone()),
            None => {}
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, run: Range<u64>) {
        self.version += 1;
        self.runs.remove(run);
    }

    pub(super) fn clear(&mut self) {
        self.version += 1;
        self.runs = RunMap::default();
    }

    /// The marks on `run` that have not passed, cut to it, from the highest down.
    pub(super) fn within(&self, run: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Mark)> {
        (self.runs.overlapping(run.clone()))
            .filter(|(_, mark)| mark.state() != State::Passed)
            .map(move |(marked, mark)| (super::run_map::overlap(&marked, &run), mark))
    }

    /// The parts of `run` that no stream may touch, from the highest down. Some may be empty.
    pub(super) fn idle_parts(&self, run: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (start, mut end) = (run.start, run.end);
        let marked =
            self.within(run).map(|(marked, _)| marked).chain(std::iter::once(start..start));
        marked.map(move |marked| marked.end..std::mem::replace(&mut end, marked.start))
    }
}
