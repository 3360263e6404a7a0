//! What every transport must do with a list.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::domain::{PATIENCE, small_pool};
use super::probe::{Stop, Verdict, ensure, ensure_holds, pattern};
use crate::device::Transport;
use crate::error::Result;
use crate::memory::{Source, Span};
use crate::region::{Access, Descriptor, Direction, ListDescriptor, Rma, Transfer};
use crate::stream::{Fence, Stream, Ticket};
use crate::sync::Deadline;

const LEN: usize = 20_000;

/// Which of two buffers, the offset and the length. They are out of order, and two are neighbours.
const ENTRIES: [(usize, usize, usize); 6] =
    [(1, 9000, 11_000), (0, 13, 1), (1, 100, 0), (0, 4096, 4096), (0, 8192, 4096), (1, 0, 77)];

/// The bytes of each entry, in buffers that hold `contents`.
fn entries_of(contents: &[Vec<u8>; 2]) -> Vec<Vec<u8>> {
    ENTRIES
        .iter()
        .map(|&(buffer, offset, len)| contents[buffer][offset..][..len].to_vec())
        .collect()
}

/// Lends the entries of two buffers that hold `before` to `work`, under a key each and through the wire
/// form, and compares the whole buffers afterwards.
fn with_list(
    (transport, source, stream): (&Transport, &Arc<dyn Source>, &Stream),
    (before, after): (&[Vec<u8>; 2], &[Vec<u8>; 2]),
    work: impl FnOnce(&ListDescriptor, &dyn Rma) -> Verdict,
) -> Verdict {
    let rma =
        transport.loopback.as_ref().ok_or(Stop::Skip("it makes no transfers itself".into()))?;
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let mut loans = Vec::new();
    for bytes in before {
        // SAFETY: the only peer is this function, which stays within its loans.
        let builder = unsafe { small_pool(source).expose(Arc::clone(&transport.domain), access) };
        let mut buffer = builder.build()?.alloc(LEN)?;
        buffer.upload(0, bytes, stream)?;
        loans.push(buffer.lend(access)?);
    }
    let parts = ENTRIES.map(|(buffer, offset, len)| loans[buffer].0.descriptor().part(offset, len));
    let parts: Vec<Descriptor> = parts.into_iter().collect::<Result<_>>()?;
    let bytes = ListDescriptor::from_descriptors(access, &parts)?.to_bytes();
    work(&ListDescriptor::from_bytes(&bytes)?, &**rma)?;
    for ((loan, ticket), expected) in loans.into_iter().zip(after) {
        // SAFETY: `work` succeeded, so its transfers are over.
        unsafe { ticket.complete() };
        ensure_holds(&loan.wait()?, expected, stream)?;
    }
    Ok(())
}

/// Starts a transfer with `local`, and has `finish` see it to the end of its ticket's fence. After a
/// failure it may still run, so the bytes are leaked.
///
/// # Safety
///
/// The list is one that [`with_list`] gave, together with `rma`.
unsafe fn transfer(
    (list, rma): (&ListDescriptor, &dyn Rma),
    direction: Direction,
    local: Vec<Vec<u8>>,
    finish: impl FnOnce(Transfer, &Fence) -> Result<()>,
) -> Result<Vec<Vec<u8>>, Stop> {
    let (mut local, (ticket, fence)) = (ManuallyDrop::new(local), Ticket::new());
    let spans: Vec<_> = local.iter_mut().map(|bytes| Span::host(&raw mut bytes[..])).collect();
    // SAFETY: the caller's promise, and the bytes are left alone until the fence has passed.
    finish(unsafe { list.transfer(direction, &spans, rma, ticket) }?, &fence)?;
    ensure(fence.poll()?, "a transfer left its ticket uncompleted")?;
    Ok(ManuallyDrop::into_inner(local))
}

fn zeros() -> Vec<Vec<u8>> {
    ENTRIES.iter().map(|&(.., len)| vec![0; len]).collect()
}

pub(super) fn reach_their_entries_alone(
    transport: &Transport,
    source: &Arc<dyn Source>,
    stream: &Stream,
) -> Verdict {
    let before = [pattern(LEN, 1), pattern(LEN, 2)];
    let (sent, mut after) = (entries_of(&[pattern(LEN, 3), pattern(LEN, 4)]), before.clone());
    for (&(buffer, offset, len), bytes) in ENTRIES.iter().zip(&sent) {
        after[buffer][offset..][..len].copy_from_slice(bytes);
    }
    with_list((transport, source, stream), (&before, &after), |list, rma| {
        let wait = |transfer: Transfer, _: &Fence| transfer.wait_timeout(PATIENCE);
        // SAFETY: the list is from `with_list`, and the empty one names no memory.
        unsafe {
            let read = transfer((list, rma), Direction::Get, zeros(), wait)?;
            ensure(read == entries_of(&before), "a get returned other bytes")?;
            transfer((list, rma), Direction::Put, sent, wait)?;
            transfer((&list.select([])?, rma), Direction::Get, Vec::new(), wait).map(drop)
        }
    })
}

pub(super) fn a_dropped_transfer_completes_its_ticket(
    transport: &Transport,
    source: &Arc<dyn Source>,
    stream: &Stream,
) -> Verdict {
    let contents = [pattern(LEN, 5), pattern(LEN, 6)];
    with_list((transport, source, stream), (&contents, &contents), |list, rma| {
        let cancel = |transfer: Transfer, fence: &Fence| {
            drop(transfer);
            Deadline::after(PATIENCE).poll(|| rma.progress().and_then(|()| fence.poll())).map(drop)
        };
        // SAFETY: the list is from `with_list`.
        let read = unsafe { transfer((list, rma), Direction::Get, zeros(), cancel) }?;
        ensure(read == entries_of(&contents), "a ticket was completed before its bytes arrived")
    })
}
