//! Test doubles of `libcuda` and `libamdhip64`, built on [`sim`](moorage::backend::sim).
//!
//! One shared library exports both sets of functions. Put it in a driver's place with
//! `scripts/with-double`, or from a test with [`Double::apply`].
//!
//! The folder `runtime` holds a double of `libcudart` over this one, on which PyTorch's CUDA build
//! runs. It is C, and `scripts/with-runtime-double` builds it.
//!
//! Each stream runs on a thread of its own. Device memory starts dirty, and faults when the CPU
//! touches it. A call that breaks a driver's rule gets that driver's status. Where a driver would
//! crash or corrupt memory instead, the double says why and aborts the process.
//!
//! A stream's callback may not call the driver. The copies of a batch run last first.
//!
//! Mapped memory is freed only once its handles, its mappings and its exported files are gone.
//!
//! Captures fork and join through events, and a launch runs nodes that race in the wrong order. A HIP
//! event follows its stream, as the version of ROCm that is played does.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `MOORAGE_DOUBLE` | `cuda`, `hip5`, `hip6` or `hip7` | `cuda` |
//! | `MOORAGE_DOUBLE_VERSION` | another minor version of that ROCm, or any of CUDA | 12.9, 5.7, 6.3 or 7.1 |
//! | `MOORAGE_DOUBLE_QUIRKS` | any of those in `settings.rs`, such as `blocking-free` and `no-peers`, with commas | |
//! | `MOORAGE_DOUBLE_GPUS` | how many GPUs, up to 8 | 2 |
//! | `MOORAGE_DOUBLE_MEMORY` | the device memory of each | 4GiB |
//! | `MOORAGE_DOUBLE_MISALIGN` | if set, large allocations too are aligned to only 256 bytes | |
//! | `MOORAGE_DOUBLE_STUB` | the file name under which it acts as a toolkit's stub | |
//!
//! It compiles no PTX: the one kernel that it can launch is [`ADD_U32_PTX`]. Its other
//! contexts are only names for the primary one. Its timings say nothing about a driver's.

mod access;
mod allocate;
mod capture;
mod context;
mod control;
mod device;
mod dma_buf;
mod entry;
mod event;
mod exported;
mod graph;
mod install;
mod ipc;
mod kernel;
mod lookup;
mod mapping;
mod peers;
mod pointer;
mod settings;
mod state;
mod status;
mod stream;
mod transfer;

pub use install::Double;
pub use kernel::ADD_U32_PTX;
