//! Futures that a program polls by hand, so that it can cancel them at any point.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::requests::Host;

pub(crate) struct Task<F> {
    future: Pin<Box<F>>,
    bell: Arc<Bell>,
}

#[derive(Default)]
struct Bell {
    has_rung: Mutex<bool>,
    rings: Condvar,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        *self.has_rung.lock().unwrap() = true;
        self.rings.notify_one();
    }
}

impl<F: Future> Task<F> {
    pub(crate) fn new(future: F) -> Self {
        Self { future: Box::pin(future), bell: Arc::default() }
    }

    pub(crate) fn poll(&mut self) -> Option<F::Output> {
        *self.bell.has_rung.lock().unwrap() = false;
        let waker = Waker::from(self.bell.clone());
        match self.future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    /// Whether it was woken since it was last polled, or is within `patience`.
    pub(crate) fn is_woken(&self, patience: Duration) -> bool {
        let Bell { has_rung, rings } = &*self.bell;
        *rings.wait_timeout_while(has_rung.lock().unwrap(), patience, |it| !*it).unwrap().0
    }

    /// Ends a pending task that waits only for streams. It is polled only after it was woken.
    pub(crate) fn finish(&mut self, host: &dyn Host) -> F::Output {
        loop {
            assert!(host.finish_all());
            assert!(self.is_woken(Duration::from_secs(20)), "a task was never woken");
            if let Some(output) = self.poll() {
                return output;
            }
        }
    }
}
