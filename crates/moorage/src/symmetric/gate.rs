//! The rules that every group's collectives share.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result, byte_count};

/// Lets one collective run at a time, and none after one has failed or panicked.
#[derive(Debug, Default)]
pub(crate) struct Gate {
    shut: AtomicBool,
    failure: OnceLock<Error>,
}

impl Gate {
    #[inline]
    pub(crate) fn pass<T>(&self, collective: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.shut.swap(true, Ordering::Acquire) {
            return Err(self.refusal());
        }
        let value = collective().map_err(|cause| self.keep(cause))?;
        self.shut.store(false, Ordering::Release);
        Ok(value)
    }

    #[cold]
    fn keep(&self, cause: Error) -> Error {
        self.failure.get_or_init(|| cause).clone()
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
