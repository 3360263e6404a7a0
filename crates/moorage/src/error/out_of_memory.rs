//! What a pool says when it has no room.

use std::fmt;

use super::Error;
use crate::size::ByteSize;

/// Where a pool's memory was when a request failed. All figures are bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The request.
    pub requested: usize,
    /// In buffers that have an owner.
    pub live: usize,
    /// Dropped, but awaiting a fence.
    pub pending: usize,
    /// Dropped behind a fence that will never pass.
    pub quarantined: usize,
    /// Held from the source.
    pub reserved: usize,
    /// The largest free run of reserved memory.
    pub largest_gap: usize,
    /// The pool's limit or its budget's, whichever refused.
    pub limit: Option<usize>,
    /// The driver's refusal, if no limit came first.
    pub cause: Option<Error>,
    /// Which limit was met.
    pub met: Limit,
    /// What might have served the request, if its patience had lasted.
    pub awaited: Option<Awaited>,
    /// Set if only memory in quarantine could have served the request.
    pub quarantine: Option<Quarantine>,
    /// The threads whose caches could not be flushed, because the kernel has stopped allowing
    /// `membarrier`. Their blocks count as live until each thread next uses the pool.
    pub unreachable_caches: usize,
}

/// What kept a pool from growing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// The pool's own [`limit`](crate::pool::PoolBuilder::limit).
    Pool,
    /// A block pool's [`quota`](crate::pool::BlockPoolBuilder::quota), of this many blocks.
    Quota(usize),
    /// The [`Budget`](crate::pool::Budget) that it shares.
    Budget,
    /// The driver or a domain, whose error says more.
    Driver,
}

/// What holds back pending memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Awaited {
    /// Work on streams.
    Streams,
    /// The tickets of transfers or graphs.
    Tickets,
}

/// Why memory that nobody owns cannot be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quarantine {
    /// Its tickets were abandoned, or its streams or its driver failed. Nothing frees it.
    ForGood,
    /// Its tickets were dropped, but a [`Peer`](crate::Peer) owes them and can still end them. It
    /// counts as pending.
    LeftToPeer,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "out of memory: requested {}; live {}, pending {}, quarantined {}, reserved {}, \
             largest gap {}",
            ByteSize(self.requested),
            ByteSize(self.live),
            ByteSize(self.pending),
            ByteSize(self.quarantined),
            ByteSize(self.reserved),
            ByteSize(self.largest_gap),
        )?;
        if let Some(limit) = self.limit {
            write!(f, ", limit {}", ByteSize(limit))?;
        }
        match self.met {
            Limit::Pool => f.write_str("; the pool is at its limit, which `limit` raises"),
            Limit::Quota(n) => write!(f, "; the pool is at its quota of {n}, which `quota` raises"),
            Limit::Budget => f.write_str("; its budget is used up, which `Budget::new` sets"),
            Limit::Driver => self.cause.iter().try_for_each(|cause| write!(f, "; {cause}")),
        }?;
        match (self.quarantine, self.awaited) {
            (Some(Quarantine::ForGood), _) => f.write_str(
                "; only memory in quarantine could serve it, which dropped tickets or failed \
                 streams hold for good",
            ),
            (Some(Quarantine::LeftToPeer), _) => f.write_str(
                "; only pending memory could serve it, behind dropped tickets that a peer owes, \
                 which `Peer::recall` or `Peer::complete` ends",
            ),
            (None, Some(Awaited::Streams)) => {
                f.write_str("; streams were still busy when `patience` ran out")
            }
            (None, Some(Awaited::Tickets)) => {
                f.write_str("; transfers or graphs were still out when `ticket_patience` ran out")
            }
            (None, None) => Ok(()),
        }?;
        match self.unreachable_caches {
            0 => Ok(()),
            n => write!(f, "; the kernel refuses membarrier, so {n} thread caches count as live"),
        }
    }
}

impl std::error::Error for OutOfMemory {}
