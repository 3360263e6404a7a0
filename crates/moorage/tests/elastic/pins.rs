//! Keys that were given out: how long they last, and what they keep from a trim.

use std::collections::VecDeque;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::Growth;
use moorage::region::DomainId;
use moorage::{Buffer, ByteSize, Result};

use crate::keys::{WRITE, three_under_one_key};
use crate::registered::*;
use crate::support::*;

#[test]
fn a_key_on_loan_is_left_alone_until_its_ticket_is_completed() -> Result<()> {
    for drops_loan in [false, true] {
        let rig = Rig::new();
        let pool = rig.builder().build()?;
        let [lent, ..] = three_under_one_key(&pool);
        let (loan, ticket) = lent.lend(WRITE)?;
        let (descriptor, loan) = (loan.descriptor().clone(), Some(loan).filter(|_| !drops_loan));
        assert_eq!((pool.trim()?, rig.sim.calls().of(Call::Deregister)), (0, 0));
        assert!(pool.is_current(&descriptor) && rig.put(&descriptor, 1).is_ok());

        complete(ticket);
        let kept = loan.map(|loan| loan.wait()).transpose()?;
        pool.trim()?;
        assert_eq!(pool.reserved(), kept.as_ref().map_or(0, Buffer::len));
        assert!(!pool.is_current(&descriptor) && rig.put(&descriptor, 2).is_err());
        if let Some(buffer) = kept {
            let (loan, ticket) = buffer.lend(WRITE)?;
            assert_ne!(loan.descriptor().generation(), descriptor.generation());
            rig.put(loan.descriptor(), 3)?;
            complete(ticket);
        }
        assert_clean(&rig.sim);
    }
    Ok(())
}

#[test]
fn a_key_that_a_buffer_gave_out_lasts_until_the_buffers_work_is_over() -> Result<()> {
    let ways: [fn(&Buffer) -> bool; 2] =
        [|it| it.describe(WRITE).is_ok(), |it| it.registration(DomainId(0)).is_some()];
    for give_out in ways {
        let rig = Rig::new();
        let pool = rig.builder().build()?;
        let [buffer, ..] = three_under_one_key(&pool);
        assert!(give_out(&buffer));
        // The end of a loan takes back only what the loan gave.
        let (loan, ticket) = buffer.lend(WRITE)?;
        complete(ticket);
        let mut buffer = loan.wait()?;
        assert_eq!(pool.trim()?, 0);

        buffer.fill(1, &rig.stream)?;
        drop(buffer);
        assert_eq!(pool.trim()?, 0);
        rig.sim.finish_all();
        assert_eq!((pool.trim()?, rig.keys()), (24 * MIB, vec![]));
    }
    Ok(())
}

#[test]
fn a_pool_that_always_has_a_loan_out_still_shrinks() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().build()?;
    pool.warm_up(ByteSize(256 * MIB))?;
    let first = pool.alloc(4 * KIB)?.lend(WRITE)?;
    assert_eq!(pool.set_limit(ByteSize(16 * MIB))?, 0);
    let (second, _ticket) = pool.alloc(4 * KIB)?.lend(WRITE)?;
    rig.put(first.0.descriptor(), 1)?;
    complete(first.1);
    drop(first.0);
    pool.trim()?;
    assert_eq!(pool.reserved(), 2 * MIB);
    rig.put(second.descriptor(), 1)
}

#[test]
fn a_cached_block_passes_no_pin_on_to_its_next_owner() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().build()?;
    pool.warm_up(ByteSize(256 * MIB))?;
    let (loan, ticket) = pool.alloc(4 * KIB)?.lend(WRITE)?;
    complete(ticket);
    drop(loan);
    assert!(pool.alloc(4 * KIB)?.registration(DomainId(0)).is_some());
    let _next = pool.alloc(4 * KIB)?;
    assert!(pool.stats().cache_hits > 0);
    assert_eq!(pool.trim()?, 254 * MIB);
    Ok(())
}

#[test]
fn a_full_domain_does_with_the_key_that_a_trim_has_met() -> Result<()> {
    for ends_loan in [false, true] {
        let rig = Rig::with(Sim::new(), |card| card.max_keys(2));
        let pool = rig.builder().build()?;
        pool.warm_up(ByteSize(256 * MIB))?;
        let (loan, ticket) = pool.alloc(4 * KIB)?.lend(WRITE)?;
        assert_eq!(pool.trim()?, 0);
        let _kept = if ends_loan {
            complete(ticket);
            Ok(loan.wait()?)
        } else {
            Err((loan, ticket))
        };
        rig.assert_keyed([&pool.alloc(8 * MIB)?]);
    }
    Ok(())
}

#[test]
fn trims_beside_a_lasting_pin_pile_up_no_keys() -> Result<()> {
    let rig = Rig::new();
    let (pool, mut random) = (rig.builder().build()?, fastrand::Rng::with_seed(1));
    pool.warm_up(ByteSize(256 * MIB))?;
    let (kept, mut out) = (pool.alloc(4 * KIB)?, VecDeque::new());
    kept.describe(WRITE)?;
    for _ in 0..1000 {
        out.push_back(pool.alloc(random.usize(MIB..24 * MIB))?.lend(WRITE)?);
        if out.len() > 2 {
            out.pop_front().into_iter().for_each(|(_, ticket)| complete(ticket));
        }
        pool.trim()?;
    }
    assert!(rig.keys().len() < 60, "{}", rig.keys().len());
    Ok(())
}

#[test]
fn a_refused_loan_after_a_forgotten_guard_pins_nothing_for_good() -> Result<()> {
    let rig = Rig::new();
    let pool = on_device(&rig.sim, Growth::Pages).require(rig.card.domain()).build()?;
    let mut buffer = pool.alloc(8 * MIB)?;
    std::mem::forget(buffer.use_on(&rig.stream)?);
    assert!(buffer.lend(WRITE).is_err());
    pool.trim()?;
    rig.sim.finish_all();
    pool.trim()?;
    assert_eq!(pool.reserved(), 0);
    Ok(())
}

#[test]
fn a_part_that_gave_out_its_key_and_is_dropped_or_joined_keeps_it_until_its_work_is_over()
-> Result<()> {
    for joins in [false, true] {
        let rig = Rig::new();
        let pool = rig.builder().build()?;
        let [buffer, ..] = three_under_one_key(&pool);
        let mut parts = buffer.split(4 * MIB)?;
        for part in &mut parts {
            part.describe(WRITE)?;
            part.fill(1, &rig.stream)?;
        }
        let kept = joins.then(|| Buffer::join(parts)).transpose()?;
        assert_eq!(pool.trim()?, 0);
        rig.stream.synchronize()?;
        pool.trim()?;
        assert_eq!(pool.reserved(), kept.as_ref().map_or(0, Buffer::len));
    }
    Ok(())
}

#[test]
fn a_small_buffer_takes_a_key_of_a_few_pages_as_it_is() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.builder().build()?;
    drop(pool.alloc(10 * MIB)?);
    pool.alloc(KIB)?.describe(WRITE)?;
    assert_eq!(rig.sim.calls().of(Call::Register), 1);
    Ok(())
}

#[test]
fn a_key_whose_work_is_on_a_failed_stream_keeps_its_pages_which_still_serve() -> Result<()> {
    let rig = Rig::new();
    let (pool, other) = (rig.builder().build()?, rig.sim.stream()?);
    let mut buffer = pool.alloc(2 * MIB)?;
    let descriptor = buffer.describe(WRITE)?;
    buffer.fill(1, &rig.stream)?;
    drop(buffer);
    // The next owner's work stands for that fill, so the bytes themselves are in no doubt.
    other.wait_for_stream(&rig.stream)?;
    pool.alloc_on(2 * MIB, &other)?.fill(2, &other)?;
    let _failure = rig.sim.fail_nth_of(Call::Record, 0);
    assert!(rig.stream.fence().is_err());
    other.synchronize()?;

    pool.trim()?;
    assert_eq!((pool.reserved(), pool.stats().quarantined), (2 * MIB, 0));
    assert!(pool.is_current(&descriptor));
    assert_eq!(pool.alloc(2 * MIB)?.address().0 as u64, descriptor.address().0);
    Ok(())
}
