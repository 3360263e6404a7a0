//! Ordered work on a device, and the fences that say when it is over.

mod activity;
mod alarm;
mod beginning;
mod ending;
mod fence;
mod fence_future;
mod fence_set;
mod graph;
mod guards;
mod kept;
mod mode;
mod order;
mod parts;
mod peer;
mod queue;
mod staged;
mod staging_blocks;
#[expect(clippy::module_inception, reason = "the file has the type of that name")]
mod stream;
mod ticket;
mod timeline;
mod uses;
mod wake_thread;

pub use fence::Fence;
pub use fence_future::FenceFuture;
pub use fence_set::FenceSet;
pub use graph::{CaptureScope, GraphPool, LaunchGuard};
pub use guards::OpenUse;
pub use peer::{Debts, Peer};
pub use queue::{Event, Ownership, Queue};
pub use staging_blocks::StagingBlocks;
pub use stream::Stream;
pub use ticket::Ticket;

pub(crate) use activity::{Activity, Entered};
pub(crate) use alarm::Pauses;
#[cfg(any(feature = "cuda", feature = "hip", feature = "opencl"))]
pub(crate) use alarm::TimedWaits;
#[cfg(any(feature = "ucx", feature = "nixl"))]
pub(crate) use alarm::settle_together;
pub(crate) use beginning::Beginning;
pub(crate) use ending::Ending;
pub(crate) use fence::State;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub(crate) use graph::is_any_scope_open;
pub(crate) use graph::{Membership, Touch};
pub(crate) use guards::{Reading, Writing};
pub(crate) use kept::KeptStreams;
pub(crate) use staged::zeroed_vec;
pub(crate) use timeline::{Point, Timeline, destroy_stray_events};
pub(crate) use uses::{TakenTickets, Uses};
