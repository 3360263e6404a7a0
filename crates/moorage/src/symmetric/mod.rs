//! Memory at the same offset on every rank of a job.

mod callback;
pub(crate) mod gate;
mod group;

pub use callback::CallbackGroup;
pub use group::{Group, Patience};
