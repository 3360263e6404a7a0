//! When a fence gets its event, what it then waits for, and what it holds back.

mod captures;
mod kept;
mod open;
mod order;
mod pending;
mod probes;
mod prompt;
mod races;
#[expect(dead_code, reason = "the tests of pools use the rest")]
#[path = "../pool/support.rs"]
mod support;
mod twins;
