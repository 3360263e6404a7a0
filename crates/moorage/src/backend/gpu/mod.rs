//! What CUDA and HIP share: one [`Gpu`] handle, with its memory, streams and sharing.
//!
//! ```no_run
//! # fn on(gpu: moorage::backend::gpu::Gpu) -> moorage::Result<()> {
//! use moorage::Kind;
//! use moorage::backend::gpu::Variant;
//! use moorage::memory::Chunk;
//!
//! let weights = Chunk::new(gpu.source(Kind::Device)?, 64 << 20, 256)?;
//! let staging = Chunk::new(gpu.variant(Variant::WriteCombined)?, 1 << 20, 4096)?;
//! let stream = gpu.stream()?;
//! # Ok(()) }
//! ```
//!
//! # Threads, exit and `fork`
//!
//! Any thread may use or drop anything here. A call that needs it makes its GPU current, and switches
//! to the relaxed capture mode so that it cannot spoil a graph capture elsewhere. It restores both.
//!
//! Once the driver says that it has shut down, calls give [`Error::ShutDown`] and drops leak. In
//! the child of a `fork`, calls give [`Error::Forked`] and drops leak. Neither reaches the driver.
//!
//! # Streams
//!
//! A stream reaches its own GPU's device memory, and all memory that the CPU can reach. It also
//! copies the device memory of its driver's other GPUs. Work on the driver's own memory is
//! asynchronous. A copy that involves any other memory may block, and a fill of it does.
//!
//! A buffer that is used during a graph capture is held until the graph and all its executables
//! are destroyed. Before ROCm 6.3, HIP cannot be relied on to say when that is, so the buffer is
//! held for ever.
//!
//! # Growth by pages
//!
//! Device memory can grow by pages of 2 MiB where virtual memory management works. CUDA pools do
//! so by default, and HIP pools on request, from ROCm 6.3. Another GPU reaches such pages only if
//! their pool [grants it access](crate::Pool::grant_access), whatever peer access is enabled.
//!
//! # Other processes
//!
//! A [shareable](crate::pool::PoolBuilder::shareable) pool of device memory exports pages by file
//! descriptor, and segments by IPC handle. The driver exports no pinned or managed memory.

mod all_streams;
mod capture;
pub(super) mod context;
mod current;
mod domain;
pub(super) mod driver;
mod event;
mod export;
mod handle;
mod import;
mod inspect;
mod mappings;
mod pages;
mod peers;
mod queue;
mod relay;
mod sharing;
mod side_streams;
mod source;
mod transfer;

use std::fmt;
use std::sync::Arc;

use self::context::Context;
pub use self::current::CurrentGpu;
#[cfg(feature = "ucx")]
pub(crate) use self::current::make_current_for;
use self::driver::Allocator;
use self::queue::GpuQueue;
use self::source::GpuSource;
use crate::error::{Error, Result};
use crate::memory::{Inspector, Kind, Sharing, Source, Vendor};
use crate::region::Domain;
use crate::stream::{Fence, StagingBlocks, Stream, destroy_stray_events};

/// One CUDA or HIP device. It prints as `cuda:0` does.
///
/// The device stays open until the process ends, so handles, streams and memory may be dropped in
/// any order. No method calls the driver unless it says so.
#[derive(Clone, Debug)]
pub struct Gpu(&'static Context);

/// Memory with a property that its [`Kind`] does not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Variant {
    /// Pinned memory that bypasses the CPU's caches: quick to upload from, and slow to read.
    WriteCombined,
    /// Device memory from the driver's stream-ordered pool, which other libraries draw on too.
    /// That pool's release threshold decides when freed memory goes back to the system.
    DriverPool,
    /// Device memory that stays coherent while kernels run. HIP only.
    FineGrained,
    /// Device memory that bypasses the GPU's caches. HIP only, from ROCm 6.
    Uncached,
}

/// How device memory reaches another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Share {
    /// By file descriptor, with the parts at a fixed stride. It needs virtual memory management,
    /// and for HIP, ROCm 6.3.
    File,
    /// By the classic IPC handle. The driver places each part where it likes, and no two ranks
    /// may be in one process.
    Handle,
}

impl Gpu {
    /// The product's name, as in `NVIDIA H100 80GB HBM3`.
    pub fn name(&self) -> &str {
        &self.0.facts.name
    }

    /// Its driver.
    pub fn vendor(&self) -> Vendor {
        self.0.vendor
    }

    /// Its number within that driver.
    pub fn ordinal(&self) -> u32 {
        self.0.ordinal
    }

    /// The bytes of device memory that it has, free or not.
    pub fn total_memory(&self) -> usize {
        self.0.facts.total_memory
    }

    /// The `CUdevice` or `hipDevice_t`.
    pub fn raw_device(&self) -> i32 {
        self.0.facts.raw_device
    }

    /// The primary `CUcontext`, which the runtime API uses too. HIP has none.
    pub fn raw_context(&self) -> Option<usize> {
        self.0.facts.raw_context
    }

    /// Makes it current on this thread until the result is dropped, for launching kernels or for a
    /// library that needs that. Calls the driver.
    ///
    /// Guards nest: drop them in the opposite order, and what was current before is current again.
    pub fn make_current(&self) -> Result<CurrentGpu> {
        CurrentGpu::new(self.0)
    }

    /// A fence after the work that all its streams have so far, whoever made them.
    ///
    /// From CUDA 12.5 that records one event. Elsewhere it synchronises the device, and so blocks.
    ///
    /// Either would spoil a graph capture on the GPU, as `cudaFree` does. So while any
    /// [capture scope](Stream::capture_scope) is open the fence is lazy, and cannot pass.
    pub fn fence(&self) -> Result<Fence> {
        all_streams::fence(self.0.all_streams())
    }

    /// Blocks until its kernels can see what network cards have finished writing to its memory.
    ///
    /// Only a kernel that is running already needs this. It costs nothing on a GPU that orders such
    /// writes by itself. HIP has no such call, and gives [`Error::Unsupported`].
    pub fn flush_remote_writes(&self) -> Result<()> {
        self.0.call(|driver| driver.flush_remote_writes())
    }

    /// Gives back what Moorage keeps for it outside any pool: the pinned blocks of uploads and
    /// downloads, the streams that wake tasks, and on HIP those that carry other streams' events. Calls
    /// the driver, and may block as freeing does.
    pub fn trim(&self) -> Result<()> {
        self.0.check()?;
        destroy_stray_events();
        self.0.call(|driver| {
            self.0.side_streams.destroy_all(driver)?;
            self.0.relays.destroy_idle(driver)
        })?;
        self.0.staging_blocks().map_or(Ok(()), StagingBlocks::trim)
    }

    /// Its device, pinned or managed memory. Pinned and managed memory start as zeros.
    ///
    /// Pinned memory is portable and mapped. Managed memory is offered only where the CPU may
    /// touch it while kernels run.
    pub fn source(&self, kind: Kind) -> Result<Arc<dyn Source>> {
        let allocator = match kind {
            Kind::Device => Allocator::Device,
            Kind::Pinned => Allocator::Pinned,
            Kind::Managed if self.0.facts.concurrent_managed => Allocator::Managed,
            Kind::Managed => {
                return Err(self
                    .0
                    .lacks("managed memory that the CPU may touch while kernels run"));
            }
            Kind::Host => return Err(self.0.lacks("pageable memory; use the host backend")),
        };
        Ok(Arc::new(GpuSource::new(self.0, allocator)))
    }

    /// A special sort of its memory, which grows by segments. May call the driver.
    pub fn variant(&self, variant: Variant) -> Result<Arc<dyn Source>> {
        let facts = &self.0.facts;
        let plain = |allocator| GpuSource::new(self.0, allocator);
        Ok(Arc::new(match variant {
            Variant::WriteCombined => plain(Allocator::WriteCombined),
            Variant::DriverPool if facts.driver_pool => GpuSource::driver_pool(self.0)?,
            Variant::DriverPool => return Err(self.0.lacks("stream-ordered pool")),
            Variant::FineGrained if facts.fine_grained => plain(Allocator::FineGrained),
            Variant::FineGrained => return Err(self.0.lacks("fine-grained memory")),
            Variant::Uncached if facts.uncached => plain(Allocator::Uncached),
            Variant::Uncached => return Err(self.0.lacks("uncached memory")),
        }))
    }

    /// A new stream, which does not synchronise with the legacy default stream. Calls the driver.
    ///
    /// HIP waits for a stream's work when it destroys it, so there the last drop may block.
    pub fn stream(&self) -> Result<Stream> {
        GpuQueue::create(self.0).map(Stream::new)
    }

    /// Wraps a `CUstream`, `cudaStream_t` or `hipStream_t` of this GPU. Calls the driver.
    ///
    /// Handles 0 and 1 are the legacy default stream. Handle 2 is the calling thread's default
    /// stream, and other threads get [`Error::WrongThread`] from it. A stream of another GPU or
    /// context is an error, unless that is a green context of this GPU.
    ///
    /// # Safety
    ///
    /// `raw` is one of those handles, or a stream of this driver that is not destroyed while the
    /// result or a clone of it lives. Its fences may outlive it, but not its green context if it has
    /// one: destroy that only after they are dropped and [`trim`](Self::trim) has been called.
    ///
    /// A CUDA stream may also go first if its wrappers are then only dropped, unless a use that began
    /// outside a graph capture ended inside one.
    pub unsafe fn foreign_stream(&self, raw: usize) -> Result<Stream> {
        // SAFETY: the caller keeps the stream alive.
        unsafe { GpuQueue::borrow(self.0, raw) }.map(Stream::new)
    }

    /// As [`foreign_stream`](Self::foreign_stream), but the stream is
    /// [kept](crate::stream::Ownership::Kept): a plain guard on it records no event.
    ///
    /// While the result or a clone lives, keeping `raw` again gives the same stream and calls no
    /// driver. The per-thread stream cannot be kept. Dropping the last clone records an event; in the
    /// middle of a capture it cannot, and the buffers that await the stream are quarantined.
    ///
    /// # Safety
    ///
    /// - `raw` is the legacy default stream, or a stream of this driver that is not destroyed until
    ///   the last clone is dropped, whoever got it. Any thread may record events on it until then.
    /// - A graph that it captures outside a [`capture_scope`](Stream::capture_scope) is launched only
    ///   in order after the work that the stream had before the capture, as on the stream itself.
    pub unsafe fn kept_stream(&self, raw: usize) -> Result<Stream> {
        // SAFETY: the caller keeps the stream alive.
        unsafe { GpuQueue::keep(self.0, raw) }
    }

    /// What the driver knows of an address, on any of its GPUs and whoever allocated it.
    ///
    /// In a range that is mapped piece by piece, each mapping is an allocation of its own.
    pub fn inspector(&self) -> Arc<dyn Inspector> {
        Arc::new(inspect::GpuInspector::new(self.0))
    }

    /// The domain `cuda` or `hip`, which pins host memory so that copies of it are asynchronous.
    ///
    /// A registration serves all GPUs of the driver. Two may not overlap.
    pub fn domain(&self) -> Arc<dyn Domain> {
        Arc::new(domain::HostDomain::new(self.0))
    }

    /// Device memory that other processes on this machine can map.
    pub fn sharing(&self, how: Share) -> Result<Arc<dyn Sharing>> {
        match (how, self.0.facts.page.filter(|_| self.0.facts.shares_files)) {
            (Share::File, Some(page)) => Ok(Arc::new(sharing::ByFile { context: self.0, page })),
            (Share::File, None) => Err(self.0.lacks("sharing by file descriptor")),
            (Share::Handle, _) => Ok(Arc::new(sharing::ByHandle(self.0))),
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Turns a driver's failure to start into the reason why `vendor` is absent.
pub(super) fn unavailable(vendor: Vendor, reason: impl fmt::Display) -> Error {
    Error::Unavailable { name: vendor.to_string(), reason: reason.to_string() }
}
