//! Who owns each byte, and what may still touch it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// A kernel or a transfer.
#[derive(Clone, Default)]
pub(crate) struct Work {
    done: Arc<AtomicBool>,
    pub(crate) is_transfer: bool,
    pub(crate) only_reads: bool,
}

impl Work {
    pub(crate) fn new(is_transfer: bool, only_reads: bool) -> Self {
        Self { is_transfer, only_reads, ..Self::default() }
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
}

impl Model {
    pub(crate) fn require(&self, holds: bool, rule: &'static str) {
        if !holds {
            self.breaches.lock().unwrap().push(rule);
        }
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
        overlapping.map(|(_, work)| Work { only_reads: false, ..work.clone() }).collect()
    }

    /// Call it before the buffer is dropped.
    pub(crate) fn release(&self, range: Range<usize>, works: Vec<Work>) {
        let unfinished = works.into_iter().filter(|work| !work.is_done());
        self.left_behind.lock().unwrap().extend(unfinished.map(|work| (range.clone(), work)));
        self.owned.lock().unwrap().remove(&range.start);
    }
}
