//! io_uring's fixed buffers, as the domain `"uring"`.
//!
//! The kernel pins a fixed buffer's pages once, and not for every read and write. [`Uring`] puts an
//! empty table of such buffers on your ring, and fills one slot for each registration. You submit
//! the operations, with any ring library, and name the slot by [`FixedBuffer::index`].
//!
//! ```no_run
//! use std::os::fd::{AsRawFd, BorrowedFd};
//! use moorage::backend::host::Host;
//! use moorage::backend::uring::{FixedBuffer, Uring};
//! use moorage::region::{Domains, Region};
//! use moorage::{Kind, memory::Chunk};
//!
//! let ring = io_uring::IoUring::new(64)?;
//! // SAFETY: `ring` keeps the descriptor open.
//! let fd = unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) };
//! let domains = Domains::new().require(Uring::on_ring(fd, 1024)?.domain());
//!
//! let chunk = Chunk::new(Host::source(Kind::Host)?, 1 << 16, 1)?;
//! let region = Region::new(chunk, &domains).map_err(|rejected| rejected.cause)?;
//! let index = region.handle::<FixedBuffer>().unwrap().index();
//! println!("read_fixed and write_fixed take index {index}");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Limits
//!
//! - It needs Linux 5.19. It takes writable host memory, at most 1 GiB a registration, and gives no
//!   remote rights.
//! - Deregistering neither cancels nor awaits an operation. Keep the memory until its completion
//!   arrives.
//! - Pinned pages count against `RLIMIT_MEMLOCK`, summed over all the user's processes, unless the
//!   ring's maker had `CAP_IPC_LOCK`. A page counts once for each registration that has it. Older
//!   kernels, such as 6.1, give the count back about a second after a deregistration.
//! - A ring made with `IORING_SETUP_SINGLE_ISSUER` refuses other threads, so memory must be
//!   registered and deregistered on the thread that submits.

mod table;

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::io_uring::{io_uring_params, io_uring_setup};

use self::table::Table;
use crate::backend::ending::Ending;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::region::{Access, Domain, Registration};

const NAME: &str = "uring";

/// The table of fixed buffers on one ring. Clones share it.
#[derive(Clone, Debug)]
pub struct Uring(Arc<FixedBuffers>);

impl Uring {
    /// The most slots that the kernel allows in a table.
    pub const MAX_SLOTS: usize = 1 << 14;

    /// Installs a table of `slots` empty buffers on your ring. Calls the kernel.
    ///
    /// The descriptor is duplicated, so you may close yours at any time. The ring must have no
    /// table yet, and from now on you leave this one alone. It stays until the ring closes,
    /// because on older kernels removing it waits for unrelated operations.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `slots` is not from 1 to [`MAX_SLOTS`](Self::MAX_SLOTS), or `ring` is no
    /// io_uring or has a table already. [`Error::Unavailable`] before Linux 5.19, or if a sandbox
    /// forbids the call.
    pub fn on_ring(ring: impl AsFd, slots: usize) -> Result<Self> {
        let ring = ring.as_fd().try_clone_to_owned().map_err(|cause| Error::os("dup", cause))?;
        Table::install(ring, slots).map(Self::new)
    }

    /// Makes a private ring with a table of the largest size. Calls the kernel.
    ///
    /// Nothing can be submitted to it. It serves to check and measure registration.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`], with the reason, before Linux 5.19, or if a sandbox, a kernel setting or
    /// the limit on locked memory allows no ring.
    pub fn open() -> Result<Self> {
        // SAFETY: the default parameters have no flags, so they name no descriptor or memory.
        let ring = unsafe { io_uring_setup(1, &mut io_uring_params::default()) };
        let ring = ring.map_err(|errno| {
            let hint = match errno {
                Errno::NOSYS => "; the kernel lacks io_uring, or a sandbox hides it",
                Errno::PERM | Errno::ACCESS => {
                    "; a sandbox or the kernel.io_uring_disabled setting forbids io_uring"
                }
                Errno::NOMEM => "; a ring counts against RLIMIT_MEMLOCK",
                _ => "",
            };
            unavailable(format!("{}{hint}", Error::os("io_uring_setup", errno)))
        })?;
        Table::install(ring, Self::MAX_SLOTS).map(Self::new)
    }

    /// The domain, whose registrations are [`FixedBuffer`]s. Every call gives the same one.
    pub fn domain(&self) -> Arc<dyn Domain> {
        self.0.clone()
    }

    fn new(table: Table) -> Self {
        Self(Arc::new(FixedBuffers(Arc::new(table))))
    }
}

#[derive(Debug)]
struct FixedBuffers(Arc<Table>);

// SAFETY: pinning changes no byte. Once a slot is cleared, the kernel refuses operations that name
// it; whoever submitted an earlier one promised to keep its memory until it completes.
unsafe impl Domain for FixedBuffers {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, memory: MemoryType) -> bool {
        memory.is_host()
    }

    fn max_registration(&self) -> usize {
        1 << 30
    }

    /// Each slot pins its pages for itself, and an operation names its slot.
    fn allows_overlap(&self) -> bool {
        true
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>> {
        if access != Access::LOCAL {
            return Err(Error::Unsupported("io_uring has no peers to give remote rights".into()));
        }
        let index = self.0.fill(span)?;
        Ok(Box::new(FixedBuffer { table: self.0.clone(), index, ending: Ending::default() }))
    }
}

/// A registration with [`Uring`]: one slot of the ring's table.
#[derive(Debug)]
pub struct FixedBuffer {
    table: Arc<Table>,
    index: u16,
    ending: Ending,
}

impl FixedBuffer {
    /// The `buf_index` for a fixed read or write of any part of the registered span.
    ///
    /// Once the registration is [revoked](Registration::revoke), as when its pool sleeps, the slot is
    /// empty or another registration's. The kernel refuses an operation outside a slot's span.
    #[inline]
    pub fn index(&self) -> u16 {
        self.index
    }
}

impl Registration for FixedBuffer {
    fn key(&self) -> &[u8] {
        &[]
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        true
    }

    fn revoke(&self) -> Result<()> {
        self.ending.once(|| self.table.clear(self.index))
    }
}

fn unavailable(reason: String) -> Error {
    Error::Unavailable { name: NAME.into(), reason }
}
