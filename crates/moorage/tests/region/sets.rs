//! Registering with a set of domains, and moving to another set.

use moorage::backend::sim::{Call, Sim, SimDomain};
use moorage::memory::{Chunk, Span};
use moorage::region::{DomainId, Domains, Region};
use moorage::{Access, Address, ByteSize, Error, Kind, MemoryType};

use crate::support::*;

/// The key in each of `cards`, where the region has one.
fn keys(region: &Region, cards: &[SimDomain]) -> Vec<Option<Vec<u8>>> {
    let key = |card: &SimDomain| {
        let id = region.domains().id_of(&card.domain())?;
        Some(region.registration(id)?.key().to_vec())
    };
    cards.iter().map(key).collect()
}

fn subset(cards: &[SimDomain], bits: usize) -> Domains {
    requiring((0..cards.len()).filter(|bit| bits >> bit & 1 == 1).map(|bit| &cards[bit]))
}

#[test]
fn a_change_keeps_shared_handles_and_calls_only_the_other_domains() {
    for (from, to) in (0..16).flat_map(|from| (0..16).map(move |to| (from, to))) {
        let sim = Sim::new();
        let cards = cards::<4>(&sim);
        let mut region = region(&sim, &subset(&cards, from));
        let before = keys(&region, &cards);
        region.set_domains(&subset(&cards, to)).unwrap();
        for (bit, key) in keys(&region, &cards).into_iter().enumerate() {
            assert_eq!(cards[bit].live_keys(), to >> bit & 1);
            assert_eq!(key.is_some(), to >> bit & 1 == 1);
            assert_eq!(key == before[bit], (from ^ to) >> bit & 1 == 0);
        }
        assert_eq!(sim.calls().of(Call::Register), (from | to).count_ones() as usize);
        assert_eq!(sim.calls().of(Call::Deregister), (from & !to).count_ones() as usize);
        drop(region);
        assert_clean(&sim);
    }
}

#[test]
fn a_refusal_at_any_step_of_any_change_leaves_the_region_as_it_was() {
    for (from, to) in (0..16_usize).flat_map(|from| (0..16).map(move |to| (from, to))) {
        for step in 0..(to & !from).count_ones() as usize {
            let sim = Sim::new();
            let cards = cards::<4>(&sim);
            let mut region = region(&sim, &subset(&cards, from));
            let before = keys(&region, &cards);
            sim.fail_nth_of(Call::Register, step);
            assert_fails(region.set_domains(&subset(&cards, to)), "refused to register");
            assert_eq!(keys(&region, &cards), before);
            assert!((0..4).all(|bit| cards[bit].live_keys() == from >> bit & 1));
            assert_eq!(sim.calls().of(Call::Deregister), step);
            region.release().unwrap();
            assert_clean(&sim);
        }
    }
}

#[test]
fn a_refused_chunk_comes_back_with_the_domain_named() {
    let sim = Sim::new();
    let (cards, chunk) = (cards::<3>(&sim), chunk(&sim, 4096));
    let span = chunk.span();
    cards[2].refuse(span);
    let rejected = Region::new(chunk, &requiring(&cards)).unwrap_err();
    assert!(matches!(&rejected.cause, Error::Refused(refusal) if refusal.domain == "card2"));
    assert_eq!(rejected.value.map(|chunk| chunk.span()), Some(span));
    assert_clean(&sim);
}

#[test]
fn each_preferred_domain_that_refuses_is_reported_with_its_cause() {
    let sim = Sim::new();
    let named = |name| sim.domain_builder().name(name);
    let picky = [
        named("hosts").kinds(&[Kind::Host]),
        named("small").max_registration(ByteSize(1024)),
        named("full").max_keys(0),
        named("willing"),
    ];
    let set = (picky.into_iter())
        .fold(Domains::new(), |set, card| set.prefer(card.build().unwrap().domain()));
    let region = region(&sim, &set);
    let causes = ["hosts refused", "4096 bytes are above its largest, 1024", "keys are in use"];
    assert_eq!(region.refusals().len(), causes.len());
    for (refusal, cause) in region.refusals().iter().zip(causes) {
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
    let present = [0, 1, 2, 3, 4, 64, usize::MAX].map(|id| region.registration(DomainId(id)));
    assert_eq!(present.map(|it| it.is_some()), [false, false, false, true, false, false, false]);
}

#[test]
fn a_preferred_domain_is_asked_again_at_the_next_change() {
    let sim = Sim::new();
    let set = Domains::new().prefer(sim.domain().domain());
    sim.fail_nth_of(Call::Register, 0);
    let mut region = region(&sim, &set);
    assert_eq!((region.refusals().len(), sim.registrations()), (1, 0));
    region.set_domains(&set).unwrap();
    assert_eq!((region.refusals().len(), sim.registrations()), (0, 1));
}

#[test]
fn sixty_four_domains_fit_and_one_more_does_not() {
    let sim = Sim::new();
    let cards = cards::<65>(&sim);
    let mut region = region(&sim, &requiring(&cards[..64]));
    let mut all = keys(&region, &cards[..64]);
    all.dedup();
    assert_eq!(all.iter().flatten().count(), 64);
    assert_fails(region.set_domains(&requiring(&cards)), "it has 65, and the most is 64");
    assert_eq!(sim.registrations(), 64);
}

#[test]
fn exposed_domains_need_distinct_names() {
    let sim = Sim::new();
    let twin = sim.domain_builder().build().unwrap().domain();
    let set = expose(exposing(&sim.domain()), twin.clone(), Access::REMOTE_READ);
    let mut region = region(&sim, &Domains::new());
    assert_fails(region.set_domains(&set), "two exposed domains are named \"sim\"");
    assert_fails(region.set_domains(&set.clone().rename(twin.clone(), "")), "1 to 255 bytes");
    region.set_domains(&set.rename(twin, "twin")).unwrap();
    let (descriptor, ticket) = region.lend(Access::REMOTE_READ).unwrap();
    assert!(descriptor.domains().eq(["sim", "twin"]));
    complete(ticket);
}

#[test]
fn other_rights_give_another_key_and_generation() {
    let sim = Sim::new();
    let card = sim.domain();
    let mut region = region(&sim, &exposing(&card));
    let describe = |region: &Region| {
        let (descriptor, ticket) = region.lend(Access::REMOTE_READ).unwrap();
        complete(ticket);
        descriptor
    };
    let before = describe(&region);
    region.set_domains(&expose(Domains::new(), card.domain(), Access::REMOTE_READ)).unwrap();
    let after = describe(&region);
    assert!(after.generation() != before.generation() && after.key("sim") != before.key("sim"));
    assert_eq!(card.registered(), [(region.span(), Access::REMOTE_READ)]);
    assert_fails(region.lend(Access::REMOTE_WRITE), "no domain exposes");
}

#[test]
fn the_allocating_domain_is_adopted_and_never_deregistered() {
    let sim = Sim::new();
    let [owner, other] = cards(&sim);
    let chunk = Chunk::new(owner.source(Kind::Device).unwrap(), 4096, 256).unwrap();
    let mut region = Region::new(chunk, &exposing(&owner)).unwrap();
    let adopted = region.registration(DomainId(0)).unwrap().key().to_vec();

    region.set_domains(&requiring([&other])).unwrap();
    assert_eq!((owner.live_keys(), other.live_keys()), (1, 1));
    region.set_domains(&requiring([&other, &owner])).unwrap();
    assert_eq!(region.registration(DomainId(1)).unwrap().key(), adopted);

    region.release().unwrap();
    assert_eq!([Call::Register, Call::Deregister].map(|call| sim.calls().of(call)), [1, 1]);
    assert_clean(&sim);
}

#[test]
fn the_set_cannot_change_during_a_loan() {
    let sim = Sim::new();
    let mut region = region(&sim, &exposing(&sim.domain()));
    let tickets: Vec<_> = (0..100).map(|_| region.lend(Access::REMOTE_ALL).unwrap().1).collect();
    for ticket in tickets {
        assert_eq!(region.set_domains(&Domains::new()), Err(Error::Busy("a loan")));
        complete(ticket);
    }
    region.set_domains(&Domains::new()).unwrap();
    assert_eq!(sim.registrations(), 0);
}

#[test]
fn a_span_that_is_no_range_is_refused() {
    let sim = Sim::new();
    let (set, cache) = (exposing(&sim.domain()), cache_on(&sim.domain()));
    for (address, len) in [(4096, 0), (4096, usize::MAX), (usize::MAX, 1)] {
        let span = Span { address: Address(address), len, memory: MemoryType::HOST };
        // SAFETY: it is refused before any domain sees it.
        assert_fails(unsafe { Region::borrow(span, &set) }, "no range of memory");
        assert_fails(get(&cache, span), "no range of memory");
        cache.invalidate(span);
    }
    assert_eq!(sim.calls().total(), 0);
}

#[test]
fn a_loan_names_the_refusals_of_the_domains_that_would_have_served_it() {
    let (sim, pages) = (Sim::new(), Pages::new(1));
    let cards = cards::<3>(&sim);
    let set = cards.iter().fold(Domains::new(), |set, card| set.prefer(card.domain()));
    let set = expose(set, cards[2].domain(), Access::REMOTE_READ);
    cards[1..].iter().for_each(|card| card.refuse(pages.all()));
    // SAFETY: the pages outlive the region.
    let region = unsafe { Region::borrow(pages.all(), &set) }.unwrap();
    let cause = |access| region.lend(access).unwrap_err().to_string();
    assert!(cause(Access::REMOTE_READ).ends_with(&format!("read; {}", region.refusals()[1])));
    assert!(!cause(Access::REMOTE_WRITE).contains("refused"));
}
