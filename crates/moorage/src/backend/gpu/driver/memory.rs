//! The calls that allocate, map, inspect and share memory.

use std::os::fd::{BorrowedFd, OwnedFd};

use super::Handle;
use crate::backend::gpu::Gpu;
use crate::error::Result;
use crate::memory::{Address, DmaBuf, Kind};

/// The step in which drivers take device memory from the hardware, and the least page that is
/// worth a mapping of its own.
pub(crate) const DEVICE_PAGE: usize = 2 << 20;

/// The classic IPC handle.
pub(crate) type IpcHandle = [u8; 64];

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

/// What a GPU may do with mapped memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rights {
    None,
    Read,
    ReadWrite,
}

/// The ways in which physical memory can be exported, which are fixed when it is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HandleTypes {
    None,
    File,
    /// By file descriptor, and to other machines of an NVLink fabric where that is permitted.
    FileAndFabric,
}

/// The way by which a network card reaches a dma-buf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Default,
    Pcie,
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
    /// Its driver, as in `ROCm 6.3`.
    pub(crate) driver: String,
    pub(crate) total_memory: usize,
    /// Whether its memory is the system's, of which the driver does not know what is free.
    pub(crate) integrated: bool,
    pub(crate) raw_device: i32,
    pub(crate) raw_context: Option<usize>,
    pub(crate) concurrent_managed: bool,
    pub(crate) driver_pool: bool,
    pub(crate) fine_grained: bool,
    pub(crate) uncached: bool,
    /// The step of virtual memory management, if that works on the device. See [`page_for`].
    pub(crate) page: Option<usize>,
    /// Why it has no page, where there is more to say than that the device lacks the feature.
    pub(crate) why_no_pages: Option<String>,
    /// Why a registration cannot cover pages, if it cannot.
    pub(crate) why_pages_take_no_domain: Option<&'static str>,
    /// Whether the mappings in one range may differ in size.
    pub(crate) mixes_mappings: bool,
    pub(crate) prefers_pages: bool,
    pub(crate) shares_files: bool,
    pub(crate) dma_buf: bool,
    pub(crate) dma_buf_through_pcie: bool,
    /// Whether a graph and its executables keep a user object until their last launch is over.
    pub(crate) user_objects: bool,
}

/// The page to use, given the driver's least granularity.
pub(crate) fn page_for(granularity: usize) -> Option<usize> {
    granularity.is_power_of_two().then_some(granularity.max(DEVICE_PAGE))
}

/// The half of [`Driver`](super::Driver) that manages memory.
pub(crate) trait MemoryCalls {
    unsafe fn allocate(&self, allocator: Allocator, size: usize) -> Result<Address>;
    unsafe fn free(&self, allocator: Allocator, address: Address) -> Result<()>;
    fn free_memory(&self) -> Result<usize>;
    unsafe fn register_host(&self, address: Address, len: usize) -> Result<()>;
    unsafe fn unregister_host(&self, address: Address) -> Result<()>;
    /// The address at which this device sees pinned memory.
    fn device_address(&self, pinned: Address) -> Result<Address>;

    fn locate(&self, address: Address) -> Result<Option<Located>>;
    /// Makes the driver's synchronous copies and fills of an allocation end before they return,
    /// so that they are ordered with a network card's accesses.
    fn sync_memops(&self, address: Address) -> Result<()>;
    /// The same for all mapped memory of this device, later mappings too.
    fn sync_mapped_memops(&self) -> Result<()>;
    fn dma_buf(&self, address: Address, len: usize, route: Route) -> Result<DmaBuf>;

    fn reserve_addresses(&self, size: usize, alignment: usize) -> Result<Address>;
    unsafe fn free_addresses(&self, address: Address, size: usize) -> Result<()>;
    /// The page that NCCL asks of an allocator.
    fn page_for_nccl(&self) -> Result<usize>;
    fn create_physical(&self, size: usize, types: HandleTypes) -> Result<Handle>;
    unsafe fn release_physical(&self, physical: Handle) -> Result<()>;
    unsafe fn map(&self, address: Address, size: usize, physical: Handle) -> Result<()>;
    unsafe fn unmap(&self, address: Address, size: usize) -> Result<()>;
    /// Sets what `gpus` may do with a run of whole mappings.
    unsafe fn set_access(
        &self,
        at: Address,
        size: usize,
        gpus: &[u32],
        rights: Rights,
    ) -> Result<()>;
    unsafe fn export_physical(&self, physical: Handle) -> Result<OwnedFd>;
    unsafe fn import_physical(&self, file: BorrowedFd<'_>) -> Result<Handle>;

    /// Opens another GPU of this driver.
    fn open_sibling(&self, ordinal: u32) -> Result<Gpu>;
    /// Whether this device's kernels could touch the memory of `owner`.
    fn can_reach(&self, owner: &Facts) -> Result<bool>;
    /// Lets them touch all of its plain allocations, unless they may already.
    fn enable_peer_access(&self, owner: &Facts) -> Result<()>;
    /// Lets the kernels of `peer` touch all of this device's stream-ordered pool.
    fn open_pool_to(&self, peer: u32) -> Result<()>;

    unsafe fn export_ipc(&self, base: Address) -> Result<IpcHandle>;
    /// Both drivers count the opens of one handle, and unmap at the last close.
    unsafe fn open_ipc(&self, handle: IpcHandle) -> Result<Address>;
    unsafe fn close_ipc(&self, base: Address) -> Result<()>;
}
