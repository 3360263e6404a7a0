//! One thread's recently dropped blocks, by size class.
//!
//! Each class is a stack of pointers. Nothing is written into a block's record on the way through, so
//! a thread that frees what another allocates does not take that record's cache line away from it.
//! The block that came last is kept apart, since the next request most often wants it.

use super::class::CLASSES;

/// How far down a class to look for a block whose fence allows reuse.
const SEARCH_DEPTH: usize = 4;
/// A class with this many blocks is taken for a burst or a hand-off, and leaves as a bundle.
const SMALLEST_BUNDLE: usize = 16;
const LARGEST_BUNDLE: usize = 256;
/// The hits since its last flush that show a cache to be in use.
const HITS_IN_USE: u64 = 16;

/// What a cache needs to know of a block.
pub(in crate::pool) trait Cacheable {
    fn class(&self) -> usize;
    fn size(&self) -> usize;
}

/// The two counters that a hit changes are kept apart. Side by side they would get one wide update,
/// which stalls on the narrow store before it.
#[repr(C)]
pub(in crate::pool) struct Cache<T> {
    /// What the stacks leave of `capacity`. It is at least the size of `latest`.
    room: usize,
    latest: Option<T>,
    hits: u64,
    /// It is 0 after a flush, until the owner has checked that it may cache again.
    capacity: usize,
    hits_at_flush: u64,
    hits_when_asked: u64,
    /// The class that is next to lose a block.
    hand: usize,
    /// A bit for each class that may have blocks.
    stocked: [u64; CLASSES / 64],
    classes: [Vec<T>; CLASSES],
}

impl<T: Cacheable> Cache<T> {
    pub(super) fn new() -> Self {
        let (stocked, classes) = ([0; CLASSES / 64], [const { Vec::new() }; CLASSES]);
        Self {
            room: 0,
            latest: None,
            hits: 0,
            capacity: 0,
            hits_at_flush: 0,
            hits_when_asked: 0,
            hand: 0,
            stocked,
            classes,
        }
    }

    /// The block that came last, if it `suits`.
    #[inline(always)]
    pub(in crate::pool) fn pop_latest(&mut self, suits: impl Fn(&T) -> bool) -> Option<T> {
        // `take_if` is not inlined behind as many branches as a binding has before it.
        if !suits(self.latest.as_ref()?) {
            return None;
        }
        self.hits += 1;
        self.latest.take()
    }

    /// The latest block of `class`, if it `suits`.
    #[inline(always)]
    pub(in crate::pool) fn pop(&mut self, class: usize, suits: impl Fn(&T) -> bool) -> Option<T> {
        self.try_stack_latest();
        let blocks = &mut self.classes[class % CLASSES];
        let block = if suits(blocks.last()?) { blocks.pop() } else { None }?;
        (self.room, self.hits) = (self.room + block.size(), self.hits + 1);
        Some(block)
    }

    /// As [`pop`](Self::pop), but it looks at a few earlier blocks too.
    pub(in crate::pool) fn search(
        &mut self,
        class: usize,
        suits: impl Fn(&T) -> bool,
    ) -> Option<T> {
        self.stack_latest();
        let blocks = &mut self.classes[class % CLASSES];
        let depth = blocks.iter().rev().take(SEARCH_DEPTH).position(suits)?;
        let found = blocks.len() - 1 - depth;
        blocks[found..].rotate_left(1);
        self.pop(class, |_| true)
    }

    /// Keeps `block`, or gives it back if that would take more than one store.
    #[inline(always)]
    pub(in crate::pool) fn try_keep_as_latest(&mut self, block: T) -> Option<T> {
        if self.latest.is_some() || block.size() > self.room {
            return Some(block);
        }
        // It was `None`. Forgetting that keeps a destructor out of every drop.
        std::mem::forget(self.latest.replace(block));
        None
    }

    /// Keeps `block`, or gives it back if that would take more than a few stores.
    #[inline(always)]
    pub(in crate::pool) fn try_keep(&mut self, block: T) -> Option<T> {
        self.try_stack_latest();
        self.try_keep_as_latest(block)
    }

    /// Moves the latest block to its stack, unless that would have to grow. A path that calls nothing
    /// saves no registers.
    #[inline(always)]
    fn try_stack_latest(&mut self) {
        let Some(latest) = &self.latest else { return };
        let (class, size) = (latest.class() % CLASSES, latest.size());
        let blocks = &mut self.classes[class];
        if blocks.len() != blocks.capacity()
            && let Some(block) = self.latest.take()
        {
            blocks.push(block);
            self.room -= size;
            self.stocked[class / 64] |= 1 << (class % 64);
        }
    }

    fn stack_latest(&mut self) {
        if let Some(latest) = &self.latest {
            self.classes[latest.class() % CLASSES].reserve(1);
            self.try_stack_latest();
        }
    }

    /// Keeps blocks of one class, for which there is room.
    pub(in crate::pool) fn extend(&mut self, class: usize, blocks: impl IntoIterator<Item = T>) {
        self.stack_latest();
        let counted = blocks.into_iter().inspect(|block| self.room -= block.size());
        self.classes[class % CLASSES].extend(counted);
        self.stocked[class % CLASSES / 64] |= 1 << (class % 64);
    }

    /// Lets a new or flushed cache hold `capacity` bytes.
    pub(in crate::pool) fn open(&mut self, capacity: usize) {
        if self.capacity == 0 {
            (self.room, self.capacity) = (capacity, capacity);
        }
    }

    pub(in crate::pool) fn room(&self) -> usize {
        self.room - self.latest.as_ref().map_or(0, T::size)
    }

    /// The oldest blocks of `class`, if it has many.
    pub(in crate::pool) fn evict_bundle(&mut self, class: usize) -> Option<Vec<T>> {
        self.stack_latest();
        let blocks = &mut self.classes[class % CLASSES];
        let size = blocks.first()?.size();
        let count = blocks.len().min(LARGEST_BUNDLE).min(self.capacity / 2 / size);
        (count >= SMALLEST_BUNDLE).then(|| {
            self.room += count * size;
            blocks.drain(..count).collect()
        })
    }

    /// Yields blocks until there is `room`, or the cache is empty.
    pub(in crate::pool) fn evict(&mut self, room: usize) -> impl Iterator<Item = T> {
        self.stack_latest();
        std::iter::from_fn(move || {
            while self.room < room.min(self.capacity) {
                let word = &mut self.stocked[self.hand / 64];
                let ahead = *word >> (self.hand % 64);
                if ahead == 0 {
                    self.hand = (self.hand / 64 + 1) * 64 % CLASSES;
                    continue;
                }
                self.hand += ahead.trailing_zeros() as usize;
                let blocks = &mut self.classes[self.hand];
                *word &= !(u64::from(blocks.len() <= 1) << (self.hand % 64));
                // One from each class in turn, since an empty class is sure to miss.
                self.hand = (self.hand + 1) % CLASSES;
                if let Some(block) = blocks.pop() {
                    self.room += block.size();
                    return Some(block);
                }
            }
            None
        })
    }

    /// Hands all blocks to `receive`, and takes no more until it is opened again.
    pub(in crate::pool) fn flush(&mut self, receive: impl FnOnce(&mut dyn Iterator<Item = T>)) {
        receive(&mut self.evict(usize::MAX));
        if self.room == self.capacity {
            (self.room, self.capacity, self.hand) = (0, 0, 0);
            self.hits_at_flush = self.hits;
        }
    }

    /// Whether its blocks are being reused, so that a flush would only have to be repeated.
    pub(in crate::pool) fn is_in_use(&self) -> bool {
        self.hits - self.hits_at_flush >= HITS_IN_USE
    }

    /// Whether its thread has been reusing its blocks since the last call.
    pub(in crate::pool) fn is_still_in_use(&mut self) -> bool {
        self.hits - std::mem::replace(&mut self.hits_when_asked, self.hits) >= HITS_IN_USE
    }

    pub(in crate::pool) fn hits(&self) -> u64 {
        self.hits
    }

    pub(in crate::pool) fn blocks(&self) -> impl Iterator<Item = &T> {
        self.classes.iter().flatten().chain(&self.latest)
    }
}
