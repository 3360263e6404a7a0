//! What holds a pool's memory.

use std::time::Duration;

/// What holds a pool's memory at one moment. Sizes are in bytes, and count whole blocks.
///
/// Each byte of `reserved` and `suspended` is counted once, as live, cached, free, pending or
/// quarantined. The figures are exact while no other thread uses the pool.
///
/// ```
/// use moorage::{Access, Kind, Pool, backend::host::Host};
///
/// let pool = Pool::builder(Host::source(Kind::Host)?).build()?;
/// let (loan, ticket) = pool.alloc(4096)?.lend(Access::LOCAL)?;
/// assert_eq!(pool.census().loans[0].bytes, 4096);
/// drop((loan, ticket));
/// assert_eq!(pool.census().quarantined_by_tickets, 4096);
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Census {
    /// Held from the driver.
    pub reserved: usize,
    /// What a pool that is asleep needs to wake, at most.
    pub suspended: usize,
    /// In buffers, and in loans that have not been dropped.
    pub live: usize,
    /// Idle in thread caches.
    pub cached: usize,
    /// Idle anywhere else.
    pub free: usize,
    /// Dropped, and waiting for a stream, with the most bytes first. Bytes that wait for several
    /// streams count for one of them.
    pub pending_on_streams: Vec<PendingOnStream>,
    /// Dropped, and waiting for a ticket or a graph.
    pub pending_on_tickets: usize,
    /// Behind abandoned tickets, or other work whose end nobody can tell.
    pub quarantined_by_tickets: usize,
    /// Behind streams that have failed.
    pub quarantined_by_streams: usize,
    /// What the driver would not take back, or a domain would not let go.
    pub quarantined_by_driver: usize,
    /// The loans that have not ended, with the oldest first. Their bytes are among the live ones, or
    /// once they are dropped among the pending ones.
    pub loans: Vec<OpenLoan>,
}

/// The dropped bytes on which one stream is not yet known to have finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct PendingOnStream {
    /// The stream's [`id`](crate::Stream::id).
    pub stream: u64,
    /// Its [driver's handle](crate::Stream::raw), which may be gone by now.
    pub raw: usize,
    /// The bytes.
    pub bytes: usize,
}

/// A loan that has neither ended nor been abandoned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct OpenLoan {
    /// The bytes of this pool that were lent, not rounded to blocks.
    pub bytes: usize,
    /// The time since they were lent.
    pub age: Duration,
    /// Whether its ticket was dropped, so that only the [`Peer`](crate::Peer) that owes it can end it.
    pub is_left_to_peer: bool,
}
