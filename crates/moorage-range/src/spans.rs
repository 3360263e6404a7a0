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

    /// Raises or lowers the limit. It cannot cut off a block, or run into an added span.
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

    /// Adds a range apart from the main one. No block ever reaches from one span into another,
    /// even where they touch. Logarithmic in the spans.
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
    pub fn remove_span(&mut self, hole: Hole) -> Result<(), Error> {
        let node = self.holding(hole, hole.offset, hole.size)?;
        if hole.node == TOP || node.lower != EDGE || node.higher != EDGE {
            return Err(Error::Occupied { offset: hole.offset, size: hole.size });
        }
        self.spans.remove(&node.offset);
        self.edit().remove_hole(hole.node);
        Ok(())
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
