//! What a descriptor opens, and what it does not.

use moorage::backend::shm::Shm;
use moorage::backend::sim::Sim;
use moorage::region::Domains;
use moorage::{Access, Descriptor, Kind, Pool};

use crate::support::*;

/// The descriptor with other bytes at `place` in its wire form.
fn altered(descriptor: &Descriptor, place: usize, bytes: &[u8]) -> Descriptor {
    let mut wire = descriptor.to_bytes();
    wire.truncate(wire.len() - 4);
    wire[place..][..bytes.len()].copy_from_slice(bytes);
    wire.extend(crc32fast::hash(&wire).to_le_bytes());
    Descriptor::from_bytes(&wire).unwrap()
}

const ADDRESS: usize = 16;
const LEN: usize = 24;
const ACCESS: usize = 40;
/// Where the bytes of the only key start.
const KEY: usize = 50;

#[test]
fn a_part_maps_its_own_bytes() {
    const PARTS: [(usize, usize); 4] = [(0, 1), (4095, 2), (MIB + 7, 2 * MIB), (5 * MIB - 1, 1)];
    let peer = Peer::start(|link| {
        let (descriptor, whole) = (link.receive(), pattern(5 * MIB));
        for (offset, len) in PARTS {
            let import = open(&descriptor.part(offset, len).unwrap()).unwrap();
            assert!(contents(&import) == whole[offset..][..len]);
        }
        assert_fails(open(&descriptor.part(9, 0).unwrap()), "its range is empty");
    });
    let (loan, ticket) = lend(&host_pool(), 5 * MIB, ALL);
    peer.link.send(loan.descriptor());
    peer.finish();
    complete(ticket);
}

#[test]
fn an_old_descriptor_does_not_map_a_later_loan_of_the_same_bytes() {
    let peer = Peer::start(|link| {
        let (old, new) = (link.receive(), link.receive());
        assert_eq!(old.address(), new.address());
        assert_fails(open(&old), "invalid descriptor: its loan has ended");
        assert_eq!(contents(&open(&new).unwrap()), pattern(100));
    });
    let pool = host_pool();
    let (loan, ticket) = lend(&pool, 100, ALL);
    peer.link.send(loan.descriptor());
    complete(ticket);
    let (loan, ticket) = loan.wait().unwrap().lend(ALL).unwrap();
    peer.link.send(loan.descriptor());
    peer.finish();
    complete(ticket);
}

#[test]
fn the_owner_checks_the_range_the_rights_and_the_secret() {
    let pool = host_pool();
    let _before = pool.alloc(4096).unwrap();
    let (loan, ticket) = lend(&pool, 4096, Access::REMOTE_READ);
    let (right, start) = (loan.descriptor(), loan.descriptor().address().0);
    for (place, number) in [(ADDRESS, start - 1), (ADDRESS, start + 1), (LEN, 4097), (LEN, 1 << 62)]
    {
        assert_fails(open(&altered(right, place, &number.to_le_bytes())), "not within its loan");
    }
    for access in [Access::REMOTE_WRITE, ALL, Access::LOCAL] {
        let outcome = open(&altered(right, ACCESS, &[access.bits()]));
        assert_fails(outcome, "and its loan is for remote read");
    }
    assert_fails(open(&altered(right, KEY + 16, &[0; 8])), "its loan has ended");
    assert_fails(open(&altered(right, KEY + 7, b"2")), "from another version");
    complete(ticket);
    assert_eq!(loan.poll(), Ok(true));
}

#[test]
fn only_a_remote_loan_of_a_shareable_pool_has_the_key() {
    let pool = host_pool();
    for (len, access) in [(100, Access::LOCAL), (0, ALL)] {
        let (loan, ticket) = lend(&pool, len, access);
        assert_fails(open(loan.descriptor()), "it has no key for sharing");
        complete(ticket);
    }
}

#[test]
fn a_source_of_other_memory_is_refused() {
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    let device = Sim::new().source(Kind::Device).unwrap();
    assert_fails(open_on(loan.descriptor(), &device), "the descriptor is of host memory");
    complete(ticket);
}

#[test]
fn the_key_stands_beside_those_of_domains() {
    // SAFETY: nobody opens the domain's key, and the import stays within the loan.
    let builder = unsafe { Pool::builder(Shm::source()).expose(Shm::domain(), ALL).shareable() };
    let (loan, ticket) = lend(&builder.build().unwrap(), 100, ALL);
    assert!(loan.descriptor().domains().eq(["shm", "share"]));
    assert_eq!(contents(&open(loan.descriptor()).unwrap()), pattern(100));
    complete(ticket);
}

#[test]
fn domains_that_leave_no_room_for_the_key_are_refused_at_build() {
    let gpu = Sim::new();
    let build = |names: &[String], access| {
        let domains = names.iter().fold(Domains::new(), |domains, name| {
            let domain = gpu.domain_builder().build().unwrap().domain();
            // SAFETY: there are no peers.
            unsafe { domains.rename(domain.clone(), name).expose(domain, access) }
        });
        // SAFETY: there are no importers.
        unsafe { Pool::builder(host()).domains(domains).shareable() }.build()
    };
    let names: Vec<_> = (0..Domains::MAX).map(|number| number.to_string()).collect();
    for refused in [&names[..], &["share".into()]] {
        assert_fails(build(refused, ALL), "exposes at most 63, and none named \"share\"");
        build(refused, Access::LOCAL).unwrap();
    }
    let (loan, ticket) = lend(&build(&names[1..], ALL).unwrap(), 100, ALL);
    let received = Descriptor::from_bytes(&loan.descriptor().to_bytes()).unwrap();
    assert_eq!(contents(&open(&received).unwrap()), pattern(100));
    complete(ticket);
}
