//! Device objects with twins on the host.

use moorage::backend::sim::{Call, Sim};
use moorage::stream::GraphPool;
use moorage::typed::{Shadow, ShadowPool};
use moorage::{Address, Error, Kind, Pool, Result};

use crate::support::*;

#[test]
fn a_reused_slot_is_zero_on_both_sides() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    for len in [24, 20_000] {
        let _neighbour = pool.alloc_bytes(len, 8, stream)?;
        let old = pool.alloc_bytes(len, 8, stream)?;
        pool.twin_mut(old.address())?.fill(9);
        pool.upload(old, stream)?;
        pool.free(old, stream)?;
        let new = pool.alloc_bytes(len, 8, stream)?;
        assert_eq!(new.address(), old.address());
        assert!(pool.twin(new.address())? == vec![0; len]);
        assert!(rig.settled(new.address(), len) == vec![0; len]);
    }
    Ok(())
}

#[test]
fn a_slot_freed_on_one_stream_is_reused_on_another_only_after_its_work() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, slow, fast) = (rig.shadows()?, rig.sim.stream()?, &rig.stream);
    let (_neighbour, old) = (pool.alloc::<u64>(&slow)?, pool.alloc::<u64>(&slow)?);
    rig.launch_write(&slow, old.address(), vec![1; 8]);
    pool.free(old, &slow)?;
    let new = pool.alloc::<u64>(fast)?;
    assert!(new.address() == old.address() && rig.sim.finish(fast));
    assert_eq!(rig.settled(new.address(), 8), [0; 8]);
    Ok(())
}

#[test]
fn an_unknown_freed_or_foreign_address_is_an_error() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, mut unused, stream) = (rig.shadows()?, rig.shadows()?, &rig.stream);
    let (_neighbour, old) = (pool.alloc::<u64>(stream)?, pool.alloc::<u64>(stream)?);
    let unknown = Err(Error::UnknownAddress(old.address()));
    assert_eq!(unused.free(old, stream), unknown);
    assert_eq!(unused.twin(old.address()).map(drop), unknown);
    for address in [Address(0), Address(usize::MAX), old.address().offset(1)] {
        assert_eq!(pool.find(address).unwrap_err(), Error::UnknownAddress(address));
    }
    pool.free(old, stream)?;
    assert_eq!(pool.twin_mut(old.address()).map(drop), unknown);
    let new = pool.alloc::<u64>(stream)?;
    assert_eq!(new.address(), old.address());
    assert_eq!(pool.get(old).map(drop), unknown);
    assert_eq!(pool.get_mut(old).map(drop), unknown);
    assert_eq!(pool.upload(old, stream), unknown);
    assert_eq!(pool.download(old, stream), unknown);
    assert_eq!(pool.free(old, stream), unknown);
    assert_eq!((pool.len(), pool.upload_changed(stream)?, unused.is_empty()), (2, 0, true));
    Ok(())
}

#[test]
fn both_halves_have_the_types_alignment() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let _odd = (rig.device.alloc(1)?, rig.pinned.alloc(1)?, pool.alloc::<[u8; 1024]>(stream)?);
    let object = pool.alloc::<Aligned>(stream)?;
    assert!(object.address().0 % 1024 == 0 && *pool.get(object)? == Aligned([0; 1024]));
    for (len, shift) in [1, 100, 9000].into_iter().flat_map(|len| (0..18).map(move |n| (len, n))) {
        let address = pool.alloc_bytes(len, 1 << shift, stream)?.address();
        assert_eq!((address.0 | pool.twin(address)?.as_ptr().addr()) % (1 << shift), 0);
    }
    Ok(())
}

#[test]
fn an_address_becomes_a_typed_handle_only_if_the_type_fits() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let word = pool.alloc::<u64>(stream)?;
    *pool.get_mut(word)? = u64::MAX;
    assert_eq!(*pool.get(pool.find_as::<[u32; 2]>(word.address())?)?, [u32::MAX; 2]);
    assert_fails(pool.find_as::<u32>(word.address()), "are no u32");
    let _odd = rig.pinned.alloc(1)?;
    let misaligned = pool.alloc_bytes(16 * 1024, 1, stream)?;
    assert_fails(pool.find_as::<[Aligned; 16]>(misaligned.address()), "invalid type");
    Ok(())
}

#[test]
fn bad_arguments_are_errors_that_leave_no_object() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    assert_fails(pool.alloc::<()>(stream), "cannot be empty");
    for alignment in [0, 24] {
        assert_eq!(
            pool.alloc_bytes(8, alignment, stream).unwrap_err(),
            Error::Alignment(alignment)
        );
    }
    for (len, alignment) in [(usize::MAX, 1), (isize::MAX as usize, 8), (1, 1 << 63)] {
        assert!(matches!(pool.alloc_bytes(len, alignment, stream), Err(Error::Overflow { .. })));
    }
    assert!(matches!(pool.alloc_bytes(1 << 50, 8, stream), Err(Error::OutOfMemory(_))));
    assert!(matches!(pool.alloc::<u8>(&Sim::new().stream()?), Err(Error::WrongDevice { .. })));
    assert_eq!((pool.len(), rig.device.stats().live, rig.pinned.stats().live), (0, 0, 0));
    assert_fails(ShadowPool::new(rig.device.clone(), rig.device.clone()), "the CPU cannot reach");
    Ok(())
}

#[test]
fn small_objects_are_packed_and_their_slabs_go_back() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let all = (0..4096).map(|_| pool.alloc::<[u64; 4]>(stream)).collect::<Result<Vec<_>>>()?;
    assert_eq!([rig.device.stats().live, rig.pinned.stats().live], [4096 * 32; 2]);
    all.into_iter().try_for_each(|object| pool.free(object, stream))?;
    assert_eq!([rig.device.stats().live, rig.pinned.stats().live], [0; 2]);
    Ok(())
}

#[test]
fn changed_neighbours_go_up_in_one_copy_and_the_rest_stay_as_the_device_has_them() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let all: Vec<Shadow<u64>> = (0..5).map(|_| pool.alloc(stream)).collect::<Result<_>>()?;
    let guard = pool.use_on(stream)?;
    rig.launch_write(stream, all[3].address(), 30u64.to_ne_bytes().into());
    drop(guard);
    for place in [0, 1, 2, 4] {
        *pool.get_mut(all[place])? = place as u64 + 1;
    }
    assert_eq!((pool.upload_changed(stream)?, pool.upload_changed(stream)?), (4, 0));
    assert_eq!(rig.sim.calls().of(Call::Copy), 2);
    pool.download_all(&rig.sim.stream()?)?;
    assert!(all.iter().map(|&object| *pool.get(object).unwrap()).eq([1, 2, 3, 30, 5]));
    Ok(())
}

#[test]
fn editing_a_twin_waits_for_its_upload() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let object = pool.alloc::<u8>(stream)?;
    *pool.get_mut(object)? = 1;
    pool.upload(object, stream)?;
    assert_eq!((*pool.get(object)?, rig.sim.queued(stream)), (1, 2));
    *pool.get_mut(object)? = 2;
    assert_eq!(rig.settled(object.address(), 1), [1]);
    Ok(())
}

#[test]
fn allocating_waits_for_no_transfer_of_a_neighbour() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let (sent, fetched) = (pool.alloc::<u64>(stream)?, pool.alloc::<u64>(stream)?);
    *pool.get_mut(sent)? = u64::MAX;
    pool.upload(sent, stream)?;
    pool.download(fetched, stream)?;
    let queued = rig.sim.queued(stream);
    let new = pool.alloc::<u64>(stream)?;
    assert!(rig.sim.queued(stream) > queued && new.address() == fetched.address().offset(8));
    assert_eq!((*pool.get(new)?, rig.settled(sent.address(), 8)), (0, vec![255; 8]));
    Ok(())
}

#[test]
fn the_zeros_of_a_reused_twin_do_not_reach_its_last_upload() -> Result<()> {
    for fences_all in [false, true] {
        let rig = Rig::new()?;
        let (pool, stream) = (rig.shadows()?, &rig.stream);
        let mut pool = if fences_all { pool.fence_all_twins() } else { pool };
        let (_neighbour, old) = (pool.alloc::<u8>(stream)?, pool.alloc::<u8>(stream)?);
        *pool.get_mut(old)? = 9;
        pool.upload(old, stream)?;
        let (sim, (report, seen)) = (rig.sim.clone(), std::sync::mpsc::channel());
        rig.sim.enqueue(stream, move || {
            let mut byte = [0];
            sim.read(old.address(), &mut byte).unwrap();
            report.send(byte).unwrap();
        })?;
        pool.free(old, stream)?;
        let queued = rig.sim.queued(stream);
        let new = pool.alloc::<u8>(stream)?;
        let has_waited = rig.sim.queued(stream) <= queued;
        assert_eq!((has_waited, new.address() == old.address()), (!fences_all, !fences_all));
        assert!(rig.sim.finish_all() && seen.try_recv() == Ok([9]) && *pool.get(new)? == 0);
    }
    Ok(())
}

#[test]
fn a_download_of_everything_does_not_reach_a_later_twin() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    // These fill all but one slot of a slab.
    let old = (0..7).map(|_| pool.alloc_bytes(8192, 8, stream)).collect::<Result<Vec<_>>>()?;
    let unused = old[6].address().offset(8192);
    rig.launch_write(stream, unused, vec![5; 8192]);
    pool.download_all(stream)?;
    let queued = rig.sim.queued(stream);
    let new = pool.alloc_bytes(8192, 8, stream)?;
    assert!(rig.sim.queued(stream) > queued && rig.sim.finish_all());
    assert!(pool.twin(new.address())? == [0; 8192]);
    let later = (0..8).map(|_| pool.alloc_bytes(8192, 8, stream)).collect::<Result<Vec<_>>>()?;
    assert!(later[7].address() == unused && pool.twin(unused)? == [0; 8192]);
    Ok(())
}

#[test]
fn a_write_through_a_twins_pointer_goes_up_only_once_it_is_marked() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let address = pool.alloc::<u8>(stream)?.address();
    // SAFETY: the twin has no transfer and no borrow.
    unsafe { (*pool.twin_ptr(address)?).fill(3) };
    assert_eq!((pool.is_changed(address), pool.upload_changed(stream)?), (false, 0));
    pool.mark_changed(address)?;
    assert!(pool.is_changed(address) && pool.changed().eq([address]));
    pool.upload_changed(stream)?;
    pool.wait()?;
    assert_eq!((rig.sim.queued(stream), rig.settled(address, 1)), (0, vec![3]));
    assert_fails(pool.mark_changed(address.offset(1)), "no live object");
    Ok(())
}

#[test]
fn a_forgotten_guard_still_orders_a_download() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let object = pool.alloc::<u8>(stream)?;
    std::mem::forget(pool.use_on(stream)?);
    rig.launch_write(stream, object.address(), vec![4]);
    pool.download(object, &rig.sim.stream()?)?;
    assert_eq!(*pool.get(object)?, 4);
    Ok(())
}

#[test]
fn a_graph_keeps_both_halves_of_an_object_that_it_uploads() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.sim.foreign_stream()?);
    let object = pool.alloc_bytes(10_000, 8, stream)?;
    rig.sim.begin_capture(stream)?;
    pool.upload(object, stream)?;
    pool.free(object, stream)?;
    let graph = rig.sim.end_capture(stream)?;
    assert!(rig.device.stats().pending >= 10_000 && rig.pinned.stats().pending >= 10_000);
    assert_ne!(pool.alloc_bytes(10_000, 8, stream)?.address(), object.address());
    drop(graph);
    assert_eq!(rig.device.stats().pending + rig.pinned.stats().pending, 0);
    Ok(())
}

#[test]
fn dropping_it_with_the_last_handles_of_its_pools_releases_everything() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (|kind| Pool::builder(sim.source(kind)?).build(), sim.stream()?);
    let mut objects = ShadowPool::new(pool(Kind::Device)?, pool(Kind::Pinned)?)?;
    let object = objects.alloc::<u64>(&stream)?;
    objects.upload(object, &stream)?;
    drop(objects);
    assert_eq!((sim.allocated_bytes(), sim.violations()), (0, vec![]));
    Ok(())
}

#[test]
fn a_twin_waits_for_each_launch_that_downloads_over_it() -> Result<()> {
    let rig = Rig::new()?;
    let (mut objects, graphs, stream) = (rig.shadows()?, GraphPool::new(), &rig.stream);
    let (result, neighbour) = (objects.alloc::<u8>(stream)?, objects.alloc::<u8>(stream)?);
    let scope = graphs.capture_on(stream)?;
    rig.sim.begin_capture(stream)?;
    objects.download(result, stream)?;
    let graph = rig.sim.end_capture(stream)?;
    drop(scope);
    for round in 1..=2 {
        let guard = objects.use_on(stream)?;
        rig.launch_write(stream, result.address(), vec![round]);
        drop(guard);
        let guard = graphs.launch_on(stream)?;
        // SAFETY: the guard stands for the graph's buffers.
        unsafe { graph.launch(stream) }?;
        drop(guard);
        assert_eq!(*objects.get(result)?, round);
        *objects.get_mut(neighbour)? = 9;
    }
    Ok(())
}
