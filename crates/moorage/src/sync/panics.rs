//! Stopping the panics of other people's code, where ours must go on.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) type Payload = Box<dyn Any + Send>;

/// Runs `work`, and gives `None` if it panics. The panic hook has shown that by then.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(discard).ok()
}

/// A payload's destructor may panic in turn, with a payload that does the same.
pub(crate) fn discard(payload: Payload) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
}
