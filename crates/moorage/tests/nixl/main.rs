//! The NIXL backend, against the real library.
//!
//! Each test runs again in a process of its own, since NIXL reads its settings from the environment.
//! Those that load NIXL need a network namespace that has only loopback, as `.ci/run nixl` makes.

#![cfg(feature = "nixl")]

mod agents;
mod batches;
#[cfg(feature = "ucx")]
mod beside_ucx;
mod harness;
mod in_flight;
mod keys;
mod raw;
mod refused_posts;
#[path = "../uring/sleep.rs"]
mod sleep;
