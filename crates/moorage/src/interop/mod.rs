//! Adapters to other crates, each behind the feature of that crate's name.
//!
//! - `allocator-api2`: `PoolAllocator`, for a `Vec` in pinned memory.
//! - `bytes`: `Buffer::into_bytes`.
//! - `cudarc`: `CudarcStream`, for Moorage's memory in cudarc's copies and launches.
//! - `serde`: descriptors as their wire form, and statistics by their field names.
//! - `tracing`: events with the target `moorage` when a pool grows, reclaims, gives back or runs out.

#[cfg(feature = "allocator-api2")]
mod allocator;
#[cfg(feature = "bytes")]
mod bytes;
#[cfg(feature = "cudarc")]
mod cudarc;
#[cfg(feature = "serde")]
mod serde;

#[cfg(feature = "allocator-api2")]
pub use self::allocator::PoolAllocator;
#[cfg(feature = "cudarc")]
pub use self::cudarc::{CudarcRead, CudarcStream, CudarcUse};
