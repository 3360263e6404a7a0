//! Ending a registration once, while others may still borrow its object.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::Result;
use crate::sync::lock;

/// Whether a registration has ended. `deregister` and `revoke` both go through it.
#[derive(Debug, Default)]
pub(super) struct Ending {
    has_ended: AtomicBool,
    /// Held during the driver's call, so that a second caller returns only once the key is dead.
    attempt: Mutex<()>,
}

impl Ending {
    /// Calls `end`, unless an earlier call succeeded.
    pub(super) fn once(&self, end: impl FnOnce() -> Result<()>) -> Result<()> {
        let _attempt = lock(&self.attempt);
        if !self.has_ended() {
            end()?;
            self.has_ended.store(true, Ordering::Release);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }
}
