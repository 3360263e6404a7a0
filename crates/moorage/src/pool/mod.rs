//! Pools: memory that is allocated and registered once, and then reused safely.
//!
//! A request goes to the calling thread's cache, then to the pool's heap, and only then to the
//! driver. A dropped [`Buffer`] takes its fences along, and its bytes get a new owner only when
//! those have passed, or when the new owner is on the same stream.

mod beside;
mod block;
mod block_builder;
mod budget;
mod buffer;
mod builder;
mod cache;
mod caches;
mod class;
mod gate;
mod grid;
mod handle;
mod heap;
mod in_use;
mod ledger;
mod loan;
mod pages;
mod reclaim;
mod record;
mod recorder;
mod registry;
mod request;
mod reservation;
mod segments;
mod shared;
mod spin;
mod staging;
mod stats;
mod taints;
mod thread_index;
mod transfer;
mod waiting;

pub use block::BlockPool;
pub use block_builder::BlockPoolBuilder;
pub use budget::Budget;
pub use buffer::Buffer;
pub use builder::{Growth, PoolBuilder};
pub use handle::Pool;
pub use in_use::{ReadGuard, UseGuard};
pub use loan::{Loan, LoanFuture};
pub use registry::collect;
pub use request::Request;
pub use stats::Stats;
pub use waiting::Acquire;

/// The range allocator refuses a pool's calls only when its own records run out.
fn bookkeeping(cause: moorage_range::Error) -> crate::Error {
    crate::Error::invalid("pool bookkeeping", cause.to_string())
}
