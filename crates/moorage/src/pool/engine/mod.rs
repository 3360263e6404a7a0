//! The state that a pool's handles and buffers share, and the fast paths through it.

pub(super) mod lease;
pub(super) mod lifecycle;
pub(super) mod pressure;
pub(super) mod trace;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use moorage_range::Block;

use crate::error::Result;
use crate::memory::MemoryType;
use crate::pool::cache::Caches;
use crate::pool::cache::class::UNCACHED;
use crate::pool::engine::lease::{Record, Records};
use crate::pool::engine::trace::Recorder;
use crate::pool::growth::accounts::Ledger;
use crate::pool::growth::pages::Pages;
use crate::pool::growth::segments::Segments;
use crate::pool::heap::{Heap, Need};
use crate::process::Origin;
use crate::sync::CallLock;
use crate::sync::spin::{SpinGuard, SpinLock};

/// Where a pool's memory comes from.
pub(in crate::pool) enum Backing {
    Pages(Pages),
    Segments(Segments),
}

/// The registry holds a reference until all others are gone, so no buffer's drop frees this.
#[repr(C)]
pub(in crate::pool) struct Shared {
    pub(in crate::pool) alignment: usize,
    pub(in crate::pool) memory: MemoryType,
    /// False in pass-through mode.
    pub(in crate::pool) reuses: bool,
    pub(in crate::pool) caches: Caches,
    pub(in crate::pool) heap: SpinLock<Heap>,
    /// The growth lock: held across driver calls, so never taken by a drop or a warm request.
    pub(in crate::pool) backing: CallLock<Backing>,
    pub(in crate::pool) ledger: Ledger,
    /// How long to wait for streams before giving up.
    pub(in crate::pool) patience: Duration,
    pub(in crate::pool) recorder: Option<Mutex<Recorder>>,
    pub(in crate::pool) origin: Origin,
    /// Whether its last handle is gone.
    pub(in crate::pool) closed: AtomicBool,
}

impl Shared {
    /// A block from anywhere but a thread cache.
    #[inline(always)]
    pub(in crate::pool) fn take(self: &Arc<Self>, need: &Need) -> Result<Box<Record>> {
        let record = match self.take_free(need)? {
            Some(record) => record,
            None => self.take_slowly(need)?,
        };
        if self.recorder.is_some() {
            // The recorder keeps its failure for `flush_trace`, and the allocation stands.
            let _ = self.flush_trace();
        }
        Ok(record)
    }

    /// A block from the memory that the pool has free.
    #[inline(always)]
    pub(in crate::pool) fn take_free(self: &Arc<Self>, need: &Need) -> Result<Option<Box<Record>>> {
        Ok(self.take_from(&mut *self.heap.lock()?, need))
    }

    #[inline(always)]
    pub(in crate::pool) fn take_from(
        self: &Arc<Self>,
        heap: &mut Heap,
        need: &Need,
    ) -> Option<Box<Record>> {
        if !self.reuses {
            return None;
        }
        let (block, inherited) = heap.place(need)?;
        let mut record = self.issue(heap, block, need);
        if inherited.is_some() {
            record.uses.replace_last(inherited);
        }
        Some(record)
    }

    #[inline(always)]
    pub(in crate::pool) fn issue(
        self: &Arc<Self>,
        heap: &mut Heap,
        block: Block,
        need: &Need,
    ) -> Box<Record> {
        let mut record = heap.spare().unwrap_or_else(|| Record::empty(self));
        heap.issue(&mut record, block, need);
        record
    }

    /// Returns records to the heap. The caller keeps `self` alive by other means than these.
    pub(in crate::pool) fn take_back_all(&self, mut records: Records) -> Result<()> {
        if records.top().is_none() {
            return Ok(());
        }
        let (mut heap, mut surplus) = (self.heap.lock()?, Records::EMPTY);
        while let Some(record) = records.pop() {
            heap.take_back(record).into_iter().for_each(|record| surplus.push(record));
        }
        unlock_and_wake(heap);
        Ok(())
    }
}

#[inline]
pub(in crate::pool) fn unlock_and_wake(mut heap: SpinGuard<Heap>) {
    if !heap.waiters.is_empty() {
        let waiters = std::mem::take(&mut heap.waiters);
        drop(heap);
        waiters.into_iter().for_each(Waker::wake);
    }
}

/// The pool of a record, for use while the record is moved into that pool.
///
/// # Safety
///
/// The reference is not used once the record is dropped, or once the cache or the heap that took
/// it is unlocked: from then on another thread may free the pool.
#[inline(always)]
unsafe fn home_of<'a>(record: &Record) -> &'a Shared {
    // SAFETY: the record's reference keeps the pool alive for as long as the caller promises.
    unsafe { &*Arc::as_ptr(&record.home) }
}

/// Gives a dropped buffer's record back to its pool.
#[inline(always)]
pub(in crate::pool) fn recycle(mut record: Box<Record>) {
    if record.class == UNCACHED || !record.uses.is_simple() {
        return recycle_in_heap(record);
    }
    // SAFETY: putting touches the pool last when it leaves the cache.
    if let Some(record) = unsafe { home_of(&record) }.caches.put_as_latest(record) {
        recycle_in_lists(record);
    }
}

#[inline(never)]
fn recycle_in_lists(record: Box<Record>) {
    // SAFETY: as in `recycle`.
    if let Some(record) = unsafe { home_of(&record) }.caches.put(record) {
        recycle_after_eviction(record);
    }
}

#[inline(never)]
fn recycle_after_eviction(record: Box<Record>) {
    // SAFETY: the record is held until `put`, which touches the pool last when it leaves the cache.
    let home = unsafe { home_of(&record) };
    if record.size > home.caches.capacity() {
        return recycle_in_heap(record);
    }
    // It fails only in a forked child, where the blocks do not matter.
    let _ = home.take_back_all(home.caches.make_room(record.size));
    if let Some(record) = home.caches.put(record) {
        recycle_in_heap(record);
    }
}

#[inline(never)]
fn recycle_in_heap(record: Box<Record>) {
    // SAFETY: unlocking is the last use, and a record that the heap does not keep outlives it.
    let Ok(mut heap) = unsafe { home_of(&record) }.heap.lock() else {
        return std::mem::forget(record);
    };
    let surplus = heap.take_back(record);
    unlock_and_wake(heap);
    drop(surplus);
}
