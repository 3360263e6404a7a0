//! Fences for work that Moorage was not told of.

use super::Device;
#[cfg(feature = "cuda")]
use crate::backend::cuda::Cuda;
#[cfg(any(feature = "cuda", feature = "hip"))]
use crate::backend::gpu::Gpu;
#[cfg(feature = "hip")]
use crate::backend::hip::Hip;
use crate::error::Result;
use crate::memory::{MemoryType, Vendor};
use crate::stream::Fence;

/// Fences after all the work so far that may touch `memory`, on any stream, for a free that names none.
///
/// For device memory that is the work of its own GPU and of the current one. For pinned and managed memory
/// it is that of every GPU that the process uses. Each is fenced as by `Gpu::fence`, which may block. The
/// simulator that [`Device::open`] gives runs all its work. Other memory has no such fences.
pub fn fences_of_unseen_work(memory: MemoryType) -> Result<Vec<Fence>> {
    match memory.vendor {
        #[cfg(feature = "cuda")]
        Vendor::Cuda => fences_of_gpus(memory, Cuda::current, Cuda::in_use, Cuda::open),
        #[cfg(feature = "hip")]
        Vendor::Hip => fences_of_gpus(memory, Hip::current, Hip::in_use, Hip::open),
        Vendor::Sim => {
            let device = Device::open("sim")?;
            let sim = device.as_sim().filter(|sim| sim.ordinal() == memory.device);
            sim.map_or(Ok(()), |sim| sim.synchronize()).map(|()| Vec::new())
        }
        _ => Ok(Vec::new()),
    }
}

#[cfg(any(feature = "cuda", feature = "hip"))]
fn fences_of_gpus(
    memory: MemoryType,
    current: fn() -> Result<u32>,
    in_use: fn() -> Result<Vec<u32>>,
    open: fn(u32) -> Result<Gpu>,
) -> Result<Vec<Fence>> {
    let mut ordinals = if memory.is_cpu_accessible() {
        in_use()?
    } else {
        match current()? {
            current if current == memory.device => Vec::new(),
            // A thread that has chosen no GPU has the first, and opening that would take its memory.
            current => Vec::from_iter(in_use()?.into_iter().find(|&it| it == current)),
        }
    };
    if !ordinals.contains(&memory.device) {
        ordinals.push(memory.device);
    }
    ordinals.into_iter().map(|ordinal| open(ordinal)?.fence()).collect()
}
