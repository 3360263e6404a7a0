//! A small number for each running thread, by which it finds its cache in any pool.
//!
//! A thread that ends leaves its number, and so its caches, to a later one.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

/// Threads beyond this many at once go without a cache.
pub(crate) const THREADS: usize = 1024;
const UNASKED: usize = usize::MAX;
const NONE: usize = usize::MAX - 1;

static TAKEN: [AtomicU64; THREADS / 64] = [const { AtomicU64::new(0) }; THREADS / 64];

thread_local! {
    /// It has no destructor, so reading it is one load and works while the thread ends.
    static INDEX: Cell<usize> = const { Cell::new(UNASKED) };
    static LEASE: Lease = const { Lease };
}

struct Lease;

impl Drop for Lease {
    fn drop(&mut self) {
        let index = INDEX.replace(NONE);
        if let Some(word) = TAKEN.get(index / 64) {
            word.fetch_and(!(1 << (index % 64)), Ordering::Release);
        }
    }
}

/// This thread's number, or one of at least [`THREADS`] if it has none.
#[inline(always)]
pub(crate) fn current() -> usize {
    INDEX.get()
}

/// As [`current`], but gets a number if the thread never asked for one.
pub(crate) fn claim() -> usize {
    if INDEX.get() == UNASKED {
        INDEX.set(LEASE.try_with(|_| take_lowest()).ok().flatten().unwrap_or(NONE));
    }
    INDEX.get()
}

fn take_lowest() -> Option<usize> {
    TAKEN.iter().enumerate().find_map(|(place, word)| {
        let set_lowest = |bits: u64| bits.checked_add(1).map(|carried| bits | carried);
        let before = word.fetch_update(Ordering::Acquire, Ordering::Relaxed, set_lowest).ok()?;
        Some(place * 64 + before.trailing_ones() as usize)
    })
}
