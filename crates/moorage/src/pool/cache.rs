//! One thread's recently dropped buffers, by size class.

use super::class::CLASSES;
use super::record::{Record, Records};
use crate::stream::Stream;

/// How far down a class to look for a buffer whose fence allows reuse.
const SEARCH_DEPTH: usize = 4;

/// Classes are marked and evicted in groups of this many.
const GROUP: usize = 8;

/// The order is fixed because two counters side by side get one wide update, which then stalls on
/// the narrow store before it.
#[repr(C)]
pub(super) struct Cache {
    bytes: usize,
    /// The group that was evicted from last, so that all take turns.
    hand: usize,
    pub(super) hits: u64,
    /// Whether each group may have records.
    stocked: [bool; CLASSES / GROUP],
    classes: [Records; CLASSES],
}

impl Cache {
    pub(super) fn new() -> Self {
        let classes = [Records::EMPTY; CLASSES];
        Self { bytes: 0, hand: 0, hits: 0, stocked: [false; CLASSES / GROUP], classes }
    }

    #[inline(always)]
    pub(super) fn take(
        &mut self,
        class: usize,
        alignment: usize,
        stream: Option<&Stream>,
    ) -> Option<Box<Record>> {
        let class = &mut self.classes[class % CLASSES];
        let record = match class.top()?.suits(alignment, stream) {
            true => class.pop(),
            false => search(class, alignment, stream),
        }?;
        self.bytes -= record.size;
        self.hits += 1;
        Some(record)
    }

    /// Keeps `record`, or gives it back if that would exceed `capacity`.
    #[inline(always)]
    pub(super) fn put(&mut self, record: Box<Record>, capacity: usize) -> Option<Box<Record>> {
        let (class, bytes) = (record.class % CLASSES, self.bytes + record.size);
        if bytes > capacity {
            return Some(record);
        }
        self.bytes = bytes;
        self.stocked[class / GROUP] = true;
        self.classes[class].push(record);
        None
    }

    /// Moves records to `evicted` until at most `keep` bytes are left.
    pub(super) fn evict(&mut self, keep: usize, evicted: &mut Records) {
        while self.bytes > keep {
            self.hand = (self.hand + 1) % self.stocked.len();
            if !self.stocked[self.hand] {
                continue;
            }
            for class in &mut self.classes[self.hand * GROUP..][..GROUP] {
                while let Some(record) = class.pop() {
                    self.bytes -= record.size;
                    evicted.push(record);
                    if self.bytes <= keep {
                        return;
                    }
                }
            }
            self.stocked[self.hand] = false;
        }
    }

    pub(super) fn records(&self) -> impl Iterator<Item = &Record> {
        self.classes.iter().flat_map(Records::iter)
    }
}

#[cold]
fn search(class: &mut Records, alignment: usize, stream: Option<&Stream>) -> Option<Box<Record>> {
    class.take(SEARCH_DEPTH, |record| record.suits(alignment, stream))
}
