//! Graph captures: work that is recorded once, and runs whenever its graph is launched.
//!
//! ```text
//! capture      the making of one graph, by one or more streams                    capture.rs
//! track        one stream's part of a capture                                     capture.rs
//! step         one use of a buffer on a track                                     uses.rs
//! temporary    a buffer that was allocated in a capture, and that only its graph  uses.rs
//!              writes; once it is dropped, later steps may have its bytes
//! cohort       the graphs that share temporaries: one alone, or a graph pool's    cohort.rs
//! link         what orders the launches of two graph pools that share a buffer    links.rs
//! ```
//!
//! A track has a [`Timeline`](super::Timeline) of its own, on which each step closes an epoch. None
//! passes until the whole cohort is destroyed, and then all do. So a pool treats a dropped temporary as
//! it treats any block with a stream's fence: only a request that is ordered after that fence gets the
//! bytes, and only a later step of the cohort can be.

mod capture;
mod cohort;
mod links;
mod pool;
mod scope;
mod uses;

pub use self::pool::{GraphPool, LaunchGuard};
pub use self::scope::CaptureScope;

pub(super) use self::capture::{Capture, Track};
pub(crate) use self::cohort::Membership;
pub(super) use self::pool::GuardMark;
pub(super) use self::scope::Captures;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub(crate) use self::scope::is_any_scope_open;
pub(super) use self::uses::Graphs;
pub(crate) use self::uses::Touch;
