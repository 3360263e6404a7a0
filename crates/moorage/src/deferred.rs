//! Things that a drop may not release, because that would call a driver.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::process::Origin;
use crate::sync::lock;

/// A queue of things that are ready to be released by a later call.
pub(crate) struct Deferred<T>(Mutex<VecDeque<(Origin, T)>>);

impl<T> Deferred<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(VecDeque::new()))
    }

    /// Queues a thing that was made in `origin`. A forked child leaks its parent's.
    pub(crate) fn push(&self, origin: Origin, thing: T) {
        if origin.is_here() {
            lock(&self.0).push_back((origin, thing));
        } else {
            std::mem::forget(thing);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// The things that are queued now, oldest first. Each leaves the queue only as it is yielded,
    /// so the caller may stop early, or queue it again.
    pub(crate) fn drain(&self) -> impl Iterator<Item = T> {
        let queued = lock(&self.0).len();
        (0..queued).map_while(|_| lock(&self.0).pop_front()).filter_map(|(origin, thing)| {
            let thing = std::mem::ManuallyDrop::new(thing);
            origin.is_here().then(|| std::mem::ManuallyDrop::into_inner(thing))
        })
    }
}
