//! Making a GPU current on the calling thread.

use std::marker::PhantomData;

use super::Gpu;
use super::context::Context;
use crate::error::Result;
use crate::memory::{MemoryType, Vendor};
use crate::sync::ThreadId;

/// While this lives, a GPU is current on this thread. See [`Gpu::make_current`].
#[derive(Debug)]
#[must_use = "the GPU is current only until this is dropped"]
pub struct CurrentGpu {
    context: &'static Context,
    previous: i32,
    thread: ThreadId,
    stays_on_thread: PhantomData<*const ()>,
}

impl CurrentGpu {
    pub(super) fn new(context: &'static Context) -> Result<Self> {
        let (previous, thread) = (context.enter()?, ThreadId::current());
        Ok(Self { context, previous, thread, stays_on_thread: PhantomData })
    }

    /// Whether the calling thread made it, for a binding whose callers can move it.
    #[doc(hidden)]
    pub fn is_for_this_thread(&self) -> bool {
        self.thread == ThreadId::current()
    }
}

impl Drop for CurrentGpu {
    fn drop(&mut self) {
        self.context.leave(self.previous);
    }
}

/// The GPU whose driver gave out `memory`, unless that is neither CUDA nor HIP.
pub(super) fn gpu_of(memory: MemoryType) -> Result<Option<Gpu>> {
    match memory.vendor {
        #[cfg(feature = "cuda")]
        Vendor::Cuda => crate::backend::cuda::Cuda::open(memory.device).map(Some),
        #[cfg(feature = "hip")]
        Vendor::Hip => crate::backend::hip::Hip::open(memory.device).map(Some),
        _ => Ok(None),
    }
}

/// Makes the GPU of `memory` current, for a library that needs that. Other memory needs nothing.
#[cfg(feature = "ucx")]
pub(crate) fn make_current_for(memory: MemoryType) -> Result<Option<CurrentGpu>> {
    gpu_of(memory)?.map(|gpu| gpu.make_current()).transpose()
}
