//! Memory that the processes of one user share on one machine.
//!
//! All of it is `memfd` files, which have no path. The kernel frees them with their last user, so
//! nothing stays behind in `/dev/shm` or the temporary folder, however a process ends. Pages are
//! backed when first touched. Each chunk or part keeps one file descriptor open.
//!
//! ```
//! use std::time::Duration;
//! use moorage::backend::shm::Shm;
//! use moorage::memory::{Chunk, Span};
//! use moorage::region::{Domains, Region};
//! use moorage::{Access, Descriptor};
//!
//! // SAFETY: the peer below writes only while the region is on loan.
//! let domains = unsafe { Domains::new().expose(Shm::domain(), Access::REMOTE_WRITE) };
//! let region = Region::new(Chunk::new(Shm::source(), 4096, 8)?, &domains)?;
//! let (descriptor, ticket) = region.lend(Access::REMOTE_WRITE)?;
//! let message = descriptor.to_bytes();
//!
//! // SAFETY: the descriptor is the owner's, and the loan lasts until after the flush. Any process
//! // of this user could take the first three steps.
//! unsafe {
//!     let window = Descriptor::from_bytes(&message)?.open(&*Shm::rma())?;
//!     window.put(Span::host(&[42][..]), 0)?;
//!     window.flush(Duration::from_secs(1))?;
//!     ticket.complete();
//!     assert_eq!(*region.span().address.as_ptr::<u8>(), 42);
//! }
//! # Ok::<(), moorage::Error>(())
//! ```

mod domain;
mod group;
mod locator;
mod segment;
mod sharing;
mod source;
mod window;

use std::sync::{Arc, LazyLock};

pub use group::{Job, LocalGroup, launch};
use sharing::{Parts, Passing};

use crate::memory::{Sharing, Source};
use crate::region::{Domain, Rma};

/// Shared host memory, as a transport.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shm;

impl Shm {
    /// Parts that travel between ranks as file descriptors.
    ///
    /// Part `r` lies `r` times the size after part 0. The one exception is for jobs of more than
    /// 64 ranks, where a peer in the same process is reached at its own address, to save mappings.
    /// A rank's parts together may not pass memory and swap, or its control group's limit.
    pub fn sharing() -> Arc<dyn Sharing> {
        Arc::new(Parts::new(Passing::File))
    }

    /// Like [`sharing`](Self::sharing), for a group that can only gather bytes. Peers find a part
    /// as [`rma`](Self::rma) does, so its owner keeps it until all have attached. For ranks in
    /// containers of their own, use `sharing` with [`LocalGroup::from_group`].
    pub fn sharing_by_key() -> Arc<dyn Sharing> {
        Arc::new(Parts::new(Passing::Locator))
    }

    /// Zeroed chunks that [`domain`](Self::domain) can register. A pool of them grows by segments.
    pub fn source() -> Arc<dyn Source> {
        Arc::new(source::SharedChunks::new())
    }

    /// The domain `shm`, which is the same on every call. It registers what
    /// [`source`](Self::source) gave and a rank's own part, and refuses other memory.
    ///
    /// Its keys guard against mistakes only: a process of the same user can open the whole chunk.
    pub fn domain() -> Arc<dyn Domain> {
        static DOMAIN: LazyLock<Arc<dyn Domain>> = LazyLock::new(|| Arc::new(domain::SharedDomain));
        Arc::clone(&DOMAIN)
    }

    /// Opens the keys of any process of this user in these PID and user namespaces, through
    /// `/proc`. The owner takes no part, but must be dumpable, which a set-user-ID program is not.
    ///
    /// A window's operations make no system call, and fail once the memory is deregistered. It is
    /// [`mapped`](crate::region::Window::mapped) if its key allows both reading and writing.
    pub fn rma() -> Arc<dyn Rma> {
        Arc::new(window::Mapper)
    }
}
