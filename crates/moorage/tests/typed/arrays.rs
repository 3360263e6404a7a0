//! Typed buffers.

use std::ops::Bound;

use moorage::backend::host::Host;
use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, Growth};
use moorage::typed::Array;
use moorage::{Address, ByteSize, Error, Fence, Kind, Pool, Result};

use crate::support::*;

#[test]
fn recycled_device_memory_is_zeroed_by_the_stream() -> Result<()> {
    let Rig { sim, device, stream, .. } = &Rig::new()?;
    let dirty = Array::from_slice(device, &[u32::MAX; 100], stream)?.as_ptr();
    let array = Array::<u32>::zeroed(device, 100, stream)?;
    assert_eq!((array.as_ptr(), sim.queued(stream), sim.calls().of(Call::Fill)), (dirty, 1, 1));
    assert!(matches!(array.as_slice(), Err(Error::NotCpuAccessible(_))));
    assert_eq!(array.to_vec(&sim.stream()?)?, [0; 100]);
    Ok(())
}

#[test]
fn memory_that_the_cpu_reaches_gives_slices_after_the_streams_work() -> Result<()> {
    let rig = Rig::new()?;
    let host = Pool::builder(Host::source(Kind::Host)?).build()?;
    for (pool, stream) in [(&rig.pinned, &rig.stream), (&host, &Host::stream())] {
        let mut array = Array::<u64>::zeroed(pool, 3, stream)?;
        array.as_mut_slice()?[1..].copy_from_slice(&[5, 6]);
        array.view_mut(2..)?.zero(stream)?;
        assert_eq!(array.as_slice()?, [0, 5, 0]);
    }
    Ok(())
}

#[test]
fn the_alignment_of_the_element_is_honoured_at_any_length() -> Result<()> {
    let Rig { pinned, stream, .. } = &Rig::new()?;
    let _odd = pinned.alloc(1)?;
    drop(pinned.alloc(1024)?);
    let mut array = Array::<Aligned>::zeroed(pinned, 1, stream)?;
    for len in [1, 0, 3, 2000] {
        array.resize(len, stream)?;
        assert!(array.as_ptr().is_aligned() && array.as_slice()? == vec![Aligned([0; 1024]); len]);
    }
    Ok(())
}

#[test]
fn a_moved_array_keeps_its_address_and_is_freed_once() -> Result<()> {
    let Rig { device, stream, .. } = &Rig::new()?;
    let array = Array::from_slice(device, &[1u16, 2], stream)?;
    let address = Address::of(array.as_ptr());
    let moved = std::thread::spawn(|| Box::new(array)).join().unwrap();
    assert_eq!(moved.to_vec(stream)?, [1, 2]);
    let buffer = moved.into_buffer();
    assert_eq!((buffer.address(), buffer.len(), device.stats().live), (address, 4, 4));
    drop(buffer);
    assert_eq!(device.stats().live, 0);
    Ok(())
}

#[test]
fn a_count_that_overflows_or_an_element_of_no_size_is_an_error() -> Result<()> {
    let Rig { device, stream, .. } = &Rig::new()?;
    let mut array = Array::from_slice(device, &[7u64], stream)?;
    for count in [1 << 60, (1 << 61) + 1, usize::MAX] {
        let overflow = Error::Overflow { count, item_size: 8 };
        assert_eq!(Array::<u64>::zeroed(device, count, stream).unwrap_err(), overflow);
        assert_eq!(array.resize(count, stream), Err(overflow));
    }
    assert_fails(Array::<()>::zeroed(device, 1, stream), "it has no size");
    assert_eq!(array.to_vec(stream)?, [7]);
    Ok(())
}

#[test]
fn counts_around_two_to_the_32_keep_all_their_bits() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    let (pool, stream) = (Pool::builder(sim.source(Kind::Device)?).build()?, sim.stream()?);
    for len in [(1 << 31) - 1, 1 << 31, 1 << 32, (1 << 32) + 1] {
        let array = Array::<u32>::zeroed(&pool, len, &stream)?;
        let last = array.view(len - 1..)?.read_on(&stream)?.span();
        let expected = Address::of(array.as_ptr()).offset(4 * (len - 1));
        assert_eq!((array.len(), last.address, last.len), (len, expected, 4));
    }
    Ok(())
}

#[test]
fn an_array_that_the_host_cannot_hold_is_an_error_to_fetch() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    let pool = Pool::builder(sim.source(Kind::Device)?).growth(Growth::Segments).build()?;
    let stream = sim.stream()?;
    // More than a process can address.
    let array = Array::<u8>::zeroed(&pool, 1 << 48, &stream)?;
    assert!(matches!(array.to_vec(&stream), Err(Error::Exhausted { .. })));
    Ok(())
}

#[test]
fn views_reach_their_own_elements_and_no_others() -> Result<()> {
    let rig = Rig::new()?;
    let Rig { device, pinned, stream, .. } = &rig;
    let mut array = Array::from_slice(device, &[1u32, 2, 3, 4, 5, 6], stream)?;
    let other = Array::from_slice(pinned, &[7u32, 8, 9], stream)?;
    array.view_mut(..1)?.zero(stream)?;
    array.view_mut(1..=2)?.copy_from(&other.view(1..)?, stream)?;
    array.view_mut(4..5)?.upload(&[50], stream)?;
    let mut last = array.view_mut((Bound::Excluded(4), Bound::Unbounded))?;
    let guard = last.use_on(stream)?;
    rig.launch_write(stream, guard.span().address, 60u32.to_ne_bytes().into());
    drop(guard);
    assert_eq!(array.to_vec(&rig.sim.stream()?)?, [0, 8, 9, 4, 50, 60]);
    assert!(array.view(6..)?.to_vec(stream)?.is_empty());
    Ok(())
}

#[test]
fn a_bad_range_length_or_stream_is_an_error() -> Result<()> {
    let Rig { device, stream, .. } = &Rig::new()?;
    let mut array = Array::<u32>::zeroed(device, 4, stream)?;
    assert_eq!(array.view(2..5).unwrap_err(), Error::OutOfBounds { offset: 2, len: 3, bound: 4 });
    assert_fails(array.view(5..), "out of bounds");
    assert_fails(array.view_mut(..=usize::MAX), "out of bounds");
    assert_fails(array.view((Bound::Excluded(usize::MAX), Bound::Unbounded)), "out of bounds");
    assert_fails(array.view((Bound::Included(3), Bound::Excluded(2))), "ends before it starts");
    assert_fails(array.upload(&[0; 3], stream), "3 elements do not match the array's 4");
    assert_fails(array.download(&mut [0; 5], stream), "5 elements do not match the array's 4");
    let elsewhere = Sim::new().stream()?;
    assert!(matches!(array.resize(8, &elsewhere), Err(Error::WrongDevice { .. })));
    assert!(matches!(Array::<u8>::zeroed(device, 1, &elsewhere), Err(Error::WrongDevice { .. })));
    Ok(())
}

#[test]
fn resizing_keeps_what_fits_and_zeroes_the_rest() -> Result<()> {
    for growth in [Growth::Pages, Growth::Segments, Growth::PassThrough] {
        let Rig { sim, stream, .. } = &Rig::new()?;
        let pool = Pool::builder(sim.source(Kind::Device)?).growth(growth).build()?;
        let mut array = Array::from_slice(&pool, &[1u16, 2, 3], stream)?;
        array.resize(2, stream)?;
        array.resize(4, &sim.foreign_stream()?)?;
        assert_eq!(array.to_vec(stream)?, [1, 2, 0, 0]);
        array.resize(0, stream)?;
        array.resize(1, stream)?;
        assert_eq!(array.to_vec(stream)?, [0]);
    }
    Ok(())
}

#[test]
fn an_array_outlives_its_pool_under_the_same_limit() -> Result<()> {
    let Rig { sim, stream, .. } = &Rig::new()?;
    let pool = Pool::builder(sim.source(Kind::Device)?).limit(ByteSize::mib(4)).build()?;
    let mut array = Array::from_slice(&{ pool }, &[1u8, 2], stream)?;
    assert!(matches!(array.resize(5 << 20, stream), Err(Error::OutOfMemory(_))));
    array.resize(3 << 20, stream)?;
    assert_eq!(array.view(..3)?.to_vec(stream)?, [1, 2, 0]);
    Ok(())
}

#[test]
fn dropping_an_array_that_outlived_its_pool_waits_for_nothing() -> Result<()> {
    let Rig { sim, stream, .. } = &Rig::new()?;
    let pool = Pool::builder(sim.source(Kind::Device)?).build()?;
    let array = Array::<u8>::zeroed(&pool, 64, stream)?;
    drop(pool);
    drop(array);
    assert_eq!((sim.queued(stream), sim.calls().of(Call::Wait)), (1, 0));
    Ok(())
}

#[test]
fn an_array_dropped_during_a_capture_is_held_for_the_graph() -> Result<()> {
    let Rig { sim, device, stream, .. } = &Rig::new()?;
    let (scope, other) = (stream.capture_scope()?, sim.stream()?);
    sim.begin_capture(stream)?;
    let captured = Array::<u32>::zeroed(device, 16, stream)?.as_ptr();
    assert_fails(Array::from_slice(device, &[1u8], stream), "graph capture");
    let elsewhere = Array::from_slice(device, &[1u32; 16], &other)?;
    let graph = sim.end_capture(stream)?;
    drop(scope);
    assert_ne!(Array::<u32>::zeroed(device, 16, stream)?.as_ptr(), captured);
    // SAFETY: the pool holds the graph's memory.
    unsafe { graph.launch(stream) }?;
    assert_eq!(elsewhere.to_vec(stream)?, [1; 16]);
    Ok(())
}

#[test]
fn an_array_that_was_lent_comes_back_typed() -> Result<()> {
    let Rig { pinned, stream, .. } = &Rig::new()?;
    let loan = Array::from_slice(pinned, &[1_u32, 2, 3], stream)?.into_buffer();
    let mut array = Array::<u32>::from_buffer(loan)?;
    array.view_mut(1..)?.as_mut_slice()?[0] = 7;
    assert_eq!(array.view(1..)?.as_slice()?, [7, 3]);
    array.resize(4, stream)?;
    assert_eq!(array.as_slice()?, [1, 7, 3, 0]);
    Ok(())
}

#[test]
fn a_buffer_that_does_not_fit_the_element_is_handed_back() -> Result<()> {
    let Rig { pinned, .. } = &Rig::new()?;
    let (buffer, cause) = Array::<u32>::from_buffer(pinned.alloc(9)?).unwrap_err().into_parts();
    assert_fails(Err::<(), _>(cause), "9 bytes are no whole number of elements of 4");
    let (buffer, cause) = Array::<()>::from_buffer(buffer).unwrap_err().into_parts();
    assert_fails(Err::<(), _>(cause), "it has no size");
    let (_, unaligned) = buffer.split_at(1)?;
    assert_fails(Array::<u32>::from_buffer(unaligned).map_err(Error::from), "aligned to 4");
    Ok(())
}

#[test]
fn an_array_on_a_block_keeps_its_size() -> Result<()> {
    let Rig { sim, stream, .. } = &Rig::new()?;
    let blocks = BlockPool::builder(sim.source(Kind::Pinned)?, 64).build()?;
    let mut array = Array::<u64>::from_buffer(blocks.acquire()?)?;
    for len in [1, 1 << 20] {
        assert_fails(array.resize(len, stream), "no pool of other sizes");
    }
    assert_eq!((array.len(), blocks.stats().live), (8, 64));
    Ok(())
}

#[test]
fn slices_that_never_block_refuse_unfinished_work() -> Result<()> {
    let Rig { sim, pinned, stream, .. } = &Rig::new()?;
    let mut array = Array::from_slice(pinned, &[5_u16; 2], stream)?;
    sim.enqueue(stream, || ())?;
    array.hold_until(stream.fence()?);
    assert!(matches!(array.try_as_slice(), Err(Error::Busy(_))));
    assert!(matches!(array.try_as_mut_slice(), Err(Error::Busy(_))));
    array.wait()?;
    array.hold_until(Fence::passed());
    array.try_as_mut_slice()?[1] = 6;
    assert_eq!(array.try_as_slice()?, [5, 6]);
    Ok(())
}
