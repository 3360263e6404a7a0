//! The host backend, against what the kernel reports.

mod chunks;
mod kernel;
mod pinning;
mod ranges;
mod stream;
