//! One thread's recently dropped buffers, by size class.

use crate::pool::cache::class::CLASSES;
use crate::pool::engine::lease::{Record, Records};
use crate::stream::Stream;

/// How far down a class to look for a buffer whose fence allows reuse.
const SEARCH_DEPTH: usize = 4;

/// Classes are marked and evicted in groups of this many.
const GROUP: usize = 8;

/// What a hit on `latest` touches shares a cache line. The two counters are kept apart because
/// they would get one wide update, which stalls on the narrow store before it.
#[repr(C)]
pub(in crate::pool) struct Cache {
    /// Of the records in `classes`.
    bytes: usize,
    /// The record that came last, which the next request most often wants.
    latest: Option<Box<Record>>,
    pub(in crate::pool) hits: u64,
    /// The group that was evicted from last, so that all take turns.
    hand: usize,
    /// Whether each group may have records.
    stocked: [bool; CLASSES / GROUP],
    classes: [Records; CLASSES],
}

impl Cache {
    pub(in crate::pool) fn new() -> Self {
        let (stocked, classes) = ([false; CLASSES / GROUP], [Records::EMPTY; CLASSES]);
        Self { bytes: 0, latest: None, hits: 0, hand: 0, stocked, classes }
    }

    /// A record of `class`, for `len` bytes. Where the length repeats, the class is never needed.
    #[inline(always)]
    pub(in crate::pool) fn take(
        &mut self,
        len: usize,
        class: usize,
        alignment: usize,
        stream: Option<&Stream>,
    ) -> Option<Box<Record>> {
        let record = match &self.latest {
            Some(latest) if latest.len == len && latest.suits(alignment, stream) => {
                self.latest.take()?
            }
            _ => {
                self.list_latest();
                let mut record = self.take_listed(class, alignment, stream)?;
                record.len = len;
                record
            }
        };
        self.hits += 1;
        Some(record)
    }

    #[inline(always)]
    fn take_listed(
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
        Some(record)
    }

    /// Keeps `record`, or gives it back if that would exceed `capacity`.
    #[inline(always)]
    pub(in crate::pool) fn put(
        &mut self,
        record: Box<Record>,
        capacity: usize,
    ) -> Option<Box<Record>> {
        self.list_latest();
        self.put_as_latest(record, capacity)
    }

    /// As [`put`](Self::put), but also gives it back if another record would have to move.
    #[inline(always)]
    pub(in crate::pool) fn put_as_latest(
        &mut self,
        record: Box<Record>,
        capacity: usize,
    ) -> Option<Box<Record>> {
        if self.latest.is_some() || self.bytes + record.size > capacity {
            return Some(record);
        }
        // It was `None`; forgetting that keeps a destructor out of the fast path.
        std::mem::forget(self.latest.replace(record));
        None
    }

    #[inline(always)]
    fn list_latest(&mut self) {
        if let Some(record) = self.latest.take() {
            let class = record.class % CLASSES;
            self.bytes += record.size;
            self.stocked[class / GROUP] = true;
            self.classes[class].push(record);
        }
    }

    /// Moves records to `evicted` until at most `keep` bytes are left.
    pub(in crate::pool) fn evict(&mut self, keep: usize, evicted: &mut Records) {
        self.list_latest();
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

    pub(in crate::pool) fn records(&self) -> impl Iterator<Item = &Record> {
        self.classes.iter().flat_map(Records::iter).chain(self.latest.as_deref())
    }
}

#[cold]
fn search(class: &mut Records, alignment: usize, stream: Option<&Stream>) -> Option<Box<Record>> {
    class.take(SEARCH_DEPTH, |record| record.suits(alignment, stream))
}
