//! Lists, wakeups and links on a card.

use std::time::Duration;

use moorage::backend::{host::Host, ucx::Ucx};
use moorage::pool::BlockPool;
use moorage::region::Direction;
use moorage::{Error, Kind};

use crate::blocks::*;
use crate::deaths::*;
use crate::partner::*;
use crate::support::*;

const IMPATIENT: Settings = &[CARD[0], CARD[1], CARD[2], CARD[3], ("UCX_RC_RETRY_COUNT", "2")];

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn lists_move_from_registered_and_from_other_memory() {
    isolated(CARD, || {
        // Only the progress threads work, and they sleep between the rounds.
        let open = || Ucx::builder().progress_thread(Duration::from_millis(1)).open().unwrap();
        let (ucx, owner) = (open(), open());
        let (theirs, rma) = (block_pool(&owner, Backing::Registered, 40), connect(&ucx, &owner));
        let plain = BlockPool::builder(Host::source(Kind::Host).unwrap(), BLOCK).build().unwrap();
        for pool in [block_pool(&ucx, Backing::Registered, 40), plain] {
            let (mut lent, mut blocks) = (filled(&theirs, 40, 1), filled(&pool, 40, 0));
            get(&mut blocks, &list_of(&lent), &*rma).wait_timeout(LONG).unwrap();
            assert!(hold(&blocks, 1));
            lent.reverse();
            put(&blocks, &list_of(&lent), &*rma).wait_timeout(LONG).unwrap();
            assert!(hold(&lent, 1));
        }
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn a_list_with_a_stale_key_fails_and_the_next_one_moves() {
    isolated_with_output(CARD, || {
        let pair = Pair::new(4096);
        let pool = block_pool(&pair.ucx, Backing::Registered, 4);
        let lent = || filled(&block_pool(&pair.owner, Backing::Registered, 4), 4, 1);
        let (fresh, stale) = (lent(), list_of(&lent()));
        moorage::pool::collect();
        serving(&pair.owner, || {
            let failure = get(&mut filled(&pool, 4, 0), &stale, &*pair.rma).wait_timeout(LONG);
            assert!(matches!(failure, Err(Error::Driver { .. })), "{failure:?}");
            drive(&[&pair.ucx], || free_blocks(&pool) == 4);
            let mut blocks = filled(&pool, 4, 0);
            get(&mut blocks, &list_of(&fresh), &*pair.rma).wait_timeout(LONG).unwrap();
            assert!(hold(&blocks, 1));
        });
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn killed_peers_cost_no_blocks() {
    with_partners(IMPATIENT, || {
        let ucx = detecting();
        let pool = block_pool(&ucx, Backing::Registered, BLOCKS);
        [Direction::Get, Direction::Put]
            .into_iter()
            .for_each(|it| kill_a_borrower(&ucx, &pool, it));
        outlive_linked_lenders(Backing::Registered);
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn nothing_lands_from_a_peer_that_lives_on() {
    with_partners(IMPATIENT, cut_off_a_living_writer);
}
