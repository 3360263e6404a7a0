//! Futures that a program polls by hand, so that it can cancel them at any point.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::requests::Host;

const LONGEST_WAKE: Duration = Duration::from_secs(20);

pub(crate) struct Task<F> {
    future: Pin<Box<F>>,
    bell: Arc<Bell>,
    /// How often the bell had rung at the last poll.
    heard: u64,
}

#[derive(Default)]
struct Bell {
    count: Mutex<u64>,
    rings: Condvar,
}

impl Bell {
    fn rings_again(&self, heard: u64, patience: Duration) -> bool {
        let count = self.count.lock().unwrap();
        *self.rings.wait_timeout_while(count, patience, |it| *it == heard).unwrap().0 > heard
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        *self.count.lock().unwrap() += 1;
        self.rings.notify_one();
    }
}

impl<F: Future> Task<F> {
    pub(crate) fn new(future: F) -> Self {
        Self { future: Box::pin(future), bell: Arc::default(), heard: 0 }
    }

    pub(crate) fn poll(&mut self) -> Option<F::Output> {
        self.heard = *self.bell.count.lock().unwrap();
        let waker = Waker::from(self.bell.clone());
        match self.future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    /// Whether it was woken since it was last polled, or is within `patience`.
    pub(crate) fn is_woken(&self, patience: Duration) -> bool {
        self.bell.rings_again(self.heard, patience)
    }

    /// Tells later whether it was woken since its latest poll so far. It waits for that, because the thread
    /// that watches streams may have taken the waker and not yet called it.
    pub(crate) fn witness(&self) -> impl FnOnce() -> bool + use<F> {
        let (bell, heard) = (self.bell.clone(), self.heard);
        move || bell.rings_again(heard, LONGEST_WAKE)
    }

    /// Ends a pending task that waits only for streams. It is polled only after it was woken.
    pub(crate) fn finish(&mut self, host: &dyn Host) -> F::Output {
        loop {
            assert!(host.finish_all());
            assert!(self.is_woken(LONGEST_WAKE), "a task was never woken");
            if let Some(output) = self.poll() {
                return output;
            }
        }
    }
}
