//! UCX's RDMA path, on the software card of `scripts/soft-roce`. Each test runs in a process of
//! its own, as root.

#![cfg(feature = "ucx")]

#[allow(dead_code, reason = "the tests without a card use the rest")]
#[path = "../ucx/blocks.rs"]
mod blocks;
#[allow(dead_code, reason = "the tests without a card use the rest")]
#[path = "../ucx/deaths.rs"]
mod deaths;
mod failures;
#[allow(dead_code, unused, reason = "the tests without a card use the rest")]
#[path = "../ucx/harness.rs"]
mod harness;
mod heap;
mod keys;
mod limits;
mod lists;
mod losses;
mod overlap;
#[allow(dead_code, reason = "the tests without a card use the rest")]
#[path = "../ucx/partner.rs"]
mod partner;
mod registered_pages;
#[path = "../uring/sleep.rs"]
mod sleep;
mod support;
mod transfers;
