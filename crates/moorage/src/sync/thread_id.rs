//! Telling threads apart, up to their very end.
//!
//! `std::thread::current` panics once a thread's local data is destroyed. A C program may still be freeing
//! then, in the destructor of a pthread key.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

/// No other thread of the process ever has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ThreadId(u64);

impl ThreadId {
    pub(crate) fn current() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        // It has no destructor, and is 0 until the thread first asks.
        thread_local!(static OWN: Cell<u64> = const { Cell::new(0) });
        if OWN.get() == 0 {
            OWN.set(NEXT.fetch_add(1, Ordering::Relaxed));
        }
        Self(OWN.get())
    }
}
