//! The library's one error type.

mod checks;
mod kind;
mod out_of_memory;

use std::fmt;
use std::time::Duration;

pub(crate) use self::checks::{byte_count, check_alignment, check_bounds, resolve_range, round_up};
pub(crate) use self::kind::CALLED_BACK;
pub use self::kind::ErrorKind;
pub use self::out_of_memory::{Awaited, Limit, OutOfMemory, Quarantine};
use crate::memory::{Address, MemoryType};
use crate::size::ByteSize;

/// The result of a Moorage call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Live buffers and their registrations are as they were before it.
///
/// A function's `# Errors` section leaves out the failures that nearly any call can give:
///
/// - [`Error::Driver`] if a driver or a system call fails, and [`Error::ShutDown`] once the driver
///   has shut down.
/// - [`Error::Forked`] in a forked child, which may only drop what it has inherited.
/// - [`Error::Interrupted`] from a wait that was [told to stop](crate::interruptible).
/// - [`Error::WrongThread`] if it is given another thread's per-thread stream.
/// - The error of a stream that has failed. A stream fails for good when one of its events cannot be
///   recorded, queried or waited for. From then on its first error comes from the calls that use it, and
///   from those that must wait for its unfinished work. The memory under that work is never reused.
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

    /// The call would have to wait for a stream, a transfer or a graph, or for the callback that made
    /// it. [`kind`](Self::kind) tells the last from the others.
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
        self.kind() == ErrorKind::OutOfMemory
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

/// The failure of a call that took `value`, which comes back unharmed.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Rejected<T> {
    /// What the call was given.
    pub value: T,
    /// Why it failed.
    pub cause: Error,
}

impl<T> Rejected<T> {
    /// The value and the cause.
    pub fn into_parts(self) -> (T, Error) {
        (self.value, self.cause)
    }
}

/// Drops the value.
impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.cause
    }
}
