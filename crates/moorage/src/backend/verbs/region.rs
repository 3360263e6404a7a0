//! One registered span and its keys.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_mummy_sys::{self as sys, ibv_access_flags as Flags};

use super::device::ProtectionDomain;
use super::refusal;
use crate::backend::ending::Ending;
use crate::error::Result;
use crate::memory::Span;
use crate::region::{Access, Registration};

const RELAXED: c_int = Flags::IBV_ACCESS_RELAXED_ORDERING.0 as c_int;

/// A registration with [`Verbs`](super::Verbs). Reading its keys does not reach the driver.
#[derive(Debug)]
pub struct MemoryRegion {
    /// Valid until it has ended.
    mr: NonNull<sys::ibv_mr>,
    lkey: u32,
    /// Little-endian, as peers receive it.
    rkey: [u8; 4],
    pd: Arc<ProtectionDomain>,
    ending: Ending,
}

// SAFETY: libibverbs lets any thread deregister a region.
unsafe impl Send for MemoryRegion {}
// SAFETY: shared references never read through `mr`, and `ending` lets only one of them free it.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// The key for the scatter-gather entries of your own work requests.
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key for a peer's reads, writes and atomics. It gives only the registered rights.
    #[inline]
    pub fn rkey(&self) -> u32 {
        u32::from_le_bytes(self.rkey)
    }

    /// The `struct ibv_mr *`, valid while `self` lives. Do not deregister or change it.
    ///
    /// The exception is a region that is [revoked](Registration::revoke), as when its pool sleeps.
    /// That frees the struct, and this gives null from then on.
    ///
    /// For a dma-buf, its `addr` field is an offset and not the span's address.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        if self.ending.has_ended() { ptr::null_mut() } else { self.mr.as_ptr().cast() }
    }

    /// # Safety
    ///
    /// As for [`Domain::register`](crate::region::Domain::register).
    pub(super) unsafe fn by_address(
        pd: &Arc<ProtectionDomain>,
        span: Span,
        access: Access,
    ) -> Result<Self> {
        let (address, iova) = (span.address.as_ptr(), span.address.0 as u64);
        // SAFETY: the protection domain is valid, and the caller vouches for the span.
        let registered = unsafe {
            let ordered =
                || Self::adopt(pd, sys::ibv_reg_mr(pd.as_ptr(), address, span.len, flags(access)));
            if pd.relaxes_ordering() {
                // Only this call hides the flag from a kernel that does not know it.
                let flags = (flags(access) | RELAXED) as c_uint;
                let mr = sys::ibv_reg_mr_iova2(pd.as_ptr(), address, span.len, iova, flags);
                Self::adopt(pd, mr).or_else(|cause| match cause.raw_os_error() {
                    // The library is older than the call.
                    Some(libc::EOPNOTSUPP) => ordered(),
                    _ => Err(cause),
                })
            } else {
                ordered()
            }
        };
        registered.map_err(|cause| refusal::by_address(cause, span))
    }

    /// Registers the span that starts `offset` bytes into `dma_buf`, under the span's own address.
    ///
    /// # Safety
    ///
    /// As for [`Domain::register`](crate::region::Domain::register).
    pub(super) unsafe fn by_dma_buf(
        pd: &Arc<ProtectionDomain>,
        span: Span,
        access: Access,
        dma_buf: BorrowedFd<'_>,
        offset: usize,
    ) -> Result<Self> {
        let (offset, iova, fd) = (offset as u64, span.address.0 as u64, dma_buf.as_raw_fd());
        let flags = flags(access) | if pd.relaxes_ordering() { RELAXED } else { 0 };
        // SAFETY: the protection domain is valid, and the caller vouches for the span. The kernel
        // takes its own reference to the dma-buf, so the descriptor may close afterwards.
        unsafe {
            let mr = sys::ibv_reg_dmabuf_mr(pd.as_ptr(), offset, span.len, iova, fd, flags);
            Self::adopt(pd, mr).map_err(|cause| refusal::of("ibv_reg_dmabuf_mr", cause, span))
        }
    }

    /// # Safety
    ///
    /// `mr` is what a registering call on `pd` has just returned, with `errno` untouched since.
    unsafe fn adopt(pd: &Arc<ProtectionDomain>, mr: *mut sys::ibv_mr) -> io::Result<Self> {
        let mr = NonNull::new(mr).ok_or_else(io::Error::last_os_error)?;
        // SAFETY: the library has just filled it in.
        let sys::ibv_mr { lkey, rkey, .. } = unsafe { mr.read() };
        Ok(Self { mr, lkey, rkey: rkey.to_le_bytes(), pd: pd.clone(), ending: Ending::default() })
    }
}

impl Registration for MemoryRegion {
    fn key(&self) -> &[u8] {
        &self.rkey
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        true
    }

    fn revoke(&self) -> Result<()> {
        self.pd.origin().check()?;
        self.ending.once(|| {
            // SAFETY: the region is ours, and no earlier call has released it.
            refusal::check("ibv_dereg_mr", unsafe { sys::ibv_dereg_mr(self.mr.as_ptr()) })
        })
    }
}

fn flags(access: Access) -> c_int {
    [
        (Access::LOCAL, Flags::IBV_ACCESS_LOCAL_WRITE),
        (Access::REMOTE_READ, Flags::IBV_ACCESS_REMOTE_READ),
        (Access::REMOTE_WRITE, Flags::IBV_ACCESS_REMOTE_WRITE),
        (Access::REMOTE_ATOMIC, Flags::IBV_ACCESS_REMOTE_ATOMIC),
    ]
    .into_iter()
    .filter(|&(right, _)| access.contains(right))
    .fold(0, |all, (_, flag)| all | flag.0 as c_int)
}
