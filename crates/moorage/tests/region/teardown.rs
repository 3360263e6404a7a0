//! Every way in which a region can end.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use moorage::backend::host::Host;
use moorage::backend::sim::{Call, Sim};
use moorage::memory::Chunk;
use moorage::region::{Domains, Region};
use moorage::{Access, Error, Kind};

use crate::support::*;

#[test]
fn a_region_dropped_on_loan_stays_until_its_ticket_completes() {
    for end in [drop, |it: Region| assert_eq!(it.release(), Err(Error::Busy("a loan")))] {
        let sim = Sim::new();
        let region = region(&sim, &exposing(&sim.domain()));
        let (_, ticket) = region.lend(Access::REMOTE_WRITE).unwrap();
        end(region);
        moorage::collect();
        assert_eq!((sim.registrations(), sim.allocated_bytes()), (1, 4096));
        complete(ticket);
        collect_until(|| sim.allocated_bytes() == 0);
        assert_clean(&sim);
    }
}

#[test]
fn a_dropped_or_forgotten_ticket_keeps_the_region_for_good() {
    for lose in [drop, std::mem::forget] {
        let sim = Sim::new();
        let region = region(&sim, &exposing(&sim.domain()));
        lose(region.lend(Access::REMOTE_WRITE).unwrap().1);
        drop(region);
        moorage::collect();
        assert_eq!((sim.registrations(), sim.allocated_bytes()), (1, 4096));
    }
}

#[test]
fn memory_that_a_domain_will_not_let_go_is_never_released() {
    let in_release = |_: &mut Region, _: &Domains| {};
    let in_a_change =
        |it: &mut Region, _: &Domains| assert_fails(it.set_domains(&Domains::new()), "injected");
    let in_a_rollback =
        |it: &mut Region, refusing: &Domains| assert_fails(it.set_domains(refusing), "refused");
    for fail in [in_release, in_a_change, in_a_rollback] {
        let sim = Sim::new();
        let cards = cards::<4>(&sim);
        let mut region = region(&sim, &requiring(&cards[..2]));
        cards[3].refuse(region.span());
        sim.fail_nth_of(Call::Deregister, 0);
        fail(&mut region, &requiring(&cards));
        assert!(region.release().is_err());
        assert_eq!((sim.registrations(), sim.allocated_bytes()), (1, 4096));
        assert_eq!(sim.violations(), [""; 0]);
    }
}

#[test]
fn a_chunk_whose_rollback_failed_does_not_come_back() {
    let sim = Sim::new();
    sim.fail_nth_of(Call::Register, 1);
    sim.fail_nth_of(Call::Deregister, 0);
    let rejected = Region::new(chunk(&sim, 4096), &requiring(&cards::<2>(&sim))).unwrap_err();
    assert!(rejected.value.is_none());
    assert_eq!((sim.allocated_bytes(), sim.violations()), (4096, vec![]));
}

#[test]
fn a_domain_that_panics_costs_the_memory_but_no_other_key() {
    let sim = Sim::new();
    let [first, last] = cards(&sim);
    let faulty = sim.domain_builder().on_deregister(|_| panic!("a faulty domain")).build().unwrap();
    let region = region(&sim, &requiring([&first, &faulty, &last]));
    assert!(catch_unwind(AssertUnwindSafe(|| drop(region))).is_err());
    assert_eq!((sim.registrations(), sim.allocated_bytes(), sim.violations()), (0, 4096, vec![]));
}

#[test]
fn every_order_of_drops_is_clean_and_none_calls_a_dead_driver() {
    for (order, shut_down) in (0..24).flat_map(|order| [(order, false), (order, true)]) {
        let (sim, pages) = (Sim::new(), Pages::new(1));
        let card = sim.domain_builder().build().unwrap();
        let (set, cache) = (exposing(&card), cache_on(&card));
        drop(get(&cache, pages.all()).unwrap());
        let region = region(&sim, &set);
        let mut parts: Vec<Box<dyn Any>> =
            vec![Box::new(card), Box::new(set), Box::new(cache), Box::new(region)];
        let calls = sim.calls();
        if shut_down {
            sim.shut_down();
        }
        for place in [order % 4, order / 4 % 3, order / 12, 0] {
            drop(parts.remove(place));
        }
        if shut_down {
            assert_eq!((sim.calls(), sim.violations()), (calls, vec![]));
        } else {
            assert_clean(&sim);
        }
    }
}

#[test]
fn registered_chunks_share_no_page_with_anything_else() {
    let set = exposing(&Sim::new().domain());
    for len in [1, 100, page() + 1] {
        let chunk = Chunk::new(Host::source(Kind::Host).unwrap(), len, 1).unwrap();
        let span = Region::new(chunk, &set).unwrap().span();
        assert_eq!((span.address.0 % page(), span.len % page()), (0, 0));
    }
}

#[test]
fn a_forked_child_calls_no_domain_and_the_parent_keeps_its_keys() {
    let (sim, pages) = (Sim::new(), Pages::new(2));
    let card = sim.domain();
    let (cache, mut region) = (cache_on(&card), region(&sim, &exposing(&card)));
    let (held, calls) = (get(&cache, pages.span(0, 1)).unwrap(), sim.calls());

    // SAFETY: the child takes no lock that another test may hold, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors = [
            region.lend(Access::REMOTE_READ).err(),
            region.set_domains(&Domains::new()).err(),
            held.lend(Access::REMOTE_READ).err(),
            get(&cache, pages.span(1, 1)).err(),
        ];
        cache.clear();
        drop(held);
        drop((cache, region));
        let passed = errors.iter().all(|it| *it == Some(Error::Forked)) && sim.calls() == calls;
        // SAFETY: it ends here, without the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!passed)) };
    }
    let mut status = -1;
    // SAFETY: the status is writable.
    assert_eq!(unsafe { (libc::waitpid(child, &mut status, 0), status) }, (child, 0));

    let (descriptor, ticket) = region.lend(Access::REMOTE_ATOMIC).unwrap();
    // SAFETY: the descriptor is this domain's, and its memory is on loan.
    unsafe { descriptor.open(&*card.rma()).unwrap().fetch_add(0, 1, LONG) }.unwrap();
    complete(ticket);
}
