//! A limit that several pools share.

use std::sync::Arc;

use crate::size::ByteSize;
use crate::sync::Ceiling;

/// A cap on the memory that a set of pools reserve together.
///
/// When one of them meets it, the others give back their idle memory. Clones are the same budget.
#[derive(Clone, Debug)]
pub struct Budget(Arc<Ceiling>);

impl Budget {
    /// A budget of which nothing is used.
    pub fn new(limit: ByteSize) -> Self {
        Self(Arc::new(Ceiling::new(limit.0)))
    }

    /// The cap, in bytes.
    pub fn limit(&self) -> usize {
        self.0.limit()
    }

    /// The bytes that its pools have reserved.
    pub fn used(&self) -> usize {
        self.0.used()
    }

    pub(in crate::pool) fn charge(&self, bytes: usize) -> bool {
        self.0.charge(bytes).is_ok()
    }

    pub(in crate::pool) fn refund(&self, bytes: usize) {
        self.0.refund(bytes);
    }

    pub(in crate::pool) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
