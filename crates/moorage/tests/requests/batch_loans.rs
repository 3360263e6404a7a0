//! One loan, one ticket and one list for many buffers.

use std::pin::pin;

use moorage::backend::sim::Sim;
use moorage::pool::{Contents, Growth};
use moorage::region::Domains;
use moorage::stream::GraphPool;
use moorage::{Access, Batch, Buffer, ByteSize, Error, Kind, ListDescriptor, Result, Ticket};

use crate::capturing::*;
use crate::rig::*;
use crate::support::*;

#[test]
fn a_list_names_each_key_once_and_keeps_the_order_of_its_batch() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.blocks(Kind::Device, 16).build()?;
    let pages = rig.pool(Growth::Pages).build()?;
    let mut blocks = take(&pool, 64);
    blocks.extend([pages.alloc(100)?, pages.alloc(0)?, pages.alloc(BLOCK)?]);
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    (0..).zip(&mut blocks).try_for_each(|(byte, block)| block.fill(byte, &rig.compute))?;

    let (loan, ticket) = Batch::new().read(&blocks).lend(READ)?;
    assert!(loan.spans().eq(blocks.iter().map(Buffer::span)));
    let list = ListDescriptor::from_bytes(&loan.descriptor().to_bytes())?;
    assert_eq!(list.groups().iter().filter(|group| !group.is_empty()).count(), 4 + 1);
    for (index, block) in blocks.iter().enumerate().filter(|(_, block)| !block.is_empty()) {
        let entry = list.describe_entry(index).unwrap();
        assert!(entry.len() == block.len() && rig.peer_finds(&entry, index as u8)?);
    }
    assert_eq!(loan.poll(), Ok(false));
    assert_fails(loan.wait_timeout(BRIEFLY), "a loan timed out");
    assert!(Task::new().poll(&mut Box::pin(loan.wait_async())).is_pending());
    complete(ticket);
    loan.wait()
}

#[test]
fn loans_for_reading_hold_up_only_writes() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.blocks(Kind::Pinned, 4).build()?;
    let mut blocks = take(&pool, 4);
    let stall = rig.sim.stall(&rig.other);
    drop(Batch::new().read(&blocks).use_on(&rig.other)?);
    let [first, second] = [(); 2].map(|()| Batch::new().read(&blocks).try_lend(READ).unwrap().1);
    Batch::new().read(&blocks).use_on(&rig.compute)?.finish()?.wait()?;
    assert!(blocks[3].try_as_slice().is_ok());
    complete(second);
    drop(stall);
    rig.sim.finish_all();
    assert!(matches!(Batch::new().write(&mut blocks).try_lend(WRITE), Err(Error::Busy(_))));
    complete(first);
    assert!(blocks[3].try_as_mut_slice().is_ok());
    Ok(())
}

#[test]
fn a_loan_has_what_its_batch_may_write_to_itself_even_if_peers_only_read() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.blocks(Kind::Pinned, 2).build()?;
    let (shared, mut own) = (pool.acquire()?, pool.acquire()?);
    let (_, ticket) = Batch::new().read([&shared]).write([&mut own]).lend(READ)?;
    assert!(shared.try_as_slice().is_ok() && own.try_as_slice().is_err());
    complete(ticket);
    own.try_as_slice().map(drop)
}

#[test]
fn buffers_keep_the_fence_of_a_loan_that_was_dropped_or_forgotten() -> Result<()> {
    for (access, forgets) in [(WRITE, false), (WRITE, true), (Access::LOCAL, false)] {
        let rig = Rig::new();
        let pool = rig.blocks(Kind::Pinned, 2).quota(2).build()?;
        let mut blocks = take(&pool, 2);
        let (loan, ticket) = Batch::new().write(&mut blocks).lend(access)?;
        if forgets {
            std::mem::forget(loan)
        } else {
            drop(loan)
        }
        assert!(blocks.iter().all(|block| block.try_as_slice().is_err()));
        drop(blocks);
        assert!(pool.try_acquire()?.is_none());
        complete(ticket);
        assert_eq!(take(&pool, 2).len(), 2);
    }
    Ok(())
}

#[test]
fn a_refusal_names_its_cause_and_leaves_nothing_on_loan() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.pool(Growth::Pages).suspendable().build()?;
    let unexposed = on_device(&rig.sim, Growth::Pages).build()?;
    let (mut own, prefix, hidden) = (pool.alloc(BLOCK)?, pool.alloc(BLOCK)?, unexposed.alloc(8)?);
    for access in [WRITE, Access::REMOTE_ATOMIC, Access::REMOTE_ALL] {
        let batch = Batch::new().write([&mut own]).read([&prefix]);
        assert_fails(batch.lend(access), "only reads buffer 1");
    }
    assert_fails(Batch::new().read([&prefix, &hidden]).lend(READ), "no domain exposes");
    own.fill(1, &rig.compute)?;
    assert_fails(Batch::new().read([&prefix, &own]).try_lend(READ), "unfinished work");
    pool.suspend(Contents::Discard)?;
    assert_eq!(Batch::new().read([&prefix]).lend(READ).unwrap_err(), Error::Suspended);
    drop((own, prefix, hidden, pool, unexposed));
    assert_all_released(&rig.sim);
    Ok(())
}

#[test]
fn the_keys_of_a_list_outlast_trims_and_keep_each_pool_awake() -> Result<()> {
    let rig = Rig::new();
    let pools = [(); 2].map(|()| rig.pool(Growth::Pages).suspendable().build().unwrap());
    pools[0].warm_up(ByteSize(64 * MIB))?;
    let blocks = [0, 1, 0].map(|pool| filled(&pools[pool], 2 * MIB, 1, &rig.compute));
    let (loan, ticket) = Batch::new().read(&blocks).lend(READ)?;
    let list = loan.descriptor().clone();
    for pool in &pools {
        pool.trim()?;
        assert_fails(pool.suspend(Contents::Discard), "loans that have not ended: 1");
    }
    assert!(
        (0..3).all(|index| rig.peer_finds(&list.describe_entry(index).unwrap(), 1) == Ok(true))
    );
    complete(ticket);
    pools[0].trim()?;
    assert_eq!(pools[0].reserved(), 4 * MIB);
    pools.iter().try_for_each(|pool| pool.suspend(Contents::Discard).map(drop))
}

#[test]
fn a_task_awaits_the_work_and_then_the_ticket_and_may_give_up() -> Result<()> {
    let (rig, task) = (Rig::new(), Task::new());
    let pool = rig.blocks(Kind::Device, 4).build()?;
    let mut blocks = take(&pool, 4);
    let stall = rig.sim.stall(&rig.compute);
    rig.write(&mut blocks[2], 1, &rig.compute)?;
    assert!(task.poll(&mut pin!(Batch::new().write(&mut blocks).lend_async(WRITE))).is_pending());
    drop(stall);
    rig.sim.finish_all();
    let (loan, ticket) = task.run(pin!(Batch::new().write(&mut blocks).lend_async(WRITE)))?;
    let mut end = loan.into_future();
    assert!(task.poll(&mut end).is_pending());
    task.was_woken();
    complete(ticket);
    assert!(task.was_woken());
    task.run(end)
}

#[test]
fn a_get_and_a_put_move_every_block_to_its_place() -> Result<()> {
    let rig = Rig::new();
    let (pool, rma) = (rig.blocks(Kind::Pinned, 3).build()?, rig.sim.domain().rma());
    let [mut first, mut middle, mut last] = [(); 3].map(|()| take(&pool, 8));
    middle.reverse();
    (1..).zip(&mut first).try_for_each(|(byte, block)| block.fill(byte, &rig.compute))?;
    let (source, read) = Batch::new().read(&first).lend(READ)?;
    let (target, written) = Batch::new().write(&mut last).lend(WRITE)?;
    // SAFETY: the lists are of this domain, and their loans outlast the transfers.
    unsafe {
        let (source, target) = (source.descriptor(), target.descriptor());
        assert_fails(Batch::new().read(&middle).get(source, &*rma), "which a get would write");
        assert_fails(Batch::new().write(&mut middle[1..]).get(source, &*rma), "7 buffers");
        assert_fails(Batch::new().read(&middle).put(source, &*rma), "not remote write");
        let getting = Batch::new().write(&mut middle).get(source, &*rma)?;
        assert!(middle[0].try_as_slice().is_err());
        getting.wait_timeout(PATIENTLY)?;
        getting.wait()?;
        Task::new().run(Batch::new().read(&middle).put(target, &*rma)?)?;
    }
    [read, written].into_iter().for_each(complete);
    assert!((1..).zip(&last).all(|(byte, block)| block.try_as_slice() == Ok(&[byte; BLOCK])));
    assert!(middle[0].try_as_mut_slice().is_ok());
    Ok(())
}

#[test]
fn the_futures_can_move_between_threads() -> Result<()> {
    fn is_send(_: impl IntoFuture<IntoFuture: Send> + Send) {}
    let pool = on_host(Growth::Pages).build()?;
    let (mut buffer, frozen) = (pool.alloc(8)?, pool.alloc(8)?.freeze());
    is_send(buffer.wait_async());
    is_send(frozen.as_slice_async());
    is_send(frozen.lend_async());
    is_send(Batch::new().read([&frozen]).write([&mut buffer]).lend_async(Access::LOCAL));
    let (loan, ticket) = Batch::new().write([&mut buffer]).lend(Access::LOCAL)?;
    complete(ticket);
    assert_eq!(loan.poll(), Ok(true));
    is_send(loan);
    is_send(buffer.lend_async(Access::LOCAL));
    Ok(())
}

#[test]
fn an_entry_has_the_keys_of_a_single_loan_whatever_comes_before_it() -> Result<()> {
    let rig = Rig::new();
    let picky = rig.sim.domain_builder().name("picky").max_keys(1).build()?;
    let domains = Domains::new().prefer(picky.domain());
    // SAFETY: no peer touches anything.
    let domains =
        unsafe { domains.expose(picky.domain(), READ).expose(rig.sim.domain().domain(), READ) };
    let pool = on_device(&rig.sim, Growth::Pages).domains(domains).build()?;
    let (first, second) = (pool.alloc(20 * MIB)?, pool.alloc(20 * MIB)?);
    let (_front, tail) = first.split_at(20 * MIB - BLOCK)?;
    let has_key = |batch: Batch| -> Result<bool> {
        let (loan, ticket) = batch.lend(READ)?;
        complete(ticket);
        let list = loan.descriptor();
        Ok(list.describe_entry(list.len() - 1).unwrap().key("picky").is_some())
    };
    assert!(has_key(Batch::new().read([&tail]))?);
    assert!(has_key(Batch::new().read([&second, &tail]))?, "it lost its key in a batch");
    Ok(())
}

#[test]
fn a_task_also_sleeps_through_a_launch_that_came_meanwhile() -> Result<()> {
    let (rig, graphs, task) = (Rig::new(), GraphPool::new(), Task::new());
    let mut block = rig.pool(Growth::Segments).build()?.alloc(BLOCK)?;
    let (graph, ()) = capture_in(&graphs, &rig.sim, &rig.compute, || block.fill(1, &rig.compute))?;
    launch_guarded(&graphs, &graph, &rig.compute)?;
    let mut lending = pin!(Batch::new().read([&block]).lend_async(READ));
    assert!(task.poll(&mut lending).is_pending() && rig.sim.finish_all());
    // A blocking wait would run this launch.
    launch_guarded(&graphs, &graph, &rig.compute)?;
    assert!(task.poll(&mut lending).is_pending() && rig.sim.finish_all());
    task.run(lending).map(|(_, ticket)| complete(ticket))
}

#[test]
fn a_task_waits_once_for_a_guard_that_was_forgotten() -> Result<()> {
    let (rig, task) = (Rig::new(), Task::new());
    let mut block = rig.pool(Growth::Segments).build()?.alloc(BLOCK)?;
    std::mem::forget(block.use_on(&rig.compute)?);
    rig.sim.enqueue(&rig.compute, || ())?;
    let mut lending = pin!(Batch::new().read([&block]).lend_async(READ));
    assert!(task.poll(&mut lending).is_pending() && rig.sim.finish_all());
    rig.sim.enqueue(&rig.compute, || ())?;
    complete(task.run(lending)?.1);
    assert_eq!(rig.sim.queued(&rig.compute), 1);
    Ok(())
}

#[test]
fn a_batch_over_two_keys_is_one_obstacle_to_sleep() -> Result<()> {
    const PAGE: usize = 64 * KIB;
    let sim = Sim::builder().page_size(ByteSize(PAGE)).build()?;
    let card = sim.domain_builder().max_registration(ByteSize(PAGE)).build()?;
    // SAFETY: no peer touches anything.
    let domains = unsafe { Domains::new().expose(card.domain(), READ) };
    let pool = on_device(&sim, Growth::Pages).domains(domains).suspendable().build()?;
    let (buffers, mut tickets) = ([pool.alloc(PAGE)?, pool.alloc(PAGE)?], Vec::new());
    // A pool sorts tickets by address. Each loan's takes the place of one of these, so they do not rise.
    let mut places: Vec<_> = (0..100).map(|_| Ticket::new()).collect();
    for loans in 1..100 {
        places.pop();
        let (loan, ticket) = Batch::new().read(&buffers).lend(READ)?;
        assert_eq!(loan.descriptor().groups().len(), 2);
        tickets.push(ticket);
        let refusal = pool.suspend(Contents::Discard);
        assert!(
            matches!(refusal, Err(Error::CannotSuspend(it)) if it.loans == loans),
            "{refusal:?}"
        );
    }
    tickets.into_iter().for_each(complete);
    Ok(())
}
