//! The opt-in thread that serves peers while the program is elsewhere.

use std::os::fd::OwnedFd;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::locked::Locked;
use super::worker::State;
use crate::error::{Error, Result};
use crate::sync::lock;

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
        let alarm = lock(&state).alarm.as_ref().map(|alarm| Arc::clone(&alarm.set));
        let alarm = alarm.filter(|_| !pause.is_zero());
        let thread = builder.spawn(move || serve(&state, alarm.as_deref(), &flag));
        let thread = thread.map_err(|cause| Error::os("pthread_create", cause))?;
        Ok(Self { thread: AssertUnwindSafe(thread), must_stop })
    }

    pub(super) fn is_current(&self) -> bool {
        self.thread.thread().id() == thread::current().id()
    }

    /// Returns once the thread has let go of the state. A waker that the thread itself runs may
    /// drop the worker, and then the thread ends by itself.
    pub(super) fn stop(self, state: &Mutex<State>) {
        self.must_stop.store(true, SeqCst);
        lock(state).alarm.iter_mut().for_each(|alarm| alarm.ring());
        if !self.is_current() {
            let _ = self.thread.0.join();
        }
    }
}

/// Without an alarm it never sleeps.
fn serve(state: &Mutex<State>, alarm: Option<&OwnedFd>, must_stop: &AtomicBool) {
    let mut idle_looks = 0;
    while !must_stop.load(SeqCst) {
        let found_work = match alarm {
            Some(alarm) if idle_looks == EAGER_LOOKS => serve_or_sleep(state, alarm, must_stop),
            _ => look(state),
        };
        idle_looks = if found_work { 0 } else { EAGER_LOOKS.min(idle_looks + 1) };
    }
}

fn look(state: &Mutex<State>) -> bool {
    // A thread that holds the lock makes progress itself, and should not be queued behind.
    let found_work = match state.try_lock() {
        Ok(state) => Locked::new(state).progress(),
        Err(TryLockError::Poisoned(state)) => Locked::new(state.into_inner()).progress(),
        Err(TryLockError::WouldBlock) => false,
    };
    thread::yield_now();
    found_work
}

fn serve_or_sleep(state: &Mutex<State>, alarm: &OwnedFd, must_stop: &AtomicBool) -> bool {
    let served = Locked::new(lock(state)).serve();
    // Serving silences the alarm, which `stop` may just have rung.
    if served == Ok(false) && !must_stop.load(SeqCst) {
        let _ = poll(&mut [PollFd::new(alarm, PollFlags::IN)], None);
    }
    served == Ok(true)
}
