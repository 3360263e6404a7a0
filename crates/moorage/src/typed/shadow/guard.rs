//! The work of kernels on all objects at once.

use super::ShadowPool;
use super::slabs::Slabs;
use crate::error::Result;
use crate::pool::UseGuard;
use crate::stream::{Entered, Fence, Stream};

/// All objects of a [`ShadowPool`], for one stream's kernels. Enqueue them, and then drop it.
#[derive(Debug)]
#[must_use = "only work that is enqueued while the guard lives is fenced"]
pub struct ShadowGuard<'a> {
    slabs: Vec<UseGuard<'a>>,
    twins: ReadsTwins<'a>,
}

/// Keeps the twins' pool awake for a stream's copies from them, which only the device halves fence.
#[derive(Debug)]
struct ReadsTwins<'a> {
    /// `None` if that pool cannot sleep.
    awake: Option<Entered>,
    stream: &'a Stream,
}

impl Drop for ReadsTwins<'_> {
    fn drop(&mut self) {
        if let Some(awake) = self.awake.take() {
            awake.leave(self.stream.ending(false).real_work(false));
        }
    }
}

impl ShadowGuard<'_> {
    /// As [`UseGuard::finish`], with one event for all objects.
    pub fn finish(self) -> Result<Fence> {
        let ending = self.twins.stream.ending(true);
        self.slabs.into_iter().for_each(|slab| slab.end_at(&ending));
        ending.fence()
    }
}

impl ShadowPool {
    /// Lets `stream`'s kernels read and write every object, and its copies read their twins. Linear
    /// in the slabs.
    pub fn use_on<'a>(&'a mut self, stream: &'a Stream) -> Result<ShadowGuard<'a>> {
        let twins = ReadsTwins { awake: self.slabs.host.stay_awake()?, stream };
        let slabs = self.slabs.iter_mut().map(|slab| {
            slab.guarded = true;
            slab.device.use_on(stream)
        });
        Ok(ShadowGuard { slabs: slabs.collect::<Result<_>>()?, twins })
    }

    /// As [`Buffer::hold_until`](crate::Buffer::hold_until), for every object's device half.
    pub fn hold_until(&mut self, fence: &Fence) {
        self.slabs.host.stay_awake_until(fence);
        for slab in self.slabs.iter_mut() {
            slab.guarded = true;
            slab.device.hold_until(fence.clone());
        }
    }

    /// As [`Buffer::keep_awake`](crate::Buffer::keep_awake), for the pools of both halves. That
    /// covers the objects that are allocated meanwhile too.
    #[doc(hidden)]
    pub fn keep_awake(&mut self, awake: bool) -> Result<()> {
        let Slabs { device, host, .. } = &self.slabs;
        self.awake = if awake { [device.stay_awake()?, host.stay_awake()?] } else { [None, None] };
        Ok(())
    }

    /// Blocks until the transfers, and the work under guards, have finished.
    pub fn wait(&mut self) -> Result<()> {
        self.slabs.iter_mut().try_for_each(|slab| slab.device.wait())
    }
}
