//! Work on whole requests: frozen buffers, parts, batches, peers and awaiting.

mod acquiring;
mod adopted;
mod batch_copies;
mod batch_guards;
mod batch_loans;
#[expect(dead_code, reason = "the tests of graphs use the rest")]
#[path = "../graphs/capturing.rs"]
mod capturing;
#[path = "../stress/counting.rs"]
mod counting;
mod frozen;
mod list_wire;
mod parts;
mod peers;
#[expect(dead_code, reason = "the tests of io_uring use the rest")]
#[path = "../uring/process.rs"]
mod process;
mod quarantine;
mod rig;
mod sleeping;
#[expect(dead_code, reason = "the tests of pools use the rest")]
#[path = "../pool/support.rs"]
mod support;
mod transfers;
mod waking;
