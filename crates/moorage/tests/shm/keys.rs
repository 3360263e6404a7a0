//! Reaching another process's chunk through its descriptor.

use std::time::Instant;

use moorage::backend::shm::{LocalGroup, Shm};
use moorage::memory::{Chunk, RemoteAddress, Span};
use moorage::region::{Domains, Region, Window};
use moorage::symmetric::Group;
use moorage::{Access, Descriptor, Error, Result};

use crate::ranks::{LONG, die, in_processes, is_copy, launch_copies};
use crate::{assert_says, holdings};

const SIZE: usize = 1 << 17;

fn exposing(access: Access) -> Domains {
    // SAFETY: these tests hold no reference into a region while a peer uses it.
    unsafe { Domains::new().expose(Shm::domain(), access) }
}

/// The loan ends at once, so that a test can take the memory away from under a key.
fn describe(region: &Region, access: Access) -> Descriptor {
    let (descriptor, ticket) = region.lend(access).unwrap();
    // SAFETY: peers use their own mappings, which outlive the owner's.
    unsafe { ticket.complete() };
    descriptor
}

fn region(access: Access) -> (Region, Descriptor) {
    let chunk = Chunk::new(Shm::source(), SIZE, 8).unwrap();
    let region = Region::new(chunk, &exposing(access)).unwrap();
    let descriptor = describe(&region, access);
    (region, descriptor)
}

/// A region on each rank, and the descriptors of all.
fn regions(group: &LocalGroup) -> (Region, Vec<Descriptor>) {
    let (region, descriptor) = region(Access::REMOTE_ALL);
    let mine = descriptor.to_bytes();
    let mut all = vec![0; mine.len() * group.size()];
    group.all_gather(&mine, &mut all, LONG.into()).unwrap();
    (region, all.chunks(mine.len()).map(|bytes| Descriptor::from_bytes(bytes).unwrap()).collect())
}

fn open(descriptor: &Descriptor) -> Result<Box<dyn Window>> {
    // SAFETY: this backend made the descriptor.
    unsafe { descriptor.open(&*Shm::rma()) }
}

fn put(window: &dyn Window, offset: usize, bytes: &[u8]) -> Result<()> {
    // SAFETY: the bytes outlive the flush.
    unsafe { window.put(Span::host(bytes), offset) }.and_then(|()| window.flush(LONG))
}

fn get(window: &dyn Window, offset: usize, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![255; len];
    // SAFETY: the bytes are untouched until after the flush.
    unsafe { window.get(Span::host(&raw mut bytes[..]), offset) }?;
    window.flush(LONG).map(|()| bytes)
}

fn add(window: &dyn Window, offset: usize, value: u64) -> Result<u64> {
    // SAFETY: the window checks the right.
    unsafe { window.fetch_add(offset, value, LONG) }
}

#[test]
fn a_put_lands_in_the_owners_memory() {
    in_processes(&[2, 4], |group| {
        let (region, all) = regions(&group);
        let next = (group.rank() + 1) % group.size();
        let bytes_for =
            |rank| (0..70_000).map(|place| ((place + rank) % 251) as u8).collect::<Vec<_>>();
        // It starts and ends inside a page.
        let window = open(&all[next].part(5001, 70_000).unwrap()).unwrap();
        put(&*window, 0, &bytes_for(next)).unwrap();
        assert_eq!(get(&*window, 100, 50).unwrap(), bytes_for(next)[100..150]);
        // SAFETY: the window is open, and nobody else writes there.
        assert_eq!(unsafe { *window.mapped().unwrap().as_ptr::<u8>() }, next as u8);
        group.barrier(LONG.into()).unwrap();

        // SAFETY: the peer has finished.
        let own = unsafe { std::slice::from_raw_parts(region.span().address.as_ptr::<u8>(), SIZE) };
        assert!(own[5001..75_001] == bytes_for(group.rank()) && own[5000] == 0 && own[75_001] == 0);
        drop((window, region));
        assert_eq!(holdings(), (0, 0));
    });
}

#[test]
fn atomics_lose_nothing_between_processes() {
    in_processes(&[4], |group| {
        let (_region, all) = regions(&group);
        let window = open(&all[0]).unwrap();
        group.barrier(LONG.into()).unwrap();
        for _ in 0..20_000 {
            add(&*window, 0, 1).unwrap();
            let mut seen = 0;
            // SAFETY: the key allows it.
            let swap = |seen| unsafe { window.compare_swap(8, seen, seen + 2, LONG) }.unwrap();
            while let Some(held) = Some(swap(seen)).filter(|&held| held != seen) {
                seen = held;
            }
        }
        group.barrier(LONG.into()).unwrap();
        assert_eq!([0, 8].map(|offset| add(&*window, offset, 0)), [Ok(80_000), Ok(160_000)]);
        group.barrier(LONG.into()).unwrap();
    });
}

#[test]
fn a_key_does_not_open_what_replaced_its_memory() {
    in_processes(&[2], |group| {
        let (region, old) = regions(&group);
        let peer = 1 - group.rank();
        let window = open(&old[peer]).unwrap();
        group.barrier(LONG.into()).unwrap();
        region.release().unwrap();
        let (_region, new) = regions(&group);
        assert_says(put(&*window, 0, &[1]), "stale");
        assert_says(open(&old[peer]), "does not hold its memory");
        assert_eq!(get(&*open(&new[peer]).unwrap(), 0, 1), Ok(vec![0]));
        group.barrier(LONG.into()).unwrap();
    });
}

#[test]
fn the_key_of_a_killed_owner_opens_nothing() {
    if !is_copy() {
        let (outcome, passed) = launch_copies(2);
        assert_says(outcome, "rank 1 ended with signal: 9");
        return assert_eq!(passed, 1);
    }
    let group = LocalGroup::from_env().unwrap();
    let (_region, all) = regions(&group);
    let window = open(&all[1]).unwrap();
    group.barrier(LONG.into()).unwrap();
    if group.rank() == 1 {
        die();
    }
    assert_says(group.barrier(LONG.into()), "rank 1 died");
    let start = Instant::now();
    while !matches!(open(&all[1]), Err(Error::Invalid { .. })) {
        assert!(start.elapsed() < LONG);
    }
    assert_eq!(get(&*window, 0, 1), Ok(vec![0]));
}

#[test]
fn registering_again_does_not_revive_a_key() {
    let (mut region, old) = region(Access::REMOTE_ALL);
    let window = open(&old).unwrap();
    region.set_domains(&Domains::new()).unwrap();
    region.set_domains(&exposing(Access::REMOTE_ALL)).unwrap();
    assert_says(add(&*window, 0, 1), "stale");
    assert_says(open(&old), "stale");
    assert_eq!(add(&*open(&describe(&region, Access::REMOTE_ALL)).unwrap(), 0, 1), Ok(0));
}

#[test]
fn a_key_gives_only_its_rights() {
    for right in [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        let (_region, descriptor) = region(right);
        let window = open(&descriptor).unwrap();
        assert_eq!(get(&*window, 0, 8).is_ok(), right == Access::REMOTE_READ);
        assert_eq!(put(&*window, 0, &[1]).is_ok(), right == Access::REMOTE_WRITE);
        assert_eq!(add(&*window, 0, 1).is_ok(), right == Access::REMOTE_ATOMIC);
        assert_eq!(window.mapped(), None);
    }
}

#[test]
fn bounds_and_alignment_are_checked() {
    let (_region, descriptor) = region(Access::REMOTE_ALL);
    let window = open(&descriptor.part(4, 100).unwrap()).unwrap();
    assert_says(put(&*window, 99, &[1, 2]), "out of bounds");
    assert_says(get(&*window, usize::MAX, 2), "out of bounds");
    assert_says(add(&*window, 100, 1), "out of bounds");
    assert_says(add(&*window, 0, 1), "multiple of 8");
    assert_eq!(add(&*window, 4, 1), Ok(0));
    put(&*open(&descriptor.part(SIZE, 0).unwrap()).unwrap(), 0, &[]).unwrap();

    let (key, start) = (descriptor.key("shm").unwrap(), descriptor.address().0);
    // SAFETY: this backend checks the key and the range before it maps anything.
    let open = |key, address, len| unsafe { Shm::rma().open(key, RemoteAddress(address), len) };
    assert_says(open(key, start - 1, 8), "out of bounds");
    assert_says(open(key, start + 1, SIZE), "out of bounds");
    (0..key.len()).for_each(|len| assert_says(open(&key[..len], start, 8), "damaged"));
}

#[test]
fn the_domain_takes_shared_memory_alone_and_512_keys_a_chunk() {
    let (domains, private) = (exposing(Access::REMOTE_ALL), [0_u8; 64]);
    let chunk = Chunk::new(Shm::source(), SIZE, 8).unwrap();
    // SAFETY: both spans outlive their regions.
    let borrow = |span| unsafe { Region::borrow(span, &domains) };
    assert_says(borrow(Span::host(&private[..])), "not shared memory");
    let mut regions: Vec<_> = (0..512).map(|_| borrow(chunk.span()).unwrap()).collect();
    assert!(borrow(chunk.span()).unwrap_err().is_exhaustion());
    regions.swap_remove(100);
    borrow(chunk.span()).unwrap();
}
