//! The registration cache under races, and under domains that call back.

use std::sync::mpsc::channel;
use std::sync::{Arc, Barrier, Mutex, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use moorage::Access;
use moorage::backend::sim::{Call, Sim, SimDomain};
use moorage::memory::Span;
use moorage::region::RegistrationCache;

use crate::support::*;

/// Fails the test where a deadlock would hang it.
fn with_watchdog(body: impl FnOnce() + Send + 'static) {
    let (done, finished) = channel();
    thread::spawn(move || {
        body();
        done.send(()).unwrap();
    });
    finished.recv_timeout(2 * LONG).unwrap();
}

/// A cache whose domain runs `callback` in each deregistration.
fn calling_back(
    sim: &Sim,
    entries: usize,
    callback: impl Fn(&RegistrationCache, Span) + Send + Sync + 'static,
) -> Arc<RegistrationCache> {
    let link = Arc::new(OnceLock::<Weak<_>>::new());
    let known = Arc::clone(&link);
    let card = sim.domain_builder().on_deregister(move |span| {
        if let Some(cache) = known.get().and_then(Weak::upgrade) {
            callback(&cache, span);
        }
    });
    let builder = RegistrationCache::builder(exposing(&card.build().unwrap()));
    let cache = Arc::new(builder.max_entries(entries).build().unwrap());
    link.set(Arc::downgrade(&cache)).unwrap();
    cache
}

/// Four threads look up, and now and then invalidate, overlapping runs of pages.
fn churn(cache: &RegistrationCache, pages: &Pages, check: impl Fn(Span) + Sync) {
    let work = |mut state: u64| {
        for _ in 0..10_000 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let [.., action, count, first] = state.to_le_bytes().map(usize::from);
            let span = pages.span(first % 62, 1 + count % 3);
            let held = get(cache, span).unwrap();
            match action {
                0..4 => cache.clear(),
                4..32 => cache.invalidate(span),
                _ => {}
            }
            let whole = held.region().span();
            whole.part(span.address.0.wrapping_sub(whole.address.0), span.len).unwrap();
            check(whole);
        }
    };
    thread::scope(|scope| (1..=4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
}

fn churn_within(card: &SimDomain, entries: usize) {
    let pages = Pages::new(64);
    let cache = RegistrationCache::builder(exposing(card)).max_entries(entries).build().unwrap();
    churn(&cache, &pages, |held| assert!(card.registered().iter().any(|it| it.0 == held)));
    assert!(cache.stats().evictions > 0);
    cache.clear();
    assert_eq!((cache.stats().entries, cache.stats().bytes, card.live_keys()), (0, 0, 0));
}

#[test]
fn racing_threads_always_find_an_entry_and_keep_what_they_hold() {
    let sim = Sim::new();
    churn_within(&sim.domain(), 16);
    assert_eq!(sim.calls().of(Call::Register), sim.calls().of(Call::Deregister));
}

#[test]
fn racing_threads_always_find_a_key() {
    churn_within(&Sim::new().domain_builder().max_keys(16).build().unwrap(), 64);
}

#[test]
fn a_domain_may_invalidate_while_other_threads_force_evictions() {
    with_watchdog(|| {
        let (sim, pages) = (Sim::new(), Pages::new(64));
        let cache = calling_back(&sim, 16, |cache, span| cache.invalidate(span));
        churn(&cache, &pages, |_| ());
        drop(cache);
        assert_clean(&sim);
    });
}

#[test]
fn a_miss_waits_for_an_entry_that_is_being_deregistered() {
    let (sim, pages) = (Sim::new(), Pages::new(2));
    let (entered, is_inside) = channel();
    let cache = calling_back(&sim, 1, move |_, _| {
        entered.send(()).unwrap();
        thread::sleep(Duration::from_millis(100));
    });
    generation(&cache, pages.span(0, 1));
    thread::scope(|scope| {
        scope.spawn(|| cache.clear());
        is_inside.recv_timeout(LONG).unwrap();
        assert_eq!(get(&cache, pages.span(1, 1)).unwrap().span(), pages.span(1, 1));
    });
}

#[test]
fn a_miss_inside_a_deregistration_does_not_wait_for_itself() {
    with_watchdog(|| {
        let (sim, pages, seen) = (Sim::new(), Pages::new(1), Arc::new(Mutex::new(None)));
        let outcome = Arc::clone(&seen);
        let cache = calling_back(&sim, 1, move |cache, span| {
            *outcome.lock().unwrap() = get(cache, span).err();
        });
        generation(&cache, pages.all());
        cache.clear();
        assert!(seen.lock().unwrap().as_ref().unwrap().is_exhaustion());
    });
}

#[test]
fn an_invalidation_during_a_registration_keeps_it_out_of_the_cache() {
    let (sim, pages) = (Sim::new(), Pages::new(2));
    let wanted = pages.span(1, 1);
    let cache = calling_back(&sim, 4, move |cache, _| cache.invalidate(wanted));
    generation(&cache, pages.span(0, 1));
    // The eviction that this provokes runs the callback in the middle of the miss.
    sim.fail_nth_of(Call::Register, 0).exhausted();
    let held = get(&cache, wanted).unwrap();
    assert_eq!(sim.registrations(), 1);
    drop(held);
    assert_eq!(sim.registrations(), 0);
}

/// Has another thread `end` the registration of the first page, which takes a while and then fails.
#[track_caller]
fn assert_awaited(end: impl FnOnce(&RegistrationCache, &Pages) + Send) {
    let pages = Pages::new(2);
    let ((entered, is_inside), (go_on, may_go_on)) = (channel(), channel::<()>());
    let (may_go_on, [slow, fails]) = (Mutex::new(may_go_on), [(); 2].map(|()| Sim::new()));
    let slow = slow.domain_builder().name("slow").on_deregister(move |_| {
        let _ = entered.send(());
        let _ = may_go_on.lock().unwrap().recv_timeout(LONG);
    });
    let cards = [fails.domain(), slow.build().unwrap()];
    let cache = RegistrationCache::builder(requiring(&cards)).max_entries(1).build().unwrap();
    generation(&cache, pages.span(0, 1));
    fails.fail_nth_of(Call::Deregister, 0);
    thread::scope(|scope| {
        scope.spawn(|| end(&cache, &pages));
        is_inside.recv_timeout(LONG).unwrap();
        assert_eq!(cache.try_invalidate(pages.span(1, 1)), Ok(()));
        let asking = [
            scope.spawn(|| cache.try_invalidate(pages.span(0, 1))),
            scope.spawn(|| cache.try_clear()),
        ];
        thread::sleep(Duration::from_millis(50));
        drop(go_on);
        asking.into_iter().for_each(|it| assert_fails(it.join().unwrap(), "injected"));
    });
}

#[test]
fn a_report_waits_for_another_threads_eviction_or_invalidation() {
    assert_awaited(|cache, pages| drop(get(cache, pages.span(1, 1)).unwrap()));
    assert_awaited(|cache, _| cache.clear());
}

#[test]
fn a_report_waits_for_a_last_holder_that_is_deregistering() {
    assert_awaited(|cache, pages| {
        let _held = get(cache, pages.span(0, 1)).unwrap();
        cache.clear();
    });
}

#[test]
fn a_report_waits_for_whoever_deregisters_after_the_last_loan() {
    assert_awaited(|cache, pages| {
        let (_, ticket) = get(cache, pages.span(0, 1)).unwrap().lend(Access::LOCAL).unwrap();
        cache.clear();
        complete(ticket);
        moorage::collect();
    });
}

#[test]
fn reports_inside_two_deregistrations_wait_neither_for_themselves_nor_for_each_other() {
    with_watchdog(|| {
        let (sim, pages, both) = (Sim::new(), Pages::new(2), Barrier::new(2));
        let cache = calling_back(&sim, 2, move |cache, _| {
            both.wait();
            assert_fails(cache.try_clear(), "still works");
        });
        let (cache, spans) = (&cache, [0, 1].map(|first| pages.span(first, 1)));
        spans.iter().for_each(|&span| _ = generation(cache, span));
        thread::scope(|scope| spans.map(|it| drop(scope.spawn(move || cache.invalidate(it)))));
        assert_clean(&sim);
    });
}
