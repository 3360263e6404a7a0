//! What bindings to other languages build on: buffers by address, and the warm case of each call.

use moorage::backend::sim::Sim;
use moorage::pool::{ByAddress, Contents, Growth, RangeLending, Warm};
use moorage::{Access, Address, Error, Pool, Result, Stream, Ticket};

use crate::support::{MIB, complete, filled, on_device};

/// A pool whose cache has a block of 4 KiB that `stream` used last, and has won its bias.
fn warm_pool(sim: &Sim, stream: &Stream) -> Result<(Pool, Address)> {
    let pool = on_device(sim, Growth::Segments).build()?;
    for _ in 0..1000 {
        pool.alloc_on(4096, stream)?.hold_for_stream(stream)?;
    }
    let address = pool.alloc_on(4096, stream)?.address();
    Ok((pool, address))
}

#[test]
fn any_byte_of_any_threads_buffer_finds_it() -> Result<()> {
    let (pool, table) = (on_device(&Sim::new(), Growth::Segments).build()?, ByAddress::default());
    let keep_many = || -> Vec<Address> {
        let buffers = (0..1500).map(|_| pool.alloc(300).unwrap());
        buffers.map(|buffer| (buffer.address(), table.insert(buffer)).0).collect()
    };
    let mut starts = std::thread::scope(|scope| scope.spawn(keep_many).join().unwrap());
    starts.extend(keep_many());
    for start in starts.into_iter().step_by(7) {
        let around = |offset| table.with_buffer_around(start.offset(offset), |it| it.address());
        assert_eq!([around(0), around(299), around(300)], [Some(start), Some(start), None]);
        assert!(table.remove(start.offset(1)).is_none());
        assert_eq!(table.remove(start).map(|buffer| buffer.address()), Some(start));
        assert!(table.remove(start).is_none() && around(1).is_none());
    }
    drop(table);
    assert_eq!(pool.stats().live, 0);
    Ok(())
}

#[test]
fn the_warm_case_keeps_the_reuse_rule() -> Result<()> {
    let (sim, thread) = (Sim::new(), Warm::get());
    let (stream, other) = (sim.stream()?, sim.stream()?);
    let (pool, address) = warm_pool(&sim, &stream)?;
    let refused = [(4096, 0, None), (4096, 0, Some(&other)), (4000, 0, Some(&stream))];
    for (len, alignment, on) in refused.into_iter().chain([(4096, 3, Some(&stream))]) {
        assert!(thread.alloc(&pool, len, alignment, on).is_none());
    }
    stream.synchronize()?;
    let mut buffer = thread.alloc(&pool, 4096, 256, None).expect("its work has passed");
    assert_eq!(buffer.address(), address);

    sim.enqueue(&stream, || ())?;
    assert!(!thread.hold_for_stream(&mut buffer, &other));
    assert!(thread.hold_for_stream(&mut buffer, &stream) && thread.free(buffer).is_none());
    assert!(thread.alloc(&pool, 4096, 0, None).is_none());

    let mut buffer = thread.alloc(&pool, 4096, 0, Some(&stream)).expect("it is in order");
    let (ticket, fence) = Ticket::new();
    buffer.hold_until(fence);
    assert!(!thread.hold_for_stream(&mut buffer, &stream) && thread.free(buffer).is_some());
    complete(ticket);
    Ok(())
}

#[test]
fn a_free_on_a_stream_waits_for_no_ticket_and_forgets_none() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Segments).build()?, sim.stream()?);
    let (mut buffer, (ticket, fence)) = (pool.alloc(4096)?, Ticket::new());
    let address = buffer.address();
    buffer.hold_until(fence);
    buffer.hold_for_stream(&stream)?;
    drop(buffer);
    stream.synchronize()?;
    assert_ne!(pool.alloc_on(4096, &stream)?.address(), address);
    complete(ticket);
    pool.trim()?;
    assert_eq!(pool.reserved(), 0);
    Ok(())
}

#[test]
fn a_warm_allocation_takes_only_clean_bytes_and_calls_no_driver() -> Result<()> {
    for len in [4096, 8 * MIB] {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
        assert!(pool.alloc_if_warm(len).is_none() && pool.reserved() == 0);
        let address = pool.alloc(len)?.address();
        let mut buffer = pool.alloc_if_warm(len).expect("its bytes are free");
        assert_eq!((buffer.address(), buffer.len()), (address, len));
        buffer.fill(1, &stream)?;
        drop(buffer);
        let calls = sim.calls();
        assert!(pool.alloc_if_warm(len).is_none_or(|it| it.address() != address));
        assert!(pool.alloc_if_warm(0).is_none() && pool.alloc_if_warm(usize::MAX).is_none());
        assert_eq!(sim.calls(), calls);
    }
    Ok(())
}

#[test]
fn ranges_under_one_ticket_keep_their_pools_awake_unless_the_lending_is_dropped() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_device(&sim, Growth::Pages).suspendable().build()?, sim.stream()?);
    let (written, plain) = (filled(&pool, 4096, 1, &stream), pool.alloc(4096)?);
    // SAFETY: the descriptors go unused.
    let add = |lending: &mut RangeLending, buffer, len| unsafe {
        lending.add(buffer, 96, len, Access::LOCAL)
    };

    let mut failed = RangeLending::new(0);
    let (_, end) = add(&mut failed, &plain, 4000)?;
    assert!(matches!(add(&mut failed, &written, 4001), Err(Error::OutOfBounds { .. })));
    drop(failed);
    assert_eq!(end.poll(), Ok(true));

    let mut lending = RangeLending::new(8000);
    let (descriptor, _) = add(&mut lending, &written, 4000)?;
    add(&mut lending, &plain, 4000)?;
    let (ticket, earlier) = lending.begin();
    assert_eq!(descriptor.address().0 as usize, written.address().0 + 96);
    assert_eq!(earlier.unfinished().count(), 1);
    assert!(matches!(pool.suspend(Contents::Discard), Err(Error::CannotSuspend(_))));
    complete(ticket);
    pool.suspend(Contents::Discard).map(drop)
}

#[test]
fn empty_parts_displace_no_buffer_at_their_address() -> Result<()> {
    let (pool, table) = (on_device(&Sim::new(), Growth::Segments).build()?, ByAddress::default());
    let (empty, rest) = pool.alloc(4096)?.split_at(0)?;
    let (address, (first, second)) = (rest.address(), empty.split_at(0)?);
    [rest, first, second].into_iter().for_each(|part| table.insert(part));
    assert_eq!([(); 2].map(|()| table.remove(address).map(|it| it.len())), [Some(4096), None]);
    Ok(())
}
