//! A stream that is busy until the test opens it, and that sees which threads wait for it.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope, ScopedJoinHandle, ThreadId};
use std::time::Duration;

use moorage::memory::Span;
use moorage::stream::{Event, Ownership, Queue};
use moorage::{Buffer, Error, Fence, MemoryType, Result, Stream};

use crate::support::*;

#[derive(Clone, Debug, Default)]
pub(crate) struct Latch(Arc<State>);

#[derive(Debug, Default)]
struct State {
    is_open: AtomicBool,
    /// The first thread that waited, and those that have asked since. Once a request waits, the later
    /// ones go straight to the queue, so each of these has its place there.
    queued: Mutex<HashSet<ThreadId>>,
}

impl Latch {
    /// Drops a buffer that stays pending until the latch opens. Each gets a stream of its own.
    pub(crate) fn hold(&self, mut buffer: Buffer) {
        drop(buffer.use_on(&Stream::new(self.clone())).unwrap());
    }

    pub(crate) fn open(&self) {
        self.0.is_open.store(true, SeqCst);
    }

    /// Makes a request on a new thread, and returns once it is queued for what this latch holds.
    pub(crate) fn queue<'scope, T: Send + 'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        request: impl FnOnce() -> T + Send + 'scope,
    ) -> ScopedJoinHandle<'scope, T> {
        let thread = scope.spawn(request);
        let is_queued = || self.0.queued.lock().unwrap().contains(&thread.thread().id());
        eventually(|| is_queued() || thread.is_finished());
        assert!(is_queued(), "the request did not wait");
        thread
    }
}

// SAFETY: it takes no work, so any event is after all of it.
unsafe impl Queue for Latch {
    fn device_name(&self) -> String {
        "latch".into()
    }

    fn ownership(&self) -> Ownership {
        Ownership::Foreign
    }

    fn raw(&self) -> usize {
        0
    }

    fn reaches(&self, _: MemoryType) -> bool {
        true
    }

    unsafe fn fill(&self, _: Span, _: u8) -> Result<()> {
        Err(Error::Unsupported("a latch takes no work".into()))
    }

    unsafe fn copy(&self, _: Span, _: Span) -> Result<()> {
        Err(Error::Unsupported("a latch takes no work".into()))
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(self.clone()))
    }

    fn wait_event(&self, _: &dyn Event) -> Result<bool> {
        Ok(false)
    }

    fn capture(&self) -> Result<Option<Fence>> {
        Ok(None)
    }
}

// SAFETY: as for the queue.
unsafe impl Event for Latch {
    fn query(&self) -> Result<bool> {
        let mut queued = self.0.queued.lock().unwrap();
        if !queued.is_empty() {
            queued.insert(thread::current().id());
        }
        Ok(self.0.is_open.load(SeqCst))
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        self.0.queued.lock().unwrap().insert(thread::current().id());
        let start = std::time::Instant::now();
        while !self.0.is_open.load(SeqCst) && timeout.is_none_or(|it| start.elapsed() < it) {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(self.0.is_open.load(SeqCst))
    }
}
