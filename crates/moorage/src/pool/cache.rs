//! One thread's recently dropped buffers, by size class.

use super::class::CLASSES;
use super::record::{Record, Records};
use crate::stream::Stream;

/// How far down a class to look for a buffer whose fence allows reuse.
const SEARCH_DEPTH: usize = 4;

#[repr(C)]
pub(super) struct Cache {
    bytes: usize,
    pub(super) hits: u64,
    /// The class at which the next eviction starts, so that all take turns.
    hand: usize,
    /// A bit for each class that may have records.
    stocked: [u64; CLASSES / 64],
    classes: [Records; CLASSES],
}

impl Cache {
    pub(super) fn new() -> Self {
        let classes = [Records::EMPTY; CLASSES];
        Self { bytes: 0, hits: 0, hand: 0, stocked: [0; CLASSES / 64], classes }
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
        self.stocked[class / 64] |= 1 << (class % 64);
        self.classes[class].push(record);
        None
    }

    /// Moves records to `evicted` until at most `keep` bytes are left.
    pub(super) fn evict(&mut self, keep: usize, evicted: &mut Records) {
        while self.bytes > keep {
            let (word, bit) = (self.hand / 64, self.hand % 64);
            let ahead = self.stocked[word] >> bit;
            if ahead == 0 {
                self.hand = (word + 1) * 64 % CLASSES;
                continue;
            }
            self.hand += ahead.trailing_zeros() as usize;
            match self.classes[self.hand].pop() {
                Some(record) => {
                    self.bytes -= record.size;
                    evicted.push(record);
                }
                None => self.stocked[word] &= !(1 << (self.hand % 64)),
            }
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
