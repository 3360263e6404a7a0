//! Memory at the same offset on every rank of a job, with the allocation and ordering rules of
//! OpenSHMEM 1.5. Over a network, an operation may need its target to make
//! [progress](SymmetricHeap::progress).

mod access;
mod agreement;
mod allocation;
mod builder;
mod connect;
pub(crate) mod group;
mod handle;
mod heap;
mod network;
mod segment;
mod size;
mod staging;

pub use builder::SymmetricHeapBuilder;
pub use group::{CallbackGroup, Group, Patience};
pub use handle::Symmetric;
pub use heap::SymmetricHeap;
pub use network::Network;
pub use size::parse_shmem_size;
