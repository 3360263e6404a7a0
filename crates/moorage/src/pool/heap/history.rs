//! The latest requests, from which a pool tells a loop from a program that is moving on.
//!
//! Giving back idle memory before a new peak keeps the footprint low. In a loop it only makes the next
//! pass ask for that memory again.
//!
//! A loop stops calling the driver if each pass is placed as the one before was. So the end of a pass
//! puts the pool in a fixed state, with an empty thread cache and its holes in order, and what a
//! repeated request has to add is searched last.

use super::seen::Seen;

/// Smaller requests pass through thread caches, so the heap sees them in no fixed order.
pub(super) const LARGEST_SMALL: usize = 1 << 20;
/// The latest requests whose order is known.
const REMEMBERED: usize = 512;
/// This many sizes in the same order are a repetition, even if the live bytes differ.
const TELLING_SEQUENCE: usize = 32;
/// Such a repetition is looked for among this many requests.
const LONGEST_PERIOD: usize = 256;
/// What caches may add to a pass's small blocks.
const CACHE_ALLOWANCE: usize = 8 << 20;

/// A large request's size, and the bytes that large blocks had before it, in units of 256 bytes.
#[derive(Clone, Copy)]
struct Request {
    size: u32,
    live: u32,
}

impl Request {
    #[inline(always)]
    fn key(self) -> u64 {
        u64::from(self.size) << 32 | u64::from(self.live)
    }
}

#[derive(Default)]
pub(in crate::pool) struct History {
    /// The bytes of the large blocks.
    large: usize,
    large_peak: usize,
    /// The most bytes that small blocks have had in this pass, cached ones included.
    small_peak: usize,
    /// The same, in earlier passes.
    small_peak_of_passes: usize,
    /// `count` when large blocks last ended a pass.
    pass_began_at: usize,
    /// The large requests of that pass, until the next begins.
    ended_pass: usize,
    /// `count` when small blocks last ended a pass.
    small_pass_ended_at: Option<usize>,
    /// The least that a free has left of `large`, since the program last did something new.
    floor: Option<usize>,
    seen: Seen,
    /// The requests that `seen` has. It takes many at once, so that its cache misses overlap.
    filtered: usize,
    /// Whether the latest of those had been seen before.
    latest_repeats: bool,
    /// Request `n` is at `n % REMEMBERED`.
    ring: Vec<Request>,
    count: usize,
}

impl History {
    #[inline(always)]
    fn request(&self, size: usize) -> Request {
        Request { size: (size >> 8) as u32, live: (self.large >> 8) as u32 }
    }

    fn nth(&self, n: usize) -> Request {
        self.ring[n % REMEMBERED]
    }

    /// `issued` is the bytes of all blocks, this one included.
    #[inline(always)]
    pub(super) fn note_placed(&mut self, size: usize, issued: usize) {
        if size <= LARGEST_SMALL {
            self.small_peak = self.small_peak.max(self.small(issued));
            return;
        }
        let request = self.request(size);
        if self.count - self.filtered == REMEMBERED {
            self.update_seen();
        }
        match self.ring.get_mut(self.count % REMEMBERED) {
            Some(oldest) => *oldest = request,
            None => self.ring.push(request),
        }
        self.count += 1;
        self.large += size;
        self.large_peak = self.large_peak.max(self.large);
    }

    #[inline(never)]
    fn update_seen(&mut self) {
        for n in std::mem::replace(&mut self.filtered, self.count)..self.count {
            self.latest_repeats = self.seen.insert(self.nth(n).key());
        }
    }

    #[inline(always)]
    pub(super) fn note_freed(&mut self, size: usize) {
        self.large -= if size > LARGEST_SMALL { size } else { 0 };
    }

    /// Whether the large block that was just freed ends a pass, by leaving the least bytes so far.
    #[inline(always)]
    pub(super) fn large_free_ends_pass(&mut self) -> bool {
        let requests = match self.floor {
            Some(floor) if self.large > floor => return false,
            Some(floor) if self.large == floor => self.count - self.pass_began_at,
            // This may be the end of a first pass, whose start is not known.
            _ => self.count,
        };
        self.ended_pass = self.ended_pass.max(requests);
        (self.floor, self.pass_began_at) = (Some(self.large), self.count);
        self.end_pass();
        true
    }

    /// The large requests of the pass that has ended since the last call, or 0.
    #[inline(always)]
    pub(super) fn begin_pass(&mut self) -> usize {
        std::mem::take(&mut self.ended_pass)
    }

    /// Whether the small blocks that were just evicted end a pass: half of them are gone.
    #[inline(always)]
    pub(super) fn eviction_ends_pass(&mut self, issued: usize) -> bool {
        let ends = self.small_peak > CACHE_ALLOWANCE && self.small(issued) < self.small_peak / 2;
        if ends {
            self.small_pass_ended_at = Some(self.count);
            self.end_pass();
        }
        ends
    }

    fn end_pass(&mut self) {
        let small_peak = std::mem::take(&mut self.small_peak);
        self.small_peak_of_passes = self.small_peak_of_passes.max(small_peak);
    }

    /// Notes that the program is somewhere new, so its passes may end at a higher floor.
    pub(in crate::pool) fn note_novelty(&mut self) {
        self.floor = None;
    }

    /// The bytes of the small blocks, if all have `issued`.
    pub(super) fn small(&self, issued: usize) -> usize {
        issued - self.large
    }

    /// Whether the program has been just here before: with as much live, and asking for this.
    ///
    /// A small request repeats if the latest large one did, or if a pass has ended since that one. It
    /// does not where small blocks are piling up.
    pub(super) fn repeats(&mut self, size: usize, issued: usize) -> bool {
        self.update_seen();
        if size > LARGEST_SMALL {
            return size <= self.large_peak - self.large
                && self.seen.contains(self.request(size).key());
        }
        self.small(issued) + size <= 2 * self.small_peak_of_passes + CACHE_ALLOWANCE
            && (self.latest_repeats || self.small_pass_ended_at == Some(self.count))
    }

    /// Whether the sizes up to this one have come in this order before, as in a loop that keeps
    /// each pass's result during the next.
    pub(in crate::pool) fn repeats_sizes(&self, size: usize) -> bool {
        let (oldest, wanted) = (self.count - self.ring.len(), self.request(size));
        let agrees_before = |n: usize| {
            (1..TELLING_SEQUENCE.min(n - oldest + 1))
                .all(|back| self.nth(n - back).size == self.nth(self.count - back).size)
        };
        let mut least_since = wanted.live;
        let matches = |n: usize| {
            // The layers of a model repeat their sizes too, but their live bytes only rise.
            let came_down = least_since <= self.nth(n).live;
            least_since = least_since.min(self.nth(n).live);
            // A short match counts only at the very start, and then only if something came between.
            let is_telling = match n - oldest >= TELLING_SEQUENCE {
                true => came_down,
                false => oldest == 0 && n + 1 < self.count,
            };
            self.nth(n).size == wanted.size && is_telling && agrees_before(n)
        };
        size > LARGEST_SMALL && (oldest..self.count).rev().take(LONGEST_PERIOD).any(matches)
    }

    /// Starts afresh, but for the blocks that are live.
    pub(in crate::pool) fn forget(&mut self) {
        *self = Self { large: self.large, large_peak: self.large, ..Self::default() };
    }
}
