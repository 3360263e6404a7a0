//! A count of bytes that may not pass a limit.

use std::sync::atomic::{
    AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};

#[derive(Debug)]
pub(crate) struct Ceiling {
    limit: AtomicUsize,
    used: AtomicUsize,
}

impl Ceiling {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit: limit.into(), used: AtomicUsize::new(0) }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit.load(SeqCst)
    }

    /// What is in use stays, even if it is more.
    pub(crate) fn set_limit(&self, limit: usize) {
        self.limit.store(limit, SeqCst);
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Counts `bytes` if they fit. Otherwise the error has the bytes that were in use.
    pub(crate) fn charge(&self, bytes: usize) -> Result<(), usize> {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= self.limit());
        self.used.fetch_update(Relaxed, Relaxed, add).map(drop)
    }

    pub(crate) fn refund(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}
