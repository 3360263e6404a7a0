//! The memory layer for programs that move data between GPUs, CPUs and network cards.
//!
//! Moorage owns a buffer from allocation to reuse. It allocates once from the driver, registers
//! once with each transport, and gives bytes a new owner only after every stream and every transfer
//! has finished with them.
//!
//! ```
//! use moorage::{Device, Pool};
//!
//! let device = Device::best()?;
//! let pool = Pool::builder(device.source(device.native_kind())?).build()?;
//! let stream = device.stream()?;
//! let mut buffer = pool.alloc_on(1 << 20, &stream)?;
//! buffer.fill(0, &stream)?;
//! drop(buffer); // Does not block. No other stream gets the bytes before the fill is done.
//! # Ok::<(), moorage::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | open a GPU, the host or the simulator | [`Device`] |
//! | allocate any size, or one size | [`Pool`], [`pool::BlockPool`] |
//! | launch kernels on a buffer | [`Buffer::use_on`], [`typed::Array`], [`typed::ShadowPool`] |
//! | capture and launch graphs | [`Stream::capture_scope`], [`stream::GraphPool`] |
//! | let a network card use a buffer | [`pool::PoolBuilder::expose`], [`Buffer::lend`] |
//! | work on a request's many blocks at once | [`Batch`], [`Frozen`], [`Buffer::split`], [`Peer`] |
//! | give a pool's memory back for a while | [`Pool::suspend`], [`Pool::set_limit`] |
//! | map a buffer into another process | [`pool::PoolBuilder::shareable`], [`share::Import`] |
//! | register someone else's memory | [`region::Region`], [`region::RegistrationCache`] |
//! | have the same offsets on every rank | [`symmetric::SymmetricHeap`] |
//! | add a backend | [`memory::Source`], [`stream::Queue`], [`region::Domain`], [`conformance`] |

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Moorage supports 64-bit Linux only");

mod deferred;
mod error;
#[cfg(doctest)]
mod manual;
mod os;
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
pub mod share;
pub mod stream;
pub mod symmetric;
pub mod typed;

pub use device::Device;
pub use error::{
    Awaited, Error, ErrorKind, Limit, Obstacles, OutOfMemory, Quarantine, Refusal, Rejected, Result,
};
pub use memory::{Address, Kind, MemoryType};
pub use pool::{Batch, Buffer, Frozen, Pool, collect};
pub use region::{Access, Descriptor, ListDescriptor};
pub use size::ByteSize;
pub use stream::{Fence, Peer, Stream, Ticket};
pub use sync::interrupt::interruptible;
