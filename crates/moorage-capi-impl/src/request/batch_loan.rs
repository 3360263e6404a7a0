//! Batches in the hands of a peer or a transport.

use std::mem::MaybeUninit;

use moorage::pool::BatchLoan;
use moorage::{Access, Batch, Ticket};

use super::batch::{Members, moorage_batch};
use crate::arguments::{create, give, handle, required, timeout};
use crate::descriptor::list::moorage_list_descriptor;
use crate::domain::access_of;
use crate::loan::moorage_ticket;
use crate::status::{destroy, guard, moorage_status};
use crate::transfer::{moorage_rma, moorage_transfer};

/// A batch that a transport or a peer has until one ticket is completed. Its buffers stay yours, and
/// may even be freed: they keep the ticket's fence, so reuse and any conflicting use wait for it.
#[derive(Debug)]
pub struct moorage_batch_loan(BatchLoan<'static>);

type Lend = for<'a> fn(Batch<'a>, Access) -> moorage::Result<(BatchLoan<'a>, Ticket)>;

/// `batch` is null, or has the size that it states and valid arrays.
unsafe fn lend_by(
    lend: Lend,
    batch: *const moorage_batch,
    access: u32,
    loan: Option<&mut MaybeUninit<*mut moorage_batch_loan>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    create(loan, || {
        // SAFETY: the caller's promise.
        let (mut members, ticket) = (unsafe { Members::of(batch) }?, required(ticket, "ticket")?);
        let (loan, promised) = lend(members.batch(), access_of(access)?)?;
        ticket.write(handle(moorage_ticket(promised)));
        Ok(moorage_batch_loan(loan.detach()))
    })
}

/// Waits for the work that conflicts with the batch, and lends it out with MOORAGE_ACCESS rights.
/// Others may go on reading the buffers that it reads, so with any of those, peers may only read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_batch_lend(
    batch: *const moorage_batch,
    access: u32,
    loan: Option<&mut MaybeUninit<*mut moorage_batch_loan>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    // SAFETY: `batch` is null, or has the size that it states and valid arrays.
    unsafe { lend_by(|batch, access| batch.lend(access), batch, access, loan, ticket) }
}

/// As moorage_batch_lend, but returns MOORAGE_BUSY rather than wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_batch_try_lend(
    batch: *const moorage_batch,
    access: u32,
    loan: Option<&mut MaybeUninit<*mut moorage_batch_loan>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    // SAFETY: `batch` is null, or has the size that it states and valid arrays.
    unsafe { lend_by(|batch, access| batch.try_lend(access), batch, access, loan, ticket) }
}

/// What a peer needs to reach the buffers.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_batch_loan_descriptor(
    loan: Option<&moorage_batch_loan>,
    list: Option<&mut MaybeUninit<*mut moorage_list_descriptor>>,
) -> moorage_status {
    create(list, || Ok(moorage_list_descriptor(required(loan, "loan")?.0.descriptor().clone())))
}

/// Whether the ticket is completed. It fails as moorage_batch_loan_wait does, but never times out.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_batch_loan_poll(
    loan: Option<&moorage_batch_loan>,
    has_ended: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(has_ended, || Ok(required(loan, "loan")?.0.poll()?))
}

/// Waits for the ticket: not at all with 0, and for ever if negative. MOORAGE_RECALLED means that its peer
/// was recalled: the buffers are fit for use, but the transfer may have been cut short.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_batch_loan_wait(
    loan: Option<&moorage_batch_loan>,
    timeout_ms: i64,
) -> moorage_status {
    guard(|| Ok(required(loan, "loan")?.0.wait_timeout(timeout(timeout_ms))?))
}

/// Ends a loan's handle, at any time. The loan itself lasts until its ticket is completed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_batch_loan_free(loan: Option<Box<moorage_batch_loan>>) {
    destroy(loan);
}

/// Waits for the work on the batch, which may only have buffers to write, and starts to read each
/// entry of `list` into the buffer at its place. The peer of `rma` must have made the list, and its loan
/// must last until the transfer ends.
///
/// The buffers are on loan to the transport until that has finished with them, whatever becomes of the
/// transfer. Only its success says that the bytes have arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_batch_get(
    batch: *const moorage_batch,
    list: Option<&moorage_list_descriptor>,
    rma: Option<&moorage_rma>,
    transfer: Option<&mut MaybeUninit<*mut moorage_transfer>>,
) -> moorage_status {
    create(transfer, || {
        let (list, rma) = (&required(list, "list")?.0, &*required(rma, "rma")?.0);
        // SAFETY: the promise in the comment above, and `batch` is null or valid.
        Ok(moorage_transfer(unsafe { Members::of(batch)?.batch().get(list, rma) }?))
    })
}

/// As moorage_batch_get, but writes each buffer to its entry. List the buffers under `read`, so that
/// others can read them meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_batch_put(
    batch: *const moorage_batch,
    list: Option<&moorage_list_descriptor>,
    rma: Option<&moorage_rma>,
    transfer: Option<&mut MaybeUninit<*mut moorage_transfer>>,
) -> moorage_status {
    create(transfer, || {
        let (list, rma) = (&required(list, "list")?.0, &*required(rma, "rma")?.0);
        // SAFETY: the promise of `moorage_batch_get`, and `batch` is null or valid.
        Ok(moorage_transfer(unsafe { Members::of(batch)?.batch().put(list, rma) }?))
    })
}
