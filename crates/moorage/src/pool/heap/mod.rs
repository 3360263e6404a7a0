//! The free and waiting blocks of a pool: everything behind its lock. It calls no driver.

pub(super) mod marks;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use moorage_range::{Block, RangeAllocator};

use crate::memory::Address;
use crate::pool::engine::lease::{Record, Records};
use crate::pool::engine::trace::Entry;
use crate::pool::heap::marks::Taints;
use crate::region::Region;
use crate::stream::{Fence, Point, State, Stream};

/// Records kept for reuse. Beyond this many, they go back to the global allocator.
const SPARE_RECORDS: usize = 4096;

/// What a request needs from the heap.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Need<'a> {
    /// The bytes that the caller asked for, or 0 for a warm-up, which is no allocation.
    pub(in crate::pool) len: usize,
    /// The bytes of the block.
    pub(in crate::pool) size: usize,
    pub(in crate::pool) class: usize,
    pub(in crate::pool) alignment: usize,
    pub(in crate::pool) stream: Option<&'a Stream>,
}

/// A block that stays out of the allocator until its fences allow reuse.
pub(in crate::pool) struct Parked {
    block: Block,
    pub(in crate::pool) size: u64,
    pub(in crate::pool) fences: Vec<Fence>,
}

pub(in crate::pool) struct Heap {
    /// Its offsets are addresses.
    pub(in crate::pool) ranges: RangeAllocator,
    pub(in crate::pool) taints: Taints,
    pub(in crate::pool) parked: Vec<Parked>,
    /// The segments, by the first address that they give out.
    pub(in crate::pool) segments: BTreeMap<u64, Arc<Region>>,
    /// Whether buffers need to know their segment.
    registered: bool,
    /// The bytes in buffers and in thread caches.
    pub(in crate::pool) issued: usize,
    pub(in crate::pool) placements: u64,
    /// Tasks and threads that wait for a block.
    pub(in crate::pool) waiters: Vec<Waker>,
    /// The blocks that a block pool's initialiser has yet to prepare.
    pub(in crate::pool) fresh: Option<BTreeSet<u64>>,
    /// What the recorder has yet to write.
    pub(in crate::pool) journal: Option<Vec<Entry>>,
    spares: Records,
    spare_room: usize,
}

fn is_own(point: &Point, stream: Option<&Stream>) -> bool {
    stream.is_some_and(|stream| point.is_on(&stream.timeline))
}

impl Heap {
    pub(in crate::pool) fn new(base: u64, registered: bool) -> Self {
        Self {
            ranges: RangeAllocator::over(base..base),
            taints: Taints::default(),
            parked: Vec::new(),
            segments: BTreeMap::new(),
            registered,
            issued: 0,
            placements: 0,
            waiters: Vec::new(),
            fresh: None,
            journal: None,
            spares: Records::EMPTY,
            spare_room: SPARE_RECORDS,
        }
    }

    /// A free block, and the point on the request's own stream that it inherits.
    #[inline(always)]
    pub(in crate::pool) fn place(&mut self, need: &Need) -> Option<(Block, Option<Point>)> {
        loop {
            let block = self.ranges.alloc_aligned(need.size as u64, need.alignment as u64).ok()?;
            if self.taints.is_empty() {
                return Some((block, None));
            }
            if let Some(inherited) = self.inherit_or_park(block, need) {
                return Some((block, inherited));
            }
        }
    }

    /// `None` if another stream may still use part of the block. That part is then parked.
    #[inline(never)]
    fn inherit_or_park(&mut self, block: Block, need: &Need) -> Option<Option<Point>> {
        let start = block.offset();
        let end = start + need.size as u64;
        let (mut latest, mut busy) = (None::<&Point>, None);
        for (range, point) in self.taints.within(start..end) {
            if !is_own(point, need.stream) {
                busy = Some(range);
                break;
            } else if latest.is_none_or(|latest| latest.epoch < point.epoch) {
                latest = Some(point);
            }
        }
        let Some(busy) = busy else { return Some(latest.cloned()) };
        // Parking all of the taint saves the next search from landing on the rest of it. The bytes
        // on either side go back, or a failed stream would keep them too.
        let size = (busy.end - start).min(self.ranges.room_of(block).unwrap_or(end - start));
        let size = if self.ranges.resize(block, size).is_ok() { size } else { end - start };
        let below = busy.start.saturating_sub(start);
        if below > 0
            && let Ok(tainted) = self.ranges.split_off(block, below)
        {
            self.free(block, below, None);
            self.park_over_taints(tainted, size - below);
        } else {
            self.park_over_taints(block, size);
        }
        None
    }

    fn park_over_taints(&mut self, block: Block, size: u64) {
        let taints = self.taints.within(block.offset()..block.offset() + size);
        let fences = taints.map(|(_, point)| point.clone().into()).collect();
        self.parked.push(Parked { block, size, fences });
    }

    #[inline(always)]
    pub(in crate::pool) fn spare(&mut self) -> Option<Box<Record>> {
        self.spares.pop().inspect(|_| self.spare_room += 1)
    }

    /// Makes `record` the record of `block`.
    #[inline(always)]
    pub(in crate::pool) fn issue(&mut self, record: &mut Record, block: Block, need: &Need) {
        (record.class, record.size, record.len) = (need.class, need.size, need.len);
        (record.address, record.block) = (Address(block.offset() as usize), Some(block));
        if self.registered {
            let segment = self.segments.range(..=block.offset()).next_back();
            record.region = segment.map(|(_, region)| Arc::clone(region));
        }
        self.issued += need.size;
        self.placements += u64::from(need.len != 0);
        if let Some(journal) = self.journal.as_mut().filter(|_| need.len != 0) {
            let stream = need.stream.map(|stream| &stream.timeline);
            journal.push(Entry::new(false, record.address.0, need.len, stream));
        }
    }

    /// Takes back a block with its fences. Returns the record if it is not kept as a spare.
    #[inline(always)]
    pub(in crate::pool) fn take_back(&mut self, mut record: Box<Record>) -> Option<Box<Record>> {
        if let Some(block) = record.block.take() {
            record.region = None;
            self.issued -= record.size;
            if let Some(journal) = self.journal.as_mut().filter(|_| record.len != 0) {
                let stream = record.uses.last().map(|last| &last.timeline);
                journal.push(Entry::new(true, record.address.0, record.len, stream));
            }
            if record.uses.is_simple() {
                self.free(block, record.size as u64, record.uses.replace_last(None));
            } else {
                self.park(block, &mut record);
            }
        } else {
            // An empty buffer can have fences too, and the record's next block must not get them.
            record.uses = Default::default();
        }
        if self.spare_room == 0 {
            return Some(record);
        }
        self.spare_room -= 1;
        self.spares.push(record);
        None
    }

    #[cold]
    fn park(&mut self, block: Block, record: &mut Record) {
        record.uses.tidy();
        let size = record.size as u64;
        if record.uses.is_simple() {
            self.free(block, size, record.uses.replace_last(None));
        } else {
            self.parked.push(Parked { block, size, fences: record.uses.drain() });
        }
    }

    #[inline(always)]
    fn free(&mut self, block: Block, size: u64, point: Option<Point>) {
        if let Some(point) = point.filter(|point| !point.has_passed()) {
            self.taints.set(block.offset()..block.offset() + size, point);
        }
        let freed = self.ranges.free(block);
        debug_assert!(freed.is_ok(), "a block has one record");
    }

    /// Frees the parked blocks that wait for nothing, or only for `stream`.
    pub(in crate::pool) fn unpark(&mut self, stream: Option<&Stream>) {
        let mut parked = std::mem::take(&mut self.parked);
        parked.retain_mut(|Parked { block, size, fences }| {
            fences.retain(|fence| fence.state() != State::Passed);
            let ready = fences.iter().all(|f| f.point().is_some_and(|at| is_own(at, stream)));
            if ready {
                let latest = fences.iter().filter_map(Fence::point).max_by_key(|at| at.epoch);
                self.free(*block, *size, latest.cloned());
            }
            !ready
        });
        self.parked = parked;
    }

    /// Parks the free bytes that a stream may still use, so that every hole is idle.
    pub(in crate::pool) fn park_tainted(&mut self) {
        self.taints.sweep();
        if self.taints.is_empty() {
            return;
        }
        for hole in self.ranges.holes().collect::<Vec<_>>() {
            let parts = self.tainted(hole.offset..hole.offset + hole.size);
            let parts: Vec<_> = parts.map(|(part, _)| part).collect();
            for Range { start, end } in parts.into_iter().rev() {
                if let Ok(block) = self.ranges.alloc_in(hole, start, end - start) {
                    self.park_over_taints(block, end - start);
                }
            }
        }
    }

    /// The parts of `range` that have an unpassed taint, from the highest down.
    pub(in crate::pool) fn tainted(
        &self,
        range: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, &Point)> {
        let clip = move |part: Range<u64>| part.start.max(range.start)..part.end.min(range.end);
        self.taints.within(range.start..range.end).map(move |(part, point)| (clip(part), point))
    }

    /// The latest pending point of each stream that holds back memory.
    pub(in crate::pool) fn awaited_points(&self) -> Vec<Point> {
        let parked = self.parked.iter().flat_map(|parked| &parked.fences).filter_map(Fence::point);
        let mut latest: Vec<Point> = Vec::new();
        for point in self.taints.points().chain(parked).filter(|at| at.state() == State::Pending) {
            match latest.iter_mut().find(|known| known.is_on(&point.timeline)) {
                Some(known) => known.epoch = known.epoch.max(point.epoch),
                None => latest.push(point.clone()),
            }
        }
        latest
    }

    /// Takes one entry of `waker` off the waiters.
    pub(in crate::pool) fn delist(&mut self, waker: &Waker) -> Option<Waker> {
        let place = self.waiters.iter().position(|waiter| waiter.will_wake(waker))?;
        Some(self.waiters.swap_remove(place))
    }

    /// Stops keeping spare records, each of which keeps the pool alive.
    pub(in crate::pool) fn close(&mut self) -> Records {
        self.spare_room = 0;
        std::mem::take(&mut self.spares)
    }
}
