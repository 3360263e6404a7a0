//! A small number for each running thread, by which it finds its cache in any pool.
//!
//! A thread that ends leaves its number, and so its caches, to a later one.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

/// Threads beyond this many at once go without a cache.
pub(crate) const THREADS: usize = 1024;
const UNASKED: usize = usize::MAX;
const NONE: usize = usize::MAX - 1;

static TAKEN: [AtomicU64; THREADS / 64] = [const { AtomicU64::new(0) }; THREADS / 64];

thread_local! {
    /// It has no destructor, so reading it is one load and works while the thread ends.
    static INDEX: Cell<usize> = const { Cell::new(UNASKED) };
    /// The id of the table in which it last looked its number up, or 0, and what it found there.
    static LAST_FOUND: Cell<(u64, NonNull<()>)> = const { Cell::new((0, NonNull::dangling())) };
    static RETURN_AT_EXIT: ReturnAtExit = const { ReturnAtExit };
}

struct ReturnAtExit;

impl Drop for ReturnAtExit {
    fn drop(&mut self) {
        // Later destructors of this thread may drop buffers, and must not use the number any more.
        LAST_FOUND.set((0, NonNull::dangling()));
        give_back(INDEX.replace(NONE));
    }
}

fn give_back(index: usize) {
    if let Some(word) = TAKEN.get(index / 64) {
        word.fetch_and(!(1 << (index % 64)), Ordering::Release);
    }
}

/// If no running thread has `index`, runs `work` while none can get it, and returns true.
pub(crate) fn while_vacant(index: usize, work: impl FnOnce()) -> bool {
    let bit = 1 << (index % 64);
    let is_vacant = TAKEN[index / 64].fetch_or(bit, Ordering::Acquire) & bit == 0;
    if is_vacant {
        work();
        give_back(index);
    }
    is_vacant
}

/// This thread's number, or one of at least [`THREADS`] if it has none.
#[inline(always)]
pub(crate) fn current() -> usize {
    INDEX.get()
}

/// What `look_up` gives for this thread's number, in a table whose entries never change. `table` is not 0,
/// and no other table has it.
///
/// The last answer is remembered, so that it comes from the thread's own memory and `table` only feeds a
/// branch. A drop then knows where it will write before it has followed its buffer's pointers, and the
/// next allocation does not wait for that chain of loads.
#[inline(always)]
pub(crate) fn find_in<T>(
    table: u64,
    look_up: impl FnOnce(usize) -> Option<NonNull<T>>,
) -> Option<NonNull<T>> {
    let (last_table, last_found) = LAST_FOUND.get();
    if last_table == table {
        return Some(last_found.cast());
    }
    look_up(current()).inspect(|found| LAST_FOUND.set((table, found.cast())))
}

/// Where this thread keeps its number. It cannot leave the thread.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(crate) struct OwnIndex(NonNull<Cell<usize>>);

impl OwnIndex {
    #[inline(always)]
    pub(crate) fn get() -> Self {
        Self(INDEX.with(|index| NonNull::from(index)))
    }

    /// As [`current`].
    #[inline(always)]
    pub(crate) fn current(self) -> usize {
        // SAFETY: `INDEX` has no destructor, so it lasts as long as its thread, which is this one.
        unsafe { self.0.as_ref() }.get()
    }
}

/// As [`current`], but gets a number if the thread never asked for one.
#[inline]
pub(crate) fn claim() -> usize {
    if INDEX.get() == UNASKED {
        INDEX.set(RETURN_AT_EXIT.try_with(|_| claim_lowest()).ok().flatten().unwrap_or(NONE));
    }
    INDEX.get()
}

fn claim_lowest() -> Option<usize> {
    TAKEN.iter().enumerate().find_map(|(place, word)| {
        let set_lowest = |bits: u64| bits.checked_add(1).map(|carried| bits | carried);
        let before = word.fetch_update(Ordering::Acquire, Ordering::Relaxed, set_lowest).ok()?;
        Some(place * 64 + before.trailing_ones() as usize)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    struct Witness(Sender<usize>);

    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.send(claim()).unwrap();
        }
    }

    #[test]
    fn an_ending_thread_stops_using_the_number_that_it_gave_back() {
        thread_local!(static WITNESS: Cell<Option<Witness>> = const { Cell::new(None) });
        let (sender, seen) = channel();
        let life = move || {
            // Destructors run in reverse order, so this one comes after the number has gone.
            WITNESS.set(Some(Witness(sender)));
            claim()
        };
        assert!(std::thread::spawn(life).join().unwrap() < THREADS);
        assert!(seen.recv().unwrap() >= THREADS);
    }
}
