//! Changing the space that an allocator manages, and looking at what is free.

use crate::allocator::{Block, RangeAllocator};
use crate::bins::{WITH_BOUNDARY, WITHOUT_BOUNDARY};
use crate::error::{Error, end_of};
use crate::nodes::{EDGE, Id, Node, TOP};

/// A free range, as it was when [`RangeAllocator::holes`] listed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hole {
    /// Where it starts.
    pub offset: u64,
    /// Its size.
    pub size: u64,
    node: Id,
}

impl RangeAllocator {
    /// Where the main range ends.
    pub fn limit(&self) -> u64 {
        self.nodes[TOP].end()
    }

    /// The free run, perhaps empty, from the last block of the main range to the limit.
    pub fn top(&self) -> Hole {
        self.hole(TOP)
    }

    /// Raises or lowers the limit.
    ///
    /// # Errors
    ///
    /// [`Error::Occupied`] if the limit would cut off a block, lie below the main range's start, or run
    /// into an added span.
    pub fn set_limit(&mut self, limit: u64) -> Result<(), Error> {
        let floor = self.top().offset;
        if limit < floor {
            return Err(Error::Occupied { offset: limit, size: floor - limit });
        }
        if limit > self.base && self.overlaps_span(self.base, limit) {
            return Err(Error::Occupied { offset: floor, size: limit - floor });
        }
        self.nodes[TOP].size = limit - floor;
        Ok(())
    }

    /// Turns the main range into an added span, and starts an empty main range at `base`.
    pub fn move_main(&mut self, base: u64) -> Result<(), Error> {
        self.nodes.reserve_one()?;
        let top = self.nodes[TOP];
        if self.base < top.end() {
            self.spans.insert(self.base, top.end());
        }
        if top.size > 0 {
            self.edit().add_hole(Node { higher: EDGE, ..top });
        } else {
            self.nodes[top.lower].higher = EDGE;
        }
        self.nodes[TOP] = Node { offset: base, ..Node::BLANK };
        (self.base, self.offset_bits) = (base, self.offset_bits | base);
        Ok(())
    }

    /// Adds a range apart from the main one. No block ever reaches from one span into another,
    /// even where they touch. Logarithmic in the spans.
    ///
    /// # Errors
    ///
    /// [`Error::Occupied`] if it overlaps the main range or another span, [`Error::ZeroSize`] if it is
    /// empty, and [`Error::Overflow`] if it would end past `u64::MAX`.
    pub fn add_span(&mut self, offset: u64, size: u64) -> Result<Hole, Error> {
        let end = end_of(offset, size)?;
        if self.overlaps_span(offset, end) || offset.max(self.base) < end.min(self.limit()) {
            return Err(Error::Occupied { offset, size });
        }
        self.nodes.reserve_one()?;
        self.spans.insert(offset, end);
        self.offset_bits |= offset;
        let id = self.edit().add_hole(Node { offset, size, ..Node::BLANK });
        Ok(self.hole(id))
    }

    /// Removes the added span that `hole` fills.
    ///
    /// # Errors
    ///
    /// [`Error::Occupied`] if the span still has a block, or `hole` is in the main range or no longer
    /// free.
    pub fn remove_span(&mut self, hole: Hole) -> Result<(), Error> {
        let node = self.holding(hole, hole.offset, hole.size)?;
        if hole.node == TOP || node.lower != EDGE || node.higher != EDGE {
            return Err(Error::Occupied { offset: hole.offset, size: hole.size });
        }
        self.spans.remove(&node.offset);
        self.edit().remove_hole(hole.node);
        Ok(())
    }

    /// Removes a hole from its added span. What lies on either side becomes a span of its own.
    pub fn cut_out(&mut self, hole: Hole) -> Result<(), Error> {
        let node = self.holding(hole, hole.offset, hole.size)?;
        let span = self.spans.range(..=node.offset).next_back().map(|(&start, &end)| start..end);
        let span = span.filter(|span| hole.node != TOP && node.end() <= span.end);
        let span = span.ok_or(Error::Occupied { offset: hole.offset, size: hole.size })?;
        self.spans.remove(&span.start);
        let sides = [(span.start, node.offset), (node.end(), span.end)];
        self.spans.extend(sides.into_iter().filter(|(start, end)| start < end));
        (self.nodes[node.lower].higher, self.nodes[node.higher].lower) = (EDGE, EDGE);
        self.edit().remove_hole(hole.node);
        Ok(())
    }

    /// As [`free`](Self::free), and gives the hole that the block has become part of.
    #[inline]
    #[doc(hidden)]
    pub fn free_to_hole(&mut self, block: Block) -> Result<Hole, Error> {
        let id = self.check(block)?;
        let [below, above] = self.free_neighbours(id);
        self.release(id);
        Ok(self.hole(above.or(below).unwrap_or(id)))
    }

    /// The free ranges that touch a block, below and above it. Constant time.
    #[doc(hidden)]
    pub fn holes_beside(&self, block: Block) -> Result<[Option<Hole>; 2], Error> {
        let neighbours = self.free_neighbours(self.check(block)?);
        Ok(neighbours.map(|id| id.map(|id| self.hole(id)).filter(|hole| hole.size != 0)))
    }

    #[inline]
    fn free_neighbours(&self, id: Id) -> [Option<Id>; 2] {
        let Node { lower, higher, .. } = self.nodes[id];
        [lower, higher].map(|id| (id == TOP || self.nodes[id].is_hole()).then_some(id))
    }

    /// Every free range but the [top](Self::top), from the largest down. Sizes that are within 3% of
    /// each other come in any order. Each takes constant time.
    #[doc(hidden)]
    pub fn largest_holes(&self) -> impl Iterator<Item = Hole> {
        let bins = self.bins.occupied_descending();
        bins.flat_map(|bin| self.bins.members(&self.nodes, bin)).map(|id| self.hole(id))
    }

    /// Every free range, in an order that depends on the calls so far alone.
    pub fn holes(&self) -> impl Iterator<Item = Hole> {
        [WITHOUT_BOUNDARY, WITH_BOUNDARY]
            .into_iter()
            .flat_map(|shelf| self.bins.occupied_from(shelf))
            .flat_map(|bin| self.bins.members(&self.nodes, bin))
            .chain([TOP])
            .map(|id| self.hole(id))
            .filter(|hole| hole.size != 0)
    }

    /// Allocates exactly this part of a hole. Afterwards `hole` stands for what is above the part.
    ///
    /// # Errors
    ///
    /// [`Error::Occupied`] unless the part lies in the hole as that is now, and [`Error::ZeroSize`] if
    /// `size` is 0.
    pub fn alloc_in(&mut self, hole: Hole, offset: u64, size: u64) -> Result<Block, Error> {
        let node = self.holding(hole, offset, size)?;
        self.nodes.reserve_two()?;
        self.offset_bits |= offset;
        let id = self.edit().take(hole.node, offset - node.offset, size);
        Ok(self.issue(id))
    }

    fn hole(&self, node: Id) -> Hole {
        Hole { offset: self.nodes[node].offset, size: self.nodes[node].size, node }
    }

    /// The record of `hole`, if it is still free and holds the range.
    fn holding(&self, hole: Hole, offset: u64, size: u64) -> Result<Node, Error> {
        let end = end_of(offset, size)?;
        self.nodes
            .get(hole.node)
            .filter(|node| hole.node == TOP || node.is_hole())
            .filter(|node| node.offset <= offset && end <= node.end())
            .copied()
            .ok_or(Error::Occupied { offset, size })
    }

    fn overlaps_span(&self, start: u64, end: u64) -> bool {
        self.spans.range(..end).next_back().is_some_and(|(_, &span_end)| span_end > start)
    }
}
