//! Requests that NIXL refuses on a healthy connection, when some of their ranges are under way.

use std::env;
use std::path::Path;
use std::process::Command;

use moorage::region::Direction;
use moorage::{Buffer, Ticket};

use crate::harness::*;
use crate::in_flight::{BLOCKS, connect_and_stop, lend_once};

const REFUSING: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/libnixl_refusing.so");
const SETTINGS: Settings = &[TCP[0], ("MOORAGE_NIXL_LIBRARY", REFUSING)];

fn build_refusing_library() {
    let nixl = env::var("MOORAGE_NIXL_LIBRARY").unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nixl/refused_posts.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", REFUSING, source, "-Wl,--no-as-needed", &nixl]);
    compiler.arg(format!("-Wl,-rpath,{}", Path::new(&nixl).parent().unwrap().display()));
    assert!(compiler.status().unwrap().success());
}

#[test]
#[ignore = "needs NIXL and a C compiler"]
fn a_refused_get_keeps_its_blocks_until_it_is_known_to_be_over() {
    if is_first_process() {
        build_refusing_library();
    }
    in_two_processes(SETTINGS, lend_once, |nixl, lender| {
        let mut blocks = acquire(&block_pool(nixl), BLOCKS);
        let list = connect_and_stop(lender, &mut blocks);
        let spans: Vec<_> = blocks.iter().map(Buffer::span).collect();
        let (ticket, fence) = Ticket::new();
        // SAFETY: the loan and the blocks last until the ticket is completed.
        let transfer = unsafe { list.transfer(Direction::Get, &spans, &lender.connection, ticket) };

        // A request behind the refused one tells when that is over.
        assert_eq!(fence.poll(), Ok(false));
        lender.resume();
        assert_fails_with(transfer.unwrap().wait_timeout(LONG), "nixl_capi_post_xfer_req");
        assert_eq!(fence.poll(), Ok(true));
        lender.done();
    });
}
