//! The library's one error type.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::time::Duration;

use crate::memory::{Address, MemoryType};
use crate::size::ByteSize;

/// The result of a Moorage call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Live buffers and their registrations are as they were before it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A pool found no room, even after reclaiming all that it could.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),

    /// A driver ran out of memory, keys or address space. Giving some back may cure it.
    #[error("{call} could not supply {}: {detail}", ByteSize(*requested))]
    Exhausted {
        /// The driver's function.
        call: &'static str,
        /// The bytes asked for.
        requested: usize,
        /// What ran out.
        detail: String,
    },

    /// Pinning would pass the process's limit on locked memory.
    #[error(
        "cannot pin {} ({requested} bytes): RLIMIT_MEMLOCK is {} ({limit} bytes); \
         raise it with `ulimit -l`",
        ByteSize(*requested),
        ByteSize(*limit)
    )]
    LockedMemoryLimit {
        /// The bytes to pin.
        requested: usize,
        /// The soft limit.
        limit: usize,
    },

    /// A driver or system call failed for a reason other than exhaustion.
    #[error("{call} failed: {detail} (code {code})")]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// Its status, or `errno`.
        code: i64,
        /// What the status means.
        detail: String,
    },

    /// A device, domain or library is absent from this machine.
    #[error("{name} is not available: {reason}")]
    Unavailable {
        /// What was asked for.
        name: String,
        /// What was tried, and what it answered.
        reason: String,
    },

    /// A required domain would not register some memory.
    #[error(transparent)]
    Refused(Box<Refusal>),

    /// The backend is present, but cannot do this.
    #[error("unsupported: {0}")]
    Unsupported(String),

    /// An argument or setting makes no sense.
    #[error("invalid {what}: {reason}")]
    Invalid {
        /// The argument or setting.
        what: &'static str,
        /// What is wrong with it.
        reason: String,
    },

    /// An alignment is not a power of two.
    #[error("alignment {0} is not a power of two")]
    Alignment(usize),

    /// A size does not fit in the address space.
    #[error("{count} items of {item_size} bytes overflow the address space")]
    Overflow {
        /// How many items.
        count: usize,
        /// The bytes in each.
        item_size: usize,
    },

    /// A range runs past the end of what holds it.
    #[error("a length of {len} at offset {offset} is out of bounds: the whole has {bound}")]
    OutOfBounds {
        /// Where the range starts.
        offset: usize,
        /// Its length.
        len: usize,
        /// The length of what holds it.
        bound: usize,
    },

    /// No live object starts at this address.
    #[error("no live object at {0}: it was freed, or never came from here")]
    UnknownAddress(Address),

    /// The CPU was asked to touch memory that it cannot reach.
    #[error("the CPU cannot reach {0} memory; use a stream to copy or fill it")]
    NotCpuAccessible(MemoryType),

    /// A stream was given memory of another device.
    #[error(
        "a stream of {stream} cannot reach {memory} memory; for another GPU of the same driver, \
         call the pool's `grant_access`, or use `copy_from`"
    )]
    WrongDevice {
        /// The stream's device.
        stream: String,
        /// The buffer's memory.
        memory: MemoryType,
    },

    /// A per-thread stream was used on a thread other than its own.
    #[error("this stream belongs to another thread")]
    WrongThread,

    /// The call would have to wait for a stream, a transfer or a graph.
    #[error("still in use by {0}")]
    Busy(&'static str),

    /// A pool cannot [sleep](crate::Pool::suspend) yet.
    #[error("the pool cannot be suspended: {0}")]
    CannotSuspend(Obstacles),

    /// The pool is [asleep](crate::Pool::suspend), so it has addresses and no memory.
    #[error("the pool is suspended; `resume` wakes it")]
    Suspended,

    /// A ticket was dropped uncompleted, so nobody knows when its transfer ends.
    #[error("a ticket was dropped uncompleted; its memory is in quarantine")]
    Abandoned,

    /// A loan was [recalled](crate::Peer::recall).
    #[error("the peer was recalled, so its transfer may have been cut short")]
    Recalled,

    /// A wait ran out of time.
    #[error("{what} timed out after {after:?}")]
    Timeout {
        /// What was awaited.
        what: &'static str,
        /// How long.
        after: Duration,
    },

    /// A wait was [told to stop](crate::interruptible).
    #[error("the wait was interrupted")]
    Interrupted,

    /// Another rank of the job died, or did not arrive in time.
    #[error("rank {rank} {reason}")]
    Peer {
        /// The rank.
        rank: usize,
        /// What became of it.
        reason: String,
    },

    /// The driver has shut down, as it does while a process exits.
    #[error("the driver has shut down")]
    ShutDown,

    /// The object was inherited through `fork`.
    #[error("this object belongs to the parent process and cannot be used after fork")]
    Forked,
}

impl Error {
    /// Whether the same call may succeed once memory or keys have been given back.
    pub fn is_exhaustion(&self) -> bool {
        match self {
            Self::OutOfMemory(_) | Self::Exhausted { .. } | Self::LockedMemoryLimit { .. } => true,
            Self::Refused(refusal) => refusal.cause.is_exhaustion(),
            _ => false,
        }
    }

    pub(crate) fn invalid(what: &'static str, reason: impl fmt::Display) -> Self {
        Self::Invalid { what, reason: reason.to_string() }
    }

    /// A failed system call.
    pub(crate) fn os(call: &'static str, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let code = cause.raw_os_error().unwrap_or(0).into();
        let text = cause.to_string();
        let detail = text.split(" (os error").next().unwrap_or_default().to_owned();
        Self::Driver { call, code, detail }
    }
}

/// Why a domain did not register some memory.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("domain {domain} refused to register: {cause}")]
#[non_exhaustive]
pub struct Refusal {
    /// The domain's name.
    pub domain: String,
    /// Its reason.
    pub cause: Error,
}

/// What keeps a pool from sleeping: how many there are of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Obstacles {
    /// Loans that have not ended, and other tickets that hold a buffer.
    pub loans: usize,
    /// Mappings of those loans in other processes.
    pub mappings: usize,
    /// Tickets that were dropped uncompleted. Their memory stays mapped for good.
    pub abandoned: usize,
    /// Guards of uses and launches that have not ended.
    pub guards: usize,
    /// Registrations that live buffers gave out, and that are not
    /// [revocable](crate::region::Registration::is_revocable).
    pub handles: usize,
}

impl fmt::Display for Obstacles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [
            (self.loans, "loans that have not ended"),
            (self.mappings, "mappings in other processes"),
            (self.abandoned, "tickets that were dropped uncompleted"),
            (self.guards, "guards that have not ended"),
            (self.handles, "registrations that live buffers gave out, and that lack `revoke`"),
        ];
        let present = all.iter().filter(|(count, _)| *count > 0);
        let listed: Vec<_> = present.map(|(count, what)| format!("{what}: {count}")).collect();
        f.write_str(&listed.join("; "))
    }
}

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
    Transfers,
}

/// Why memory that nobody owns cannot be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quarantine {
    /// Its tickets were abandoned, or its streams or its driver failed. Nothing frees it.
    ForGood,
    /// Its tickets were dropped, but a [`Peer`](crate::Peer) owes them and can still end them. It
    /// counts as pending.
    OwedByPeer,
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
            (Some(Quarantine::OwedByPeer), _) => f.write_str(
                "; only memory in quarantine could serve it, behind dropped tickets that a peer \
                 owes, which `Peer::recall` or `Peer::complete` ends",
            ),
            (None, Some(Awaited::Streams)) => {
                f.write_str("; streams were still busy when `patience` ran out")
            }
            (None, Some(Awaited::Transfers)) => {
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

/// The failure of a call that took `value`, which comes back unharmed.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Rejected<T> {
    /// What the call was given.
    pub value: T,
    /// Why it failed.
    pub cause: Error,
}

/// Drops the value.
impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.cause
    }
}

/// Checks that `len` units at `offset` lie within `bound`.
pub(crate) fn check_bounds(offset: usize, len: usize, bound: usize) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= bound => Ok(()),
        _ => Err(Error::OutOfBounds { offset, len, bound }),
    }
}

/// The indices of `range`, if they lie within `len`.
#[inline]
pub(crate) fn resolve_range(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len.max(start),
    };
    let reversed = || Error::invalid("range", format!("{start}..{end} ends before it starts"));
    check_bounds(start, end.checked_sub(start).ok_or_else(reversed)?, len)?;
    Ok(start..end)
}

#[inline]
pub(crate) fn check_alignment(alignment: usize) -> Result<()> {
    if alignment.is_power_of_two() { Ok(()) } else { Err(Error::Alignment(alignment)) }
}

/// The bytes in `count` items, which like any Rust object may not pass `isize::MAX`.
pub(crate) fn byte_count(count: usize, item_size: usize) -> Result<usize> {
    count
        .checked_mul(item_size)
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or(Error::Overflow { count, item_size })
}

/// Rounds `size` up to a multiple of `step`.
#[inline(always)]
pub(crate) fn round_up(size: usize, step: usize) -> Result<usize> {
    match size.checked_next_multiple_of(step) {
        Some(rounded) if isize::try_from(rounded).is_ok() => Ok(rounded),
        _ => Err(Error::Overflow { count: size, item_size: 1 }),
    }
}
