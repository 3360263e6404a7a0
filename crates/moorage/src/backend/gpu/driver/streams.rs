//! The calls for contexts, streams, events and captures.

use std::ffi::c_void;

use super::{Facts, Handle};
use crate::error::{Error, Result};
use crate::memory::{Address, Span};

/// The capture mode in which a thread's calls leave every capture alone.
pub(crate) const RELAXED: u32 = 2;

/// What the driver calls with one word, on a thread of its own. It may not call the driver.
pub(crate) type Callback = unsafe extern "C" fn(*mut c_void);

/// As [`Callback`], with the stream and its status before the word.
pub(crate) type StatusCallback = unsafe extern "C" fn(*mut c_void, u32, *mut c_void);

/// Whether a stream is capturing a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Capturing {
    No,
    Active,
    /// The capture has failed, but has not been ended.
    Invalidated,
}

impl Capturing {
    pub(crate) fn from_raw(status: u32) -> Self {
        match status {
            0 => Self::No,
            1 => Self::Active,
            _ => Self::Invalidated,
        }
    }
}

/// The context that a stream belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamContext {
    /// The one in which we work.
    Primary,
    /// A part of that one, which shares its memory.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "HIP has no such contexts"))]
    Green(Handle),
    /// One of another GPU, or with memory of its own.
    Other,
}

/// One end of a copy between GPUs: an address, and the GPU that it lies on.
pub(crate) type PeerEnd<'a> = (Address, &'a Facts);

/// The half of [`Driver`](super::Driver) that orders work.
pub(crate) trait StreamCalls {
    /// Makes the device current, and returns what `leave` needs to undo that.
    fn enter(&self) -> Result<i32>;
    fn leave(&self, previous: i32) -> Result<()>;
    /// Sets this thread's capture mode, and returns the one before.
    fn exchange_capture_mode(&self, mode: u32) -> Result<u32>;

    fn create_stream(&self) -> Result<Handle>;
    /// A stream of the lowest priority, which shares no hardware queue with ordinary ones.
    fn create_background_stream(&self) -> Result<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()>;
    unsafe fn stream_context(&self, stream: Handle) -> Result<StreamContext>;
    unsafe fn query_stream(&self, stream: Handle) -> Result<bool>;
    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()>;
    /// Waits for all streams of the current device.
    fn synchronize(&self) -> Result<()>;
    unsafe fn fill(&self, stream: Handle, target: Address, len: usize, value: u8) -> Result<()>;
    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, len: usize) -> Result<()>;
    /// A copy that needs no peer access.
    unsafe fn copy_between_gpus(
        &self,
        stream: Handle,
        to: PeerEnd,
        from: PeerEnd,
        len: usize,
    ) -> Result<()>;
    /// Copies each source to its target in one call, in any order. The memory is this GPU's or pinned,
    /// and the stream is not the legacy one. [`Error::Unsupported`](crate::Error::Unsupported) means
    /// that the driver has no such call.
    unsafe fn copy_batch(&self, stream: Handle, pairs: &[(Span, Span)]) -> Result<()>;
    unsafe fn call_on_host(&self, stream: Handle, function: Callback, data: Address) -> Result<()>;
    /// As `call_on_host`, but `function` runs even after the GPU has failed. It cannot be captured.
    unsafe fn add_callback(
        &self,
        stream: Handle,
        function: StatusCallback,
        data: Address,
    ) -> Result<()>;
    /// Blocks until this device's kernels see what network cards have written to its memory.
    fn flush_remote_writes(&self) -> Result<()>;

    /// An event for the streams of a green context, or else of the primary one.
    unsafe fn create_event(&self, green: Option<Handle>) -> Result<Handle>;
    unsafe fn destroy_event(&self, event: Handle) -> Result<()>;
    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Result<()>;
    /// Records the work of all the device's streams, where the driver can.
    unsafe fn record_context(&self, _event: Handle) -> Result<()> {
        Err(Error::Unsupported("an event for a whole device".into()))
    }
    unsafe fn query_event(&self, event: Handle) -> Result<bool>;
    unsafe fn synchronize_event(&self, event: Handle) -> Result<()>;
    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()>;

    unsafe fn capturing(&self, stream: Handle) -> Result<Capturing>;
    /// The id and the graph of an active capture.
    unsafe fn capture_graph(&self, stream: Handle) -> Result<(u64, Handle)>;
    /// Has `destroy` called with `data` when `graph` and its executables are gone. On failure it
    /// is called at once or never.
    unsafe fn on_release(&self, graph: Handle, destroy: Callback, data: Address) -> Result<()>;
}
