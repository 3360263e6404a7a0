//! A failure at every driver call of a workload, one at a time.

use std::collections::HashSet;

use moorage::backend::sim::{Call, Injection, Sim};
use moorage::pool::{Budget, Growth, Request};
use moorage::region::Domains;
use moorage::{Access, Buffer, ByteSize, Kind, Pool, Result};

use crate::blocks::blocks;
use crate::support::*;

const PAGE: usize = 64 * KIB;
const LIMIT: usize = 16 * PAGE;

fn domains(sim: &Sim) -> Result<Domains> {
    let second = sim.domain_builder().name("second").build()?;
    Ok(Domains::new().require(sim.domain().domain()).require(second.domain()))
}

/// Grows, copies across streams, stages, lends, runs into the limit and trims.
fn workload(sim: &Sim, pool: &Pool, witness: &Buffer) -> Result<()> {
    let (owned, foreign) = (sim.stream()?, sim.foreign_stream()?);
    let mut first = pool.alloc_with(Request::new(5 * PAGE).on(&owned).zeroed())?;
    first.copy_range_from(0, witness, 0..100, &owned)?;
    let mut second = pool.alloc_on(5 * PAGE, &foreign)?;
    second.copy_from(&{ first }, &foreign)?;
    let mut large = pool.alloc(9 * PAGE)?;

    let staging = blocks(sim, Kind::Pinned, 64).domains(domains(sim)?).quota(2).build()?;
    let (mut staged, mut seen) = ([0; 200], [0; 200]);
    staging.stage_download(&second, 0, &mut staged, &owned)?;
    staging.stage_upload(&mut large, 0, &staged, &owned)?;
    large.upload(199, &[9], &foreign)?;
    large.download(0, &mut seen, &foreign)?;
    assert_eq!(seen[..], [&[7; 100][..], &[0; 99], &[9]].concat());

    second.fill(1, &owned)?;
    let (loan, ticket) = second.lend(Access::LOCAL)?;
    complete(ticket);
    drop((loan.wait()?, large));
    pool.trim().map(drop)
}

/// Runs the workload under one injection, checks what is left, and says which call it struck.
fn run(growth: Growth, inject: impl FnOnce(&Sim) -> Injection) -> Result<Option<Call>> {
    let sim = Sim::builder().page_size(ByteSize(PAGE)).build()?;
    let budget = Budget::new(ByteSize(LIMIT));
    let mut builder = on_device(&sim, growth).step(ByteSize(PAGE)).budget(&budget);
    if growth != Growth::Pages {
        builder = builder.domains(domains(&sim)?);
    }
    let pool = builder.build()?;
    let mut witness = filled(&pool, 100, 7, &sim.stream()?);
    witness.wait()?;
    let keys = sim.domain().registered();

    let injection = inject(&sim);
    let outcome = workload(&sim, &pool, &witness);
    injection.disarm();
    let struck = injection.struck();
    assert!(struck.is_some() || outcome.is_ok(), "{outcome:?}");
    if let Err(cause) = outcome {
        assert!(cause.is_exhaustion() || cause.to_string().contains("injected"), "{cause}");
    }

    assert!(sim.finish_all() && holds(&sim, &witness, 7));
    assert!(sim.domain().registered().starts_with(&keys));
    assert_eq!([pool.reserved(), budget.used()], [sim.device_bytes(); 2], "{struck:?}");
    assert_eq!(pool.stats().live, if growth == Growth::PassThrough { 100 } else { 256 });
    let fresh = sim.stream()?;
    let mut probe = filled(&pool, 100, 8, &fresh);
    probe.wait()?;
    assert!(holds(&sim, &probe, 8) && holds(&sim, &witness, 7));

    drop((probe, witness));
    pool.trim()?;
    let stats = pool.stats();
    assert!(stats.pending == 0 && (stats.reserved == 0 || stats.quarantined > 0), "{stats:?}");
    if matches!(struck, None | Some(Call::Allocate | Call::Commit | Call::Register | Call::Fill)) {
        drop(pool);
        assert_all_released(&sim);
    }
    assert_clean(&sim);
    Ok(struck)
}

#[test]
fn any_call_may_fail_and_live_buffers_and_the_books_stay_right() -> Result<()> {
    use Call::*;
    for growth in MODES {
        for kind in [std::convert::identity, Injection::exhausted] {
            let mut struck = HashSet::new();
            for n in 0.. {
                let Some(call) = run(growth, |sim| kind(sim.fail_nth(n)))? else { break };
                struck.insert(call);
            }
            let by_pages = [Commit, Decommit].into_iter().filter(|_| growth == Growth::Pages);
            let memory = [Allocate, Release, Register, Deregister].into_iter().chain(by_pages);
            let streams = [CreateStream, Fill, Copy, Record, Query, Wait, WaitEvent, Capture];
            assert_eq!(struck, memory.chain(streams).collect());
        }
    }
    Ok(())
}

#[test]
fn a_refused_address_range_fails_the_build_unless_a_smaller_one_will_do() -> Result<()> {
    let sim = Sim::new();
    sim.fail_nth(0);
    assert_fails(on_device(&sim, Growth::Pages).build(), "sim reserve");
    sim.fail_nth(0).exhausted();
    on_device(&sim, Growth::Pages).build()?.alloc(GIB)?;
    assert_eq!(sim.calls().of(Call::Reserve), 3);
    Ok(())
}

#[test]
fn a_failed_event_query_quarantines_the_bytes_and_keeps_them_mapped() -> Result<()> {
    for growth in MODES {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        let address = filled(&pool, 2 * MIB, 1, &stream).address();
        sim.fail_nth_of(Call::Query, 0);
        assert_eq!((pool.trim()?, pool.stats().quarantined), (0, 2 * MIB));
        assert_fails(pool.alloc_on(1, &stream), "sim query");
        assert!(sim.finish_all() && pool.alloc(2 * MIB)?.address() != address);
        drop(pool);
        assert_eq!(sim.allocated_bytes(), 2 * MIB);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn memory_that_the_driver_will_not_take_back_is_reported_and_never_reused() -> Result<()> {
    for (growth, call) in GROWTHS.into_iter().zip([Call::Decommit, Call::Deregister]) {
        let sim = Sim::new();
        let domains = if growth == Growth::Pages { Domains::new() } else { domains(&sim)? };
        let pool = on_device(&sim, growth).domains(domains).build()?;
        let address = pool.alloc(2 * MIB)?.address();
        sim.fail_nth_of(call, 0);
        assert_fails(pool.trim(), "an injected failure");
        assert_eq!((pool.stats().quarantined, sim.allocated_bytes()), (2 * MIB, 2 * MIB));
        assert_ne!(pool.alloc(2 * MIB)?.address(), address);
        assert_clean(&sim);
    }
    Ok(())
}
