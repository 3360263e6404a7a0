//! Keeping a Python object alive until a loan has ended.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake};

use moorage::stream::FenceFuture;
use pyo3::prelude::*;

use crate::interpreter::{lock, with_interpreter};

/// Holds an object for one fence. It is its own waker, which the fence has for as long as it is pending.
pub(super) struct Keeper {
    fence: moorage::Fence,
    /// `None` once the fence has settled.
    kept: Mutex<Option<(FenceFuture, Py<PyAny>)>>,
}

impl Keeper {
    /// `fence` is a ticket's, which wakes once, when it settles.
    pub(super) fn keep(fence: &moorage::Fence, object: Py<PyAny>) {
        let keeper = Arc::new(Self { fence: fence.clone(), kept: Mutex::default() });
        let mut waiting = fence.into_future();
        let _ = Pin::new(&mut waiting).poll(&mut Context::from_waker(&Arc::clone(&keeper).into()));
        *lock(&keeper.kept) = Some((waiting, object));
        // It may have settled before there was anything to let go of.
        keeper.wake();
    }
}

impl Wake for Keeper {
    fn wake(self: Arc<Self>) {
        let has_passed = self.fence.poll();
        let kept = lock(&self.kept).take_if(|_| has_passed != Ok(false));
        match has_passed {
            Ok(_) => _ = with_interpreter(|_| drop(kept)),
            Err(_) => std::mem::forget(kept),
        }
    }
}
