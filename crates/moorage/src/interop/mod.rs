//! Adapters to other crates, each behind the feature of that crate's name.
//!
//! - `allocator-api2`: `PoolAllocator`, for a `Vec` in pinned memory.
//! - `bytes`: `Buffer::into_bytes`.
//! - `cudarc`: `CudarcStream`, for Moorage's memory in cudarc's copies and launches. It has cudarc
//!   load CUDA 12.9 at run time. `cudarc-any` gives the same and leaves both choices to your own
//!   dependency on cudarc, as a program with candle or CUDA 13 needs.
//! - `serde`: descriptors and lists as their wire form, and statistics by their field names.
//! - `tracing`: events with the target `moorage` when a pool grows, reclaims, gives back or runs out.

#[cfg(feature = "allocator-api2")]
mod allocator;
#[cfg(feature = "bytes")]
mod bytes;
#[cfg(feature = "cudarc-any")]
mod cudarc;
#[cfg(feature = "serde")]
mod serde;

#[cfg(feature = "allocator-api2")]
pub use self::allocator::PoolAllocator;
#[cfg(feature = "cudarc-any")]
pub use self::cudarc::{CudarcRead, CudarcStream, CudarcUse};
