//! The global allocator, with a count of what each thread asks of it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

thread_local!(static ASKED: Cell<[usize; 2]> = const { Cell::new([0; 2]) });

/// The allocations that this thread has made, and their bytes.
pub(crate) fn asked() -> [usize; 2] {
    ASKED.get()
}

fn count(size: usize) {
    let [calls, bytes] = asked();
    ASKED.set([calls + 1, bytes.wrapping_add(size)]);
}

// SAFETY: it is the system's allocator, and counting neither allocates nor unwinds.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(start, layout) }
    }
}
