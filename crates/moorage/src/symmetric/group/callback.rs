//! A group over a collective that the program already has.

use std::fmt::{self, Debug};
use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};

use super::collective::{Lockstep, check_lengths, check_rank};
use super::{Group, Patience};
use crate::error::{Error, Result};
use crate::sync::lock;

type AllGather = dyn FnMut(&[u8], &mut [u8], Patience<'_>) -> Result<()> + Send;

/// A [`Group`] made of your own all-gather, such as that of Gloo or of a key-value store.
///
/// It cannot pass file descriptors.
///
/// ```
/// use std::time::Duration;
/// use moorage::symmetric::{CallbackGroup, Group};
///
/// // SAFETY: with one rank, copying is an all-gather.
/// let alone = unsafe {
///     CallbackGroup::new(0, 1, |mine, all, _patience| {
///         all.copy_from_slice(mine);
///         Ok(())
///     })
/// }?;
/// alone.barrier(Duration::from_secs(1).into())?;
/// # Ok::<(), moorage::Error>(())
/// ```
pub struct CallbackGroup {
    rank: usize,
    size: usize,
    all_gather: Mutex<Box<AllGather>>,
    lockstep: Lockstep,
}

impl CallbackGroup {
    /// Wraps a function that does the job of [`Group::all_gather`].
    ///
    /// Its second argument is `size` times as long as its first, which is never empty. Keeping to
    /// the timeout, and calling `progress` while it waits, are up to it. Once it has failed or
    /// panicked it is not called again.
    ///
    /// # Safety
    ///
    /// The function keeps the promise of [`Group`].
    pub unsafe fn new(
        rank: usize,
        size: usize,
        all_gather: impl FnMut(&[u8], &mut [u8], Patience<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        check_rank(rank, size)?;
        Ok(Self {
            rank,
            size,
            all_gather: Mutex::new(Box::new(all_gather)),
            lockstep: Lockstep::default(),
        })
    }

    fn call(&self, mine: &[u8], all: &mut [u8], patience: Patience<'_>) -> Result<()> {
        fence(Ordering::SeqCst);
        lock(&self.all_gather)(mine, all, patience)?;
        fence(Ordering::SeqCst);
        if all[self.rank * mine.len()..][..mine.len()] == *mine {
            return Ok(());
        }
        let reason = format!("it did not put the bytes of rank {} in their place", self.rank);
        Err(Error::invalid("all-gather callback", reason))
    }
}

// SAFETY: the promise made to `new`.
unsafe impl Group for CallbackGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8], patience: Patience<'_>) -> Result<()> {
        self.lockstep.run(|| {
            check_lengths(mine, all, self.size)?;
            if mine.is_empty() {
                // Many libraries return from an empty collective without waiting for anyone.
                return self.call(&[0], &mut vec![0; self.size], patience);
            }
            self.call(mine, all, patience)
        })
    }
}

impl Debug for CallbackGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, size, .. } = self;
        f.debug_struct("CallbackGroup")
            .field("rank", rank)
            .field("size", size)
            .finish_non_exhaustive()
    }
}
