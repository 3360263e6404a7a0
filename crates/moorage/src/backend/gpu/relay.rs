//! Streams that carry the events of a caller's HIP streams.
//!
//! A HIP event is safe to ask about only while its stream exists and is not capturing, and the caller
//! may change either at any moment. So each event is recorded on the caller's stream, awaited by a
//! relay, and recorded again there. It then completes just after the caller's work, and follows the
//! relay. A relay serves one stream at a time, or that stream's fences would wait for another's work.

use std::sync::{Arc, Mutex};

use super::context::Context;
use super::driver::{Driver, Handle};
use super::handle::PER_THREAD_STREAM;
use crate::error::Result;
use crate::sync::{ThreadId, lock};

#[derive(Debug)]
pub(super) struct Relay(Handle);

impl Relay {
    /// Makes `event` follow this relay.
    ///
    /// # Safety
    ///
    /// The event is valid, and was just recorded on the stream that this relay serves.
    pub(super) unsafe fn take_over(&self, driver: &dyn Driver, event: Handle) -> Result<()> {
        // SAFETY: both handles are valid. The wait is for the event as it stands now.
        unsafe {
            driver.wait_event(self.0, event)?;
            driver.record_event(event, self.0)
        }
    }
}

/// A caller's stream: its handle, and its thread if it is a per-thread stream.
type Served = (Handle, Option<ThreadId>);

/// The relays of one GPU. They are kept, since a stream is slow to make and callers wrap theirs often.
#[derive(Debug, Default)]
pub(super) struct Relays(Mutex<Vec<(Served, Arc<Relay>)>>);

/// Whether no queue or event has the relay, and its work is over.
fn is_idle(driver: &dyn Driver, relay: &Arc<Relay>) -> bool {
    // SAFETY: the list keeps the stream.
    Arc::strong_count(relay) == 1 && unsafe { driver.query_stream(relay.0) } == Ok(true)
}

impl Relays {
    /// The relay that serves `stream` already, or else an idle or a new one.
    pub(super) fn serving(&self, context: &Context, stream: Handle) -> Result<Arc<Relay>> {
        let served = (stream, (stream.0 == PER_THREAD_STREAM).then(ThreadId::current));
        context.call(|driver| {
            let mut relays = lock(&self.0);
            let found = (relays.iter().position(|(known, _)| *known == served))
                .or_else(|| relays.iter().position(|(_, relay)| is_idle(driver, relay)));
            let relay = match found {
                Some(index) => relays.swap_remove(index).1,
                None => Arc::new(Relay(driver.create_background_stream()?)),
            };
            relays.push((served, Arc::clone(&relay)));
            Ok(relay)
        })
    }

    pub(super) fn destroy_idle(&self, driver: &dyn Driver) -> Result<()> {
        let mut relays = lock(&self.0);
        let mut idle = relays.extract_if(.., |(_, relay)| is_idle(driver, relay));
        // SAFETY: the stream is ours, and no event follows it.
        idle.try_for_each(|(_, relay)| unsafe { driver.destroy_stream(relay.0) })
    }
}
