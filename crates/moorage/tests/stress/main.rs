//! Pools under stress: short of memory or addresses, beside a backlog, and in an awkward process.

mod addresses;
mod backlog;
mod backlogs;
mod caches;
mod counting;
mod errors;
mod forks;
mod latch;
mod order;
mod panics;
mod patience;
#[allow(dead_code, reason = "it is shared with another target")]
#[path = "../uring/process.rs"]
mod process;
mod rivals;
mod sandbox;
#[allow(dead_code, reason = "it is shared with another target")]
#[path = "../pool/support.rs"]
mod support;
mod symmetric;
mod trace;
