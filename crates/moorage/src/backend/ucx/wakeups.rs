//! Driving a worker from an event loop.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::worker::Worker;
use crate::error::{Error, Result};
use crate::os::refusal;

/// A file descriptor that becomes readable when a [`Ucx`](super::Ucx), or one of its links, needs
/// progress. Wait for that, call [`serve`](Self::serve), and repeat. Never read from it.
///
/// It suits `poll` and edge-triggered `epoll` alike, and so tokio's `AsyncFd`. While it lives,
/// awaited transfers sleep and count on that loop, so drop it when the loop ends.
///
/// ```no_run
/// use moorage::backend::ucx::Ucx;
/// use rustix::event::{PollFd, PollFlags, poll};
///
/// let wakeups = Ucx::builder().wakeups().open()?.wakeups()?;
/// while poll(&mut [PollFd::new(&wakeups, PollFlags::IN)], None).is_ok() {
///     wakeups.serve()?;
/// }
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Debug)]
pub struct Wakeups {
    worker: Arc<Worker>,
    file: OwnedFd,
}

impl Wakeups {
    pub(super) fn new(worker: &Arc<Worker>) -> Result<Self> {
        let state = worker.lock()?;
        let alarm = state.alarm.as_ref().ok_or_else(|| {
            Error::Unsupported("this UCX worker has no wakeups; open it with `wakeups`".into())
        })?;
        let file = rustix::io::fcntl_dupfd_cloexec(&alarm.set, 0);
        let file = file.map_err(|errno| refusal("fcntl", 0, errno))?;
        worker.drivers.fetch_add(1, SeqCst);
        Ok(Self { worker: Arc::clone(worker), file })
    }

    /// Makes a bounded amount of progress, wakes the tasks whose transfers have ended, and sees to
    /// it that the descriptor becomes readable when there is more to do, which may be at once.
    ///
    /// It waits for the worker's lock, and never for a peer.
    pub fn serve(&self) -> Result<()> {
        self.worker.lock()?.serve().map(drop)
    }
}

impl AsFd for Wakeups {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl AsRawFd for Wakeups {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        // The tasks that sleep must now make progress themselves.
        if self.worker.drivers.fetch_sub(1, SeqCst) == 1
            && let Ok(mut state) = self.worker.lock()
        {
            state.rouse_all();
        }
    }
}
