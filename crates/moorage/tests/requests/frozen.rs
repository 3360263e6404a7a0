//! Buffers that streams and peers read side by side.

use std::pin::pin;
use std::thread;

use moorage::pool::{Contents, Growth};
use moorage::{Error, Frozen, Kind, Result};

use crate::rig::*;
use crate::support::*;

#[test]
fn streams_and_peers_wait_for_the_write_and_not_for_each_other() -> Result<()> {
    for growth in GROWTHS {
        let rig = Rig::new();
        let (pool, third) = (rig.pool(growth).build()?, rig.sim.stream()?);
        let mut buffer = pool.alloc(BLOCK)?;
        rig.write(&mut buffer, 1, &rig.compute)?;
        let prefix = buffer.freeze();
        assert!(matches!(prefix.try_lend(), Err(Error::Busy(_))));

        // The stream that wrote it reads it too, and never gets that far.
        let stall = rig.sim.stall(&rig.compute);
        rig.expect(&prefix, 1, &rig.compute)?;
        rig.expect(&prefix, 1, &rig.other)?;
        rig.other.synchronize()?;
        let loans = [prefix.try_lend()?, prefix.clone().try_lend()?];
        rig.expect(&prefix, 1, &third)?;
        third.synchronize()?;
        for (descriptor, ticket) in loans {
            assert!(descriptor.access() == READ && rig.peer_finds(&descriptor, 1)?);
            complete(ticket);
        }
        drop(stall);
        rig.compute.synchronize()?;
        assert_clean(&rig.sim);
    }
    Ok(())
}

#[test]
fn only_the_last_holder_thaws_it_and_a_write_then_waits_for_all_readers() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.pool(Growth::Segments).build()?;
    let prefix = filled(&pool, BLOCK, 1, &rig.compute).freeze();
    let (shared, (_, ticket)) = (prefix.clone(), prefix.lend()?);
    rig.expect(&shared, 1, &rig.other)?;
    let prefix = prefix.thaw().unwrap_err().value;
    assert_eq!(prefix.holders(), 2);
    drop(shared);

    let busy = prefix.thaw()?.try_lend(WRITE).unwrap_err();
    assert!(matches!(busy.cause, Error::Busy(_)));
    complete(ticket);
    let mut buffer = busy.value;
    buffer.fill(2, &rig.compute)?;
    rig.compute.synchronize()?;
    rig.other.synchronize()?;
    assert!(holds(&rig.sim, &buffer, 2));
    Ok(())
}

#[test]
fn its_bytes_are_reused_only_after_every_loan_and_every_read() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.blocks(Kind::Device, 1).quota(1).build()?;
    // A block that nothing has used would otherwise go straight to a thread's cache.
    let prefix = pool.acquire()?.freeze();
    let [first, second] = [prefix.lend()?.1, prefix.lend()?.1];
    rig.expect(&prefix, moorage::backend::sim::Sim::DIRTY, &rig.other)?;
    drop(prefix);
    for ticket in [second, first] {
        assert!(pool.try_acquire()?.is_none());
        complete(ticket);
    }
    assert!(pool.try_acquire()?.is_none() && rig.sim.finish_all());
    assert!(pool.try_acquire()?.is_some());
    Ok(())
}

#[test]
fn a_loan_keeps_its_keys_and_its_pool_awake_and_no_longer() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.pool(Growth::Pages).suspendable().build()?;
    pool.warm_up(moorage::ByteSize(64 * MIB))?;
    let prefix = filled(&pool, 2 * MIB, 1, &rig.compute).freeze();
    let (descriptor, ticket) = prefix.lend()?;
    pool.trim()?;
    assert!(pool.is_current(&descriptor) && rig.peer_finds(&descriptor, 1)?);
    assert_fails(pool.suspend(Contents::Discard), "loans that have not ended: 1");
    complete(ticket);
    pool.trim()?;
    assert_eq!(pool.reserved(), 2 * MIB);
    pool.suspend(Contents::Discard)?;
    assert_eq!(prefix.lend().unwrap_err(), Error::Suspended);
    pool.resume()?;
    assert!(prefix.thaw()?.try_lend(WRITE).map(|(_, ticket)| complete(ticket)).is_ok());
    Ok(())
}

#[test]
fn a_loan_that_is_refused_holds_nothing() -> Result<()> {
    let rig = Rig::new();
    let unexposed = on_device(&rig.sim, Growth::Pages).build()?;
    assert_fails(unexposed.alloc(BLOCK)?.freeze().lend(), "no domain exposes");
    let pool = rig.pool(Growth::Pages).build()?;
    assert!(filled(&pool, BLOCK, 1, &rig.compute).freeze().try_lend().is_err());
    drop((pool, unexposed));
    assert_all_released(&rig.sim);
    Ok(())
}

#[test]
fn a_buffer_that_a_kernel_reads_is_lent_at_once_only_if_it_is_frozen() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.pool(Growth::Segments).build()?;
    let mut buffer = filled(&pool, BLOCK, 1, &rig.compute);
    buffer.wait()?;
    rig.expect(&buffer, 1, &rig.other)?;
    let refused = buffer.try_lend(READ).unwrap_err();
    refused.value.freeze().try_lend().map(|(_, ticket)| complete(ticket))
}

#[test]
fn lending_can_be_awaited_and_cancelled() -> Result<()> {
    let (rig, task) = (Rig::new(), Task::new());
    let pool = rig.pool(Growth::Segments).build()?;
    let prefix = filled(&pool, BLOCK, 1, &rig.compute).freeze();
    let stall = rig.sim.stall(&rig.other);
    let mut lending = Box::pin(filled(&pool, BLOCK, 2, &rig.other).lend_async(WRITE));
    assert!(task.poll(&mut lending).is_pending());
    assert!(task.poll(&mut pin!(prefix.lend_async())).is_pending());
    drop(stall);
    rig.sim.finish_all();
    let (descriptor, ticket) = task.run(pin!(prefix.lend_async()))?;
    assert!(rig.peer_finds(&descriptor, 1)?);
    complete(ticket);
    let (loan, ticket) = task.run(lending)?;
    complete(ticket);
    assert!(holds(&rig.sim, &task.run(loan.into_future())?, 2));
    Ok(())
}

#[test]
fn threads_read_and_lend_one_prefix_and_the_last_frees_it() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.pool(Growth::Pages).build()?;
    let prefix = filled(&pool, BLOCK, 1, &rig.compute).freeze();
    let work = |prefix: Frozen| -> Result<()> {
        let stream = rig.sim.stream()?;
        for _ in 0..200 {
            let (descriptor, ticket) = prefix.lend()?;
            rig.expect(&prefix, 1, &stream)?;
            assert!(rig.peer_finds(&descriptor, 1)?);
            complete(ticket);
        }
        stream.synchronize()
    };
    thread::scope(|scope| {
        let threads = [prefix.clone(), prefix.clone(), prefix].map(|it| scope.spawn(|| work(it)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    drop(pool);
    assert_all_released(&rig.sim);
    Ok(())
}

#[test]
fn a_batch_reads_the_results_of_look_ups() -> Result<()> {
    let sim = moorage::backend::sim::Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let prefixes = [pool.alloc(1)?.freeze(), pool.alloc(2)?.freeze()];
    let found = [&prefixes[1], &prefixes[0]];
    let guard = moorage::Batch::new().read(&found).use_on(&stream)?;
    assert_eq!(guard.spans(), found.map(|it| it.span()));
    Ok(())
}
