//! One handle over every backend's device.

use std::sync::Arc;

#[cfg(any(feature = "cuda", feature = "hip"))]
use crate::backend::gpu::Gpu;
use crate::backend::host::{self, Host};
#[cfg(feature = "opencl")]
use crate::backend::opencl::OpenCl;
use crate::backend::sim::Sim;
use crate::error::{Error, Result};
use crate::memory::{Inspector, Kind, Source};
use crate::stream::Stream;

/// A place that has memory and runs streams: a GPU, the host, or the simulator.
///
/// ```
/// use moorage::{Device, Pool};
///
/// let device = Device::best()?;
/// let pool = Pool::builder(device.source(device.native_kind())?).build()?;
/// let stream = device.stream()?;
/// pool.alloc_on(1 << 20, &stream)?.fill(0, &stream)?;
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Device {
    name: String,
    backend: Backend,
}

#[derive(Clone, Debug)]
enum Backend {
    Host,
    Sim(Sim),
    #[cfg(any(feature = "cuda", feature = "hip"))]
    Gpu(Gpu),
    #[cfg(feature = "opencl")]
    OpenCl(OpenCl),
}

impl Device {
    /// The CPU and its memory. Its streams do their work at once.
    pub fn host() -> Self {
        Self { name: "host".into(), backend: Backend::Host }
    }

    #[cfg(any(feature = "cuda", feature = "hip"))]
    pub(super) fn of_gpu(name: String, gpu: Gpu) -> Self {
        Self { name, backend: Backend::Gpu(gpu) }
    }

    #[cfg(feature = "opencl")]
    pub(super) fn of_opencl(name: String, device: OpenCl) -> Self {
        Self { name, backend: Backend::OpenCl(device) }
    }

    /// The name that [`open`](Self::open) takes, such as `cuda:0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What its driver calls it.
    pub fn model(&self) -> &str {
        match &self.backend {
            Backend::Host => "main memory",
            Backend::Sim(_) => "simulated device",
            #[cfg(any(feature = "cuda", feature = "hip"))]
            Backend::Gpu(gpu) => gpu.name(),
            #[cfg(feature = "opencl")]
            Backend::OpenCl(device) => device.name(),
        }
    }

    /// The bytes of its own memory, if it has a fixed amount.
    pub fn total_memory(&self) -> Option<usize> {
        match &self.backend {
            Backend::Host => Some(host::limits().physical_memory),
            _ => self.source(Kind::Device).ok()?.capacity(),
        }
    }

    /// The kind of its own memory: [`Kind::Host`] for the host, and otherwise [`Kind::Device`].
    pub fn native_kind(&self) -> Kind {
        if matches!(self.backend, Backend::Host) { Kind::Host } else { Kind::Device }
    }

    /// Its memory of one kind.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] for a kind that it lacks. Another kind never takes its place.
    pub fn source(&self, kind: Kind) -> Result<Arc<dyn Source>> {
        match &self.backend {
            _ if kind == Kind::Host => Host::source(kind),
            Backend::Host => Host::source(kind),
            Backend::Sim(sim) => sim.source(kind),
            #[cfg(any(feature = "cuda", feature = "hip"))]
            Backend::Gpu(gpu) => gpu.source(kind),
            #[cfg(feature = "opencl")]
            Backend::OpenCl(device) => device.source(kind),
        }
    }

    /// A new stream, which Moorage owns.
    pub fn stream(&self) -> Result<Stream> {
        match &self.backend {
            Backend::Host => Ok(Host::stream()),
            Backend::Sim(sim) => sim.stream(),
            #[cfg(any(feature = "cuda", feature = "hip"))]
            Backend::Gpu(gpu) => gpu.stream(),
            #[cfg(feature = "opencl")]
            Backend::OpenCl(device) => device.stream(),
        }
    }

    /// Wraps your `cudaStream_t`, `hipStream_t` or `cl_command_queue`. Each use on it ends with an event.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] on the host and the simulator, and [`Error::Invalid`] for a stream of
    /// another device.
    ///
    /// # Safety
    ///
    /// As for the `foreign_stream` of its backend: `raw` is a stream of this driver, and outlives the
    /// result and its clones.
    pub unsafe fn foreign_stream(&self, raw: usize) -> Result<Stream> {
        match &self.backend {
            // SAFETY: the caller's promise.
            #[cfg(any(feature = "cuda", feature = "hip"))]
            Backend::Gpu(gpu) => unsafe { gpu.foreign_stream(raw) },
            // SAFETY: the caller's promise.
            #[cfg(feature = "opencl")]
            Backend::OpenCl(device) => unsafe { device.foreign_stream(raw) },
            _ => Err(self.lacks_stream(raw, "wrap")),
        }
    }

    /// As [`foreign_stream`](Self::foreign_stream), but the stream is
    /// [kept](crate::stream::Ownership::Kept): a plain guard on it records no event.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] on the host and OpenCL, and [`Error::Invalid`] for a stream of another
    /// device.
    ///
    /// # Safety
    ///
    /// As for the `kept_stream` of its backend: any thread may record events on `raw` until the last
    /// clone is dropped, whoever got it.
    pub unsafe fn kept_stream(&self, raw: usize) -> Result<Stream> {
        match &self.backend {
            // SAFETY: the caller's promise.
            #[cfg(any(feature = "cuda", feature = "hip"))]
            Backend::Gpu(gpu) => unsafe { gpu.kept_stream(raw) },
            // SAFETY: the caller's promise.
            Backend::Sim(sim) => unsafe { sim.kept_stream(raw) },
            _ => Err(self.lacks_stream(raw, "keep")),
        }
    }

    fn lacks_stream(&self, raw: usize, verb: &str) -> Error {
        Error::Unsupported(format!("{} has no streams to {verb}, such as {raw:#x}", self.name))
    }

    /// What tells its memory by address, if its driver can.
    pub fn inspector(&self) -> Option<Arc<dyn Inspector>> {
        match &self.backend {
            Backend::Sim(sim) => Some(sim.inspector()),
            #[cfg(any(feature = "cuda", feature = "hip"))]
            Backend::Gpu(gpu) => Some(gpu.inspector()),
            _ => None,
        }
    }

    /// The simulator's own controls, if it is one.
    pub fn as_sim(&self) -> Option<&Sim> {
        if let Backend::Sim(sim) = &self.backend { Some(sim) } else { None }
    }

    /// What only CUDA and HIP devices have, if it is one.
    #[cfg(any(feature = "cuda", feature = "hip"))]
    pub fn as_gpu(&self) -> Option<&Gpu> {
        if let Backend::Gpu(gpu) = &self.backend { Some(gpu) } else { None }
    }

    /// What only OpenCL devices have, if it is one.
    #[cfg(feature = "opencl")]
    pub fn as_opencl(&self) -> Option<&OpenCl> {
        if let Backend::OpenCl(device) = &self.backend { Some(device) } else { None }
    }
}

impl From<Sim> for Device {
    fn from(sim: Sim) -> Self {
        Self { name: "sim".into(), backend: Backend::Sim(sim) }
    }
}
