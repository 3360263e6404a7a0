//! OpenCL devices with shared virtual memory (SVM), through `libOpenCL.so.1`, loaded at run time.
//!
//! ```no_run
//! use moorage::Kind;
//! use moorage::backend::opencl::OpenCl;
//! use moorage::memory::Chunk;
//!
//! let device = OpenCl::open(0)?;
//! let chunk = Chunk::new(device.source(Kind::Device)?, 1 << 20, 256)?;
//! let stream = device.stream()?;
//! // Build a kernel in `device.raw_context()`, give it `chunk.span().address` with
//! // `clSetKernelArgSVMPointer`, and enqueue it on `stream.raw()`.
//! stream.synchronize()?;
//! # Ok::<(), moorage::Error>(())
//! ```
//!
//! # Devices
//!
//! Devices of OpenCL 2.0 or later that have SVM are numbered from 0 across all platforms, in the
//! loader's order. Others get no number. The list is made once in a process.
//!
//! Each device has one context, which every [`OpenCl::open`] of it shares and which lasts as long
//! as the process. Drivers do not survive `fork`: once the parent has listed its devices, a
//! child's calls give [`Error::Forked`](crate::Error::Forked).
//!
//! # Memory
//!
//! | Kind | Is | The CPU |
//! |---|---|---|
//! | `Device` | coarse-grained SVM | does not touch it |
//! | `Managed`, `Pinned` | fine-grained SVM, zeroed | reads and writes it without mapping |
//!
//! OpenCL cannot ask for page-locked SVM, so `Pinned` differs from `Managed` only in name, and the
//! driver decides where both live. A device without fine-grained SVM has neither.
//!
//! Pools grow by segments, none above [`OpenCl::largest_allocation`]. Any alignment works. One
//! that the driver does not meet by itself costs that many more bytes in each segment.
//!
//! # Streams
//!
//! A stream is an in-order command queue. It fills and copies its own device's memory and host
//! memory, but not the SVM of another device. Each command is flushed, so it starts without
//! anyone waiting for it. A stream waits for another of the same device inside the driver; waiting
//! for any other stream blocks the caller.
//!
//! A fence whose event fails is an error for good. OpenCL leaves it to the driver whether a failed
//! command also fails events recorded after it ended, so a fence that passes says that the work is
//! over, and not that every kernel succeeded.
//!
//! # Kernels
//!
//! A kernel that follows pointers into allocations other than its arguments must declare them,
//! with `clSetKernelExecInfo` and `CL_KERNEL_EXEC_INFO_SVM_PTRS`. One address in each segment is
//! enough.

mod api;
mod catalog;
mod context;
mod device;
mod event;
mod queue;
mod source;

pub use catalog::DeviceType;
pub use device::OpenCl;
pub use queue::CommandQueue;
