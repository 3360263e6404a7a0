//! The rules that every group's collectives share.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result, byte_count};

/// Lets one collective run at a time, and none after one has failed or panicked.
#[derive(Debug, Default)]
pub(crate) struct Lockstep {
    shut: AtomicBool,
    failure: OnceLock<Error>,
}

impl Lockstep {
    #[inline]
    pub(crate) fn run<T>(&self, collective: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.shut.swap(true, Ordering::Acquire) {
            return Err(self.refusal());
        }
        let value = collective().map_err(|cause| self.poison(cause))?;
        self.shut.store(false, Ordering::Release);
        Ok(value)
    }

    /// The first failure, if there was one.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Notes a failure, and returns the first. Collectives still run, so that one of them can tell
    /// the other ranks, which then need not wait for their timeout.
    #[cold]
    pub(crate) fn poison(&self, cause: Error) -> Error {
        self.failure.get_or_init(|| cause).clone()
    }

    /// As [`poison`](Self::poison), for a cause that every rank knows of. No collective runs again.
    #[cold]
    pub(crate) fn end(&self, cause: Error) -> Error {
        self.shut.store(true, Ordering::Relaxed);
        self.poison(cause)
    }

    #[cold]
    fn refusal(&self) -> Error {
        let unfinished = Error::Busy("a collective of this rank that is running or has panicked");
        self.failure.get().cloned().unwrap_or(unfinished)
    }
}

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(Error::invalid("rank", format!("{rank} is not below the number of ranks, {size}")))
}

/// Checks that `all` has room for exactly one `mine` of each rank.
#[inline]
pub(crate) fn check_lengths(mine: &[u8], all: &[u8], size: usize) -> Result<()> {
    let (each, found) = (mine.len(), all.len());
    if byte_count(size, each)? == found {
        return Ok(());
    }
    Err(Error::invalid("buffer", format!("it has {found} bytes, not {size} times {each}")))
}

/// The call that a rank is in, as one word for its peers to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Intent(pub(crate) u64);

impl Intent {
    pub(crate) const BARRIER: Self = Self::all_gather(0);
    pub(crate) const FILES: Self = Self(u64::MAX);
    pub(crate) const CLOSE: Self = Self(u64::MAX - 1);

    /// No slice is long enough to be taken for one of the other calls.
    pub(crate) const fn all_gather(len: usize) -> Self {
        Self(len as u64)
    }

    /// Takes the intent of each rank in turn, so that all ranks come to the same error.
    #[inline]
    pub(crate) fn check_all(mut intents: impl Iterator<Item = Self>) -> Result<()> {
        let Some(first) = intents.next() else { return Ok(()) };
        let odd = (1..).zip(intents).find(|&(_, theirs)| theirs != first);
        odd.map_or(Ok(()), |(rank, theirs)| Err(theirs.disagreement(rank, first)))
    }

    #[cold]
    fn disagreement(self, rank: usize, first: Self) -> Error {
        let [theirs, first] = [self, first].map(|intent| match intent {
            Self::BARRIER => "at a barrier".into(),
            Self::FILES => "exchanging files".into(),
            Self::CLOSE => "closing the group".into(),
            Self(len) => format!("gathering {len} bytes"),
        });
        Error::Peer { rank, reason: format!("is {theirs}, but rank 0 is {first}") }
    }
}
