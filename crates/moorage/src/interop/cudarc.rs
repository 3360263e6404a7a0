//! Moorage's memory on cudarc's streams.

use std::marker::PhantomData;
use std::sync::Arc;

use ::cudarc::driver::sys::CUdeviceptr;
use ::cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use bytemuck::Pod;

use crate::backend::cuda::Cuda;
use crate::backend::gpu::Gpu;
use crate::error::{Error, Result};
use crate::memory::{Kind, Span, Vendor};
use crate::pool::{Buffer, ReadGuard, UseGuard};
use crate::stream::Stream;
use crate::typed::Array;

/// One of cudarc's streams, as Moorage's too.
///
/// Its guards go into cudarc's copies and kernel launches, and fence that work when they are
/// dropped. Launch kernels only on this stream; a copy on another one blocks until it is done.
#[derive(Clone, Debug)]
pub struct CudarcStream {
    theirs: Arc<CudaStream>,
    ours: Stream,
    gpu: Gpu,
}

/// Elements that cudarc may read and write.
#[derive(Debug)]
#[must_use = "only work that is enqueued while the guard lives is fenced"]
pub struct CudarcUse<'a, T>(Elements<'a, T, UseGuard<'a>>);

/// Elements that cudarc may read.
#[derive(Debug)]
#[must_use = "only work that is enqueued while the guard lives is fenced"]
pub struct CudarcRead<'a, T>(Elements<'a, T, ReadGuard<'a>>);

#[derive(Debug)]
struct Elements<'a, T, Guard> {
    address: CUdeviceptr,
    len: usize,
    stream: &'a Arc<CudaStream>,
    element: PhantomData<T>,
    _guard: Guard,
}

impl CudarcStream {
    /// Wraps a stream of a primary context, which is what `CudaContext::new` gives.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let gpu = Cuda::open(stream.context().ordinal() as u32)?;
        // A default stream has the same handle in every context, so only its context can tell.
        if gpu.raw_context() != Some(stream.context().cu_ctx() as usize) {
            return Err(Error::invalid("stream", "it is not of its GPU's primary context"));
        }
        // SAFETY: the result keeps cudarc's stream alive.
        let ours = unsafe { gpu.lent_stream(stream.cu_stream() as usize, stream.clone()) }?;
        Ok(Self { theirs: stream, ours, gpu })
    }

    /// The same stream, for Moorage's calls.
    pub fn stream(&self) -> &Stream {
        &self.ours
    }

    /// Its GPU, for sources.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// As [`Array::use_on`].
    pub fn use_array<'a, T: Pod>(&'a self, array: &'a mut Array<T>) -> Result<CudarcUse<'a, T>> {
        let guard = array.use_on(&self.ours)?;
        self.elements(guard.span(), guard).map(CudarcUse)
    }

    /// As [`Array::read_on`].
    pub fn read_array<'a, T: Pod>(&'a self, array: &'a Array<T>) -> Result<CudarcRead<'a, T>> {
        let guard = array.read_on(&self.ours)?;
        self.elements(guard.span(), guard).map(CudarcRead)
    }

    /// As [`Buffer::use_on`].
    pub fn use_buffer<'a>(&'a self, buffer: &'a mut Buffer) -> Result<CudarcUse<'a, u8>> {
        self.elements(buffer.span(), buffer.use_on(&self.ours)?).map(CudarcUse)
    }

    /// As [`Buffer::read_on`].
    pub fn read_buffer<'a>(&'a self, buffer: &'a Buffer) -> Result<CudarcRead<'a, u8>> {
        self.elements(buffer.span(), buffer.read_on(&self.ours)?).map(CudarcRead)
    }

    fn elements<T, Guard>(&self, span: Span, guard: Guard) -> Result<Elements<'_, T, Guard>> {
        if span.memory.vendor != Vendor::Cuda || span.memory.kind == Kind::Host {
            return Err(Error::Unsupported(format!("{} memory has no CUDA address", span.memory)));
        }
        let (address, len) = (span.address.0 as CUdeviceptr, span.len / size_of::<T>());
        Ok(Elements { address, len, stream: &self.theirs, element: PhantomData, _guard: guard })
    }
}

impl<T, Guard> Elements<'_, T, Guard> {
    /// The guard orders and fences its own stream alone, so the CPU does that for any other.
    fn on<'a>(&self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        if *stream == **self.stream {
            return (self.address, SyncOnDrop::Sync(None));
        }
        stream.context().record_err(self.stream.synchronize());
        (self.address, SyncOnDrop::Sync(Some(stream)))
    }
}

macro_rules! readable {
    ($guard:ident) => {
        impl<T> DeviceSlice<T> for $guard<'_, T> {
            fn len(&self) -> usize {
                self.0.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.0.stream
            }
        }

        impl<T> DevicePtr<T> for $guard<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.0.on(stream)
            }
        }

        // SAFETY: the argument is a device address, which the borrow keeps until the launch.
        unsafe impl<'a, T> PushKernelArg<&'a $guard<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, guard: &'a $guard<'_, T>) -> &mut Self {
                self.arg(&guard.0.address)
            }
        }
    };
}

readable!(CudarcRead);
readable!(CudarcUse);

impl<T> DevicePtrMut<T> for CudarcUse<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.on(stream)
    }
}

// SAFETY: as for a shared borrow.
unsafe impl<'a, T> PushKernelArg<&'a mut CudarcUse<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'a mut CudarcUse<'_, T>) -> &mut Self {
        self.arg(&guard.0.address)
    }
}
