//! Loans of ranges of a buffer, and of no bytes at all.

use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::pool::{Contents, Growth};
use moorage::region::Region;
use moorage::share::Import;
use moorage::stream::FenceSet;
use moorage::{Access, Address, Buffer, Descriptor, Error, Kind, MemoryType, Pool, Result, Ticket};

use crate::support::*;

fn lend(buffer: &Buffer, offset: usize, len: usize) -> Result<(Descriptor, Ticket, FenceSet)> {
    // SAFETY: the test uses a descriptor only when its buffer has no work, and makes no slice meanwhile.
    unsafe { buffer.lend_range(offset, len, Access::REMOTE_WRITE) }
}

#[test]
fn overlapping_loans_keep_the_bytes_and_their_keys_until_the_last_ends() -> Result<()> {
    for growth in [Growth::Segments, Growth::Pages] {
        let sim = Sim::new();
        let builder = Pool::builder(sim.source(Kind::Device)?).domains(exposing(&sim.domain()));
        let pool = builder.growth(growth).build()?;
        let buffer = pool.alloc(MIB)?;
        let (inner, first, _) = lend(&buffer, 100, 50)?;
        let (_, second, earlier) = lend(&buffer, 0, MIB)?;
        assert_eq!((inner.address().0 as usize, inner.len()), (buffer.address().0 + 100, 50));
        assert_eq!(earlier.unfinished().count(), 0);
        assert!(lend(&buffer, 1, MIB).is_err());

        drop(buffer);
        complete(second);
        pool.trim()?;
        assert!(pool.is_current(&inner) && pool.stats().pending == MIB);
        complete(first);
        pool.trim()?;
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn a_hold_for_a_stream_keeps_each_ticket_what_it_was() -> Result<()> {
    let (sim, (writing, written)) = (Sim::new(), Ticket::new());
    let pool = Pool::builder(sim.source(Kind::Device)?).domains(exposing(&sim.domain())).build()?;
    let mut buffer = pool.alloc(4096)?;
    let (_, first, _) = lend(&buffer, 0, 1)?;
    buffer.hold_until(written);
    let refused = buffer.hold_for_stream(&Sim::new().stream()?);
    assert!(matches!(refused, Err(Error::WrongDevice { .. })));
    let (_, second, earlier) = lend(&buffer, 0, 1)?;
    assert_eq!(earlier.unfinished().count(), 1);
    [writing, second].into_iter().for_each(complete);
    assert_eq!(earlier.unfinished().count(), 0);

    let stream = sim.stream()?;
    buffer.hold_for_stream(&stream)?;
    stream.synchronize()?;
    drop(buffer);
    pool.trim()?;
    assert_eq!(pool.stats().pending, 4096);
    complete(first);
    Ok(())
}

#[test]
fn a_loan_names_the_writes_before_it_and_keeps_its_pool_awake() -> Result<()> {
    let sim = Sim::new();
    let builder = Pool::builder(sim.source(Kind::Device)?).domains(exposing(&sim.domain()));
    let (pool, stream) = (builder.growth(Growth::Pages).suspendable().build()?, sim.stream()?);
    let mut buffer = pool.alloc(4096)?;
    buffer.fill(7, &stream)?;
    let (_, ticket, earlier) = lend(&buffer, 0, 1)?;
    assert_eq!(earlier.unfinished().count(), 1);
    assert!(matches!(pool.suspend(Contents::Discard), Err(Error::CannotSuspend { .. })));
    complete(ticket);
    pool.suspend(Contents::Discard)?;
    assert_eq!(lend(&buffer, 0, 1).unwrap_err(), Error::Suspended);
    Ok(())
}

#[test]
fn a_range_of_a_shareable_pool_can_be_imported() -> Result<()> {
    let host = Host::source(Kind::Host)?;
    // SAFETY: the importer touches only what is on loan to it.
    let buffer = unsafe { Pool::builder(host.clone()).shareable() }.build()?.alloc(8192)?;
    let (descriptor, ticket, _) = lend(&buffer, 5000, 5)?;
    // SAFETY: the descriptor is the owner's, and nothing else uses the bytes.
    unsafe { Import::open(&descriptor, &host) }?.write(0, b"hello")?;
    complete(ticket);
    assert_eq!(&buffer.as_slice()?[5000..5005], b"hello");
    Ok(())
}

#[test]
fn an_empty_region_lends_without_a_key_and_is_never_busy() -> Result<()> {
    let sim = Sim::new();
    let region = Region::empty(Address(0), MemoryType::HOST, &exposing(&sim.domain()))?;
    let (descriptor, ticket) = region.lend(Access::REMOTE_ALL)?;
    assert!(descriptor.is_empty() && descriptor.domains().len() == 0);
    assert_eq!(Descriptor::from_bytes(&descriptor.to_bytes())?.rename("a", "b")?, descriptor);
    region.release()?;
    complete(ticket);
    assert_eq!(sim.calls().total(), 0);
    Ok(())
}
