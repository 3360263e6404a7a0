//! The OpenCL backend on PoCL, a real asynchronous driver that runs on the CPU.
#![cfg(feature = "opencl")]

#[macro_use]
#[path = "../../examples/shadow_kernel/kernel.rs"]
mod kernel;

mod devices;
mod drops;
mod launches;
mod layer;
mod memory;
mod ordering;
mod raw;
mod support;
mod transfers;
