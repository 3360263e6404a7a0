//! Telling a forked child from the process that made an object.

use crate::error::{Error, Result};

/// The process in which an object was made. A child must leave the parent's drivers alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        Self(std::process::id())
    }

    /// Costs a system call, so it belongs beside driver calls and not on a fast path.
    pub(crate) fn is_here(self) -> bool {
        self.0 == std::process::id()
    }

    pub(crate) fn check(self) -> Result<()> {
        if self.is_here() { Ok(()) } else { Err(Error::Forked) }
    }
}
