//! Ordered work on a device, and the fences that say when it is over.

mod fence;
mod handle;
mod queue;
mod staged;
mod ticket;
mod timeline;
mod uses;

pub use fence::Fence;
pub use handle::{CaptureScope, Stream};
pub use queue::{Event, Ownership, Queue};
pub use ticket::Ticket;

pub(crate) use fence::State;
pub(crate) use staged::zeroed_vec;
pub(crate) use timeline::{Point, Timeline, destroy_stray_events};
pub(crate) use uses::{Reading, Uses, Writing};
