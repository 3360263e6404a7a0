//! Getting memory back from peers that die or stop.

use std::fs;

use moorage::backend::ucx::Ucx;
use moorage::region::Direction;
use moorage::{Error, Peer};
use rustix::process::Signal;

use crate::blocks::*;
use crate::deaths::*;
use crate::harness::*;
use crate::lists::where_the_owner_must_help;
use crate::partner::*;

on_every_path!(
    a_killed_reader_gives_its_loan_back,
    a_killed_writer_gives_its_loan_back,
    a_killed_lender_fails_our_transfers
);
on_both_transports!(no_block_is_lost_to_100_killed_peers, a_link_lasts_as_long_as_its_last_user);
where_the_owner_must_help!(a_lender_that_stops_and_dies_fails_our_transfers);

fn kill_one_of_two_borrowers(settings: Settings, backing: Backing, direction: Direction) {
    with_partners(settings, || {
        let (ucx, other_peer) = (detecting(), Peer::new());
        let [pool, others_pool] = [(); 2].map(|()| block_pool(&ucx, backing, BLOCKS));
        let others_link = ucx.link().unwrap();
        let (other, others_rma) = Partner::linked(&others_link);
        let list = other.lend(backing);
        (0..3).for_each(|_| kill_a_borrower(&ucx, &pool, direction));
        let mut blocks = filled(&pool, BLOCKS, 0);
        get(&mut blocks, &list, &*others_rma).wait_timeout(LONG).unwrap();
        assert!(hold(&blocks, THEIRS));
        drop(blocks);
        other.repeat(&ucx, direction, &lend_all(&others_pool, &other_peer));
        kill_a_borrower(&ucx, &pool, direction);
        serve_for(&ucx, SHORT);
        assert!(!other.has_answered(), "the other peer's transfer failed");
    });
}

fn a_killed_reader_gives_its_loan_back(settings: Settings, backing: Backing) {
    kill_one_of_two_borrowers(settings, backing, Direction::Get);
}

fn a_killed_writer_gives_its_loan_back(settings: Settings, backing: Backing) {
    kill_one_of_two_borrowers(settings, backing, Direction::Put);
}

/// That filling of the heap is one which UCX would take for a pointer.
#[test]
#[ignore = "needs UCX"]
fn answers_that_are_queued_for_a_killed_reader_are_dropped_safely() {
    let settings = &[("UCX_TLS", "self,mm"), ("MALLOC_PERTURB_", "253")];
    kill_one_of_two_borrowers(settings, Backing::Registered, Direction::Get);
}

fn resident_bytes() -> usize {
    let pages = fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

fn no_block_is_lost_to_100_killed_peers(settings: Settings) {
    with_partners(settings, || {
        // SAFETY: it only sets a timer. Starting UCX 100 times is slow on a loaded machine.
        unsafe { libc::alarm(600) };
        // The thread is answering the peer as that dies, which UCX alone often does not survive.
        let ucx = Ucx::builder().survive_tcp_resets().progress_thread(SHORT).open().unwrap();
        let pool = block_pool(&ucx, Backing::Allocated, BLOCKS);
        let [(early, resident_early), (late, resident_late)] = [20, 80].map(|count| {
            let directions = [Direction::Get, Direction::Put].into_iter().cycle();
            directions.take(count).for_each(|it| kill_a_borrower(&ucx, &pool, it));
            (resources(), resident_bytes())
        });
        assert_eq!((free_blocks(&pool), pool.stats().quarantined), (BLOCKS, 0));
        assert_eq!(early, late);
        assert!(resident_late < resident_early + (8 << 20), "{resident_early} {resident_late}");
    });
}

#[test]
#[ignore = "needs UCX"]
fn over_tcp_nothing_lands_from_a_peer_that_lives_on() {
    with_partners(TCP, cut_off_a_living_writer);
}

mod a_peer_that_lives_on_is_not_disconnected {
    crate::harness::on_every_path!(@ a_peer_that_lives_on_is_not_disconnected:
        allocated SHM Allocated, registered SHM Registered);
}

fn a_peer_that_lives_on_is_not_disconnected(settings: Settings, backing: Backing) {
    with_partners(settings, || {
        let ucx = detecting();
        let pool = block_pool(&ucx, backing, BLOCKS);
        let (partner, link, peer) = stopped_writer(&ucx, &pool);
        let refusal = link.disconnect(SHORT).unwrap_err();
        assert!(matches!(refusal, Error::Timeout { what, .. } if what.contains("process to end")));
        partner.signal(Signal::CONT);
        serve_for(&ucx, SHORT);
        assert!(!partner.has_answered(), "the refusal broke the link");
        partner.signal(Signal::KILL);
        link.disconnect(LONG).unwrap();
        recall_and_watch(&pool, &peer, || serve_for(&ucx, SHORT));
    });
}

fn a_killed_lender_fails_our_transfers(settings: Settings, backing: Backing) {
    with_partners(settings, || outlive_linked_lenders(backing));
}

fn a_lender_that_stops_and_dies_fails_our_transfers(settings: Settings) {
    with_partners(settings, || {
        let ucx = detecting();
        let (link, pool) = (ucx.link().unwrap(), block_pool(&ucx, Backing::Registered, 2 * BLOCKS));
        let (partner, rma) = Partner::linked(&link);
        let list = partner.lend(Backing::Registered);
        rma.establish(LONG).unwrap();
        // SAFETY: the list is the partner's.
        let window = unsafe { list.describe_entry(0).unwrap().open(&*rma) }.unwrap();
        partner.stop();
        let transfer = get(&mut filled(&pool, BLOCKS, 0), &list, &*rma);
        drop(put(&filled(&pool, BLOCKS, 0), &list, &*rma));
        assert!(matches!(transfer.wait_timeout(SHORT), Err(Error::Timeout { .. })));
        drop(partner);
        assert!(matches!(transfer.wait_timeout(LONG), Err(Error::Driver { .. })));
        assert_eq!(free_blocks(&pool), 2 * BLOCKS);
        // SAFETY: the local bytes are never freed.
        assert!(unsafe { window.get(leaked(8), 0) }.is_err() && window.flush(LONG).is_err());
    });
}

fn outlive_unlinked_lenders(settings: Settings, detects: bool) {
    with_partners(settings, || {
        for direction in [Direction::Get, Direction::Put] {
            // A peer that dies as it writes to a worker's queue in shared memory blocks that for good.
            let ucx = if detects { detecting() } else { Ucx::open().unwrap() };
            let (partner, rma) = Partner::unlinked(&ucx, detects);
            let pool = outlive_a_lender(&ucx, partner, &*rma, Backing::Registered, direction);
            let is_quarantined = || !detects && pool.stats().quarantined == BLOCKS * BLOCK;
            drive(&[&ucx], || free_blocks(&pool) == BLOCKS || is_quarantined());
        }
    });
}

#[test]
#[ignore = "needs UCX"]
fn without_a_link_tcp_notices_a_killed_lender() {
    outlive_unlinked_lenders(TCP, false);
}

#[test]
#[ignore = "needs UCX"]
fn without_a_link_shared_memory_notices_a_killed_lender_on_request() {
    outlive_unlinked_lenders(&[("UCX_TLS", "self,sm"), ("UCX_KEEPALIVE_INTERVAL", "10ms")], true);
}

#[test]
#[ignore = "needs UCX"]
fn without_a_link_tcp_gives_the_blocks_back_on_request() {
    outlive_unlinked_lenders(TCP, true);
}

/// UCX 1.22 reads through CMA, and so fails. 1.13 waits for the dead peer's help.
#[test]
#[ignore = "needs UCX"]
fn without_detection_a_dead_lender_aborts_nothing_and_blocks_wait_for_ucx() {
    with_partners(SHM, || {
        let ucx = Ucx::open().unwrap();
        let (mut partner, rma) = Partner::unlinked(&ucx, false);
        let pool = block_pool(&ucx, Backing::Registered, BLOCKS);
        let list = partner.lend(Backing::Registered);
        get(&mut filled(&pool, BLOCKS, 0), &list, &*rma).wait_timeout(LONG).unwrap();
        partner.stop();
        let transfer = get(&mut filled(&pool, BLOCKS, 0), &list, &*rma);
        partner.kill();
        match transfer.wait_timeout(4 * SHORT).unwrap_err() {
            Error::Timeout { .. } => assert_eq!(free_blocks(&pool), 0),
            _ => drive(&[&ucx], || free_blocks(&pool) == BLOCKS),
        }
    });
}

fn a_link_lasts_as_long_as_its_last_user(settings: Settings) {
    with_partners(settings, || {
        let ucx = detecting();
        let pool = block_pool(&ucx, Backing::Registered, BLOCKS);
        let (mut blocks, before) = (filled(&pool, BLOCKS, 0), resources());
        let link = ucx.link().unwrap();
        let (partner, rma) = Partner::linked(&link);
        let transfer = get(&mut blocks, &partner.lend(Backing::Registered), &*rma);
        drop((link, rma));
        transfer.wait_timeout(LONG).unwrap();
        assert!(hold(&blocks, THEIRS));
        // One more file is the socket to the partner.
        drive(&[&ucx], || resources() == [before[0] + 1, before[1]]);
    });
}

#[test]
#[ignore = "needs UCX"]
fn misuse_of_a_link_is_refused_by_name() {
    isolated(SHM, || {
        let is_refused =
            |error: Error, words| assert!(error.to_string().contains(words), "{error}");
        is_refused(Ucx::open().unwrap().link().unwrap_err(), "detect_dead_peers");
        let ucx = detecting();
        let [link, other] = [(); 2].map(|()| ucx.link().unwrap());
        is_refused(link.disconnect(LONG).unwrap_err(), "never connected");
        // SAFETY: each address is refused, or is the other link's.
        unsafe {
            is_refused(link.connect(&ucx.address()).unwrap_err(), "`Link::address`");
            link.connect(&other.address()).unwrap();
            is_refused(link.connect(&other.address()).unwrap_err(), "connected or disconnected");
        }
    });
}
