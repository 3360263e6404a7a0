//! Which keys a pool of pages makes, keeps and ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{Growth, Request};
use moorage::region::DomainId;
use moorage::{Access, Buffer, ByteSize, Error, Kind, Pool, Result};

use crate::registered::*;
use crate::support::*;

pub(crate) const WRITE: Access = Access::REMOTE_WRITE;

/// Three buffers side by side, under one key.
pub(crate) fn three_under_one_key(pool: &Pool) -> [Buffer; 3] {
    pool.warm_up(ByteSize(24 * MIB)).unwrap();
    [(); 3].map(|()| pool.alloc(8 * MIB).unwrap())
}

#[test]
fn each_buffer_lies_within_one_key_through_growth_and_trims() -> Result<()> {
    for rig in Rig::both() {
        let (pool, mut random) = (rig.builder().build()?, fastrand::Rng::with_seed(1));
        let mut live = Vec::new();
        for step in 0..1500 {
            let most = 4 << random.usize(..23);
            let request = Request::new(random.usize(1..most));
            live.push(pool.alloc_with(request.aligned(1 << random.usize(..23)))?);
            if live.len() > 30 {
                live.swap_remove(random.usize(..live.len()));
            }
            if step % 100 == 99 {
                pool.trim()?;
                assert_eq!(rig.bytes_under_keys(), pool.reserved());
            }
            rig.assert_keyed(&live);
        }
        assert_disjoint(&live);
        drop((live, pool));
        assert_all_released(&rig.sim);
    }
    Ok(())
}

#[test]
fn a_trim_cuts_the_idle_pages_out_of_a_key_that_nobody_was_given() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().build()?;
    let [low, middle, high] = three_under_one_key(&pool);
    assert_eq!(rig.keys().len(), 1);
    drop(middle);
    assert_eq!(pool.trim()?, 8 * MIB);
    let mut keys = rig.keys();
    keys.sort_by_key(|key| key.start);
    assert_eq!(keys, [run_of(low.span()), run_of(high.span())]);

    let calls = rig.sim.calls();
    assert_eq!((pool.trim()?, rig.sim.calls()), (0, calls));
    Ok(())
}

#[test]
fn a_warmed_pool_registers_nothing_more() -> Result<()> {
    for rig in Rig::both() {
        let pool = rig.builder().build()?;
        pool.warm_up(ByteSize(256 * MIB))?;
        let calls = rig.sim.calls();
        let all = [1, 100 * MIB, 4 * KIB, 3 * MIB, 150 * MIB].map(|len| pool.alloc(len).unwrap());
        assert_eq!((rig.sim.calls(), calls.of(Call::Register)), (calls, 1));
        rig.assert_keyed(&all);
    }
    Ok(())
}

#[test]
fn no_key_is_above_a_domains_largest() -> Result<()> {
    for (largest, exclusive) in [(4 * MIB, false), (4 * MIB, true), (3 * MIB + 256, false)] {
        let rig = Rig::with(Sim::new(), |card| {
            let card = card.max_registration(ByteSize(largest));
            if exclusive { card.exclusive() } else { card }
        });
        let pool = rig.builder().build()?;
        assert_fails(pool.alloc(largest + 1), "above its largest");
        assert_eq!(pool.reserved(), 0);
        pool.warm_up(ByteSize(10 * MIB))?;
        let all = [MIB + 256, largest, 256, largest, largest].map(|len| pool.alloc(len).unwrap());
        rig.assert_keyed(&all);
    }
    Ok(())
}

#[test]
fn a_preferred_domain_may_refuse_some_of_the_pages() -> Result<()> {
    let rig = Rig::new();
    let picky = rig.sim.domain_builder().name("picky").max_keys(1).build()?;
    let pool = rig.builder().prefer(picky.domain()).build()?;
    let (first, second) = (pool.alloc(20 * MIB)?, pool.alloc(20 * MIB)?);
    let id = first.domains().unwrap().id_of(&picky.domain()).unwrap();
    assert!(first.refusals().is_empty() && first.registration(id).is_some());
    assert!(second.refusals()[0].domain == "picky" && second.registration(id).is_none());
    assert!(second.registration(DomainId(0)).is_some());
    Ok(())
}

#[test]
fn a_domain_that_is_full_gets_the_keys_of_idle_and_pending_pages_back() -> Result<()> {
    let rig = Rig::with(Sim::new(), |card| card.max_keys(2));
    let pool = rig.builder().lazy_fences().build()?;
    let [live, busy] = [(); 2].map(|()| filled(&pool, 20 * MIB, 1, &rig.stream));
    assert_fails(pool.alloc(30 * MIB), "out of memory");
    drop(busy);
    let larger = pool.alloc(30 * MIB)?;
    rig.assert_keyed([&live, &larger]);
    assert_eq!(pool.stats().allocations, 3);
    Ok(())
}

#[test]
fn a_refusal_fails_the_request_and_leaves_the_other_keys() -> Result<()> {
    for rig in Rig::both() {
        let pool = rig.builder().build()?;
        let live = pool.alloc(8 * MIB)?;
        let (keys, _failure) = (rig.keys(), rig.sim.fail_nth_of(Call::Register, 0));
        assert!(matches!(pool.alloc(30 * MIB), Err(Error::Refused(_))));
        assert_eq!((rig.keys(), pool.stats().live), (keys, live.len()));
        rig.assert_keyed([&live, &pool.alloc(30 * MIB)?]);
    }
    Ok(())
}

#[test]
fn pages_stay_if_what_is_left_of_their_key_cannot_be_registered() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().build()?;
    let [live, ..] = three_under_one_key(&pool);
    let _failure = rig.sim.fail_nth_of(Call::Register, 0);
    assert!(matches!(pool.trim(), Err(Error::Refused(_))));
    assert_eq!((pool.reserved(), pool.stats().quarantined), (24 * MIB, 0));
    rig.assert_keyed([&live]);
    assert_eq!(pool.trim()?, 16 * MIB);
    Ok(())
}

#[test]
fn pages_under_a_key_that_would_not_end_are_quarantined_and_stay_mapped() -> Result<()> {
    for rig in Rig::both() {
        let pool = rig.builder().build()?;
        let [stuck, _] = [(); 2].map(|()| pool.alloc(20 * MIB).unwrap().address());
        let _failure = rig.sim.fail_nth_of(Call::Deregister, 0);
        assert!(pool.trim().is_err());
        let lost = pool.stats().quarantined;
        assert_eq!((pool.reserved(), rig.bytes_under_keys()), (lost, lost));
        assert!(lost >= 20 * MIB && pool.alloc(20 * MIB)?.address() != stuck);
        drop(pool);
        moorage::collect();
        assert_eq!(rig.sim.allocated_bytes(), lost);
        assert_clean(&rig.sim);
    }
    Ok(())
}

#[test]
fn a_domain_that_panics_loses_no_pages_and_lets_no_block_out_without_a_key() -> Result<()> {
    let domain = Arc::new(PlainDomain { overlaps: true, ..PlainDomain::default() });
    let pool = on_host(Growth::Pages).require(domain.clone()).build()?;
    domain.panics_once.store(true, SeqCst);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.alloc(KIB))).is_err());
    assert_eq!(pool.stats().live, 0);
    assert!(pool.alloc(KIB)?.registration(DomainId(0)).is_some());

    let [_live, ..] = three_under_one_key(&pool);
    domain.panics_once.store(true, SeqCst);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.trim())).is_err());
    let stats = pool.stats();
    assert!(stats.largest_gap + stats.live + stats.quarantined >= stats.reserved - 2 * MIB);
    Ok(())
}

#[test]
fn keys_never_overlap_in_a_domain_that_does_not_say_that_they_may() -> Result<()> {
    let (domain, other) = (Arc::new(PlainDomain::default()), Sim::new().domain());
    let pool = on_host(Growth::Pages).require(other.domain()).prefer(domain.clone()).build()?;
    let mut live = Vec::new();
    for len in (1..40).map(|step| step * 700 * KIB) {
        live.extend([pool.alloc(KIB)?, pool.alloc(len)?]);
        live.swap_remove(live.len() / 2);
    }
    assert!(live.iter().all(|buffer| buffer.registration(DomainId(1)).is_some()));
    drop(live);
    pool.trim()?;
    assert_eq!((pool.reserved(), domain.keys.lock().unwrap().len()), (0, 0));
    Ok(())
}

#[test]
fn segments_are_still_the_default_with_a_domain() -> Result<()> {
    let sim = Sim::new();
    let pool = Pool::builder(sim.source(Kind::Device)?).require(sim.domain().domain()).build()?;
    let _buffer = pool.alloc(KIB)?;
    assert_eq!([Call::Allocate, Call::Commit].map(|call| sim.calls().of(call)), [1, 0]);
    Ok(())
}

#[test]
fn a_watch_has_the_keys_that_came_and_went() -> Result<()> {
    for growth in GROWTHS {
        let rig = Rig::new();
        let pool = rig.builder().growth(growth).build()?;
        let (mut watch, buffer) = (pool.watch_keys(), pool.alloc(4 * MIB)?);
        let [extent] = &watch.changes().added[..] else { panic!("one key was made") };
        let descriptor = buffer.describe(WRITE)?;
        assert_eq!(extent.describe(WRITE)?.part(0, buffer.len())?, descriptor);
        assert_eq!(vec![run_of(extent.span())], rig.keys());
        assert!(watch.changes().added.is_empty());
        let another = rig.builder().build()?;
        assert!(pool.is_current(&descriptor) && !another.is_current(&descriptor));

        drop((buffer, pool, another));
        assert_all_released(&rig.sim);
        let changes = watch.changes();
        assert_eq!((changes.added.len(), changes.removed.len()), (0, 1));
        assert_eq!(changes.removed[0].generation(), descriptor.generation());
    }
    Ok(())
}

#[test]
fn threads_keep_their_keys_while_another_trims() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().build()?;
    let work = |seed| -> Result<()> {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..1000 {
            let (loan, ticket) = pool.alloc(random.usize(1..6 * MIB))?.lend(WRITE)?;
            rig.put(loan.descriptor(), 1)?;
            complete(ticket);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3].map(|seed| scope.spawn(move || work(seed)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            pool.trim()?;
        }
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    drop(pool);
    assert_all_released(&rig.sim);
    Ok(())
}

#[test]
fn a_trim_takes_no_preferred_key_from_a_live_buffer() -> Result<()> {
    let rig = Rig::new();
    let picky = rig.sim.domain_builder().name("picky").max_keys(1).build()?;
    let pool = rig.builder().prefer(picky.domain()).build()?;
    let [live, ..] = three_under_one_key(&pool);
    assert_eq!((pool.trim()?, rig.keys().len()), (16 * MIB, 1));
    assert!(live.refusals().is_empty() && live.registration(DomainId(1)).is_some());
    Ok(())
}

#[test]
fn a_preferred_domain_that_begins_to_refuse_holds_up_no_trim() -> Result<()> {
    let rig = Rig::new();
    let picky = rig.sim.domain_builder().name("picky").build()?;
    let pool = rig.builder().prefer(picky.domain()).build()?;
    let [live, ..] = three_under_one_key(&pool);
    picky.refuse(live.span());
    assert_eq!((pool.trim()?, &*live.refusals()[0].domain), (16 * MIB, "picky"));
    Ok(())
}

#[test]
fn no_page_goes_under_a_key_that_got_stuck_while_another_was_replaced() -> Result<()> {
    for seed in 3500..3600 {
        let rig = Rig::with(Sim::builder().address_only().build()?, |card| card);
        let mut random = fastrand::Rng::with_seed(seed);
        let picky = rig.sim.domain_builder().name("picky").max_keys(random.usize(1..14)).build()?;
        let (pool, mut live) = (rig.builder().prefer(picky.domain()).build()?, Vec::new());
        pool.alloc(KIB)?.describe(WRITE)?;
        for _ in 0..random.usize(6..30) {
            let most = MIB << random.usize(1..6);
            live.push(pool.alloc(random.usize(MIB..most))?);
            if random.usize(..5) < 3 {
                live.swap_remove(random.usize(..live.len()));
            }
        }
        live.retain(|_| random.bool());
        let _failure = rig.sim.fail_nth_of(Call::Deregister, random.usize(..7));
        let keep = if random.bool() { 0 } else { random.usize(..pool.reserved()) };
        let _ = pool.trim_to(ByteSize(keep));
        rig.assert_keyed(&live);
        assert_clean(&rig.sim);
    }
    Ok(())
}

#[test]
fn a_page_that_a_stuck_key_covers_in_part_is_quarantined_whole() -> Result<()> {
    let rig = Rig::with(Sim::new(), |card| card.max_registration(ByteSize(3 * MIB)));
    let pool = rig.builder().build()?;
    drop(pool.alloc(3 * MIB)?);
    let _failure = rig.sim.fail_nth_of(Call::Deregister, 0);
    assert!(pool.trim().is_err());
    assert_eq!([pool.reserved(), pool.stats().quarantined], [4 * MIB; 2]);
    Ok(())
}
