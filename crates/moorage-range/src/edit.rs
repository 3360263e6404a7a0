//! Cutting blocks from holes, and merging them back.

use crate::bins::Bins;
use crate::nodes::{Id, Node, Records, TOP};

pub(crate) struct Edit<'a> {
    pub(crate) nodes: Records<'a>,
    pub(crate) bins: &'a mut Bins,
}

impl Edit<'_> {
    /// Cuts `size` from the start of a hole, which keeps its record. Needs a spare.
    #[inline(always)]
    pub(crate) fn take_front(&mut self, hole: Id, size: u64) -> Id {
        let Node { offset, size: room, lower, .. } = self.nodes[hole];
        if room == size {
            self.unlink(hole);
            return hole;
        }
        let id = self.nodes.insert(Node { offset, size, lower, higher: hole, ..Node::BLANK });
        self.bins.reshape(&mut self.nodes, hole, offset + size, room - size);
        id
    }

    #[inline(always)]
    pub(crate) fn take_top(&mut self, size: u64) -> Id {
        let top = &mut self.nodes[TOP];
        let node = Node { offset: top.offset, size, lower: top.lower, higher: TOP, ..Node::BLANK };
        (top.offset, top.size) = (top.offset + size, top.size - size);
        self.nodes.insert(node)
    }

    /// Cuts `size` from a hole or the top, after `padding` that stays free. Needs two spares.
    #[inline(always)]
    pub(crate) fn take(&mut self, hole: Id, padding: u64, size: u64) -> Id {
        let id = match hole {
            TOP => self.take_top(padding + size),
            _ => self.take_front(hole, padding + size),
        };
        if padding != 0 {
            let node = &mut self.nodes[id];
            let gap = Node { size: padding, higher: id, ..*node };
            (node.offset, node.size) = (node.offset + padding, size);
            self.add_hole(gap);
        }
        id
    }

    /// Adds a hole whose neighbours are not free. Needs a spare.
    #[inline(always)]
    pub(crate) fn add_hole(&mut self, hole: Node) -> Id {
        let id = self.nodes.insert(hole);
        let bin = self.bins.bin_of(hole.offset, hole.size);
        self.bins.link(&mut self.nodes, id, bin);
        id
    }

    #[inline(always)]
    fn unlink(&mut self, hole: Id) {
        self.bins.unlink(&mut self.nodes, hole);
    }

    /// Forgets a hole whose range has gone elsewhere.
    #[inline(always)]
    pub(crate) fn remove_hole(&mut self, hole: Id) {
        self.unlink(hole);
        self.nodes.recycle(hole);
    }

    /// Frees a block. A neighbouring hole takes over its range, and so often stays in its bin.
    #[inline(always)]
    pub(crate) fn release(&mut self, id: Id) {
        let Node { offset, size, lower, higher, .. } = self.nodes[id];
        let merges_down = self.nodes[lower].is_hole();
        if self.nodes[higher].is_hole() || higher == TOP {
            let (mut start, mut lowest) = (offset, lower);
            if merges_down {
                (start, lowest) = (self.nodes[lower].offset, self.nodes[lower].lower);
                self.remove_hole(lower);
            }
            self.nodes.join(lowest, higher);
            self.move_start(higher, start);
        } else if merges_down {
            let (start, below) = (self.nodes[lower].offset, self.nodes[lower].size);
            self.nodes.join(lower, higher);
            self.bins.reshape(&mut self.nodes, lower, start, below + size);
        } else {
            let bin = self.bins.bin_of(offset, size);
            return self.bins.link(&mut self.nodes, id, bin);
        }
        self.nodes.recycle(id);
    }

    /// Moves the start of a hole or the top, and leaves its end. A hole must not become empty.
    #[inline(always)]
    pub(crate) fn move_start(&mut self, id: Id, start: u64) {
        let node = &mut self.nodes[id];
        let size = node.end() - start;
        if id == TOP {
            (node.offset, node.size) = (start, size);
        } else {
            self.bins.reshape(&mut self.nodes, id, start, size);
        }
    }
}
