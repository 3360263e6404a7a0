//! Memory at the same offset on every rank of a job, with the semantics of OpenSHMEM 1.5.

mod access;
mod agreement;
mod allocation;
mod builder;
pub(crate) mod group;
mod handle;
mod heap;
mod network;
mod racy_copy;
mod segment;
mod size;

pub use builder::SymmetricHeapBuilder;
pub use group::{CallbackGroup, Group, Patience};
pub use handle::Symmetric;
pub use heap::SymmetricHeap;
pub use network::Network;
pub use size::parse_shmem_size;
