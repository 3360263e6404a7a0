//! The memory layer for programs that move data between GPUs, CPUs and network cards.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Moorage supports 64-bit Linux only");

mod error;
mod process;
mod size;
mod sync;

pub mod backend;
pub mod conformance;
pub mod device;
pub mod interop;
pub mod memory;
pub mod pool;
pub mod region;
pub mod stream;
pub mod symmetric;
pub mod typed;

pub use device::Device;
pub use error::{Error, OutOfMemory, Refusal, Rejected, Result};
pub use memory::{Address, Kind, MemoryType};
pub use pool::{Buffer, Pool, collect};
pub use region::{Access, Descriptor};
pub use size::ByteSize;
pub use stream::{Fence, Stream, Ticket};
