//! Each of the [`StreamCalls`], in CUDA's terms.

use std::ptr::null_mut;

use super::api::call;
use super::device::Device;
use super::memory::raw;
use super::sys;
use crate::backend::gpu::driver::{
    Callback, Capturing, Handle, PeerEnd, StatusCallback, StreamCalls, StreamContext, output,
    status,
};
use crate::error::{Error, Result};
use crate::memory::{Address, Span};

/// What `enter` returns if it pushed the context, and did not find it current.
const PUSHED: i32 = 1;

impl Device {
    /// Runs `work` with another context current.
    ///
    /// # Safety
    ///
    /// The context is valid.
    unsafe fn inside<T>(&self, context: Handle, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the caller vouches for the context.
        unsafe { call!(self.api, cuCtxPushCurrent_v2(context.as_ptr())) }?;
        let result = work();
        let _ = self.leave(PUSHED);
        result
    }

    fn current_device(&self) -> Result<i32> {
        // SAFETY: the pointer is to a local.
        output(0, |out| unsafe { call!(self.api, cuCtxGetDevice(out)) })
    }

    /// The answer to a question about work that may still be running.
    fn is_ready(&self, call: &'static str, status: u32) -> Result<bool> {
        match status {
            status::NOT_READY => Ok(false),
            status => self.api.check(call, status).map(|()| true),
        }
    }
}

impl StreamCalls for Device {
    fn enter(&self) -> Result<i32> {
        // SAFETY: the pointer is to a local, and the context is retained for good.
        unsafe {
            let current = output(null_mut(), |out| call!(self.api, cuCtxGetCurrent(out)))?;
            if Handle::of(current) == self.context {
                return Ok(0);
            }
            call!(self.api, cuCtxPushCurrent_v2(self.context.as_ptr())).map(|()| PUSHED)
        }
    }

    fn leave(&self, previous: i32) -> Result<()> {
        if previous != PUSHED {
            return Ok(());
        }
        // SAFETY: the pointer is to a local.
        output(null_mut(), |out| unsafe { call!(self.api, cuCtxPopCurrent_v2(out)) }).map(drop)
    }

    fn exchange_capture_mode(&self, mode: u32) -> Result<u32> {
        // SAFETY: the pointer is to a local.
        output(mode, |out| unsafe { call!(self.api, cuThreadExchangeStreamCaptureMode(out)) })
    }

    fn create_stream(&self) -> Result<Handle> {
        let flags = sys::NON_BLOCKING;
        // SAFETY: the pointer is to a local.
        output(null_mut(), |out| unsafe { call!(self.api, cuStreamCreate(out, flags)) })
            .map(Handle::of)
    }

    fn create_background_stream(&self) -> Result<Handle> {
        // CUDA's ordinary priority is its lowest.
        self.create_stream()
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.api, cuStreamDestroy_v2(stream.as_ptr())) }
    }

    unsafe fn stream_context(&self, stream: Handle) -> Result<StreamContext> {
        let api = self.api;
        // SAFETY: the caller vouches for the stream, which keeps its context valid.
        unsafe {
            let context =
                output(null_mut(), |out| call!(api, cuStreamGetCtx(stream.as_ptr(), out)));
            let context = Handle::of(context?);
            if context == self.context {
                return Ok(StreamContext::Primary);
            }
            if self.inside(context, || self.current_device())? != self.current_device()? {
                return Ok(StreamContext::Other);
            }
            // One that is capturing is taken on trust, since a refused question would spoil that.
            let is_green = self.capturing(stream)? != Capturing::No
                || output(null_mut(), |out| call!(api, cuStreamGetGreenCtx(stream.as_ptr(), out)))
                    .is_ok_and(|green| !green.is_null());
            Ok(if is_green { StreamContext::Green(context) } else { StreamContext::Other })
        }
    }

    unsafe fn query_stream(&self, stream: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        let status = unsafe { call!(@status self.api, cuStreamQuery(stream.as_ptr())) }?;
        self.is_ready("cuStreamQuery", status)
    }

    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.api, cuStreamSynchronize(stream.as_ptr())) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes nothing.
        unsafe { call!(self.api, cuCtxSynchronize()) }
    }

    unsafe fn fill(&self, stream: Handle, target: Address, len: usize, value: u8) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the range.
        unsafe { call!(self.api, cuMemsetD8Async(raw(target), value, len, stream.as_ptr())) }
    }

    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { call!(self.api, cuMemcpyAsync(raw(to), raw(from), len, stream.as_ptr())) }
    }

    unsafe fn copy_between_gpus(
        &self,
        stream: Handle,
        (to, writer): PeerEnd,
        (from, reader): PeerEnd,
        len: usize,
    ) -> Result<()> {
        let [writer, reader] =
            [writer, reader].map(|it| Handle(it.raw_context.unwrap_or(0)).as_ptr());
        let (to, from, stream) = (raw(to), raw(from), stream.as_ptr());
        // SAFETY: the caller vouches for the stream and the ranges. Both contexts are retained.
        unsafe { call!(self.api, cuMemcpyPeerAsync(to, writer, from, reader, len, stream)) }
    }

    unsafe fn copy_batch(&self, stream: Handle, pairs: &[(Span, Span)]) -> Result<()> {
        let (mut targets, (mut sources, mut lens)): (Vec<_>, (Vec<_>, Vec<_>)) =
            pairs.iter().map(|(to, from)| (raw(to.address), (raw(from.address), to.len))).unzip();
        // Earlier work on the stream may still be writing the sources.
        let mut attributes =
            sys::CopyAttributes { source_order: sys::IN_STREAM_ORDER, ..Default::default() };
        let (mut first_with_them, mut failed) = (0, 0);
        // SAFETY: the caller vouches for the stream and the ranges. The three lists have one length,
        // and the driver has read them when it returns.
        unsafe {
            call!(
                self.api,
                cuMemcpyBatchAsync(
                    targets.as_mut_ptr(),
                    sources.as_mut_ptr(),
                    lens.as_mut_ptr(),
                    pairs.len(),
                    &raw mut attributes,
                    &raw mut first_with_them,
                    1,
                    &raw mut failed,
                    stream.as_ptr(),
                )
            )
        }
    }

    unsafe fn call_on_host(&self, stream: Handle, function: Callback, data: Address) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the function.
        unsafe { call!(self.api, cuLaunchHostFunc(stream.as_ptr(), Some(function), data.as_ptr())) }
    }

    unsafe fn add_callback(
        &self,
        stream: Handle,
        function: StatusCallback,
        data: Address,
    ) -> Result<()> {
        let (stream, data) = (stream.as_ptr(), data.as_ptr());
        // SAFETY: the caller vouches for the stream and the function. The flags must be 0.
        unsafe { call!(self.api, cuStreamAddCallback(stream, Some(function), data, 0)) }
    }

    fn flush_remote_writes(&self) -> Result<()> {
        let (target, scope) = (sys::FLUSH_CURRENT_CONTEXT, sys::FLUSH_TO_OWNER);
        // SAFETY: it takes only numbers.
        match unsafe { call!(self.api, cuFlushGPUDirectRDMAWrites(target, scope)) } {
            Err(Error::Unsupported(_)) => {
                // SAFETY: the pointer is to a local.
                let version = output(0, |out| unsafe { call!(self.api, cuDriverGetVersion(out)) })?;
                let (major, minor) = (version / 1000, version % 1000 / 10);
                Err(Error::Unsupported(format!(
                    "CUDA {major}.{minor} cannot flush a card's writes on this GPU; launch the kernel \
                     that reads them after they have completed"
                )))
            }
            flushed => flushed,
        }
    }

    unsafe fn create_event(&self, green: Option<Handle>) -> Result<Handle> {
        // SAFETY: the pointer is to a local, and the caller vouches for the context.
        unsafe {
            let create =
                || output(null_mut(), |out| call!(self.api, cuEventCreate(out, sys::NO_TIMING)));
            green.map_or_else(create, |green| self.inside(green, create)).map(Handle::of)
        }
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.api, cuEventDestroy_v2(event.as_ptr())) }
    }

    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.api, cuEventRecord(event.as_ptr(), stream.as_ptr())) }
    }

    unsafe fn record_context(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the event, and the context is retained for good.
        unsafe { call!(self.api, cuCtxRecordEvent(self.context.as_ptr(), event.as_ptr())) }
    }

    unsafe fn query_event(&self, event: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        let status = unsafe { call!(@status self.api, cuEventQuery(event.as_ptr())) }?;
        self.is_ready("cuEventQuery", status)
    }

    unsafe fn synchronize_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.api, cuEventSynchronize(event.as_ptr())) }
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.api, cuStreamWaitEvent(stream.as_ptr(), event.as_ptr(), 0)) }
    }

    unsafe fn capturing(&self, stream: Handle) -> Result<Capturing> {
        // SAFETY: the caller vouches for the stream.
        output(0u32, |out| unsafe { call!(self.api, cuStreamIsCapturing(stream.as_ptr(), out)) })
            .map(Capturing::from_raw)
    }

    unsafe fn capture_graph(&self, stream: Handle) -> Result<(u64, Handle)> {
        let (mut state, mut id, mut graph) = (0u32, 0, null_mut());
        // SAFETY: the caller vouches for the stream. The outputs are locals, or optional and null.
        unsafe {
            call!(
                self.api,
                cuStreamGetCaptureInfo_v2(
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
        let no_sync = sys::NO_DESTRUCTOR_SYNC;
        let moved = sys::MOVE_TO_GRAPH;
        // SAFETY: the caller vouches for the graph and the destructor. The object's one reference
        // goes to the graph, or else is released.
        unsafe {
            let object = output(null_mut(), |out| {
                call!(self.api, cuUserObjectCreate(out, data.as_ptr(), Some(destroy), 1, no_sync))
            })?;
            call!(self.api, cuGraphRetainUserObject(graph.as_ptr(), object, 1, moved))
                .inspect_err(|_| drop(call!(self.api, cuUserObjectRelease(object, 1))))
        }
    }
}
