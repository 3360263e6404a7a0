//! Parts of one block, with fences and loans of their own.

use moorage::backend::sim::Call;
use moorage::pool::{Contents, Growth};
use moorage::stream::GraphPool;
use moorage::{Buffer, Error, Kind, Result, Ticket};

use crate::capturing::*;
use crate::counting::asked;
use crate::rig::*;
use crate::support::*;

#[test]
fn layer_0_is_sent_and_copied_while_a_kernel_writes_layer_1() -> Result<()> {
    for growth in MODES {
        let rig = Rig::new();
        let pool = rig.pool(growth).build()?;
        let (mut first, mut second) = pool.alloc(2 * BLOCK)?.split_at(BLOCK)?;
        rig.write(&mut first, 1, &rig.compute)?;
        let stall = rig.sim.stall(&rig.compute);
        rig.write(&mut second, 2, &rig.compute)?;

        copy_of(&pool, &first, &rig.other)?.wait()?;
        let (loan, ticket) = first.try_lend(READ)?;
        assert!(loan.descriptor().len() == BLOCK && rig.peer_finds(loan.descriptor(), 1)?);
        complete(ticket);
        let mut whole = Buffer::join(vec![loan.wait()?, second])?;
        whole = whole.try_lend(READ).unwrap_err().value;
        drop(stall);
        let mut bytes = [0; 2];
        whole.download(BLOCK - 1, &mut bytes, &rig.other)?;
        assert_eq!((bytes, whole.len()), ([1, 2], 2 * BLOCK));
        drop((whole, pool));
        assert_all_released(&rig.sim);
    }
    Ok(())
}

#[test]
fn each_part_waits_for_the_work_from_before_the_split_and_for_no_later() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.pool(Growth::Segments).build()?;
    let mut whole = pool.alloc(3 * BLOCK)?;
    rig.write(&mut whole, 1, &rig.compute)?;
    let (ticket, transfer) = Ticket::new();
    whole.hold_until(transfer);
    let parts = whole.split(BLOCK)?;
    let _stall = rig.sim.stall(&rig.compute);
    rig.sim.finish_all();
    let parts: Vec<_> = parts.into_iter().map(|it| it.try_lend(READ).unwrap_err().value).collect();
    complete(ticket);
    parts.iter().try_for_each(|part| rig.expect(part, 1, &rig.other))?;
    rig.other.synchronize()
}

#[test]
fn the_block_comes_back_after_all_parts_and_all_their_work() -> Result<()> {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let rig = Rig::new();
        let pool = rig.blocks(Kind::Device, 1).quota(1).build()?;
        let mut parts = pool.acquire()?.split(1500)?;
        assert_eq!(parts.iter().map(Buffer::len).collect::<Vec<_>>(), [1500, 1500, BLOCK - 3000]);
        assert_disjoint(&parts);
        let (ticket, transfer) = Ticket::new();
        parts[0].hold_until(transfer);
        rig.write(&mut parts[1], 1, &rig.compute)?;
        std::mem::forget(parts[2].read_on(&rig.other)?);
        rig.sim.enqueue(&rig.other, || ())?;
        let mut parts: Vec<_> = parts.into_iter().map(Some).collect();
        let calls = rig.sim.calls();
        order.into_iter().for_each(|index| drop(parts[index].take()));
        assert_eq!((rig.sim.calls(), pool.stats().live), (calls, 0));

        let mut endings: Vec<Box<dyn FnOnce()>> = vec![
            Box::new(|| complete(ticket)),
            Box::new(|| assert!(rig.sim.finish(&rig.compute))),
            Box::new(|| assert!(rig.sim.finish(&rig.other))),
        ];
        endings.rotate_left(order[0]);
        for end in endings {
            assert!(pool.try_acquire()?.is_none());
            end();
        }
        assert_eq!(pool.try_acquire()?.map(|block| block.len()), Some(BLOCK));
    }
    Ok(())
}

#[test]
fn parts_split_again_and_neighbours_join_with_keys_for_all_their_bytes() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.pool(Growth::Pages).build()?;
    let whole = filled(&pool, 8 * MIB, 1, &rig.compute);
    let span = whole.span();
    let (front, back) = whole.split_at(MIB)?;
    let mut parts = back.split(MIB)?;
    let last = parts.pop().unwrap();
    parts[0].describe(READ)?;
    let middle = Buffer::join(parts)?;
    assert_eq!(middle.span(), span.part(MIB, 6 * MIB)?);
    pool.trim()?;
    let (loan, ticket) = middle.lend(READ)?;
    assert!(rig.peer_finds(loan.descriptor(), 1)?);
    complete(ticket);
    assert_eq!(Buffer::join(vec![front, loan.wait()?, last])?.span(), span);
    assert_eq!(pool.trim().map(|_| (pool.reserved(), rig.sim.registrations()))?, (0, 0));
    Ok(())
}

#[test]
fn what_cannot_be_split_or_joined_comes_back() -> Result<()> {
    let pool = on_host(Growth::Pages).build()?;
    let refused = pool.alloc(2 * MIB)?.split(0).unwrap_err().value.split(1).unwrap_err();
    assert!(refused.to_string().contains("more than 1048576 parts"));
    let refused = refused.value.split_at(2 * MIB + 1).unwrap_err();
    assert!(matches!(refused.cause, Error::OutOfBounds { .. }));
    let mut parts = refused.value.split(MIB / 2)?;
    parts.swap(2, 3);
    let refused = Buffer::join(parts).unwrap_err();
    assert!(refused.to_string().contains("number 2 is not the part that follows number 1"));
    assert_eq!(refused.value.len(), 4);

    // These are neighbours, but of two blocks.
    let [left, right] = [pool.alloc(2 * MIB)?, pool.alloc(2 * MIB)?];
    assert_eq!(left.address().offset(2 * MIB), right.address());
    let wholes = Buffer::join(vec![left, right]).unwrap_err().value;
    assert!(
        Buffer::join(wholes.into_iter().flat_map(|it| it.split(MIB).unwrap()).collect()).is_err()
    );
    assert_fails(Buffer::join(Vec::new()).map_err(Error::from), "there are none");
    assert_eq!(Buffer::join(pool.alloc(0)?.split(usize::MAX)?)?.len(), 0);
    let (none, all) = pool.alloc(10)?.split_at(0)?;
    assert_eq!((none.len(), Buffer::join(vec![none, all])?.len()), (0, 10));
    Ok(())
}

#[test]
fn a_long_chain_of_splits_drops_without_recursion() -> Result<()> {
    let pool = on_host(Growth::Pages).build()?;
    let mut rest = pool.alloc(100_000)?;
    while rest.len() > 1 {
        rest = rest.split_at(1)?.1;
    }
    assert!(pool.stats().live >= 100_000);
    drop(rest);
    assert_eq!(pool.stats().live, 0);
    Ok(())
}

#[test]
fn a_graph_that_has_one_part_holds_the_block() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.blocks(Kind::Device, 1).quota(1).build()?;
    let mut parts = pool.acquire()?.split(KIB)?;
    let (graph, ()) = capture(&rig.sim, &rig.compute, || parts[1].fill(1, &rig.compute))?;
    drop(parts);
    assert!(rig.sim.finish_all() && pool.try_acquire()?.is_none());
    drop(graph);
    assert!(pool.try_acquire()?.is_some());
    Ok(())
}

#[test]
fn parts_follow_the_launches_of_the_wholes_graphs_and_keep_no_more_each_time() -> Result<()> {
    let (rig, graphs) = (Rig::new(), GraphPool::new());
    let pool = rig.pool(Growth::Segments).build()?;
    let mut whole = pool.alloc(4 * BLOCK)?;
    let mut fill =
        |byte| capture_in(&graphs, &rig.sim, &rig.compute, || whole.fill(byte, &rig.compute));
    let captured = [fill(1)?.0, fill(2)?.0];
    let mut costs = Vec::new();
    for round in 0..12 {
        launch_guarded(&graphs, &captured[round % 2], &rig.compute)?;
        let before = asked()[1];
        let parts = whole.split(BLOCK)?;
        costs.push(asked()[1] - before);
        assert_eq!(first_byte(&parts[3], &rig.other)?, 1 + round as u8 % 2);
        whole = Buffer::join(parts)?;
    }
    assert!(costs[11] <= 2 * costs[2], "{costs:?}");
    Ok(())
}

#[test]
fn a_temporary_that_was_split_keeps_contents_from_outside_its_graph() -> Result<()> {
    let rig = Rig::new();
    let pool = on_device(&rig.sim, Growth::Pages).build()?;
    let (_graph, (first, second)) = capture(&rig.sim, &rig.compute, || {
        let mut parts = pool.alloc_on(2 * MIB, &rig.compute)?.split(MIB)?;
        parts[0].fill(1, &rig.other)?;
        let mut whole = Buffer::join(parts)?;
        drop(whole.use_on(&rig.compute)?);
        let address = whole.address();
        drop(whole);
        Ok((address, pool.alloc_on(2 * MIB, &rig.compute)?.address()))
    })?;
    assert_ne!(first, second);
    Ok(())
}

#[test]
fn sleep_sees_the_guards_and_the_work_of_parts() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.pool(Growth::Pages).suspendable().build()?;
    let mut parts = pool.alloc(2 * BLOCK)?.split(BLOCK)?;
    std::mem::forget(parts[0].use_on(&rig.compute)?);
    assert_fails(pool.suspend(Contents::Discard), "guards that have not ended: 1");
    parts[1].fill(1, &rig.other)?;
    let whole = Buffer::join(parts)?;
    drop(whole);
    pool.suspend(Contents::Discard)?;
    assert_eq!((rig.sim.queued(&rig.other), rig.sim.calls().of(Call::Decommit)), (0, 1));
    assert_clean(&rig.sim);
    Ok(())
}

#[test]
fn an_initialiser_that_keeps_a_part_does_not_put_it_in_a_cache() -> Result<()> {
    let (rig, stand_ins) = (Rig::new(), on_host(Growth::Pages).build()?);
    let shorten = move |block: &mut Buffer| {
        *block = std::mem::replace(block, stand_ins.alloc(0)?).split_at(8)?.0;
        Ok(())
    };
    let pool = rig.blocks(Kind::Pinned, 1).quota(1).initialiser(shorten).build()?;
    for _ in 0..2 {
        assert_eq!(pool.acquire()?.len(), 8);
        assert_eq!(pool.stats().live, 0);
    }
    Ok(())
}

#[test]
fn a_part_does_not_wait_for_another_because_the_whole_was_read() -> Result<()> {
    for was_read in [false, true] {
        let rig = Rig::new();
        let pool = rig.pool(Growth::Segments).build()?;
        let whole = filled(&pool, 2 * BLOCK, 1, &rig.compute);
        if was_read {
            rig.expect(&whole, 1, &rig.compute)?;
        }
        let (first, mut second) = whole.split_at(BLOCK)?;
        let _stall = rig.sim.stall(&rig.compute);
        rig.write(&mut second, 2, &rig.compute)?;
        rig.sim.finish_all();
        let lent = first.try_lend(WRITE).map(|(_, ticket)| complete(ticket));
        assert_eq!(lent.map_err(Error::from), Ok(()), "was_read: {was_read}");
    }
    Ok(())
}
