//! What a pool holds and has done.

/// A pool's figures at one moment. Sizes are in bytes, and count whole blocks.
///
/// `reserved` and `suspended` together are the sum of `live`, `pending`, `quarantined` and the idle
/// bytes. The figures are exact while no other thread uses the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Stats {
    /// In buffers and loans.
    pub live: usize,
    /// Dropped, and not yet known to be finished with by a stream, a graph or a transfer.
    pub pending: usize,
    /// Never to be reused: a stream failed, a ticket was abandoned, or a release was refused.
    pub quarantined: usize,
    /// The idle bytes that are in thread caches.
    pub cached: usize,
    /// Held from the driver.
    pub reserved: usize,
    /// What a pool that is asleep needs to wake, at most.
    pub suspended: usize,
    /// The most that `reserved` has been, since the peaks were [reset](super::Pool::reset_peaks).
    pub peak_reserved: usize,
    /// The largest free run outside the thread caches.
    pub largest_gap: usize,
    /// The buffers handed out, empty ones aside.
    pub allocations: u64,
    /// The allocations that a thread cache served.
    pub cache_hits: u64,
    /// The calls to the source that get or release memory.
    pub driver_calls: u64,
    /// The registrations made, one for each [extent](super::Extent) and domain.
    pub registrations: u64,
    /// The most that `live` has been, since the peaks were reset. It may be too high by what thread
    /// caches can hold.
    pub peak_live: usize,
}
