//! Each of the [`StreamCalls`], in HIP's terms.

use std::ptr::null_mut;

use super::api::call;
use super::device::Device;
use super::memory::handle;
use super::sys;
use crate::backend::gpu::driver::{
    Callback, Capturing, Handle, PeerEnd, StatusCallback, StreamCalls, StreamContext, output,
    status,
};
use crate::error::{Error, Result};
use crate::memory::{Address, Span};

impl Device {
    /// The answer to a question about work that may still be running.
    fn is_ready(&self, call: &'static str, status: u32) -> Result<bool> {
        if status == status::NOT_READY {
            self.api.clear(status);
            return Ok(false);
        }
        self.api.check(call, status).map(|()| true)
    }
}

impl StreamCalls for Device {
    fn enter(&self) -> Result<i32> {
        // SAFETY: the pointer is to a local, and the ordinal is in range.
        unsafe {
            let previous = output(0, |out| call!(self.api, hipGetDevice(out)))?;
            if previous != self.ordinal {
                call!(self.api, hipSetDevice(self.ordinal))?;
            }
            Ok(previous)
        }
    }

    fn leave(&self, previous: i32) -> Result<()> {
        if previous == self.ordinal {
            return Ok(());
        }
        // SAFETY: the runtime checks the number.
        unsafe { call!(self.api, hipSetDevice(previous)) }
    }

    fn exchange_capture_mode(&self, mode: u32) -> Result<u32> {
        // SAFETY: the pointer is to a local.
        output(mode, |out| unsafe { call!(self.api, hipThreadExchangeStreamCaptureMode(out)) })
    }

    fn create_stream(&self) -> Result<Handle> {
        // SAFETY: the pointer is to a local.
        handle(|out| unsafe { call!(self.api, hipStreamCreateWithFlags(out, sys::NON_BLOCKING)) })
    }

    fn create_background_stream(&self) -> Result<Handle> {
        // SAFETY: the pointer is to a local. The runtime takes the nearest priority that it has.
        handle(|out| unsafe {
            call!(self.api, hipStreamCreateWithPriority(out, sys::NON_BLOCKING, i32::MAX))
        })
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.api, hipStreamDestroy(stream.as_ptr())) }
    }

    unsafe fn stream_context(&self, stream: Handle) -> Result<StreamContext> {
        let ask = self.api.functions.hipGetStreamDeviceId;
        // SAFETY: the caller vouches for the stream.
        let is_ours =
            ask.is_none_or(|device_of| unsafe { device_of(stream.as_ptr()) } == self.ordinal);
        Ok(if is_ours { StreamContext::Primary } else { StreamContext::Other })
    }

    unsafe fn query_stream(&self, stream: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        let status = unsafe { call!(@status self.api, hipStreamQuery(stream.as_ptr())) }?;
        self.is_ready("hipStreamQuery", status)
    }

    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.api, hipStreamSynchronize(stream.as_ptr())) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes nothing.
        unsafe { call!(self.api, hipDeviceSynchronize()) }
    }

    unsafe fn fill(&self, stream: Handle, target: Address, len: usize, value: u8) -> Result<()> {
        let (target, stream) = (target.as_ptr(), stream.as_ptr());
        // SAFETY: the caller vouches for the stream and the range.
        unsafe { call!(self.api, hipMemsetAsync(target, value.into(), len, stream)) }
    }

    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, len: usize) -> Result<()> {
        let (to, from, stream) = (to.as_ptr(), from.as_ptr(), stream.as_ptr());
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { call!(self.api, hipMemcpyAsync(to, from, len, sys::COPY_DEFAULT, stream)) }
    }

    unsafe fn copy_between_gpus(
        &self,
        stream: Handle,
        (to, writer): PeerEnd,
        (from, reader): PeerEnd,
        len: usize,
    ) -> Result<()> {
        let (to, from, stream) = (to.as_ptr(), from.as_ptr(), stream.as_ptr());
        let (writer, reader) = (writer.raw_device, reader.raw_device);
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { call!(self.api, hipMemcpyPeerAsync(to, writer, from, reader, len, stream)) }
    }

    unsafe fn copy_batch(&self, _: Handle, _: &[(Span, Span)]) -> Result<()> {
        // `hipMemcpyBatchAsync` is only a loop of single copies in ROCm 7.1 and 7.2, and takes no
        // order for its sources. Later versions are known to fault on long lists.
        Err(Error::Unsupported("batched copies on HIP".into()))
    }

    unsafe fn call_on_host(&self, stream: Handle, function: Callback, data: Address) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the function.
        unsafe {
            call!(self.api, hipLaunchHostFunc(stream.as_ptr(), Some(function), data.as_ptr()))
        }
    }

    unsafe fn add_callback(
        &self,
        stream: Handle,
        function: StatusCallback,
        data: Address,
    ) -> Result<()> {
        let (stream, data) = (stream.as_ptr(), data.as_ptr());
        // SAFETY: the caller vouches for the stream and the function. The flags must be 0.
        unsafe { call!(self.api, hipStreamAddCallback(stream, Some(function), data, 0)) }
    }

    fn flush_remote_writes(&self) -> Result<()> {
        let (major, minor) = self.api.version;
        Err(Error::Unsupported(format!(
            "HIP {major}.{minor} cannot flush a card's writes; launch the kernel that reads them after \
             they have completed"
        )))
    }

    unsafe fn create_event(&self, _: Option<Handle>) -> Result<Handle> {
        // Without the second flag, writes to host memory need not be visible when it completes.
        let flags = sys::NO_TIMING | sys::RELEASE_TO_SYSTEM;
        // SAFETY: the pointer is to a local.
        handle(|out| unsafe { call!(self.api, hipEventCreateWithFlags(out, flags)) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.api, hipEventDestroy(event.as_ptr())) }
    }

    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.api, hipEventRecord(event.as_ptr(), stream.as_ptr())) }
    }

    unsafe fn query_event(&self, event: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        let status = unsafe { call!(@status self.api, hipEventQuery(event.as_ptr())) }?;
        self.is_ready("hipEventQuery", status)
    }

    unsafe fn synchronize_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.api, hipEventSynchronize(event.as_ptr())) }
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.api, hipStreamWaitEvent(stream.as_ptr(), event.as_ptr(), 0)) }
    }

    unsafe fn capturing(&self, stream: Handle) -> Result<Capturing> {
        // SAFETY: the caller vouches for the stream.
        output(0, |out| unsafe { call!(self.api, hipStreamIsCapturing(stream.as_ptr(), out)) })
            .map(Capturing::from_raw)
    }

    unsafe fn capture_graph(&self, stream: Handle) -> Result<(u64, Handle)> {
        let (mut state, mut id, mut graph) = (0, 0, null_mut());
        // SAFETY: the caller vouches for the stream. The outputs are locals, or optional and null.
        unsafe {
            call!(
                self.api,
                hipStreamGetCaptureInfo_v2(
                    stream.as_ptr(),
                    &raw mut state,
                    &raw mut id,
                    &raw mut graph,
                    null_mut(),
                    null_mut(),
                )
            )
        }?;
        Ok((id, Handle::of(graph)))
    }

    unsafe fn on_release(&self, graph: Handle, destroy: Callback, data: Address) -> Result<()> {
        let (api, data) = (self.api, data.as_ptr());
        // SAFETY: the caller vouches for the graph and the destructor. The object's one reference
        // goes to the graph, or else is released.
        unsafe {
            let object = output(null_mut(), |out| {
                call!(
                    api,
                    hipUserObjectCreate(out, data, Some(destroy), 1, sys::NO_DESTRUCTOR_SYNC)
                )
            })?;
            call!(api, hipGraphRetainUserObject(graph.as_ptr(), object, 1, sys::MOVE_TO_GRAPH))
                .inspect_err(|_| drop(call!(api, hipUserObjectRelease(object, 1))))
        }
    }
}
