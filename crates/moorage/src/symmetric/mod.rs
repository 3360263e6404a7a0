//! Memory at the same offset on every rank of a job.

mod group;

pub use group::{Group, Patience};
