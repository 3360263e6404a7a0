//! Shareable pools, and imports of their loans by other processes.

mod deaths;
mod descriptors;
mod device;
mod forks;
mod host;
mod loans;
#[path = "../group/nobody.rs"]
mod nobody;
mod protocol;
mod resources;
mod sleep;
mod support;
mod users;
mod waking;
