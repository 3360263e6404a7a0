//! Memory at the same offset on every rank of a job, with the allocation and ordering rules of
//! OpenSHMEM 1.5. Over a network, an operation may need its target to make
//! [progress](SymmetricHeap::progress).

// `heap` has the state. `allocation`, `segment` and `existing` change it, in collectives that go
// through `agreement`. `access`, `atomics` and `direct` only read it, and take no lock for that. What
// they have started is in `in_flight` until a flush.
mod access;
mod accessor;
mod agreement;
mod allocation;
mod atomics;
mod builder;
mod connect;
mod direct;
mod existing;
pub(crate) mod group;
mod handle;
mod heap;
mod in_flight;
mod kernel_view;
mod network;
mod process_window;
mod segment;
mod size;
mod staging;
mod table;
mod word;

pub use accessor::Accessor;
pub use builder::SymmetricHeapBuilder;
pub use group::{CallbackGroup, Group, Patience};
pub use handle::Symmetric;
pub use heap::SymmetricHeap;
pub use kernel_view::KernelView;
pub use network::Network;
pub use size::parse_shmem_size;
pub use word::{Comparison, Signal, Word};
