//! Choosing a hole. Any change here moves offsets, on which the ranks of a job must agree.

use crate::allocator::RangeAllocator;
use crate::bins::{WITH_BOUNDARY, WITHOUT_BOUNDARY, class_of};
use crate::nodes::{Id, NIL};

/// How many holes of the request's own bin are tried before a larger bin, where any will do.
const OWN_BIN_PROBES: usize = 4;
/// How many holes that may lack the padding are tried before one that is sure to have it.
const ALIGNED_PROBES: usize = 6;

impl RangeAllocator {
    /// A nearly best fit, in constant time. It keeps holes with a boundary for those who need one.
    #[inline(always)]
    pub(crate) fn search(&self, size: u64) -> Option<Id> {
        if self.bins.any_without_boundary()
            && let Some(found) = self.search_shelf(WITHOUT_BOUNDARY, size)
        {
            return Some(found);
        }
        self.search_shelf(WITH_BOUNDARY, size)
    }

    #[inline(always)]
    fn search_shelf(&self, shelf: usize, size: u64) -> Option<Id> {
        let own = shelf + class_of(size);
        let mut hole = self.bins.head(own);
        for _ in 0..OWN_BIN_PROBES {
            if hole == NIL {
                break;
            }
            let node = &self.nodes[hole];
            if node.size >= size {
                return Some(hole);
            }
            hole = node.after;
        }
        self.bins.first_from(own + 1).map(|bin| self.bins.head(bin))
    }

    /// As [`search`](Self::search), at a multiple of `mask + 1`.
    #[inline(always)]
    pub(crate) fn search_aligned(&self, size: u64, mask: u64) -> Option<Id> {
        if mask < self.bins.boundary_mask()
            && let Some(found) = self.search_shelf_aligned(WITHOUT_BOUNDARY, size, mask)
        {
            return Some(found);
        }
        self.search_shelf_aligned(WITH_BOUNDARY, size, mask)
    }

    #[inline(always)]
    fn search_shelf_aligned(&self, shelf: usize, size: u64, mask: u64) -> Option<Id> {
        let mut bin = self.bins.first_from(shelf + class_of(size))?;
        let mut hole = self.bins.head(bin);
        for _ in 0..ALIGNED_PROBES {
            let node = &self.nodes[hole];
            if node.holds(size, mask) {
                return Some(hole);
            }
            hole = node.after;
            if hole == NIL {
                bin = self.bins.first_from(bin + 1)?;
                hole = self.bins.head(bin);
            }
        }
        let bin = self.bins.first_from(shelf + class_of(size.saturating_add(mask)) + 1)?;
        Some(self.bins.head(bin))
    }

    /// Tries the holes that are large enough one by one, up to `probes` of them.
    #[cold]
    pub(crate) fn search_all(&self, size: u64, mask: u64, probes: usize) -> Option<Id> {
        [WITHOUT_BOUNDARY, WITH_BOUNDARY]
            .into_iter()
            .flat_map(|shelf| self.bins.occupied_from(shelf + class_of(size)))
            .flat_map(|bin| self.bins.members(&self.nodes, bin))
            .take(probes)
            .find(|&hole| self.nodes[hole].holds(size, mask))
    }
}
