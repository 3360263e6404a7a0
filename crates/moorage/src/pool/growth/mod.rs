//! Getting memory from a driver, and giving it back.
//!
//! A backing plans from what the engine tells it about the heap, and calls the driver. It never locks
//! a heap: the engine moves the memory in and out.

mod accounts;
mod grid;
mod headroom;
mod keys;
mod large_pages;
mod pages;
mod paging;
mod peers;
mod ranges;
mod reservation;
mod segments;
mod store;
mod watermark;

pub(super) use self::accounts::{Accounts, Shortage};
pub(super) use self::grid::Grid;
pub(super) use self::keys::{ExtentRecord, Extents, Given, Registrar};
pub(super) use self::pages::Pages;
pub(super) use self::paging::Paging;
pub(super) use self::ranges::Ranges;
pub(super) use self::segments::{Segments, Sizing};
pub(super) use self::store::{Store, drop_deferred_owners, has_deferred_owners};
pub(super) use self::watermark::Watermark;
use super::heap::Layout;

/// Where a pool's memory comes from.
pub(super) enum Backing {
    Pages(Pages),
    Segments(Segments),
}

impl Backing {
    /// Its pages, unless its memory is the driver's own allocations.
    pub(super) fn paging(&mut self) -> Option<&mut Paging> {
        match self {
            Self::Pages(pages) => Some(&mut pages.paging),
            Self::Segments(segments) => segments.paging.as_mut(),
        }
    }

    pub(super) fn layout(&self) -> Layout {
        match self {
            Self::Pages(_) => Layout::Pages,
            Self::Segments(_) => Layout::Segments,
        }
    }
}
