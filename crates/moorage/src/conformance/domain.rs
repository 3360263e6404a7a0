//! What every domain must do.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::lists;
use super::probe::{Stop, Verdict, ensure, ensure_holds, pattern};
use crate::device::Transport;
use crate::error::{Error, Result};
use crate::memory::{Chunk, RemoteAddress, Source, Span};
use crate::pool::{Growth, Pool, PoolBuilder};
use crate::region::{Access, Descriptor, Domains, Region, Registration, Window};
use crate::size::ByteSize;
use crate::stream::Stream;

type Check = fn(&Transport, &Arc<dyn Source>, &Stream) -> Verdict;

pub(super) const CHECKS: [(&str, Check); 10] = [
    ("registering leaves the bytes alone", registering_keeps_the_bytes),
    ("a region registers, and registers again", a_region_registers_again),
    ("a pool registers each segment once", segments_are_registered_once),
    ("a pool of pages registers each buffer", pages_are_registered),
    ("puts and gets reach a lent buffer", transfers_reach_a_loan),
    ("lists reach their entries alone", lists::reach_their_entries_alone),
    ("a dropped transfer completes its ticket", lists::a_dropped_transfer_completes_its_ticket),
    ("atomics reach a lent buffer", atomics_reach_a_loan),
    ("overlapping registrations end apart", overlapping_registrations_end_apart),
    ("a revoked registration keeps its values", a_revoked_registration_keeps_its_values),
];

pub(super) const PATIENCE: Duration = Duration::from_secs(10);
const LEN: usize = 40_000;

/// Small, because locked memory may be scarce.
pub(super) fn small_pool(source: &Arc<dyn Source>) -> PoolBuilder {
    Pool::builder(Arc::clone(source)).step(ByteSize::kib(256))
}

fn registering_keeps_the_bytes(
    transport: &Transport,
    source: &Arc<dyn Source>,
    stream: &Stream,
) -> Verdict {
    let (mut buffer, data) = (small_pool(source).build()?.alloc(LEN)?, pattern(LEN, 3));
    buffer.upload(0, &data, stream)?;
    // SAFETY: the buffer outlives the region, which is never lent.
    unsafe {
        Region::borrow(buffer.span(), &Domains::new().require(Arc::clone(&transport.domain)))
    }?
    .release()?;
    ensure_holds(&buffer, &data, stream)
}

fn a_region_registers_again(
    transport: &Transport,
    source: &Arc<dyn Source>,
    _: &Stream,
) -> Verdict {
    let domains = Domains::new().require(Arc::clone(&transport.domain));
    let id =
        domains.id_of(&transport.domain).ok_or(Stop::Fail("it has no id in its set".into()))?;
    for _ in 0..20 {
        let mut region = Region::new(Chunk::new(Arc::clone(source), LEN, 256)?, &domains)?;
        ensure(region.registration(id).is_some(), "a region has no handle")?;
        region.set_domains(&Domains::new())?;
        region.set_domains(&domains)?;
        region.release()?;
    }
    Ok(())
}

fn segments_are_registered_once(
    transport: &Transport,
    source: &Arc<dyn Source>,
    stream: &Stream,
) -> Verdict {
    let pool = small_pool(source).require(Arc::clone(&transport.domain)).build()?;
    for round in 0..20 {
        let (mut buffer, data) = (pool.alloc(LEN + round)?, pattern(LEN + round, round));
        buffer.upload(0, &data, stream)?;
        ensure_holds(&buffer, &data, stream)?;
    }
    ensure(pool.stats().registrations == 1, "one segment was not registered exactly once")?;
    pool.trim()?;
    ensure(pool.stats().reserved == 0, "an idle pool kept memory after a trim")
}

fn pages_are_registered(
    transport: &Transport,
    source: &Arc<dyn Source>,
    stream: &Stream,
) -> Verdict {
    let builder = Pool::builder(Arc::clone(source)).growth(Growth::Pages);
    let pool = match builder.require(Arc::clone(&transport.domain)).build() {
        Err(Error::Unsupported(why)) => return Err(Stop::Skip(why)),
        built => built?,
    };
    // The second round has pages that were given back and committed again.
    for round in 0..2 {
        let (mut buffer, data) = (pool.alloc(LEN)?, pattern(LEN, round));
        let id = buffer.domains().and_then(|domains| domains.id_of(&transport.domain));
        ensure(id.and_then(|id| buffer.registration(id)).is_some(), "a buffer has no handle")?;
        buffer.upload(0, &data, stream)?;
        ensure_holds(&buffer, &data, stream)?;
        drop(buffer);
        pool.trim()?;
        ensure(pool.stats().reserved == 0, "an idle pool kept pages after a trim")?;
    }
    Ok(())
}

/// Lends a buffer that holds `before` to `work`, through the wire form, and compares it afterwards.
fn with_loan(
    (transport, source, stream): (&Transport, &Arc<dyn Source>, &Stream),
    (before, after): (&[u8], &[u8]),
    access: Access,
    work: impl FnOnce(&dyn Window) -> Verdict,
) -> Verdict {
    let rma =
        transport.loopback.as_ref().ok_or(Stop::Skip("it makes no transfers itself".into()))?;
    // SAFETY: the only peer is this function, which stays within its loan.
    let pool =
        unsafe { small_pool(source).expose(Arc::clone(&transport.domain), access) }.build()?;
    let _neighbour = pool.alloc(1000).map_err(|error| match error {
        // Some cards have no atomics, and no rule says that a domain must.
        Error::Refused(refusal)
            if access == Access::REMOTE_ATOMIC
                && matches!(refusal.cause, Error::Unsupported(_)) =>
        {
            Stop::Skip(refusal.cause.to_string())
        }
        error => error.into(),
    })?;
    let mut buffer = pool.alloc(before.len())?;
    buffer.upload(0, before, stream)?;
    let (loan, ticket) = buffer.lend(access)?;
    let descriptor = Descriptor::from_bytes(&loan.descriptor().to_bytes())?;
    // SAFETY: the descriptor is of the loan above, which lasts longer than the window.
    work(&*unsafe { descriptor.open(&**rma) }?)?;
    // SAFETY: `work` succeeded, so it has flushed, and the window is closed.
    unsafe { ticket.complete() };
    ensure_holds(&loan.wait()?, after, stream)
}

/// Runs a transfer on `bytes` and flushes. After a failure it may still run, so they are leaked.
fn transfer(
    window: &dyn Window,
    bytes: Vec<u8>,
    start: impl FnOnce(Span) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut bytes = ManuallyDrop::new(bytes);
    start(Span::host(std::ptr::from_mut(bytes.as_mut_slice())))?;
    window.flush(PATIENCE)?;
    Ok(ManuallyDrop::into_inner(bytes))
}

fn transfers_reach_a_loan(transport: &Transport, source: &Arc<dyn Source>, on: &Stream) -> Verdict {
    let (before, sent) = (pattern(LEN, 1), pattern(LEN / 2, 2));
    let mut after = before.clone();
    after[13..][..sent.len()].copy_from_slice(&sent);
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    with_loan((transport, source, on), (&before, &after), access, |window| {
        // SAFETY: `transfer` keeps the local bytes until the flush, and the loan allows the access.
        let read = transfer(window, vec![0; LEN], |local| unsafe { window.get(local, 0) })?;
        ensure(read == before, "a get returned other bytes")?;
        // SAFETY: as above.
        transfer(window, sent, |local| unsafe { window.put(local, 13) })?;
        // SAFETY: as above.
        let beyond = transfer(window, vec![0; 2], |local| unsafe { window.put(local, LEN - 1) });
        ensure(beyond.is_err(), "a put beyond the end was accepted")
    })
}

fn atomics_reach_a_loan(transport: &Transport, source: &Arc<dyn Source>, on: &Stream) -> Verdict {
    let (before, after) = ([5u64, 7], [5u64, 99]);
    let bytes = (bytemuck::bytes_of(&before), bytemuck::bytes_of(&after));
    with_loan((transport, source, on), bytes, Access::REMOTE_ATOMIC, |window| {
        // SAFETY: the loan allows atomics.
        let seen = unsafe {
            [
                window.fetch_add(8, 3, PATIENCE)?,
                window.compare_swap(8, 7, 1, PATIENCE)?,
                window.compare_swap(8, 10, 99, PATIENCE)?,
            ]
        };
        window.flush(PATIENCE)?;
        ensure(seen == [7, 10, 10], "an atomic operation returned the wrong value")
    })
}

/// Registers `span`, for writing if the transport has a peer.
///
/// # Safety
///
/// The span stays mapped until the registration has ended.
unsafe fn register(transport: &Transport, span: Span) -> Result<Box<dyn Registration>> {
    let access = if transport.loopback.is_some() { Access::REMOTE_WRITE } else { Access::LOCAL };
    // SAFETY: the caller's promise, and only the checks get the key.
    unsafe { transport.domain.register(span, access) }
}

fn overlapping_registrations_end_apart(
    transport: &Transport,
    source: &Arc<dyn Source>,
    stream: &Stream,
) -> Verdict {
    if !transport.domain.allows_overlap() {
        return Err(Stop::Skip("it does not allow overlap".into()));
    }
    let pool = small_pool(source).build()?;
    // The offsets and lengths of a registration that ends, and of one that stays.
    let (front, back, whole) = ((0, LEN * 2 / 3), (LEN / 3, LEN - LEN / 3), (0, LEN));
    for (round, (gone, kept)) in
        [(front, back), (front, whole), (whole, back), (whole, whole)].into_iter().enumerate()
    {
        // After a failure it may still be registered, so it is leaked.
        let (mut buffer, mut expected) = (ManuallyDrop::new(pool.alloc(LEN)?), pattern(LEN, round));
        buffer.upload(0, &expected, stream)?;
        stream.synchronize()?;
        let span = buffer.span().part(kept.0, kept.1)?;
        // SAFETY: the buffer is dropped only once both have ended.
        let (first, second) = unsafe {
            (register(transport, buffer.span().part(gone.0, gone.1)?)?, register(transport, span)?)
        };
        first.deregister()?;
        if let Some(rma) = &transport.loopback {
            let (start, sent) = (RemoteAddress(span.address.0 as u64), pattern(span.len, 9));
            expected[kept.0..][..span.len].copy_from_slice(&sent);
            // SAFETY: the key is live and of this span, and `transfer` keeps the local bytes.
            unsafe {
                let window = rma.open(second.key(), start, span.len)?;
                transfer(&*window, sent, |local| window.put(local, 0))?;
            }
        }
        second.deregister()?;
        ensure_holds(&ManuallyDrop::into_inner(buffer), &expected, stream)?;
    }
    Ok(())
}

fn a_revoked_registration_keeps_its_values(
    transport: &Transport,
    source: &Arc<dyn Source>,
    _: &Stream,
) -> Verdict {
    // After a failure it may still be registered, so it is leaked.
    let buffer = ManuallyDrop::new(small_pool(source).build()?.alloc(LEN)?);
    // SAFETY: the buffer is dropped only once the registration has ended.
    let old = unsafe { register(transport, buffer.span()) }?;
    if !old.is_revocable() {
        old.deregister()?;
        drop(ManuallyDrop::into_inner(buffer));
        return Err(Stop::Skip("its registrations cannot be revoked".into()));
    }
    let key = old.key().to_vec();
    old.revoke()?;
    // SAFETY: as above.
    let new = unsafe { register(transport, buffer.span()) }?;
    // The new one may have the old one's handle, which neither of these may end.
    old.revoke()?;
    let has_kept_key = old.key() == key;
    drop(old);
    if let Some(rma) = &transport.loopback {
        // SAFETY: the key is live and of this buffer, and `transfer` keeps the local bytes.
        unsafe {
            let window = rma.open(new.key(), RemoteAddress(buffer.address().0 as u64), LEN)?;
            transfer(&*window, pattern(LEN, 4), |local| window.put(local, 0))?;
        }
    }
    new.deregister()?;
    drop(ManuallyDrop::into_inner(buffer));
    ensure(has_kept_key, "revoking changed the key")
}
