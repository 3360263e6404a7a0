//! Batches between two processes whose agents met before there was any memory.

use moorage::backend::host::Host;
use moorage::backend::nixl::Nixl;
use moorage::{Batch, Buffer, Kind, ListDescriptor, Pool};

use crate::harness::*;
use crate::sleep::{elastic, while_asleep};

/// The lender's half of a round: the borrower reads one pattern, and writes the next.
fn lend(channel: &Channel, buffers: &mut [Buffer], round: usize) -> ListDescriptor {
    fill(buffers, 2 * round);
    let list = channel.lend(buffers);
    verify(buffers, 2 * round + 1);
    list
}

/// The borrower's half, with a buffer from `alloc` for each entry.
fn borrow(lender: &Lender, round: usize, alloc: impl FnMut(usize) -> Buffer) {
    let (list, rma) = (lender.list(), &lender.connection);
    let mut buffers: Vec<_> = list.entries().iter().map(|entry| entry.len).map(alloc).collect();
    // SAFETY: the lender made the list, and its loan lasts until `done`.
    let get = unsafe { Batch::new().write(&mut buffers).get(&list, rma) }.unwrap();
    get.wait_timeout(LONG).unwrap();
    verify(&buffers, 2 * round);
    fill(&mut buffers, 2 * round + 1);
    // SAFETY: as above.
    block_on(unsafe { Batch::new().read(&buffers).put(&list, rma) }.unwrap()).0.unwrap();
    lender.done();
}

fn blocks_arrive_after_growth_trim_and_regrowth(settings: Settings) {
    let lender = |nixl: &Nixl, channel: &Channel| {
        let pool = block_pool(nixl);
        let mut blocks = acquire(&pool, 10);
        assert_eq!(lend(channel, &mut blocks, 0).groups().len(), 1);

        blocks.extend(acquire(&pool, 1014));
        fastrand::Rng::with_seed(1).shuffle(&mut blocks[..512]);
        let grown = lend(channel, &mut blocks, 1);
        assert_eq!(grown.groups().len(), 16);

        drop(blocks);
        pool.trim().unwrap();
        assert_eq!(pool.stats().reserved, 0);
        let regrown = lend(channel, &mut acquire(&pool, 1024), 2);
        let is_new = |generation| grown.groups().iter().all(|old| old.generation() != generation);
        assert!(regrown.groups().iter().all(|group| is_new(group.generation())));
    };
    in_two_processes(settings, lender, |nixl, lender| {
        let pool = block_pool(nixl);
        (0..3).for_each(|round| borrow(lender, round, |_| pool.acquire().unwrap()));
    });
}

#[test]
#[ignore = "needs NIXL"]
fn blocks_arrive_after_growth_trim_and_regrowth_over_tcp() {
    blocks_arrive_after_growth_trim_and_regrowth(TCP);
}

#[test]
#[ignore = "needs NIXL"]
fn blocks_arrive_after_growth_trim_and_regrowth_with_shared_memory_allowed() {
    blocks_arrive_after_growth_trim_and_regrowth(SHM);
}

#[test]
#[ignore = "needs NIXL"]
fn pages_arrive_after_a_trim_and_from_the_same_addresses_after_a_sleep() {
    let lender = |nixl: &Nixl, channel: &Channel| {
        let pool = elastic().domains(exposing(nixl)).build().unwrap();
        let alloc = |lens: [usize; 3]| lens.map(|len| pool.alloc(len).unwrap());
        lend(channel, &mut alloc([3 << 20, 100, 9 << 20]), 0);
        pool.trim().unwrap();
        assert_eq!(pool.reserved(), 0);

        let mut buffers = alloc([11 << 20, 700_000, 1 << 20]);
        let second = lend(channel, &mut buffers, 1);

        // SAFETY: no slice is alive.
        unsafe { while_asleep(&pool, || ()) };
        assert!(!pool.is_current(&second.groups()[0]));
        assert_eq!(lend(channel, &mut buffers, 2).entries(), second.entries());
    };
    in_two_processes(TCP, lender, |nixl, lender| {
        let pool = elastic().domains(exposing(nixl)).build().unwrap();
        (0..3).for_each(|round| borrow(lender, round, |len| pool.alloc(len).unwrap()));
    });
}

#[test]
#[ignore = "needs NIXL"]
fn a_batch_may_mix_pinned_unregistered_and_empty_buffers() {
    let pool = |kind| Pool::builder(Host::source(kind).unwrap());
    let lender = |nixl: &Nixl, channel: &Channel| {
        let pool = pool(Kind::Host).domains(exposing(nixl)).build().unwrap();
        lend(channel, &mut [4096, 4096, 0, 1, 70_000, 4096].map(|len| pool.alloc(len).unwrap()), 0);
    };
    in_two_processes(TCP, lender, |nixl, lender| {
        let pools = [pool(Kind::Pinned).require(nixl.domain()), pool(Kind::Host)];
        let pools = pools.map(|pool| pool.build().unwrap());
        let mut in_turn = pools.iter().cycle();
        borrow(lender, 0, |len| in_turn.next().unwrap().alloc(len).unwrap());
    });
}
