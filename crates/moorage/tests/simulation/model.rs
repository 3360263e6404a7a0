//! Who owns each byte, and what may still touch it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use moorage::memory::Span;

/// How often each thing happened that a run is meant to reach.
pub(crate) type Tally = BTreeMap<&'static str, u64>;

/// What one request got. Each of its parts, holders, loans and graphs has a *claim*: a clone of this.
pub(crate) struct Block {
    pub(crate) pool: usize,
    pub(crate) span: Span,
    /// The oracle's number for it, if one follows it.
    pub(crate) hold: Option<usize>,
}

/// A kernel, a launch, a transfer, or the life of some graphs.
#[derive(Clone, Default)]
pub(crate) struct Work {
    done: Arc<AtomicBool>,
    /// Whether no stream may inherit it.
    pub(crate) bars_reuse: bool,
    pub(crate) only_reads: bool,
}

impl Work {
    pub(crate) fn new(bars_reuse: bool, only_reads: bool) -> Self {
        Self { bars_reuse, only_reads, ..Self::default() }
    }

    pub(crate) fn barring(&self) -> Self {
        Self { bars_reuse: true, ..self.clone() }
    }

    pub(crate) fn reading_if(&self, only_reads: bool) -> Self {
        Self { only_reads, ..self.clone() }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.done, &other.done)
    }

    pub(crate) fn finish(&self) {
        self.done.store(true, SeqCst);
    }

    pub(crate) fn is_done(&self) -> bool {
        self.done.load(SeqCst)
    }
}

#[derive(Default)]
pub(crate) struct Model {
    /// The end of each owned range, by start.
    owned: Mutex<BTreeMap<usize, usize>>,
    /// Work that outlived the buffer it was on.
    left_behind: Mutex<Vec<(Range<usize>, Work)>>,
    /// Kernels run inside the simulator, so they report here and do not panic.
    pub(crate) breaches: Mutex<Vec<&'static str>>,
    pub(crate) tally: Mutex<Tally>,
}

impl Model {
    pub(crate) fn require(&self, holds: bool, rule: &'static str) {
        if !holds {
            self.breaches.lock().unwrap().push(rule);
        }
    }

    pub(crate) fn count(&self, event: &'static str) {
        *self.tally.lock().unwrap().entry(event).or_default() += 1;
    }

    /// Counts a step if it succeeded.
    pub(crate) fn count_if(&self, step: &'static str, outcome: Option<()>) -> Option<()> {
        outcome.map(|()| self.count(step))
    }

    pub(crate) fn has_owner_in(&self, range: Range<usize>) -> bool {
        let owned = self.owned.lock().unwrap();
        owned.range(..range.end).next_back().is_some_and(|(_, &end)| range.start < end)
    }

    /// Notes a new owner, and gives the work that must end before it touches the bytes.
    pub(crate) fn acquire(&self, range: Range<usize>) -> Vec<Work> {
        let mut owned = self.owned.lock().unwrap();
        let below = owned.range(..range.end).next_back();
        self.require(below.is_none_or(|(_, &end)| end <= range.start), "a byte has two owners");
        owned.insert(range.start, range.end);
        let mut left_behind = self.left_behind.lock().unwrap();
        left_behind.retain(|(_, work)| !work.is_done());
        let overlapping =
            left_behind.iter().filter(|(old, _)| old.start < range.end && range.start < old.end);
        overlapping.map(|(_, work)| work.reading_if(false)).collect()
    }

    /// Call it before the buffer is dropped, which may be a part of what was acquired.
    pub(crate) fn release(&self, range: Range<usize>, works: Vec<Work>) {
        let unfinished = works.into_iter().filter(|work| !work.is_done());
        self.left_behind.lock().unwrap().extend(unfinished.map(|work| (range.clone(), work)));
        let mut owned = self.owned.lock().unwrap();
        let Some((&start, &end)) = owned.range(..=range.start).next_back() else { return };
        owned.remove(&start);
        let rest = [(start, range.start), (range.end, end)];
        owned.extend(rest.into_iter().filter(|(start, end)| start < end));
    }
}
