//! Registering memory, and a domain's limits.

use std::sync::{Arc, mpsc};

use moorage::backend::sim::{Call, Sim};
use moorage::memory::{Chunk, Span};
use moorage::region::{Domains, Region};
use moorage::{Access, ByteSize, Kind};

use crate::support::*;

#[test]
fn a_domain_lists_its_keys_and_never_repeats_one() {
    let sim = Sim::new();
    let (card, chunk, host) = (sim.domain(), chunk(&sim, 256), [0_u8; 8]);
    assert!(Arc::ptr_eq(&card.domain(), &sim.domain().domain()) && card.domain().name() == "sim");
    let wanted = [(chunk.span(), Access::REMOTE_READ), (Span::host(&host), Access::LOCAL)];
    let [first, second] = wanted.map(|(span, access)| register(&card, span, access).unwrap());
    assert_eq!((card.registered(), sim.registrations()), (wanted.to_vec(), 2));

    let old = first.key().to_vec();
    first.deregister().unwrap();
    let again = register(&card, chunk.span(), Access::REMOTE_READ).unwrap();
    assert_ne!(again.key(), old);
    again.deregister().unwrap();
    drop((second, chunk));
    assert_eq!(card.registered(), wanted[1..], "dropping a handle does not deregister");
    assert_clean(&sim);
}

#[test]
fn running_out_of_keys_is_exhaustion() {
    let sim = Sim::new();
    let (card, chunk) = (sim.domain_builder().max_keys(2).build().unwrap(), chunk(&sim, 256));
    let next = || register(&card, chunk.span(), Access::LOCAL);
    let (first, _second) = (next().unwrap(), next().unwrap());
    assert!(next().unwrap_err().is_exhaustion());
    register(&sim.domain(), chunk.span(), Access::LOCAL).unwrap();
    first.deregister().unwrap();
    next().unwrap();
    assert_eq!((card.live_keys(), sim.registrations()), (2, 3));
}

#[test]
fn a_domain_limits_length_and_kind() {
    let sim = Sim::new();
    let limited = sim.domain_builder().max_registration(ByteSize(512)).kinds(&[Kind::Pinned]);
    let card = limited.name("narrow").build().unwrap();
    let (pinned, device) = (try_chunk(&sim, Kind::Pinned, 1024).unwrap(), chunk(&sim, 256));
    let of_len = |len| register(&card, pinned.span().part(0, len).unwrap(), Access::LOCAL);
    assert_eq!(card.domain().max_registration(), 512);
    of_len(512).unwrap().deregister().unwrap();
    assert_fails(of_len(513), "513 bytes, not 1 to 512");
    assert_fails(of_len(0), "0 bytes");
    assert!(!card.domain().supports(device.span().memory));
    assert_fails(register(&card, device.span(), Access::LOCAL), "narrow cannot register");
    assert_fails(card.source(Kind::Device), "narrow cannot register");
    for name in [String::new(), "n".repeat(256)] {
        assert_fails(sim.domain_builder().name(name).build(), "not 1 to 255");
    }
    assert_clean(&sim);
}

#[test]
fn a_refused_range_fails_only_what_overlaps_it() {
    let sim = Sim::new();
    let chunk = chunk(&sim, 1024);
    let part = |offset, len| chunk.span().part(offset, len).unwrap();
    let card = sim.domain_builder().refuse(part(0, 100)).build().unwrap();
    card.refuse(part(900, 1));
    assert_fails(register(&card, part(99, 2), Access::LOCAL), "refused range");
    assert_fails(register(&card, part(100, 801), Access::LOCAL), "refused range");
    register(&card, part(100, 800), Access::LOCAL).unwrap().deregister().unwrap();
    assert_clean(&sim);
}

#[test]
fn keys_overlap_unless_the_domain_is_exclusive() {
    let sim = Sim::new();
    let chunk = chunk(&sim, 1024);
    let part = |offset, len| chunk.span().part(offset, len).unwrap();
    let (usual, exclusive) = (sim.domain(), sim.domain_builder().exclusive().build().unwrap());
    assert!(usual.domain().allows_overlap() && !exclusive.domain().allows_overlap());
    let mut keys = [&usual, &usual, &exclusive]
        .map(|card| register(card, part(0, 512), Access::LOCAL).unwrap())
        .into_iter()
        .collect::<Vec<_>>();
    assert_fails(register(&exclusive, part(511, 2), Access::LOCAL), "already registered");
    register(&exclusive, part(512, 2), Access::LOCAL).unwrap().deregister().unwrap();
    keys.drain(..).for_each(|key| key.deregister().unwrap());
    register(&exclusive, part(511, 2), Access::LOCAL).unwrap().deregister().unwrap();
    assert_clean(&sim);
}

#[test]
fn revoking_counts_and_fails_as_deregistering_does() {
    let sim = Sim::new();
    let (card, chunk) = (sim.domain(), chunk(&sim, 256));
    let registration = register(&card, chunk.span(), Access::REMOTE_ALL).unwrap();
    let key = registration.key().to_vec();
    assert!(registration.is_revocable());
    sim.fail_nth_of(Call::Deregister, 0);
    assert_fails(registration.revoke(), "injected");
    assert_eq!(card.live_keys(), 1);
    registration.revoke().unwrap();
    registration.revoke().unwrap();
    assert_eq!((card.live_keys(), registration.key()), (0, &key[..]));
    drop((registration, chunk));
    assert_eq!(sim.calls().of(Call::Deregister), 2);
    assert_clean(&sim);
}

#[test]
fn the_callback_runs_once_the_key_is_dead_and_may_use_the_device() {
    let sim = Sim::new();
    let (inner, (send, seen)) = (sim.clone(), mpsc::channel());
    let callback = move |span| {
        drop(chunk(&inner, 256));
        send.send((span, inner.registrations())).unwrap();
    };
    let card = sim.domain_builder().on_deregister(callback).build().unwrap();
    let chunk = chunk(&sim, 256);
    register(&card, chunk.span(), Access::LOCAL).unwrap().deregister().unwrap();
    assert_eq!(Vec::from_iter(seen.try_iter()), [(chunk.span(), 0)]);
}

#[test]
fn a_region_adopts_the_key_of_memory_that_the_domain_allocated() {
    let sim = Sim::new();
    let card = sim.domain_builder().max_keys(1).build().unwrap();
    for kind in [Kind::Host, Kind::Pinned, Kind::Device] {
        let allocate = || Chunk::new(card.source(kind).unwrap(), 256, 256);
        let domains = Domains::new().require(card.domain());
        let region = Region::new(allocate().unwrap(), &domains).unwrap();
        assert_eq!(card.registered(), [(region.span(), Access::REMOTE_ALL)]);
        assert!(allocate().unwrap_err().is_exhaustion());
        region.release().unwrap();
        assert_eq!((sim.allocations(), card.live_keys()), (0, 0));
    }
    assert_eq!(sim.calls().of(Call::Register) + sim.calls().of(Call::Deregister), 0);
    assert_clean(&sim);
}

#[test]
fn an_adopted_key_cannot_be_deregistered() {
    let sim = Sim::new();
    let mut allocation = sim.domain().source(Kind::Device).unwrap().allocate(256, 256).unwrap();
    assert_fails(allocation.registration.take().unwrap().registration.deregister(), "adopted");
    assert_eq!(sim.registrations(), 1);
    assert_violations(&sim, &["adopted"]);
}
