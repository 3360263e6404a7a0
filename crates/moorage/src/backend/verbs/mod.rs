//! InfiniBand and RoCE cards through libibverbs, as the domain `"verbs"`.
//!
//! [`Verbs`] registers memory with one protection domain, its own or yours. Queue pairs are your
//! business: make them on [`Verbs::protection_domain`], and post work with the keys of a
//! [`MemoryRegion`]. A peer addresses the memory by its virtual address in this process, and the key
//! that it receives is the rkey as four little-endian bytes.
//!
//! ```no_run
//! use std::any::Any;
//! use moorage::backend::verbs::{MemoryRegion, Verbs};
//! use moorage::{Access, memory::Span};
//!
//! let domain = Verbs::open()?.domain();
//! let mut bytes = vec![0_u8; 1 << 16];
//! let span = Span::host(&raw mut *bytes);
//! // SAFETY: `bytes` outlives the registration, and no peer gets the key.
//! let registration = unsafe { domain.register(span, Access::REMOTE_WRITE) }?;
//! let region = (&*registration as &dyn Any).downcast_ref::<MemoryRegion>().unwrap();
//! println!("lkey {:#x}, rkey {:#x}", region.lkey(), region.rkey());
//! registration.deregister()?;
//! # Ok::<(), moorage::Error>(())
//! ```
//!
//! Building it takes the feature `verbs`, CMake, libclang and a C compiler. `libibverbs.so.1` loads
//! when the program starts, if it is there.
//!
//! # Memory
//!
//! Host memory must be writable, and counts against `RLIMIT_MEMLOCK` once for each registration,
//! unless the process has `CAP_IPC_LOCK`. GPU memory needs [`Verbs::with_inspector`]. Managed memory
//! is not supported, since its pages move.
//!
//! # Fork
//!
//! In a forked child, registering and deregistering give [`Error::Forked`], and drops leave the
//! card alone. Since Linux 5.12 the child gets its own copy of pinned pages, so the parent's keys go
//! on working.
//!
//! Moorage never calls `ibv_fork_init`, because that withholds whole pages from the child, with any
//! variable that shares one with a registered buffer. If you fork on an older kernel, set
//! `RDMAV_FORK_SAFE=1` and register only whole pages.

mod device;
mod dma_buf;
mod refusal;
mod region;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use self::device::{DeviceList, ProtectionDomain};
pub use self::region::MemoryRegion;
use crate::error::{Error, Result};
use crate::memory::{Inspector, MemoryType, Span};
use crate::region::{Access, Domain, Registration};

const NAME: &str = "verbs";

/// A protection domain on one card. Clones share it.
///
/// If Moorage made it, it closes with the last clone, domain and registration.
#[derive(Clone, Debug)]
pub struct Verbs(Arc<Card>);

impl Verbs {
    /// The names of this machine's devices, such as `mlx5_0`. Calls the driver.
    ///
    /// A machine without any gives [`Error::Unavailable`], which says what is missing.
    pub fn devices() -> Result<Vec<String>> {
        Ok(DeviceList::get()?.names())
    }

    /// Makes a protection domain on the first device that has an active port, or on the first of
    /// all if none has. Calls the driver.
    pub fn open() -> Result<Self> {
        DeviceList::get()?.open(None).map(Self::new)
    }

    /// Makes a protection domain on the device of this name. Calls the driver.
    pub fn open_device(name: &str) -> Result<Self> {
        DeviceList::get()?.open(Some(name)).map(Self::new)
    }

    /// Uses your protection domain, and never frees it. Calls the driver.
    ///
    /// # Safety
    ///
    /// `pd` is null, which is an error, or a `struct ibv_pd *` that this process got from
    /// `libibverbs.so.1`. It stays valid until the result, its clones, their domains and their
    /// registrations are all gone.
    pub unsafe fn on_protection_domain(pd: *mut c_void) -> Result<Self> {
        let pd = NonNull::new(pd.cast())
            .ok_or_else(|| Error::invalid("protection domain", "the pointer is null"))?;
        // SAFETY: the caller keeps it valid.
        unsafe { ProtectionDomain::borrow(pd) }.map(Self::new)
    }

    /// Adds support for the GPU memory that `inspector` knows. Repeat it for more GPU drivers.
    ///
    /// Such memory is registered through its dma-buf or, failing that, by address, which needs a
    /// peer-memory module such as `nvidia-peermem`. The result has a new [`domain`](Self::domain)
    /// on the same protection domain.
    ///
    /// A key opens whatever dma-buf the inspector gave. So whoever exposes the keys to peers, or
    /// posts work with them, vouches for the inspector too.
    #[must_use]
    pub fn with_inspector(self, inspector: Arc<dyn Inspector>) -> Self {
        let mut card = Arc::unwrap_or_clone(self.0);
        card.inspectors.push(inspector);
        Self(Arc::new(card))
    }

    /// Lets the card reorder its accesses to the memory that is registered from now on, which is
    /// faster on some CPUs. The result has a new [`domain`](Self::domain) on the same protection
    /// domain. A library, kernel or card that cannot reorder keeps the order.
    ///
    /// A completion still means that the data has arrived. A flag that a later write sets no longer
    /// does, so do not poll such memory.
    #[must_use]
    pub fn with_relaxed_ordering(self) -> Self {
        let mut card = Arc::unwrap_or_clone(self.0);
        card.pd = Arc::new(card.pd.with_relaxed_ordering());
        Self(Arc::new(card))
    }

    /// The domain, whose registrations are [`MemoryRegion`]s. Every call gives the same one.
    pub fn domain(&self) -> Arc<dyn Domain> {
        self.0.clone()
    }

    /// The device's name.
    pub fn device_name(&self) -> &str {
        self.0.pd.device_name()
    }

    /// The `struct ibv_pd *` for your queue pairs; its `context` field is the open device.
    ///
    /// It is valid while `self` lives. Destroy what you make on it before then.
    pub fn protection_domain(&self) -> *mut c_void {
        self.0.pd.as_ptr().cast()
    }

    fn new(pd: ProtectionDomain) -> Self {
        Self(Arc::new(Card { pd: Arc::new(pd), inspectors: Vec::new() }))
    }
}

#[derive(Clone, Debug)]
struct Card {
    pd: Arc<ProtectionDomain>,
    inspectors: Vec<Arc<dyn Inspector>>,
}

// SAFETY: registering changes no byte, and once `ibv_dereg_mr` succeeds the card refuses both keys.
unsafe impl Domain for Card {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, memory: MemoryType) -> bool {
        memory.is_host() || (memory.is_gpu() && !self.inspectors.is_empty())
    }

    fn max_registration(&self) -> usize {
        self.pd.max_registration()
    }

    /// Each region pins its pages for itself, and a work request names its key.
    fn allows_overlap(&self) -> bool {
        true
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>> {
        self.pd.origin().check()?;
        if access.contains(Access::REMOTE_ATOMIC) && !self.pd.has_atomics() {
            let device = self.pd.device_name();
            return Err(Error::Unsupported(format!(
                "{device} has no atomic operations; ask for fewer rights, as a heap does with \
                 `expose_for`"
            )));
        }
        let region = if span.memory.is_gpu() {
            // SAFETY: the caller accepts what these rights allow.
            unsafe { dma_buf::register(&self.pd, &self.inspectors, span, access) }
        } else {
            // SAFETY: as above.
            unsafe { MemoryRegion::by_address(&self.pd, span, access) }
        };
        Ok(Box::new(region?))
    }
}
