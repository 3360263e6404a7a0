//! The opt-in thread that serves peers while the program is elsewhere.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::locked::Locked;
use super::worker::State;
use crate::error::{Error, Result};

/// One operation of a peer is often followed by another, so the thread looks this many more times
/// before it sleeps.
const EAGER_LOOKS: u32 = 200;

pub(super) struct ProgressThread {
    /// Only `stop` uses it, and takes it by value, so no panic can leave it half changed.
    thread: AssertUnwindSafe<JoinHandle<()>>,
    must_stop: Arc<AtomicBool>,
}

impl ProgressThread {
    pub(super) fn start(state: Arc<Mutex<State>>, pause: Duration) -> Result<Self> {
        let must_stop = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&must_stop);
        let builder = thread::Builder::new().name("moorage-ucx".into());
        let thread = builder.spawn(move || serve(&state, pause, &flag));
        let thread = thread.map_err(|cause| Error::os("pthread_create", cause))?;
        Ok(Self { thread: AssertUnwindSafe(thread), must_stop })
    }

    /// Returns once the thread has let go of the state. A waker that the thread itself runs may
    /// drop the worker, and then the thread ends by itself.
    pub(super) fn stop(self) {
        self.must_stop.store(true, Relaxed);
        self.thread.thread().unpark();
        if self.thread.thread().id() != thread::current().id() {
            let _ = self.thread.0.join();
        }
    }
}

fn serve(state: &Mutex<State>, pause: Duration, must_stop: &AtomicBool) {
    let mut idle_looks = 0;
    while !must_stop.load(Relaxed) {
        // A thread that holds the lock makes progress itself, and should not be queued behind.
        let found_work = match state.try_lock() {
            Ok(state) => Locked::new(state).progress(),
            Err(TryLockError::Poisoned(state)) => Locked::new(state.into_inner()).progress(),
            Err(TryLockError::WouldBlock) => false,
        };
        idle_looks = if found_work { 0 } else { EAGER_LOOKS.min(idle_looks + 1) };
        if idle_looks < EAGER_LOOKS || pause.is_zero() {
            thread::yield_now();
        } else {
            thread::park_timeout(pause);
        }
    }
}
