//! Having the driver say when an event completes.
//!
//! A driver calls back only from a stream, and holds up that stream's later work meanwhile. So the
//! callback never goes on the event's own stream. It goes on a *side stream*, which first waits for the
//! event. A side stream runs in order, so while it is busy it takes only later events of the same
//! stream. Otherwise a task would be woken only after work that it does not wait for.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::driver::{Driver, Handle};
use crate::error::Result;
use crate::memory::Address;
use crate::sync::{lock, wake};

/// Streams share a few hardware queues, in which a wait holds up the others. So there are few side
/// streams, and an event that finds them all busy gets no callback.
const MOST_SIDE_STREAMS: usize = 4;

/// An event's place among all that a GPU has recorded.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    /// The id of its recorder.
    pub(super) stream: u64,
    /// It rises with each event of that recorder.
    pub(super) serial: u64,
}

#[derive(Debug)]
struct SideStream {
    handle: Handle,
    /// The last event that it was given.
    last: Position,
    /// Each callback that has not run has a clone.
    callbacks: Arc<()>,
    /// Whether the driver refused the callback after its last wait, which may still hold it up.
    ends_in_wait: bool,
}

impl SideStream {
    fn new(driver: &dyn Driver, first: Position) -> Result<Self> {
        let handle = driver.create_background_stream()?;
        Ok(Self { handle, last: first, callbacks: Arc::default(), ends_in_wait: false })
    }

    fn is_idle(&self, driver: &dyn Driver) -> bool {
        // SAFETY: the stream lives as long as this does.
        let has_run_dry = || unsafe { driver.query_stream(self.handle) } == Ok(true);
        Arc::strong_count(&self.callbacks) == 1 && (!self.ends_in_wait || has_run_dry())
    }

    fn leads_to(&self, event: Position) -> bool {
        self.last.stream == event.stream && self.last.serial <= event.serial
    }
}

struct Callback {
    waker: Waker,
    keeps_busy: Arc<()>,
}

/// The side streams of one GPU. They are kept, since a stream is slow to make.
#[derive(Debug, Default)]
pub(super) struct SideStreams(Mutex<Vec<SideStream>>);

impl SideStreams {
    /// Has `waker` woken once the event at `position` completes or fails. `hold_up` makes a stream wait
    /// for that event. Returns `false` if no side stream is free for it.
    pub(super) fn call_back(
        &self,
        driver: &dyn Driver,
        position: Position,
        hold_up: impl FnOnce(Handle) -> Result<()>,
        waker: Waker,
    ) -> Result<bool> {
        unsafe extern "C" fn run(_stream: *mut c_void, _status: u32, callback: *mut c_void) {
            // SAFETY: the driver passes the box below, exactly once.
            let Callback { waker, keeps_busy } = *unsafe { Box::from_raw(callback.cast()) };
            // The task that is woken may want this side stream at once.
            drop(keeps_busy);
            wake(waker);
        }

        let mut streams = lock(&self.0);
        let found = (streams.iter().position(|side| side.leads_to(position)))
            .or_else(|| streams.iter().position(|side| side.is_idle(driver)));
        let index = match found {
            Some(index) => index,
            None if streams.len() == MOST_SIDE_STREAMS => return Ok(false),
            None => {
                streams.push(SideStream::new(driver, position)?);
                streams.len() - 1
            }
        };
        let side = &mut streams[index];
        hold_up(side.handle)?;
        (side.last, side.ends_in_wait) = (position, true);
        let keeps_busy = Arc::clone(&side.callbacks);
        let callback = Box::into_raw(Box::new(Callback { waker, keeps_busy }));
        // SAFETY: the list keeps the stream, and the waker makes no driver call. If the driver refuses
        // the callback, the box is still ours.
        unsafe {
            (driver.add_callback(side.handle, run, Address::of(callback)))
                .inspect_err(|_| drop(Box::from_raw(callback)))
        }?;
        side.ends_in_wait = false;
        Ok(true)
    }

    /// Their callbacks still run. HIP waits for those here, so the lock is not held meanwhile.
    pub(super) fn destroy_all(&self, driver: &dyn Driver) -> Result<()> {
        let streams = std::mem::take(&mut *lock(&self.0));
        // SAFETY: the stream is ours, and no event was recorded on it.
        let destroy = |side: &SideStream| unsafe { driver.destroy_stream(side.handle) };
        streams.iter().try_for_each(destroy)
    }
}
