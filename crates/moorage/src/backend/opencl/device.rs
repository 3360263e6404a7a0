//! The handle that users hold to a device.

use std::sync::Arc;

use super::api::RawQueue;
use super::catalog::{Catalog, DeviceType};
use super::context::Context;
use super::queue::CommandQueue;
use super::source::Svm;
use crate::error::Result;
use crate::memory::{Kind, Source};
use crate::stream::Stream;

/// An OpenCL device with shared virtual memory. Its sources and streams may outlive it.
///
/// A method reaches the driver only where it says so.
#[derive(Clone, Debug)]
pub struct OpenCl(&'static Context);

impl OpenCl {
    /// How many devices have shared virtual memory. The first call loads the drivers.
    ///
    /// Never 0: [`Error::Unavailable`](crate::Error::Unavailable) says instead whether it is the
    /// loader, a platform or such a device that is missing.
    pub fn count() -> Result<u32> {
        Ok(Catalog::get("opencl")?.devices.len() as u32)
    }

    /// Opens a device. The first call for each creates its context, and later ones share it.
    ///
    /// Fails as [`count`](Self::count) does, and likewise for a number that is not below it.
    pub fn open(number: u32) -> Result<Self> {
        Context::of_device(number).map(Self)
    }

    /// The driver's name for it.
    pub fn name(&self) -> &str {
        &self.0.device.name
    }

    /// Whether it is a GPU, the CPU or something else.
    pub fn device_type(&self) -> DeviceType {
        self.0.device.device_type
    }

    /// The bytes of its global memory.
    pub fn total_memory(&self) -> usize {
        self.0.device.total_memory
    }

    /// The most bytes that the driver gives in one allocation, often a quarter of the total.
    ///
    /// A larger request is [`Error::Exhausted`](crate::Error::Exhausted), however much is free.
    pub fn largest_allocation(&self) -> usize {
        self.0.device.largest_allocation
    }

    /// Its `cl_context`, for building kernels. It is valid until the process ends, and is not the
    /// caller's to release.
    pub fn raw_context(&self) -> usize {
        self.0.raw.0
    }

    /// Its `cl_device_id`.
    pub fn raw_device(&self) -> usize {
        self.0.device.id.0
    }

    /// A source of device, managed or pinned memory.
    ///
    /// The last two are [`Error::Unsupported`](crate::Error::Unsupported) on a device without
    /// fine-grained SVM, as host memory is on every device.
    pub fn source(&self, kind: Kind) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(Svm::new(self.0, kind)?))
    }

    /// A new stream, whose [`raw`](Stream::raw) handle is a `cl_command_queue`. Calls the driver.
    pub fn stream(&self) -> Result<Stream> {
        CommandQueue::create(self.0).map(Stream::new)
    }

    /// A stream over the caller's `cl_command_queue`. Calls the driver.
    ///
    /// The queue must be in-order and belong to [`raw_context`](Self::raw_context); any other is
    /// refused. The stream retains it, so the caller may release its own reference at any time.
    ///
    /// # Safety
    ///
    /// `raw` is 0 or a live `cl_command_queue`, which nobody later switches to out-of-order
    /// execution.
    pub unsafe fn foreign_stream(&self, raw: usize) -> Result<Stream> {
        // SAFETY: the caller makes the same promise.
        unsafe { CommandQueue::adopt(self.0, RawQueue(raw)) }.map(Stream::new)
    }
}
