//! A limit that several pools share.

use std::sync::Arc;

use super::engine::Rivals;
use crate::error::Result;
use crate::size::ByteSize;
use crate::sync::Ceiling;

/// A cap on the memory that a set of pools reserve together.
///
/// When one of them meets it, the others give back their idle memory. While it waits for
/// pending memory, their requests queue behind it. Clones are the same budget.
#[derive(Clone, Debug)]
pub struct Budget {
    pub(super) ceiling: Arc<Ceiling>,
    pub(super) rivals: Arc<Rivals>,
}

impl Budget {
    /// A budget of which nothing is used.
    pub fn new(limit: ByteSize) -> Self {
        Self { ceiling: Arc::new(Ceiling::new(limit.0)), rivals: Arc::default() }
    }

    /// The cap, in bytes.
    pub fn limit(&self) -> usize {
        self.ceiling.limit()
    }

    /// Changes the cap, as [`Pool::set_limit`](super::Pool::set_limit) does a pool's. The idle memory of
    /// its oldest pools goes back first.
    ///
    /// # Errors
    ///
    /// As for [`Pool::trim`](super::Pool::trim), from the first pool that fails. The cap is changed all
    /// the same, and the other pools still give back their memory.
    pub fn set_limit(&self, limit: ByteSize) -> Result<usize> {
        self.ceiling.set_limit(limit.0);
        self.rivals.heed_limits()
    }

    /// The bytes that its pools have reserved.
    pub fn used(&self) -> usize {
        self.ceiling.used()
    }
}
