//! The thread caches of one pool. The pool owns them, so any thread can flush them all.

pub(super) mod class;
pub(super) mod local;

use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::pool::cache::local::Cache;
use crate::pool::engine::lease::{Record, Records};
use crate::stream::Stream;
use crate::sync::biased::{Barrier, Gate};
use crate::sync::lock;
use crate::sync::thread_index::{self, THREADS};

/// Aligned so that two threads' caches never share a line.
#[repr(align(128))]
struct Padded(Gate<Cache>);

/// A `OnceLock<Box<Padded>>` that takes one load to read.
struct Slot(AtomicPtr<Padded>);

impl Slot {
    #[inline(always)]
    fn get(&self) -> Option<&Gate<Cache>> {
        // SAFETY: the pointer is null, or a box that lives as long as the slot.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }.map(|padded| &padded.0)
    }

    /// Only the thread with this slot's index fills it.
    fn fill(&self, barrier: Barrier) {
        if self.get().is_none() {
            let cache = Box::new(Padded(Gate::new(Cache::new(), barrier)));
            self.0.store(Box::into_raw(cache), Ordering::Release);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let cache = *self.0.get_mut();
        if !cache.is_null() {
            // SAFETY: it is the box that `fill` made.
            drop(unsafe { Box::from_raw(cache) });
        }
    }
}

pub(in crate::pool) struct Caches {
    /// The bytes that each may hold now: 0 while suspended.
    capacity: AtomicUsize,
    slots: [Slot; THREADS],
    barrier: Barrier,
    /// Held to visit or to add a cache.
    control: Mutex<Control>,
}

struct Control {
    full_capacity: usize,
    suspensions: usize,
}

impl Caches {
    pub(in crate::pool) fn new(capacity: usize) -> Self {
        Self {
            capacity: capacity.into(),
            slots: [const { Slot(AtomicPtr::new(std::ptr::null_mut())) }; THREADS],
            barrier: Barrier::best(),
            control: Mutex::new(Control { full_capacity: capacity, suspensions: 0 }),
        }
    }

    /// Runs `work` on this thread's cache, or gives `input` back if it has none to use now.
    #[inline(always)]
    fn with_own<I, R>(&self, input: I, work: impl FnOnce(&mut Cache, I) -> R) -> Result<R, I> {
        match self.slots.get(thread_index::current()).and_then(Slot::get) {
            // SAFETY: no other running thread has this index, and the closures in this file
            // neither unwind nor come back here.
            Some(gate) => unsafe { gate.enter(input, work) },
            None => Err(input),
        }
    }

    /// A block from this thread's cache that `stream`, or with `None` anyone, may use at once.
    #[inline(always)]
    pub(in crate::pool) fn take(
        &self,
        len: usize,
        class: usize,
        alignment: usize,
        stream: Option<&Stream>,
    ) -> Option<Box<Record>> {
        self.with_own(
            (),
            #[inline(always)]
            |cache, ()| cache.take(len, class, alignment, stream),
        )
        .ok()?
    }

    /// Keeps `record`, or gives it back. If it is kept, `self` is not touched afterwards.
    #[inline(always)]
    pub(in crate::pool) fn put(&self, record: Box<Record>) -> Option<Box<Record>> {
        // Read inside the gate, so that no record slips in behind the flush of a suspension.
        self.with_own(
            record,
            #[inline(always)]
            |cache, record| cache.put(record, self.capacity()),
        )
        .unwrap_or_else(Some)
    }

    /// The commonest case of [`put`](Self::put), small enough to be part of every drop.
    #[inline(always)]
    pub(in crate::pool) fn put_as_latest(&self, record: Box<Record>) -> Option<Box<Record>> {
        self.with_own(
            record,
            #[inline(always)]
            |cache, record| cache.put_as_latest(record, self.capacity()),
        )
        .unwrap_or_else(Some)
    }

    #[inline(always)]
    pub(in crate::pool) fn capacity(&self) -> usize {
        self.capacity.load(Ordering::Relaxed)
    }

    /// Gives this thread a cache, or evicts from the one it has, so that `size` more bytes fit.
    /// Never waits.
    pub(in crate::pool) fn make_room(&self, size: usize) -> Records {
        let mut evicted = Records::EMPTY;
        let keep = (self.capacity() / 2).min(self.capacity().saturating_sub(size));
        if self.with_own((), |cache, ()| cache.evict(keep, &mut evicted)).is_err()
            && let Some(slot) = self.slots.get(thread_index::claim())
            && let Ok(_no_visit) = self.control.try_lock()
        {
            slot.fill(self.barrier);
        }
        evicted
    }

    /// Empties this thread's cache, which needs no barrier.
    pub(in crate::pool) fn flush_own(&self) -> Records {
        let mut flushed = Records::EMPTY;
        let _ = self.with_own((), |cache, ()| cache.evict(0, &mut flushed));
        flushed
    }

    pub(in crate::pool) fn flush_all(&self) -> Records {
        let mut flushed = Records::EMPTY;
        self.visit(|cache| cache.evict(0, &mut flushed));
        flushed
    }

    /// Makes the caches refuse records until [`resume`](Self::resume). Flush them next.
    pub(in crate::pool) fn suspend(&self) {
        let mut control = lock(&self.control);
        control.suspensions += 1;
        self.capacity.store(0, Ordering::Relaxed);
    }

    pub(in crate::pool) fn resume(&self) {
        let mut control = lock(&self.control);
        control.suspensions -= 1;
        if control.suspensions == 0 {
            self.capacity.store(control.full_capacity, Ordering::Relaxed);
        }
    }

    /// Runs `work` on every thread's cache. Not for a forked child.
    pub(in crate::pool) fn visit(&self, work: impl FnMut(&mut Cache)) {
        let _only_visitor = lock(&self.control);
        let gates: Vec<_> = self.slots.iter().filter_map(Slot::get).collect();
        if !gates.is_empty() {
            // SAFETY: the lock keeps visits apart, and each gate was made with this barrier.
            unsafe { Gate::visit(&gates, self.barrier, work) };
        }
    }
}
