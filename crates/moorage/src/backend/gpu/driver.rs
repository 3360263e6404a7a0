//! The calls that CUDA and HIP both have, under one name each.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Debug;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result};
use crate::memory::{Address, Kind};
use crate::process::Origin;

/// Statuses on which the two drivers agree.
pub(crate) mod status {
    pub(crate) const OUT_OF_MEMORY: u32 = 2;
    pub(crate) const DEINITIALIZED: u32 = 4;
    pub(crate) const NO_DEVICE: u32 = 100;
    pub(crate) const NOT_READY: u32 = 600;
    pub(crate) const NOT_SUPPORTED: u32 = 801;
    pub(crate) const CAPTURE_IMPLICIT: u32 = 906;
}

/// The step in which drivers take device memory from the hardware, and the least page that is
/// worth a mapping of its own.
pub(crate) const DEVICE_PAGE: usize = 2 << 20;

/// The capture mode in which a thread's calls leave every capture alone.
pub(crate) const RELAXED: u32 = 2;

/// A stream, event, graph or piece of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(pub(crate) usize);

impl Handle {
    pub(crate) fn of<T>(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }

    pub(crate) fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// The classic IPC handle.
pub(crate) type IpcHandle = [u8; 64];

/// What a graph calls, with one word, when it is gone.
pub(crate) type Destructor = unsafe extern "C" fn(*mut c_void);

/// One of the driver's allocators.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allocator {
    Device,
    FineGrained,
    Uncached,
    /// The stream-ordered pool, through an otherwise idle stream.
    Pool(Handle),
    Pinned,
    WriteCombined,
    Managed,
}

impl Allocator {
    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::Device | Self::FineGrained | Self::Uncached | Self::Pool(_) => Kind::Device,
            Self::Pinned | Self::WriteCombined => Kind::Pinned,
            Self::Managed => Kind::Managed,
        }
    }
}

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

/// The driver's record of the allocation around an address.
#[derive(Debug)]
pub(crate) struct Located {
    pub(crate) kind: Kind,
    pub(crate) device: i32,
    /// The address asked about, as kernels see it.
    pub(crate) device_address: Address,
    /// The allocation's first byte, as either the CPU or kernels see it.
    pub(crate) start: Address,
    pub(crate) len: usize,
    pub(crate) id: u64,
}

/// What is asked of a device once, when it is opened.
#[derive(Debug)]
pub(crate) struct Facts {
    pub(crate) name: String,
    pub(crate) total_memory: usize,
    pub(crate) raw_device: i32,
    pub(crate) raw_context: Option<usize>,
    pub(crate) concurrent_managed: bool,
    pub(crate) driver_pool: bool,
    pub(crate) fine_grained: bool,
    pub(crate) uncached: bool,
    /// The step of virtual memory management, if the device has it. See [`page_for`].
    pub(crate) page: Option<usize>,
    pub(crate) prefers_pages: bool,
    pub(crate) shares_files: bool,
    pub(crate) dma_buf: bool,
    /// Whether a graph and its executables keep a user object until their last launch is over.
    pub(crate) user_objects: bool,
}

/// The page to use, given the driver's least granularity.
pub(crate) fn page_for(granularity: usize) -> Option<usize> {
    granularity.is_power_of_two().then_some(granularity.max(DEVICE_PAGE))
}

/// The text in a buffer that a driver filled.
pub(crate) fn text_of(buffer: &[u8]) -> String {
    let end = buffer.iter().position(|&byte| byte == 0).unwrap_or(buffer.len());
    String::from_utf8_lossy(&buffer[..end]).into_owned()
}

/// The value that a call leaves behind a pointer.
pub(crate) fn output<T>(mut value: T, call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    call(&raw mut value)?;
    Ok(value)
}

/// Whether a loaded driver may still be called.
#[derive(Debug)]
pub(crate) struct Life {
    origin: Origin,
    shut_down: AtomicBool,
}

impl Life {
    pub(crate) fn new() -> Self {
        Self { origin: Origin::here(), shut_down: AtomicBool::new(false) }
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.shut_down.load(Ordering::Acquire)
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.origin.check()?;
        if self.is_alive() { Ok(()) } else { Err(Error::ShutDown) }
    }

    /// The error for a failed call. `describe` gives the driver's words for the status, or null.
    ///
    /// # Safety
    ///
    /// What `describe` returns is null or a C string.
    pub(crate) unsafe fn failure(
        &self,
        call: &'static str,
        code: u32,
        describe: impl FnOnce() -> *const c_char,
    ) -> Error {
        match code {
            status::DEINITIALIZED => {
                self.shut_down.store(true, Ordering::Release);
                Error::ShutDown
            }
            status::NOT_SUPPORTED => Error::Unsupported(format!("{call}, on this device")),
            status::CAPTURE_IMPLICIT => Error::Busy("a graph capture on a blocking stream"),
            _ => {
                let text = describe();
                // SAFETY: the caller vouches for the string, which is read only if it is there.
                let detail = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
                let detail = detail.unwrap_or(c"unknown error").to_string_lossy().into_owned();
                Error::Driver { call, code: code.into(), detail }
            }
        }
    }
}

/// Whether `error` is a driver's answer of `status`.
pub(crate) fn has_status(error: &Error, status: u32) -> bool {
    matches!(error, Error::Driver { code, .. } if *code == i64::from(status))
}

/// One device of one driver. Only [`Context::call`](super::context::Context::call) hands it out,
/// so every method but the first three finds the device current.
///
/// An `unsafe` method asks what the driver's function does: handles and ranges are live and of the
/// right sort, and what is given back is not used again.
pub(crate) trait Driver: Send + Sync + Debug {
    /// Makes the device current, and returns what `leave` needs to undo that.
    fn enter(&self) -> Result<i32>;
    fn leave(&self, previous: i32) -> Result<()>;
    /// Sets this thread's capture mode, and returns the one before.
    fn exchange_capture_mode(&self, mode: u32) -> Result<u32>;

    unsafe fn allocate(&self, allocator: Allocator, size: usize) -> Result<Address>;
    unsafe fn free(&self, allocator: Allocator, address: Address) -> Result<()>;
    unsafe fn register_host(&self, address: Address, len: usize) -> Result<()>;
    unsafe fn unregister_host(&self, address: Address) -> Result<()>;
    /// The address at which this device sees pinned memory.
    fn device_address(&self, pinned: Address) -> Result<Address>;

    fn locate(&self, address: Address) -> Result<Option<Located>>;
    /// Makes the driver's synchronous copies and fills of an allocation end before they return,
    /// so that they are ordered with a network card's accesses.
    fn sync_memops(&self, address: Address) -> Result<()>;
    fn dma_buf(&self, address: Address, len: usize) -> Result<OwnedFd>;

    fn create_stream(&self) -> Result<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()>;
    unsafe fn owns_stream(&self, stream: Handle) -> Result<bool>;
    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()>;
    unsafe fn fill(&self, stream: Handle, target: Address, len: usize, value: u8) -> Result<()>;
    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, len: usize) -> Result<()>;

    fn create_event(&self) -> Result<Handle>;
    unsafe fn destroy_event(&self, event: Handle) -> Result<()>;
    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Result<()>;
    unsafe fn query_event(&self, event: Handle) -> Result<bool>;
    unsafe fn synchronize_event(&self, event: Handle) -> Result<()>;
    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()>;

    unsafe fn capturing(&self, stream: Handle) -> Result<Capturing>;
    /// The id and the graph of an active capture.
    unsafe fn capture_graph(&self, stream: Handle) -> Result<(u64, Handle)>;
    /// Has `destroy` called with `data` when `graph` and its executables are gone. On failure it
    /// is called at once or never.
    unsafe fn on_release(&self, graph: Handle, destroy: Destructor, data: Address) -> Result<()>;

    fn reserve_addresses(&self, size: usize, alignment: usize) -> Result<Address>;
    unsafe fn free_addresses(&self, address: Address, size: usize) -> Result<()>;
    fn create_physical(&self, size: usize, exportable: bool) -> Result<Handle>;
    unsafe fn release_physical(&self, physical: Handle) -> Result<()>;
    unsafe fn map(&self, address: Address, size: usize, physical: Handle) -> Result<()>;
    unsafe fn unmap(&self, address: Address, size: usize) -> Result<()>;
    /// Lets this device read and write a run of whole mappings.
    unsafe fn grant_access(&self, address: Address, size: usize) -> Result<()>;
    unsafe fn export_physical(&self, physical: Handle) -> Result<OwnedFd>;
    unsafe fn import_physical(&self, file: BorrowedFd<'_>) -> Result<Handle>;

    unsafe fn export_ipc(&self, base: Address) -> Result<IpcHandle>;
    unsafe fn open_ipc(&self, handle: IpcHandle) -> Result<Address>;
    unsafe fn close_ipc(&self, base: Address) -> Result<()>;
}
