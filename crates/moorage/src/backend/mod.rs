//! The drivers and transports behind the core's traits. Vendor libraries load at run time.

#[cfg(feature = "cuda")]
pub mod cuda;
mod ending;
#[cfg(any(
    feature = "cuda",
    feature = "hip",
    feature = "nixl",
    feature = "opencl",
    feature = "ucx"
))]
mod ffi;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub mod gpu;
#[cfg(all(feature = "ucx", not(any(feature = "cuda", feature = "hip"))))]
#[path = "no_gpu.rs"]
pub(crate) mod gpu;
#[cfg(feature = "hip")]
pub mod hip;
pub mod host;
#[cfg(any(feature = "nixl", feature = "ucx", feature = "verbs"))]
mod locked_memory;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "nixl")]
pub mod nixl;
#[cfg(feature = "opencl")]
pub mod opencl;
pub mod shm;
pub mod sim;
#[cfg(feature = "ucx")]
pub mod ucx;
#[cfg(feature = "uring")]
pub mod uring;
#[cfg(feature = "verbs")]
pub mod verbs;
