//! A limit that several pools share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::size::ByteSize;

/// A cap on the memory that a set of pools reserve together.
///
/// When one of them meets it, the others give back their idle memory. Clones are the same budget.
#[derive(Clone, Debug)]
pub struct Budget(Arc<Account>);

#[derive(Debug)]
struct Account {
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    /// A budget of which nothing is used.
    pub fn new(limit: ByteSize) -> Self {
        Self(Arc::new(Account { limit: limit.0, used: AtomicUsize::new(0) }))
    }

    /// The cap, in bytes.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// The bytes that its pools have reserved.
    pub fn used(&self) -> usize {
        self.0.used.load(Ordering::Relaxed)
    }

    pub(in crate::pool) fn charge(&self, bytes: usize) -> bool {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= self.0.limit);
        self.0.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
    }

    pub(in crate::pool) fn refund(&self, bytes: usize) {
        self.0.used.fetch_sub(bytes, Ordering::Relaxed);
    }

    pub(in crate::pool) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
