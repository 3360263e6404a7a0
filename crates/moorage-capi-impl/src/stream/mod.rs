//! Streams and fences.

pub mod fence;
pub mod notice;

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::Stream;

use self::fence::moorage_fence;
use crate::arguments::{create, give, required};
use crate::device::moorage_device;
use crate::status::{destroy, guard, moorage_status};
use crate::stream_handle::{StreamRef, moorage_stream, stream_handle, take_stream};

/// Makes a stream that Moorage owns.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_create(
    device: Option<&moorage_device>,
    stream: Option<&mut MaybeUninit<*mut moorage_stream>>,
) -> moorage_status {
    give(stream, || Ok(stream_handle(required(device, "device")?.0.stream()?)))
}

/// Wraps your cudaStream_t, hipStream_t or cl_command_queue. On a GPU, null is the default stream.
///
/// It must outlive the handle, its clones, their capture scopes and launches, and a sleep that copies on
/// it. A CUDA stream may go before the handles, if they are then only destroyed, unless a use that began
/// outside a graph capture ended inside one. Fences and buffers may outlive any stream. A green context
/// must outlive all of these, and a moorage_device_trim after them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_stream_wrap(
    device: Option<&moorage_device>,
    raw: *mut c_void,
    stream: Option<&mut MaybeUninit<*mut moorage_stream>>,
) -> moorage_status {
    give(stream, || {
        let device = &required(device, "device")?.0;
        // SAFETY: `raw` is a stream of this device. The comment above has the other promises.
        Ok(stream_handle(unsafe { device.foreign_stream(raw as usize) }?))
    })
}

/// As moorage_stream_wrap, but a use on it records no event. In return any thread may record events
/// on `raw` at any time, so it must outlive every handle that keeps it, their capture scopes and
/// launches, and a sleep that copies on it. All handles that keep one `raw` are the same stream.
///
/// Launch a graph that it captures outside a scope only after the work that it had before the
/// capture. The per-thread default stream cannot be kept, and nor can an OpenCL queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_stream_keep(
    device: Option<&moorage_device>,
    raw: *mut c_void,
    stream: Option<&mut MaybeUninit<*mut moorage_stream>>,
) -> moorage_status {
    give(stream, || {
        let device = &required(device, "device")?.0;
        // SAFETY: the promises in the comment above.
        Ok(stream_handle(unsafe { device.kept_stream(raw as usize) }?))
    })
}

/// Makes another handle of the same stream.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_clone(
    stream: StreamRef,
    clone: Option<&mut MaybeUninit<*mut moorage_stream>>,
) -> moorage_status {
    give(clone, || Ok(stream_handle(stream.required()?.clone())))
}

/// Ends a stream's handle. Work that is on it still runs, and its buffers stay fenced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_stream_destroy(stream: *mut moorage_stream) {
    // SAFETY: a call that takes a handle without const has it to itself.
    destroy(unsafe { take_stream(stream) });
}

/// The driver's handle, to launch kernels on. Null gives null. So does anything else that is no live
/// handle, which moorage_last_error then says.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_raw(stream: StreamRef) -> *mut c_void {
    let mut raw = 0;
    guard(|| stream.optional().map(|stream| raw = stream.map_or(0, Stream::raw)));
    raw as *mut c_void
}

/// A number that no other stream of the process ever has, as a census gives it. It is 0 where
/// moorage_stream_raw finds no stream.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_id(stream: StreamRef) -> u64 {
    let mut id = 0;
    guard(|| stream.optional().map(|stream| id = stream.map_or(0, Stream::id)));
    id
}

/// Makes every use on the stream end with an event, or no longer. Whoever then waits for a buffer
/// never waits for later work too. A wrapped stream is always so.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_set_eager(stream: StreamRef, eager: bool) -> moorage_status {
    guard(|| stream.required().map(|stream| stream.set_eager(eager)))
}

/// Stops each use of a kept stream from asking the driver about captures, so that it calls no driver.
/// From now on, all who capture a graph on the driver's stream must do so in a moorage_capture_scope.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_stream_report_captures(stream: StreamRef) -> moorage_status {
    // SAFETY: the promise in the comment above.
    guard(|| stream.required().map(|stream| unsafe { stream.report_captures() }))
}

/// Blocks until the work that the stream has so far is done.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_synchronize(stream: StreamRef) -> moorage_status {
    guard(|| Ok(stream.required()?.synchronize()?))
}

/// Makes a fence after the work that the stream has so far, and after no later work. It records an
/// event. During a graph capture it returns MOORAGE_BUSY.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_fence(
    stream: StreamRef,
    fence: Option<&mut MaybeUninit<*mut moorage_fence>>,
) -> moorage_status {
    create(fence, || Ok(moorage_fence(stream.required()?.fence()?)))
}

/// Makes the stream's later work wait for `fence`. It blocks where the driver cannot do the waiting:
/// for a ticket, for another driver's stream, and during a graph capture.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_wait(
    stream: StreamRef,
    fence: Option<&moorage_fence>,
) -> moorage_status {
    guard(|| Ok(stream.required()?.wait(&required(fence, "fence")?.0)?))
}

/// Makes the stream's later work wait for the work that `other` has so far. If `other` is capturing a
/// graph, the stream joins that capture, and `other` must wait for it in turn before the capture ends.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_wait_for_stream(
    stream: StreamRef,
    other: StreamRef,
) -> moorage_status {
    guard(|| Ok(stream.required()?.wait_for_stream(required(other.optional()?, "other")?)?))
}
