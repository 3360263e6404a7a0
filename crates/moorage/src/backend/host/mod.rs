//! The machine's own memory, and a stream that runs on the calling thread.
//!
//! | Memory | A pool grows by | Sizes round to |
//! |---|---|---|
//! | ordinary | pages | the system's page |
//! | [`HugePages::Transparent`] | huge pages, or segments if a larger size is on | the system's page |
//! | [`HugePages::Reserved`] | segments | a huge page |
//! | [pinned](HostSourceBuilder::pinned) | segments | as it would unpinned |
//!
//! Every chunk is a mapping of its own, so it starts zeroed and shares no page with anything else.
//!
//! A [shareable](crate::pool::PoolBuilder::shareable) pool's memory is `memfd` files, with one open
//! descriptor for each segment or range of pages. A forked child does not have that memory, and a core
//! dump does not have the ranges.
//!
//! Linux promises more memory than it has, and kills a process when the promise falls due. So a
//! source refuses to hold more than memory and swap together, or than its control group allows.
//! One that pins or prefaults also refuses a large request that they cannot back now.
//!
//! ```
//! use moorage::backend::host::{self, HostSourceBuilder};
//! use moorage::memory::Chunk;
//!
//! let source = HostSourceBuilder::new().prefault().build()?;
//! let chunk = Chunk::new(source, 1, 1 << 20)?;
//! assert_eq!(chunk.span().len, host::limits().page_size);
//! assert_eq!(chunk.span().address.0 % (1 << 20), 0);
//! # Ok::<(), moorage::Error>(())
//! ```

mod cgroup;
mod files;
mod huge_pages;
mod limits;
mod mapping;
pub(crate) mod memfd;
pub(crate) mod queue;
mod settings;
pub(crate) mod shared;
mod source;

use std::sync::Arc;

pub use huge_pages::HugePages;
pub use limits::{Limits, limits};
pub(crate) use limits::{backable_memory, unbackable};
pub(crate) use mapping::Mapping;
pub use settings::HostSourceBuilder;

use crate::error::{Error, Result};
use crate::memory::{Kind, Source};
use crate::stream::Stream;

/// The CPU and its memory, as a device.
#[derive(Debug)]
#[non_exhaustive]
pub struct Host;

impl Host {
    /// A source of [`Kind::Host`] or [`Kind::Pinned`] memory. [`HostSourceBuilder`] has more settings.
    pub fn source(kind: Kind) -> Result<Arc<dyn Source>> {
        match kind {
            Kind::Host => HostSourceBuilder::new().build(),
            Kind::Pinned => HostSourceBuilder::new().pinned().build(),
            _ => Err(Error::Unsupported(format!("the host has no {kind} memory"))),
        }
    }

    /// A stream whose work is over when the call that starts it returns. It reaches all memory
    /// that the CPU can.
    pub fn stream() -> Stream {
        Stream::new(queue::HostQueue)
    }
}
