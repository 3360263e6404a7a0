//! The latest requests, from which a pool tells a loop from a program that is moving on.
//!
//! Giving back idle memory before a new peak keeps the footprint low. In a loop it only makes the next
//! pass ask for that memory again. A warm request just appends to a ring here; the ring is searched
//! only when the pool is about to call its driver anyway.

/// Smaller requests pass through thread caches, so the heap sees them in no fixed order.
pub(super) const LARGEST_SMALL: usize = 1 << 20;
/// A loop with more large requests than this in a pass is not recognised.
const REMEMBERED: usize = 1 << 15;
/// This many sizes in the same order are a repetition, even if the live bytes differ.
const TELLING_SEQUENCE: usize = 32;

/// Checksums of a large request's size, and of the bytes that large blocks had before it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Request {
    size: u32,
    live: u32,
}

#[derive(Default)]
pub(in crate::pool) struct History {
    large: usize,
    large_peak: usize,
    small_peak: usize,
    /// Request `n` is at `n % REMEMBERED`.
    ring: Vec<Request>,
    count: usize,
}

impl History {
    #[inline(always)]
    fn request(&self, size: usize) -> Request {
        let checksum = |bytes: usize| (bytes ^ bytes >> 32) as u32;
        Request { size: checksum(size), live: checksum(self.large) }
    }

    /// `issued` is the bytes of all blocks, this one included.
    #[inline(always)]
    pub(super) fn note_placed(&mut self, size: usize, issued: usize) {
        if size <= LARGEST_SMALL {
            self.small_peak = self.small_peak.max(issued - self.large);
            return;
        }
        let request = self.request(size);
        match self.ring.get_mut(self.count % REMEMBERED) {
            Some(oldest) => *oldest = request,
            None => self.ring.push(request),
        }
        self.count += 1;
        self.large += size;
        self.large_peak = self.large_peak.max(self.large);
    }

    #[inline(always)]
    pub(super) fn note_freed(&mut self, size: usize) {
        self.large -= if size > LARGEST_SMALL { size } else { 0 };
    }

    /// Whether the program has been just here before: with as much live, and asking for this.
    pub(super) fn repeats(&self, size: usize, issued: usize) -> bool {
        if size <= LARGEST_SMALL {
            return issued - self.large + size <= self.small_peak;
        }
        self.large + size <= self.large_peak && self.ring.contains(&self.request(size))
    }

    /// Whether the sizes up to this one have come in this order before, as in a loop that keeps
    /// each pass's result during the next.
    pub(in crate::pool) fn repeats_sizes(&self, size: usize) -> bool {
        let (oldest, size_at) =
            (self.count - self.ring.len(), |n: usize| self.ring[n % REMEMBERED].size);
        let agrees_before = |n: usize| {
            (1..TELLING_SEQUENCE.min(n - oldest + 1))
                .all(|back| size_at(n - back) == size_at(self.count - back))
        };
        // A short match counts only at the very start, and then only if something came between.
        let is_telling =
            |n: usize| n - oldest >= TELLING_SEQUENCE || (oldest == 0 && n + 1 < self.count);
        let wanted = self.request(size).size;
        size > LARGEST_SMALL
            && (oldest..self.count)
                .any(|n| size_at(n) == wanted && is_telling(n) && agrees_before(n))
    }

    /// Starts afresh, but for the blocks that are live.
    pub(in crate::pool) fn forget(&mut self) {
        *self = Self { large: self.large, ..Self::default() };
    }
}
