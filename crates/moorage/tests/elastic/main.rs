//! Pools that are registered by pages, sleep, and have limits that move.

#[expect(dead_code, reason = "the tests of graphs use the rest")]
#[path = "../graphs/capturing.rs"]
mod capturing;
mod footprint;
mod keys;
mod limits;
mod obstacles;
mod pins;
mod registered;
mod sleep;
#[expect(dead_code, reason = "the tests of pools use the rest")]
#[path = "../pool/support.rs"]
mod support;
mod waking;
