//! Keys that are unpacked on an endpoint, and the cache that saves unpacking them again.
//!
//! Over shared memory, unpacking a key maps the peer's segment, and each page then faults anew.

use std::collections::HashMap;
use std::ptr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::api::*;
use crate::error::{Error, Result};

pub(super) const UNPACK: &str = "ucp_ep_rkey_unpack";
/// A packed key starts with 8 bytes of domain map and 1 of memory type.
const SHORTEST_KEY: usize = 9;
/// The most keys in one endpoint's cache.
const MOST_CACHED: usize = 1024;
/// Nothing tells us when a peer frees a segment, so the caches are swept this often.
const SWEEP_PERIOD: Duration = Duration::from_secs(2);

/// A `ucp_rkey_h`. Windows, requests and the cache share it, all under the worker's lock, and the
/// last of them destroys it. That must happen before its UCP worker is destroyed.
#[derive(Debug)]
pub(super) struct Unpacked {
    api: &'static Api,
    pub(super) handle: *mut RemoteKey,
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        // SAFETY: it is live and locked, and neither a window nor a request refers to it.
        unsafe { (self.api.ucp_rkey_destroy)(self.handle) };
    }
}

/// A key as a peer sent it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packed<'a> {
    pub(super) bytes: &'a [u8],
    /// Without one it is not cached: a new segment can have the very key of one that was freed.
    pub(super) generation: Option<u64>,
}

impl<'a> Packed<'a> {
    pub(super) fn new(bytes: &'a [u8], generation: Option<u64>) -> Result<Self> {
        if bytes.len() < SHORTEST_KEY {
            return Err(Error::invalid("UCX key", format!("{} bytes are too few", bytes.len())));
        }
        Ok(Self { bytes, generation })
    }
}

/// One endpoint's keys by generation. An endpoint leads to one process, so generations do not clash.
#[derive(Debug, Default)]
pub(super) struct KeyCache(HashMap<u64, Cached>);

#[derive(Debug)]
struct Cached {
    packed: Box<[u8]>,
    key: Rc<Unpacked>,
    /// Whether it has been asked for since the last sweep.
    is_recent: bool,
}

impl KeyCache {
    /// # Safety
    ///
    /// The endpoint is this cache's, it is live and locked, and its peer made the key.
    pub(super) unsafe fn unpack(
        &mut self,
        api: &'static Api,
        endpoint: *mut Endpoint,
        Packed { bytes, generation }: Packed<'_>,
    ) -> Result<Rc<Unpacked>> {
        let cached = generation.and_then(|it| self.0.get_mut(&it));
        if let Some(cached) = cached.filter(|it| *it.packed == *bytes) {
            cached.is_recent = true;
            return Ok(Rc::clone(&cached.key));
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the caller's promise.
        let status =
            unsafe { (api.ucp_ep_rkey_unpack)(endpoint, bytes.as_ptr().cast(), &mut handle) };
        api.check(UNPACK, status)?;
        let key = Rc::new(Unpacked { api, handle });
        if let Some(generation) = generation {
            // The second sweep, if it comes to that, leaves nothing.
            while self.0.len() >= MOST_CACHED {
                self.sweep();
            }
            let cached = Cached { packed: bytes.into(), key: Rc::clone(&key), is_recent: true };
            self.0.insert(generation, cached);
        }
        Ok(key)
    }

    /// Forgets the keys that nobody has asked for since the last sweep.
    pub(super) fn sweep(&mut self) {
        self.0.retain(|_, cached| std::mem::take(&mut cached.is_recent));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// When the caches of a worker are next swept, if any of them has a key.
#[derive(Debug, Default)]
pub(super) struct NextSweep(Option<Instant>);

impl NextSweep {
    pub(super) fn schedule(&mut self) {
        self.0.get_or_insert_with(|| Instant::now() + SWEEP_PERIOD);
    }

    /// Whether it is due. If so, it is no longer scheduled.
    #[inline]
    pub(super) fn take_if_due(&mut self) -> bool {
        self.0.take_if(|due| *due <= Instant::now()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::super::Ucx;
    use super::*;
    use crate::region::Access;

    #[test]
    #[ignore = "needs UCX"]
    fn a_key_is_reused_only_for_the_same_generation_and_bytes_and_few_are_kept() {
        let ucx = Ucx::open().unwrap();
        // SAFETY: the address is our own, and no peer gets a key.
        let (source, _rma) = unsafe {
            (ucx.exposed_source(Access::REMOTE_READ), ucx.connect(&ucx.address()).unwrap())
        };
        let segments = [(); 2].map(|()| source.allocate(4096, 8).unwrap());
        {
            let [one, other] = [0, 1].map(|at| segments[at].registration.as_ref().unwrap());
            let (one, other) = (one.registration.key(), other.registration.key());
            let peer = &mut ucx.domain.0.lock().unwrap().peers[0];
            // SAFETY: the keys are this worker's own, and are dropped under its lock.
            let mut unpack =
                |bytes, generation| unsafe { peer.unpack(Packed { bytes, generation }) }.unwrap();
            let first = unpack(one, Some(1));
            assert!(Rc::ptr_eq(&first, &unpack(one, Some(1))));
            for (bytes, generation) in [(one, Some(2)), (one, None), (other, Some(1))] {
                assert!(!Rc::ptr_eq(&first, &unpack(bytes, generation)));
            }
            (0..2 * MOST_CACHED as u64).for_each(|it| drop(unpack(one, Some(it))));
            assert!(peer.keys.0.len() <= MOST_CACHED);
        }
        // SAFETY: they came from this source, and nothing uses them.
        segments.into_iter().for_each(|it| unsafe { source.release(it) }.unwrap());
    }
}
