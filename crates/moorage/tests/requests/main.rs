//! Work on whole requests: frozen buffers, parts, batches, peers and awaiting.

#[path = "../stress/counting.rs"]
mod counting;
mod list_wire;
#[expect(dead_code, reason = "the tests of pools use the rest")]
#[path = "../pool/support.rs"]
mod support;
mod transfers;
