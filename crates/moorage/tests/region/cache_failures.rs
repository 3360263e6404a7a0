//! Registrations of the cache that cannot be ended.

use std::panic::{AssertUnwindSafe, catch_unwind};

use moorage::backend::sim::{Call, Sim};
use moorage::region::RegistrationCache;
use moorage::{Access, ByteSize, Error};

use crate::support::*;

/// Has `end` end the registration of the first two of eight pages, in a cache with room for three.
/// That fails, and the failure must reach whoever asks about either page, and nobody else.
#[track_caller]
fn assert_reported(end: impl FnOnce(&RegistrationCache, &Pages)) {
    let (sim, pages) = (Sim::new(), Pages::new(8));
    let cache = RegistrationCache::builder(exposing(&sim.domain())).max_bytes(ByteSize(3 * page()));
    let cache = cache.build().unwrap();
    generation(&cache, pages.span(0, 2));
    sim.fail_nth_of(Call::Deregister, 0);
    end(&cache, &pages);
    collect_until(|| cache.stats().failed_deregistrations > 0);

    assert_eq!(cache.try_invalidate(pages.span(2, 6)), Ok(()));
    assert_eq!(cache.try_invalidate(pages.span(1, 0)), Ok(()));
    for first in [0, 1, 0] {
        assert_fails(cache.try_invalidate(pages.span(first, 1)), "injected");
    }
    assert_fails(cache.try_clear(), "injected");
    let stats = cache.stats();
    assert_eq!((stats.failed_deregistrations, stats.entries, sim.registrations()), (1, 0, 1));
}

#[test]
fn one_that_fails_in_an_invalidation_is_reported() {
    assert_reported(|cache, pages| cache.invalidate(pages.all()));
    assert_reported(|cache, _| cache.clear());
    assert_reported(|cache, pages| assert_fails(cache.try_invalidate(pages.all()), "injected"));
}

#[test]
fn one_that_fails_in_a_miss_is_reported_and_the_miss_succeeds() {
    assert_reported(|cache, pages| drop(get(cache, pages.span(4, 2)).unwrap()));
    assert_reported(|cache, pages| drop(get(cache, pages.span(0, 3)).unwrap()));
}

#[test]
fn one_that_fails_with_its_last_holder_is_reported() {
    assert_reported(|cache, pages| {
        let _held = get(cache, pages.span(0, 1)).unwrap();
        assert_fails(cache.try_clear(), "still works");
    });
}

#[test]
fn one_that_fails_after_its_last_loan_is_reported() {
    assert_reported(|cache, pages| {
        let (_, ticket) = get(cache, pages.span(0, 1)).unwrap().lend(Access::LOCAL).unwrap();
        assert_fails(cache.try_clear(), "still works");
        complete(ticket);
    });
}

#[test]
fn one_that_is_held_or_on_loan_is_busy_until_it_ends() {
    for max_entries in [0, 4] {
        let (sim, pages) = (Sim::new(), Pages::new(2));
        let cache = RegistrationCache::builder(exposing(&sim.domain())).max_entries(max_entries);
        let (cache, first) = (cache.build().unwrap(), pages.span(0, 1));
        let is_busy = |span| matches!(cache.try_invalidate(span), Err(Error::Busy(_)));
        let held = get(&cache, first).unwrap();
        let (_, ticket) = held.lend(Access::REMOTE_WRITE).unwrap();
        assert!(is_busy(first) && is_busy(pages.all()) && !is_busy(pages.span(1, 1)));
        drop(held);
        assert!(is_busy(first));
        complete(ticket);
        assert_eq!((cache.try_invalidate(first), sim.registrations()), (Ok(()), 0));
    }
}

#[test]
fn one_that_a_wider_one_replaced_is_busy_while_it_is_held() {
    let (sim, pages) = (Sim::new(), Pages::new(2));
    let cache = cache_on(&sim.domain());
    let held = get(&cache, pages.span(0, 1)).unwrap();
    generation(&cache, pages.all());
    assert_fails(cache.try_clear(), "still works");
    drop(held);
    assert_eq!((cache.try_clear(), sim.registrations()), (Ok(()), 0));
}

#[test]
fn one_for_a_single_transfer_is_reported() {
    let (sim, pages) = (Sim::new(), Pages::new(1));
    let cache = RegistrationCache::builder(exposing(&sim.domain())).max_entries(0).build().unwrap();
    sim.fail_nth_of(Call::Deregister, 0);
    drop(get(&cache, pages.all()).unwrap());
    assert_fails(cache.try_invalidate(pages.all()), "injected");
}

#[test]
fn one_whose_ticket_was_dropped_is_reported() {
    let (sim, pages) = (Sim::new(), Pages::new(1));
    let cache = cache_on(&sim.domain());
    drop(get(&cache, pages.all()).unwrap().lend(Access::REMOTE_WRITE).unwrap());
    assert_eq!(cache.try_invalidate(pages.all()), Err(Error::Abandoned));
    assert_eq!((cache.stats().failed_deregistrations, sim.registrations()), (1, 1));
}

#[test]
fn one_that_is_left_from_a_refused_miss_is_reported() {
    let (sim, pages) = (Sim::new(), Pages::new(1));
    let cards = cards::<2>(&sim);
    let cache = RegistrationCache::builder(requiring(&cards)).build().unwrap();
    cards[1].refuse(pages.all());
    sim.fail_nth_of(Call::Deregister, 0);
    assert_fails(get(&cache, pages.all()), "card1");
    assert_fails(cache.try_invalidate(pages.all()), "could not be ended");
}

#[test]
fn one_whose_domain_panics_is_reported() {
    let (sim, pages) = (Sim::new(), Pages::new(1));
    let cache =
        cache_on(&sim.domain_builder().on_deregister(|_| panic!("a domain")).build().unwrap());
    generation(&cache, pages.all());
    assert!(catch_unwind(AssertUnwindSafe(|| cache.clear())).is_err());
    assert_fails(cache.try_clear(), "could not be ended");
}
