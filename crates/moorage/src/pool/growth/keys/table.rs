//! The extents that a pool has now. Their lock is never held across a call to a domain.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Mutex};

use super::STUCK;
use super::extent::{ExtentRecord, Pin};
use crate::error::Result;
use crate::pool::heap::size_of_run;
use crate::stream::Fence;
use crate::sync::lock;

/// A step is this share of the pool. Where pins last it is smaller, since little can be traded there.
const STEP_DIVISOR: usize = 64;
const STEP_DIVISOR_WHERE_PINS_LAST: usize = 128;
/// Where pins last, a block is served by extents of up to this many times its pages, or of this many
/// pages. That bounds what it keeps from a trim.
const WIDEST_RATIO: usize = 4;
const WIDEST_PAGES: usize = 6;
/// Smaller pages count as this much, or they would make for a key every few blocks.
const LEAST_PAGE: usize = 256 << 10;

#[derive(Debug, Default)]
pub(in crate::pool) struct Extents {
    table: Mutex<Table>,
    /// Whether any buffer has given out its keys for life, and not only for a loan.
    has_lasting_pins: AtomicBool,
}

#[derive(Debug, Default)]
struct Table {
    by_generation: BTreeMap<u64, Arc<ExtentRecord>>,
    /// Those that are not retired, by the logarithm of their length, rounded up, and then by start and generation. Extents of about
    /// one length hardly nest, so a search meets only a few of each.
    by_length: BTreeMap<u32, BTreeMap<(u64, u64), Arc<ExtentRecord>>>,
    /// How many have come or gone.
    changes: u64,
}

fn order_of(len: usize) -> u32 {
    len.next_power_of_two().ilog2()
}

impl Table {
    /// The extents that have all of `run`, roughly from the shortest up.
    fn around(&self, run: &Range<u64>) -> impl Iterator<Item = &Arc<ExtentRecord>> {
        let alike = self.by_length.range(order_of(size_of_run(run))..);
        let near = alike.flat_map(|(order, extents)| {
            extents.range((run.end.saturating_sub(1 << order), 0)..=(run.start, u64::MAX))
        });
        near.map(|(_, extent)| extent).filter(|extent| run.end <= extent.run().end)
    }

    fn remove(&mut self, generation: u64) {
        if let Some(extent) = self.by_generation.remove(&generation) {
            self.hide(&extent);
            self.changes += 1;
        }
    }

    /// Lets searches by address find an extent.
    fn show(&mut self, extent: &Arc<ExtentRecord>) {
        let alike = self.by_length.entry(order_of(extent.span.len)).or_default();
        alike.insert((extent.run().start, extent.generation()), Arc::clone(extent));
    }

    /// Undoes that.
    fn hide(&mut self, extent: &ExtentRecord) {
        let order = order_of(extent.span.len);
        let alike = self.by_length.entry(order).or_default();
        alike.remove(&(extent.run().start, extent.generation()));
        if alike.is_empty() {
            self.by_length.remove(&order);
        }
    }
}

impl Extents {
    pub(in crate::pool) fn insert(&self, extent: ExtentRecord) {
        let (table, extent) = (&mut *lock(&self.table), Arc::new(extent));
        table.show(&extent);
        table.by_generation.insert(extent.generation(), extent);
        table.changes += 1;
    }

    pub(in crate::pool) fn remove(&self, generation: u64) {
        lock(&self.table).remove(generation);
    }

    /// Keeps an extent from getting new blocks and pins.
    pub(super) fn retire(&self, extent: &ExtentRecord) {
        extent.is_retired.store(true, SeqCst);
        lock(&self.table).hide(extent);
    }

    /// Undoes [`retire`](Self::retire), and returns true, unless the extent has ended.
    pub(super) fn reinstate(&self, extent: &Arc<ExtentRecord>) -> bool {
        let mut table = lock(&self.table);
        let is_current = table.by_generation.contains_key(&extent.generation());
        if is_current {
            extent.is_retired.store(false, SeqCst);
            table.show(extent);
        }
        is_current
    }

    /// Removes an extent, unless it is pinned. Returns whether it did.
    pub(super) fn remove_unpinned(&self, extent: &ExtentRecord) -> bool {
        let mut table = lock(&self.table);
        let is_unpinned = !extent.is_pinned();
        if is_unpinned {
            table.remove(extent.generation());
        }
        is_unpinned
    }

    /// Whether an extent that `suits` has all of `run`.
    pub(super) fn any_around(
        &self,
        run: &Range<u64>,
        suits: impl Fn(&ExtentRecord) -> bool,
    ) -> bool {
        lock(&self.table).around(run).any(|extent| suits(extent))
    }

    pub(in crate::pool) fn note_lasting_pin(&self) {
        // Not writing lets all threads share the cache line.
        if !self.has_lasting_pins() {
            self.has_lasting_pins.store(true, Relaxed);
        }
    }

    fn has_lasting_pins(&self) -> bool {
        self.has_lasting_pins.load(Relaxed)
    }

    /// The least by which a pool of `reserved` bytes should grow or trade, since each time costs keys.
    /// A new extent also reaches this far beyond its block.
    pub(in crate::pool) fn step_for(&self, reserved: usize) -> usize {
        reserved / if self.has_lasting_pins() { STEP_DIVISOR_WHERE_PINS_LAST } else { STEP_DIVISOR }
    }

    /// The longest extent that should serve a block of `size`, in a pool with pages of `page`. Short
    /// ones take more registrations, so they are only for a pool whose pins last.
    pub(in crate::pool) fn widest_for(&self, size: usize, page: usize) -> usize {
        let page = page.max(LEAST_PAGE);
        let widest =
            size.next_multiple_of(page).saturating_mul(WIDEST_RATIO).max(WIDEST_PAGES * page);
        if self.has_lasting_pins() { widest } else { usize::MAX }
    }

    /// Whether `block` lies within an extent of at most `widest` bytes, or one for any size.
    pub(in crate::pool) fn covers(&self, block: &Range<u64>, widest: usize) -> bool {
        self.any_around(block, |extent| extent.span.len <= widest || extent.serves_any_size)
    }

    /// Pins one of the shortest extents that have all of `block`, among those with the most domains.
    pub(super) fn pin_around(&self, block: &Range<u64>) -> Option<Pin> {
        let table = lock(&self.table);
        let complete = table.around(block).find(|extent| extent.refusals.is_empty());
        complete.or_else(|| table.around(block).min_by_key(|it| it.refusals.len())).map(Pin::on)
    }

    /// Pins an extent around `block` until `fence` has passed.
    pub(in crate::pool) fn pin_until(
        &self,
        block: &Range<u64>,
        fence: &Fence,
    ) -> Result<Arc<ExtentRecord>> {
        let pin = self.pin_around(block).ok_or(STUCK)?;
        let extent = Arc::clone(&pin.0);
        pin.end_after([fence.clone()].into_iter());
        Ok(extent)
    }

    pub(in crate::pool) fn get(&self, generation: u64) -> Option<Arc<ExtentRecord>> {
        lock(&self.table).by_generation.get(&generation).cloned()
    }

    pub(super) fn starting_in(&self, run: Range<u64>) -> Vec<Arc<ExtentRecord>> {
        let table = lock(&self.table);
        let found = table.by_length.values().flat_map(|it| it.range((run.start, 0)..(run.end, 0)));
        found.map(|(_, extent)| Arc::clone(extent)).collect()
    }

    /// The oldest first.
    pub(in crate::pool) fn all(&self) -> Vec<Arc<ExtentRecord>> {
        lock(&self.table).by_generation.values().cloned().collect()
    }

    /// A number that differs whenever [`all`](Self::all) would.
    pub(in crate::pool) fn changes(&self) -> u64 {
        lock(&self.table).changes
    }
}
