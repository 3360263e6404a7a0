//! Errors sorted by what a caller can do about them.

use std::io;

use super::Error;

pub(crate) const CALLED_BACK: Error =
    Error::Busy("the call into a backend from which this call came");

/// What sort of failure an [`Error`] is. C's statuses and Python's exceptions follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong.
    Invalid,
    /// Memory, keys or a quota ran out. Giving some back may cure it.
    OutOfMemory,
    /// A library, a device or a domain is missing.
    Unavailable,
    /// This memory or backend cannot do that.
    Unsupported,
    /// Something still uses it. Try again once that has ended.
    Busy,
    /// A backend's callback made a call that must wait for that callback. Trying again there is futile.
    Reentered,
    /// The pool is asleep.
    Suspended,
    /// Time ran out.
    Timeout,
    /// A wait was [told to stop](crate::interruptible).
    Interrupted,
    /// A ticket was dropped uncompleted, and its memory is in quarantine.
    Abandoned,
    /// Another rank differed, failed or died.
    Peer,
    /// A peer was [recalled](crate::Peer::recall), so its transfer may have been cut short.
    Recalled,
    /// A driver or a domain failed.
    Driver,
    /// The object belongs to the parent process.
    Forked,
}

impl Error {
    /// What sort of failure it is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::OutOfMemory(_) | Self::Exhausted { .. } | Self::LockedMemoryLimit { .. } => {
                ErrorKind::OutOfMemory
            }
            Self::Refused(refusal) if refusal.cause.is_exhaustion() => ErrorKind::OutOfMemory,
            Self::Refused(_) | Self::Driver { .. } | Self::ShutDown => ErrorKind::Driver,
            Self::Invalid { .. }
            | Self::Alignment(_)
            | Self::Overflow { .. }
            | Self::OutOfBounds { .. }
            | Self::UnknownAddress(_)
            | Self::WrongDevice { .. }
            | Self::WrongThread => ErrorKind::Invalid,
            Self::Unavailable { .. } => ErrorKind::Unavailable,
            Self::Unsupported(_) | Self::NotCpuAccessible(_) => ErrorKind::Unsupported,
            Self::Busy(_) if *self == CALLED_BACK => ErrorKind::Reentered,
            Self::Busy(_) | Self::CannotSuspend(_) => ErrorKind::Busy,
            Self::Suspended => ErrorKind::Suspended,
            Self::Timeout { .. } => ErrorKind::Timeout,
            Self::Interrupted => ErrorKind::Interrupted,
            Self::Abandoned => ErrorKind::Abandoned,
            Self::Peer { .. } => ErrorKind::Peer,
            Self::Recalled => ErrorKind::Recalled,
            Self::Forked => ErrorKind::Forked,
        }
    }
}

/// It keeps the error, which [`io::Error::downcast`] gives back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Invalid => io::ErrorKind::InvalidInput,
            ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
            ErrorKind::Unavailable => io::ErrorKind::NotFound,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Busy => io::ErrorKind::ResourceBusy,
            ErrorKind::Reentered => io::ErrorKind::Deadlock,
            ErrorKind::Timeout => io::ErrorKind::TimedOut,
            // Not `Interrupted`, on which `read_exact` and its like try again.
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
