//! Transfers that cannot end yet, because their lender has been stopped.

use std::time::Duration;
use std::{fs, thread};

use moorage::backend::nixl::Nixl;
use moorage::memory::Span;
use moorage::region::{Direction, Transfer};
use moorage::{Access, Batch, Buffer, Error, ListDescriptor, Ticket};

use crate::harness::*;

pub(crate) const BLOCKS: usize = 100;

pub(crate) fn lend_once(nixl: &Nixl, channel: &Channel) {
    let mut blocks = acquire(&block_pool(nixl), BLOCKS);
    fill(&mut blocks, 1);
    channel.lend(&mut blocks);
}

fn get(lender: &Lender, list: &ListDescriptor, blocks: &mut [Buffer]) -> moorage::Result<Transfer> {
    // SAFETY: the lender made the list, and its loan lasts until `done` or its death.
    unsafe { Batch::new().write(blocks).get(list, &lender.connection) }
}

/// Reads the lender's list once, so that they are connected, and then stops it.
pub(crate) fn connect_and_stop(lender: &Lender, blocks: &mut [Buffer]) -> ListDescriptor {
    let list = lender.list();
    get(lender, &list, blocks).unwrap().wait_timeout(LONG).unwrap();
    verify(blocks, 1);
    fill(blocks, 0);
    lender.stop();
    list
}

/// What the kernel says of the polling thread, if there is one.
fn polling_thread() -> Option<String> {
    let status = |task: fs::DirEntry| fs::read_to_string(task.path().join("status"));
    let mut statuses = fs::read_dir("/proc/self/task").unwrap().flatten().flat_map(status);
    statuses.find(|status| status.starts_with("Name:\tmoorage-nixl\n"))
}

fn has_polling_thread() -> bool {
    polling_thread().is_some()
}

#[test]
#[ignore = "needs NIXL"]
fn the_polling_thread_takes_no_signals() {
    in_two_processes(TCP, lend_once, |nixl, lender| {
        let mut blocks = acquire(&block_pool(nixl), BLOCKS);
        let list = connect_and_stop(lender, &mut blocks);
        drop(get(lender, &list, &mut blocks).unwrap());
        eventually(has_polling_thread);
        let status = polling_thread().unwrap();
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
        assert_ne!(u64::from_str_radix(blocked, 16).unwrap() & 1 << (libc::SIGTERM - 1), 0);
        lender.resume();
        blocks[0].wait().unwrap();
        lender.done();
    });
}

#[test]
#[ignore = "needs NIXL"]
fn an_awaited_transfer_sleeps_until_its_end() {
    in_two_processes(TCP, lend_once, |nixl, lender| {
        let mut blocks = acquire(&block_pool(nixl), BLOCKS);
        let list = connect_and_stop(lender, &mut blocks);
        let transfer = get(lender, &list, &mut blocks).unwrap();
        assert!(matches!(transfer.wait_timeout(SHORT), Err(Error::Timeout { .. })));
        assert!(!has_polling_thread());
        let (outcome, polls) = thread::scope(|scope| {
            scope.spawn(|| {
                eventually(has_polling_thread);
                thread::sleep(Duration::from_millis(300));
                lender.resume();
            });
            block_on(transfer)
        });
        outcome.unwrap();
        assert!(polls <= 3, "{polls} polls");
        verify(&blocks, 1);
        eventually(|| !has_polling_thread());
        lender.done();
    });
}

#[test]
#[ignore = "needs NIXL"]
fn a_dropped_transfer_keeps_its_blocks_until_it_ends_unattended() {
    in_two_processes(TCP, lend_once, |nixl, lender| {
        let mut blocks = acquire(&block_pool(nixl), BLOCKS);
        let list = connect_and_stop(lender, &mut blocks);
        let spans: Vec<_> = blocks.iter().map(Buffer::span).collect();
        let (ticket, fence) = Ticket::new();
        // SAFETY: the loan lasts until `done`, and the blocks are untouched until the fence passes.
        drop(unsafe { list.transfer(Direction::Get, &spans, &lender.connection, ticket) }.unwrap());
        assert!(!fence.wait_timeout(SHORT).unwrap());
        lender.resume();
        assert!(fence.wait_timeout(LONG).unwrap());
        verify(&blocks, 1);
        lender.done();
    });
}

#[test]
#[ignore = "needs NIXL"]
fn a_transfer_ends_while_one_with_another_peer_cannot() {
    in_two_processes(TCP, lend_once, |nixl, lender| {
        let pool = block_pool(nixl);
        let (mut blocks, mut source) = (acquire(&pool, BLOCKS), acquire(&pool, 3));
        let list = connect_and_stop(lender, &mut blocks);
        let stuck = get(lender, &list, &mut blocks).unwrap();

        fill(&mut source, 2);
        let (loan, ticket) = Batch::new().read(&source).lend(Access::REMOTE_READ).unwrap();
        let mut copy = acquire(&pool, 3);
        // SAFETY: the address and the list are our own, and the loan outlasts the transfer.
        unsafe {
            let own = nixl.connect(&nixl.address()).unwrap();
            let transfer = Batch::new().write(&mut copy).get(loan.descriptor(), &own).unwrap();
            transfer.wait_timeout(LONG).unwrap();
            ticket.complete();
        }
        verify(&copy, 2);
        assert!(!stuck.poll().unwrap());
        lender.resume();
        stuck.wait_timeout(LONG).unwrap();
        lender.done();
    });
}

#[test]
#[ignore = "needs NIXL"]
fn memory_under_an_unflushed_get_stays_registered() {
    in_two_processes(TCP, lend_once, |nixl, lender| {
        let list = connect_and_stop(lender, &mut acquire(&block_pool(nixl), BLOCKS));
        let mut bytes = vec![0_u8; BLOCK];
        let local = Span::host(&raw mut *bytes);
        // SAFETY: the bytes outlive the registration and the flush, and the loan lasts until `done`.
        let (registration, window) = unsafe {
            let registration = nixl.domain().register(local, Access::LOCAL).unwrap();
            let window = list.describe_entry(0).unwrap().open(&lender.connection).unwrap();
            window.get(local, 0).unwrap();
            (registration, window)
        };
        assert!(matches!(window.flush(SHORT), Err(Error::Timeout { .. })));
        assert_eq!(registration.revoke(), Err(Error::Busy("a NIXL transfer")));
        lender.resume();
        window.flush(LONG).unwrap();
        registration.revoke().unwrap();
        assert!(bytes == pattern(BLOCK, 1 << 16));
        lender.done();
    });
}

#[test]
#[ignore = "needs NIXL"]
fn a_killed_lender_fails_its_transfers_frees_their_blocks_and_can_be_replaced() {
    in_two_processes(TCP, lend_once, |nixl, lender| {
        let pool = block_pool(nixl);
        let (mut first, mut second) = (acquire(&pool, BLOCKS), acquire(&pool, BLOCKS));
        let list = connect_and_stop(lender, &mut first);
        let transfers = [&mut first, &mut second].map(|it| get(lender, &list, it).unwrap());
        lender.kill();
        for transfer in transfers {
            assert_fails_with(block_on(transfer).0, "the connection to \"lender/");
        }
        assert_fails_with(get(lender, &list, &mut first), "\"lender\" is not available");
        drop((first, second));
        pool.trim().unwrap();
        assert_eq!(pool.stats().reserved, 0);

        let (successor, mut blocks) = (Lender::start(nixl), acquire(&pool, BLOCKS));
        assert_fails_with(get(&successor, &list, &mut blocks), "not this connection's agent");
        get(&successor, &successor.list(), &mut blocks).unwrap().wait_timeout(LONG).unwrap();
        verify(&blocks, 1);
        successor.done();
    });
}

#[test]
#[ignore = "needs NIXL"]
fn a_lender_that_died_while_idle_costs_no_blocks_whether_or_not_its_keys_were_loaded() {
    in_two_processes(TCP, lend_once, |nixl, first| {
        let pool = block_pool(nixl);
        for (lender, entries) in [(first, 1), (&mut Lender::start(nixl), BLOCKS)] {
            let (list, mut blocks) = (lender.list(), acquire(&pool, entries));
            let front = list.select(0..1).unwrap();
            get(lender, &front, &mut blocks[..1]).unwrap().wait_timeout(LONG).unwrap();
            lender.kill();
            // Time for NIXL's thread to see the socket close.
            thread::sleep(Duration::from_millis(300));
            let transfer = get(lender, &list.select(0..entries).unwrap(), &mut blocks);
            assert_fails_with(transfer.and_then(|it| it.wait_timeout(LONG)), "\"lender");
        }
        pool.trim().unwrap();
        assert_eq!(pool.stats().reserved, 0);
    });
}
