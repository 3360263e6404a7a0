//! Shareable pools, and imports of their loans by other processes.

mod deaths;
mod descriptors;
mod device;
mod forks;
mod host;
mod loans;
mod protocol;
mod resources;
mod sleep;
mod support;
mod users;
