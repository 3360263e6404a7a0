//! Which addresses are free.
//!
//! By pages that is one allocator. By segments, a segment goes back to the driver only when all of it
//! is free, so one small block that lives long would pin a large segment. Segments are therefore sorted
//! onto *shelves*, by the size of the request for which each was made. Each shelf has its own allocator,
//! and a request stays on the shelves near its size.

use std::ops::Range;

use moorage_range::{Block, Error, Hole, RangeAllocator};

use super::gaps::run_of;
use super::history::LARGEST_SMALL;
use super::idle_segments::{IdleSegments, Rank};
use super::run_map::{RunMap, overlap};
use super::{Effort, Need};

/// The shelf that serves any size. It has all pages, and the segments that were set aside for no
/// size in particular.
const COMMON: usize = 0;
/// After the common one, each is for four times the sizes of the one before.
const SHELVES: usize = 12;
/// A block may lie in a segment that was made for requests up to this many times its size.
const SHARING_RATIO: usize = 32;
/// It may open an idle segment that was made for up to this many times its size.
const OPENING_RATIO: usize = 2;
/// The idle segments that a quick search looks at.
const PROBES: usize = 32;
/// The late segments of one loop. They are searched one by one.
const MOST_LATE: u64 = 1024;

/// What a heap's memory is made of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) enum Layout {
    Pages,
    Segments,
    /// Runs that another heap has lent.
    Borrowed,
}

/// Which requests may go to a segment that is too large for them, where nothing else has room.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::pool) enum Mixing {
    None,
    /// In a loop, where nothing piles up.
    Large,
    /// The pool cannot grow.
    All,
}

/// The handle of a block.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Place {
    block: Block,
    shelf: usize,
}

impl Place {
    #[inline(always)]
    pub(in crate::pool) fn address(self) -> u64 {
        self.block.offset()
    }

    #[inline(always)]
    pub(super) fn run(self, size: usize) -> Range<u64> {
        self.address()..self.address() + size as u64
    }
}

/// A free range, and the shelf that has it.
#[derive(Clone, Copy)]
pub(in crate::pool) struct ShelvedHole {
    pub(super) hole: Hole,
    shelf: usize,
}

impl ShelvedHole {
    pub(super) fn common(hole: Hole) -> Self {
        Self { hole, shelf: COMMON }
    }
}

pub(in crate::pool) struct NewSegment<K> {
    /// The part of it in which blocks may lie.
    pub(in crate::pool) run: Range<u64>,
    pub(in crate::pool) key: K,
    /// The size of the request for which it was made, unless it is for any size.
    pub(in crate::pool) made_for: Option<usize>,
}

#[derive(Clone)]
struct Segment<K> {
    key: K,
    made_for: Option<usize>,
    /// How many segments were added before it, if a loop added it.
    late: Option<u64>,
}

pub(super) struct Space<K> {
    layout: Layout,
    mixing: Mixing,
    common: RangeAllocator,
    /// The other shelves, each made when it is first needed.
    sized: [Option<Box<RangeAllocator>>; SHELVES - 1],
    /// The bytes of each shelf's segments, idle ones included.
    shelf_bytes: [usize; SHELVES],
    segments: RunMap<Segment<K>>,
    idle: IdleSegments,
    /// The numbers of the segments that are late.
    late: Range<u64>,
}

fn shelf_of(made_for: Option<usize>) -> usize {
    let sized = |size: usize| ((size - 1) / LARGEST_SMALL).checked_ilog(4).map_or(1, |log| log + 2);
    made_for.map_or(COMMON, |size| (sized(size) as usize).min(SHELVES - 1))
}

fn alloc_on(ranges: &mut RangeAllocator, need: &Need, effort: Effort) -> Option<Block> {
    let (size, alignment) = (need.size as u64, need.alignment as u64);
    match effort {
        Effort::Quick => ranges.alloc_quick(size, alignment).ok(),
        Effort::Thorough => ranges.alloc_aligned(size, alignment).ok(),
    }
}

impl<K: Clone> Space<K> {
    pub(super) fn new(layout: Layout) -> Self {
        let (sized, shelf_bytes, segments, idle, late) = Default::default();
        let (mixing, common) = (Mixing::None, RangeAllocator::new(0));
        Self { layout, mixing, common, sized, shelf_bytes, segments, idle, late }
    }

    pub(super) fn common(&self) -> &RangeAllocator {
        &self.common
    }

    pub(super) fn common_mut(&mut self) -> &mut RangeAllocator {
        &mut self.common
    }

    fn shelf(&mut self, shelf: usize) -> &mut RangeAllocator {
        match shelf.checked_sub(1) {
            None => &mut self.common,
            Some(sized) => self.sized[sized].get_or_insert_with(|| RangeAllocator::new(0).into()),
        }
    }

    fn shelves(&self) -> impl Iterator<Item = (usize, &RangeAllocator)> {
        let all =
            std::iter::once(Some(&self.common)).chain(self.sized.iter().map(Option::as_deref));
        (0..).zip(all).filter_map(|(shelf, ranges)| Some((shelf, ranges?)))
    }

    #[inline(always)]
    pub(super) fn alloc(&mut self, need: &Need, effort: Effort) -> Option<Place> {
        if self.layout == Layout::Segments || effort == Effort::Thorough {
            return self.search(need, effort);
        }
        let block = self.common.alloc_quick(need.size as u64, need.alignment as u64).ok()?;
        Some(Place { block, shelf: COMMON })
    }

    /// Tries what suits the request's size first, and then what it may mix with. Whatever a loop has
    /// added comes last.
    #[inline(never)]
    fn search(&mut self, need: &Need, effort: Effort) -> Option<Place> {
        let own = shelf_of(Some(need.size));
        let highest = shelf_of(Some(need.size.saturating_mul(SHARING_RATIO / 4))).max(own);
        let near = (own.saturating_sub(2).max(1)..=own).rev().chain(own + 1..=highest);
        let near = near.filter(|_| !need.is_reserve).chain([COMMON]);
        let mixes = self.mixing == Mixing::All
            || (self.mixing == Mixing::Large && need.size > LARGEST_SMALL);
        (self.alloc_among(near, need, effort))
            .or_else(|| self.open_idle(Rank::Common, need, effort, true))
            .or_else(|| self.open_idle(Rank::Sized, need, effort, need.is_reserve))
            .or_else(|| self.alloc_among((1..SHELVES).filter(|_| mixes), need, effort))
            .or_else(|| self.open_idle(Rank::Sized, need, effort, mixes))
            .or_else(|| self.open_idle(Rank::Late(0), need, effort, mixes || need.is_reserve))
    }

    fn alloc_among(
        &mut self,
        mut shelves: impl Iterator<Item = usize>,
        need: &Need,
        effort: Effort,
    ) -> Option<Place> {
        shelves.find_map(|shelf| {
            let ranges = match shelf.checked_sub(1) {
                None => &mut self.common,
                Some(sized) => self.sized[sized].as_deref_mut()?,
            };
            Some(Place { block: alloc_on(ranges, need, effort)?, shelf })
        })
    }

    fn open_idle(&mut self, rank: Rank, need: &Need, effort: Effort, any: bool) -> Option<Place> {
        let (size, alignment) = (need.size as u64, need.alignment as u64);
        let largest = need.size.max(LARGEST_SMALL).saturating_mul(OPENING_RATIO);
        let suits =
            |start| self.segments.get(start).is_some_and(|(_, it)| it.made_for <= Some(largest));
        let address_in = |run: Range<u64>| {
            let address = run.start.checked_next_multiple_of(alignment)?;
            (address.checked_add(size)? <= run.end && (any || suits(run.start))).then_some(address)
        };
        let probes = if effort == Effort::Quick { PROBES } else { usize::MAX };
        let address = match rank {
            Rank::Late(_) => self.idle.late().find_map(address_in),
            _ => self.idle.of_rank(rank, size).take(probes).find_map(address_in),
        }?;
        let hole = self.open_segment(address, need.is_reserve)?;
        self.alloc_in(hole, address..address + size)
    }

    fn rank_of(&self, segment: &Segment<K>) -> Rank {
        match (segment.made_for, segment.late) {
            (_, Some(number)) if self.late.contains(&number) => Rank::Late(number),
            (None, _) => Rank::Common,
            _ => Rank::Sized,
        }
    }

    /// Puts the idle segment that has `address` on its shelf, or for good on the common one.
    pub(super) fn open_segment(&mut self, address: u64, make_common: bool) -> Option<ShelvedHole> {
        let (run, segment) = self.segments.get(address)?;
        let (rank, mut shelf) = (self.rank_of(segment), shelf_of(segment.made_for));
        if make_common && rank != Rank::Common {
            let key = self.remove_segment(address)?.1;
            self.add_segment(NewSegment { run: run.clone(), key, made_for: None }, false);
            shelf = COMMON;
        }
        let hole = self.shelf(shelf).add_span(run.start, run.end - run.start).ok()?;
        self.idle.remove(if make_common { Rank::Common } else { rank }, &run);
        Some(ShelvedHole { hole, shelf })
    }

    /// Adds an idle segment.
    pub(super) fn add_segment(&mut self, new: NewSegment<K>, in_loop: bool) {
        let NewSegment { run, key, made_for } = new;
        let late =
            (in_loop && self.late.end - self.late.start < MOST_LATE).then_some(self.late.end);
        self.late.end += u64::from(late.is_some());
        let segment = Segment { key, made_for, late };
        self.shelf_bytes[shelf_of(made_for)] += (run.end - run.start) as usize;
        self.idle.insert(self.rank_of(&segment), &run);
        self.segments.insert(run, segment);
    }

    /// Removes the idle segment that has `address`.
    pub(super) fn remove_segment(&mut self, address: u64) -> Option<(Range<u64>, K)> {
        let (run, segment) = self.segments.get(address).map(|(run, it)| (run, it.clone()))?;
        self.shelf_bytes[shelf_of(segment.made_for)] -= (run.end - run.start) as usize;
        self.idle.remove(self.rank_of(&segment), &run);
        self.segments.remove(run.clone());
        Some((run, segment.key))
    }

    /// Adds a run that another heap has lent, with the key of the segment that it is from.
    pub(super) fn add_borrowed(&mut self, run: Range<u64>, key: Option<K>) -> Result<Hole, Error> {
        let hole = self.common.add_span(run.start, run.end - run.start)?;
        if let Some(key) = key {
            self.segments.insert(run, Segment { key, made_for: None, late: None });
        }
        Ok(hole)
    }

    pub(super) fn remove_borrowed(&mut self, hole: Hole) -> Result<(), Error> {
        self.common.cut_out(hole).map(|()| self.segments.remove(run_of(hole)))
    }

    /// Puts up to `most` of the largest common holes in a fixed order. Among holes of about one size
    /// a search takes the newest, so each pass of a loop would otherwise choose differently.
    #[cold]
    pub(super) fn sort_holes(&mut self, most: usize) {
        let mut holes: Vec<_> = self.common.largest_holes().take(most).collect();
        holes.sort_unstable_by_key(|hole| std::cmp::Reverse(hole.offset));
        for hole in holes {
            let renewed = self.common.alloc_in(hole, hole.offset, hole.size);
            let freed = renewed.and_then(|block| self.common.free(block));
            debug_assert!(freed.is_ok(), "a whole hole needs no new record");
        }
    }

    pub(super) fn allow(&mut self, mixing: Mixing) {
        self.mixing = self.mixing.max(mixing);
    }

    /// Ends what a loop or a shortage allowed.
    pub(super) fn sort_strictly(&mut self) {
        (self.mixing, self.late.start) = (Mixing::None, self.late.end);
        for run in self.idle.remove_late() {
            let rank = self.segments.get(run.start).map(|(_, segment)| self.rank_of(segment));
            self.idle.insert(rank.unwrap_or(Rank::Sized), &run);
        }
    }

    /// The bytes of the segments that were made for about this size.
    pub(super) fn bytes_made_for(&self, size: usize) -> usize {
        let own = shelf_of(Some(size));
        self.shelf_bytes.iter().take(own + 2).skip((own - 1).max(1)).sum()
    }

    pub(super) fn alloc_in(&mut self, hole: ShelvedHole, run: Range<u64>) -> Option<Place> {
        let block = self.shelf(hole.shelf).alloc_in(hole.hole, run.start, run.end - run.start);
        Some(Place { block: block.ok()?, shelf: hole.shelf })
    }

    #[inline(always)]
    pub(super) fn free(&mut self, place: Place) {
        if self.layout == Layout::Segments {
            return self.free_in_segment(place);
        }
        let freed = self.common.free(place.block);
        debug_assert!(freed.is_ok(), "a block is freed once");
    }

    #[inline(never)]
    fn free_in_segment(&mut self, place: Place) {
        let ranges = self.shelf(place.shelf);
        let freed = ranges.free_to_hole(place.block);
        debug_assert!(freed.is_ok(), "a block is freed once");
        if freed.and_then(|hole| ranges.remove_span(hole)).is_ok()
            && let Some((run, segment)) = self.segments.get(place.address())
        {
            self.idle.insert(self.rank_of(segment), &run);
        }
    }

    /// Frees a block that was just allocated, and gives its hole. Its segment stays open, so the caller
    /// places a block there at once.
    pub(super) fn undo(&mut self, Place { block, shelf }: Place) -> Option<ShelvedHole> {
        Some(ShelvedHole { hole: self.shelf(shelf).free_to_hole(block).ok()?, shelf })
    }

    /// The largest common hole or idle segment, within 3%. The caller places a block there at once.
    pub(super) fn open_largest(&mut self) -> Option<ShelvedHole> {
        let hole = self.common.largest_holes().next();
        let idle = self.idle.of_rank(Rank::Common, hole.map_or(0, |it| it.size + 1)).next_back();
        idle.map_or(hole.map(ShelvedHole::common), |run| self.open_segment(run.start, false))
    }

    pub(super) fn bytes_of_segments(&self) -> usize {
        self.shelf_bytes.iter().sum()
    }

    /// Cuts a block in two at `address`, and returns the upper part.
    pub(super) fn split(&mut self, place: Place, address: u64) -> Option<Place> {
        let upper = self.shelf(place.shelf).split_off(place.block, address - place.address());
        Some(Place { block: upper.ok()?, ..place })
    }

    /// Trades a block of `size` for as much of `wanted` as is in it or free just above it. Where the
    /// allocator has no room for the records of that, the result is larger.
    pub(super) fn narrow_to(
        &mut self,
        place: Place,
        size: usize,
        wanted: Range<u64>,
    ) -> (Place, usize) {
        let (ranges, start) = (self.shelf(place.shelf), place.address());
        let room = ranges.room_of(place.block).unwrap_or(size as u64);
        let wanted = overlap(&wanted, &(start..start + room));
        let resized = ranges.resize(place.block, wanted.end - start);
        let end = if resized.is_ok() { wanted.end } else { start + size as u64 };
        let upper = (start < wanted.start).then(|| self.split(place, wanted.start)).flatten();
        let kept = upper.inspect(|_| self.free(place)).unwrap_or(place);
        (kept, (end - kept.address()) as usize)
    }

    pub(super) fn segment_at(&self, address: u64) -> Option<Range<u64>> {
        self.segments.get(address).map(|(run, _)| run)
    }

    pub(super) fn key_at(&self, address: u64) -> Option<&K> {
        self.segments.get(address).map(|(_, segment)| &segment.key)
    }

    /// Every free range outside the idle segments.
    pub(super) fn holes(&self) -> impl Iterator<Item = ShelvedHole> {
        self.shelves()
            .flat_map(|(shelf, it)| it.holes().map(move |hole| ShelvedHole { hole, shelf }))
    }

    pub(super) fn idle_segments(&self) -> impl Iterator<Item = Range<u64>> {
        self.idle.all()
    }

    /// Those of at least `size`, the smallest of each rank first.
    pub(super) fn idle_segments_of(&self, size: u64) -> impl Iterator<Item = Range<u64>> {
        let ranked = [Rank::Common, Rank::Sized].map(|rank| self.idle.of_rank(rank, size));
        let late = self.idle.late().filter(move |run| run.end - run.start >= size);
        ranked.into_iter().flatten().chain(late)
    }

    /// The size of the largest free range, or of one within 3% of it if there are many such.
    pub(super) fn largest_free(&self) -> u64 {
        let holes =
            self.shelves().flat_map(|(_, it)| it.largest_holes().take(PROBES).chain([it.top()]));
        let ranked = [Rank::Common, Rank::Sized].map(|rank| self.idle.of_rank(rank, 0).next_back());
        let segments = ranked.into_iter().flatten().chain(self.idle.late());
        holes.map(run_of).chain(segments).map(|run| run.end - run.start).max().unwrap_or(0)
    }
}
