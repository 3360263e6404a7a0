//! UCX's RDMA path, on the software card of `scripts/soft-roce`. Each test runs in a process of
//! its own, as root.

#![cfg(feature = "ucx")]

mod failures;
#[allow(dead_code, unused, reason = "the tests without a card use the rest")]
#[path = "../ucx/harness.rs"]
mod harness;
mod heap;
mod keys;
mod limits;
mod losses;
mod overlap;
mod registered_pages;
#[path = "../uring/sleep.rs"]
mod sleep;
mod support;
mod transfers;
