//! Pools: memory that is allocated and registered once, and then reused safely.
//!
//! A request goes to the calling thread's cache, then to the pool's heap, and only then to the
//! driver. A dropped [`Buffer`] takes its fences along, and its bytes get a new owner only when
//! those have passed, or when the new owner is on the same stream.

mod budget;
mod buffer;
mod builder;
mod cache;
mod engine;
mod fixed;
mod growth;
mod heap;
#[expect(clippy::module_inception, reason = "the file has the type of that name")]
mod pool;
mod request;
mod stats;

pub use budget::Budget;
pub use buffer::Buffer;
pub use buffer::guards::{ReadGuard, UseGuard};
pub use buffer::loan::{Loan, LoanFuture};
pub use builder::{Growth, PoolBuilder};
pub use engine::lifecycle::collect;
pub use fixed::BlockPool;
pub use fixed::builder::BlockPoolBuilder;
pub use fixed::waiting::Acquire;
pub use pool::Pool;
pub use request::Request;
pub use stats::Stats;

/// The range allocator refuses a pool's calls only when its own records run out.
fn bookkeeping(cause: moorage_range::Error) -> crate::Error {
    crate::Error::invalid("pool bookkeeping", cause.to_string())
}
