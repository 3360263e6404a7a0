//! Pools: memory that is allocated and registered once, and then reused safely.
//!
//! A request goes to the calling thread's cache, then to the pool's heap, and only then to the
//! driver. A dropped [`Buffer`] takes its fences along. Its bytes get a new owner only when those have
//! passed, or when the new owner's stream is ordered after them.

// # A map, for those who read the code
//
//     Pool (variable/), BlockPool (fixed/)    Buffer (buffer/)
//               |  alloc.rs                     |  free.rs
//               v                               v
//     +--------------------------- engine/ ----------------------------+
//     |   cache/                heap/                    growth/        |
//     |   one stack for each    which addresses are      pages or       |
//     |   thread and size  <->  free, and which fences   segments, and  | <-> driver
//     |   class                 lie on them          <-> the limits     |
//     +----------------------------------------------------------------+
//
// Imports run downwards. `cache` and `heap` know nothing of each other or of the engine, and `growth`
// knows only the heap's plain types. The one cycle is that a lease points to its engine.
//
// An allocation is in `engine/alloc.rs`: the thread's cache, the heap's free space, whatever has
// finished or is cached elsewhere, growth, and last the queue. A drop is in `engine/free.rs`: the
// thread's cache if the block is small and has at most one fence, and otherwise the heap.
//
// ## Words
//
//     block        a run of bytes that a heap has placed; a buffer is a block with an owner
//     lease        the record of a block that is out of the heap, in a buffer or in a cache
//     part         a buffer that has some of a block's bytes: see engine/parts.rs
//     batch        borrowed buffers that are guarded, copied or lent together
//     hole         a run of free, committed bytes
//     gap          a run of uncommitted pages between committed ones
//     segment      one allocation from the driver, or a run of pages used as one; no block spans two
//     extent       a run with one key in each domain, around every block: see growth/keys/
//     arena        a heap and its lock; the base owns the memory, and the others borrow from it
//     bundle       blocks of one class on their way from one thread's cache to another's
//     mark         the fences on free bytes
//     temporary    a buffer of a graph capture, whose fence is a point on a track: see stream/graph/
//     idle         cached or free, with no unpassed fence; only idle memory goes back to the driver
//     reclaim      to make cached and pending blocks free
//     give back    to return memory to the driver
//     trade        to give back idle memory so as to grow without a new peak
//     pass         one round of a loop; it ends where the program has the least live
//     gated        serving requests only in turn: some are waiting, or it is overdrawn or asleep
//     overdrawn    holding more than a limit that has been lowered
//     asleep       having addresses and no memory
//     rivals       pools that share a budget, or a driver's memory
//     closed       having no handle left, though buffers may be
//
// ## The states of a block
//
//                   small, at most one fence             evicted or flushed
//     live ------------------------------------> cached -------------------+
//       |                                                                  |
//       +--- only streams' fences --------------> free, under a mark <-----+
//       |                                          |      ^      |
//       |         a request that may not inherit   v      |      +--- they pass ---> free
//       +--- a ticket or a graph ---------------> pending +
//       |                                          |        they pass, or a request may inherit them
//       +--- a fence has failed ---> quarantined <-+
//
// A cached or free block is live again once a request gets it, with the fences that it still has.
//
// ## Locks, in the order in which they are taken
//
//     1. sleep       one for each pool; held while it goes to sleep or wakes
//     2. serving     one for each budget, or pool without one; held while a queue is served
//     3. growth      one for each pool, never two at once; held across driver calls
//     4. trace       the recorder's file
//     5. registry    the process's pools; a budget's members
//     6. caches      the list of a pool's thread caches, and then one or all of those caches
//     7. arenas      a thread's, and then the base
//     8. keys        what a buffer has given out, the table of extents, and then one extent
//     9. leaves      a queue, a split block, what a stream has waited for, a cohort, a pool's
//                    activity, its loans, its peak, a ticket's listeners and then the lists to which
//                    they report, a graph pool's links and then any graph pool's launches
//
// Only the first three are held across a driver call. A drop takes none before the fifth, and nor does
// a warm request unless the pool is gated or records a trace.

/// Emits a `tracing` event, if that feature is on. A subscriber may panic, so the books must be in
/// order first.
macro_rules! event {
    ($level:ident, $($fields:tt)*) => {{
        #[cfg(feature = "tracing")]
        tracing::$level!(target: "moorage", $($fields)*);
    }};
}

mod budget;
mod buffer;
mod builder;
mod by_address;
mod cache;
mod census;
mod engine;
mod fixed;
mod growth;
mod heap;
mod request;
mod stats;
mod variable;
mod warm;

pub use budget::Budget;
pub use buffer::{
    Batch, BatchGuard, BatchLoan, BatchLoanFuture, Buffer, Frozen, Loan, LoanFuture, OpenBatchUse,
    RangeLending, ReadGuard, UseGuard,
};
pub use builder::{Growth, PoolBuilder};
pub use by_address::ByAddress;
pub use census::{Census, OpenLoan, PendingOnStream};
pub use engine::{collect, trace_path};
pub use fixed::{Acquire, AcquireBatch, BlockPool, BlockPoolBuilder};
pub use request::Request;
pub use stats::Stats;
pub use variable::{Contents, Extent, KeyChanges, KeyWatch, Pool};
pub use warm::Warm;
