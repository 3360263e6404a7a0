//! The kept streams of one device, by raw handle.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::queue::Queue;
use super::stream::{Stream, WeakStream};
use crate::error::Result;
use crate::sync::lock;

#[derive(Debug, Default)]
pub(crate) struct KeptStreams(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    streams: BTreeMap<usize, WeakStream>,
    /// The count at which the streams that are gone are next forgotten.
    sweep_at: usize,
}

impl KeptStreams {
    /// The stream that is kept under `raw`, or else a new one on the queue that `borrow` gives.
    pub(crate) fn keep<Q: Queue>(
        &self,
        raw: usize,
        borrow: impl FnOnce() -> Result<Q>,
    ) -> Result<Stream> {
        let Known { streams, sweep_at } = &mut *lock(&self.0);
        if let Some(stream) = streams.get(&raw).and_then(WeakStream::upgrade) {
            return Ok(stream);
        }
        if streams.len() >= *sweep_at {
            streams.retain(|_, stream| stream.is_alive());
            *sweep_at = 2 * streams.len() + 8;
        }
        let stream = Stream::new(borrow()?);
        streams.insert(raw, stream.downgrade());
        Ok(stream)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::backend::host::queue::HostQueue;

    #[test]
    fn streams_that_are_gone_do_not_pile_up() {
        let kept = KeptStreams::default();
        (0..1000).for_each(|raw| drop(kept.keep(raw, || Ok(HostQueue)).unwrap()));
        assert!(lock(&kept.0).streams.len() < 20);
    }
}
