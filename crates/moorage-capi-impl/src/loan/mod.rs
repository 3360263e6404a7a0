//! Lending buffers to transports.

pub mod peer;

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::pool::Loan;
use moorage::{Access, Buffer, Rejected, Ticket};

use crate::arguments::{create, give, handle, required, timeout};
use crate::buffer_handle::OwnedBuffer;
use crate::descriptor::moorage_descriptor;
use crate::domain::{access_of, moorage_domain, native_handle};
use crate::status::{destroy, guard, invalid, moorage_status};

/// A buffer that comes back when its ticket is completed.
#[derive(Debug)]
pub struct moorage_loan(Loan);

/// A transport's promise to say when it has finished with some memory.
#[derive(Debug)]
pub struct moorage_ticket(pub(crate) Ticket);

fn lend_by(
    lend: impl FnOnce(Buffer, Access) -> Result<(Loan, Ticket), Rejected<Buffer>>,
    buffer: Option<&mut OwnedBuffer>,
    access: u32,
    loan: Option<&mut MaybeUninit<*mut moorage_loan>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    create(loan, || {
        let (place, ticket, access) =
            (required(buffer, "buffer")?, required(ticket, "ticket")?, access_of(access)?);
        match lend(place.take_writable()?, access) {
            Ok((loan, promised)) => {
                ticket.write(handle(moorage_ticket(promised)));
                Ok(moorage_loan(loan))
            }
            Err(refused) => {
                *place = refused.value.into();
                Err(refused.cause.into())
            }
        }
    })
}

/// Waits for the work on `*buffer`, and lends it out with MOORAGE_ACCESS rights. On success the loan
/// has the buffer, and `*buffer` is null. On failure `*buffer` is still yours.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_lend(
    buffer: Option<&mut OwnedBuffer>,
    access: u32,
    loan: Option<&mut MaybeUninit<*mut moorage_loan>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    lend_by(Buffer::lend, buffer, access, loan, ticket)
}

/// As moorage_buffer_lend, but returns MOORAGE_BUSY rather than wait.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_try_lend(
    buffer: Option<&mut OwnedBuffer>,
    access: u32,
    loan: Option<&mut MaybeUninit<*mut moorage_loan>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    lend_by(Buffer::try_lend, buffer, access, loan, ticket)
}

/// What a peer needs to reach the bytes.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_descriptor(
    loan: Option<&moorage_loan>,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(descriptor, || Ok(moorage_descriptor(required(loan, "loan")?.0.descriptor().clone())))
}

/// Where the bytes start, for a local transport. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_address(loan: Option<&moorage_loan>) -> *mut c_void {
    loan.map_or(std::ptr::null_mut(), |loan| loan.0.span().address.as_ptr())
}

/// How many bytes are on loan. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_size(loan: Option<&moorage_loan>) -> usize {
    loan.map_or(0, |loan| loan.0.span().len)
}

/// As moorage_buffer_handle, with a key that lasts as long as the loan.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_handle(
    loan: Option<&moorage_loan>,
    domain: Option<&moorage_domain>,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(handle, || {
        let loan = &required(loan, "loan")?.0;
        let domains = loan.domains().ok_or_else(|| invalid("the buffer is not registered"))?;
        native_handle(domains, &[], domain, |id| loan.registration(id))
    })
}

/// How many imports of it other processes have. A process that has ended has none. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_mappings(loan: Option<&moorage_loan>) -> usize {
    loan.map_or(0, |loan| loan.0.mappings())
}

/// Whether moorage_loan_wait would give the buffer at once. It fails as that does, but never times out.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_poll(
    loan: Option<&moorage_loan>,
    has_ended: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(has_ended, || Ok(required(loan, "loan")?.0.poll()?))
}

fn end_by(
    end: impl FnOnce(Loan) -> Result<Buffer, Rejected<Loan>>,
    loan: Option<&mut Option<Box<moorage_loan>>>,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    give(buffer, || {
        let place = required(loan, "loan")?;
        let mut held = required(place.take(), "*loan")?;
        match end(held.0) {
            Ok(buffer) => Ok(buffer.into()),
            Err(refused) => {
                held.0 = refused.value;
                *place = Some(held);
                Err(refused.cause.into())
            }
        }
    })
}

/// Waits for the ticket, and for the end of all imports: not at all with 0, and for ever if negative.
/// On success you have the buffer, and `*loan` is null. On failure the loan is still yours.
///
/// MOORAGE_RECALLED means that its peer was recalled, so only some bytes may have moved.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_wait(
    loan: Option<&mut Option<Box<moorage_loan>>>,
    timeout_ms: i64,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    end_by(|loan| loan.wait_timeout(timeout(timeout_ms)), loan, buffer)
}

/// As moorage_loan_wait, but a recall gives the buffer too, and a loan that goes on is MOORAGE_BUSY.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_take_back(
    loan: Option<&mut Option<Box<moorage_loan>>>,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    end_by(Loan::take_back, loan, buffer)
}

/// Gives up on a loan. Its bytes are not reused before the ticket is completed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_free(loan: Option<Box<moorage_loan>>) {
    destroy(loan);
}

/// Promises that nothing will touch the lent bytes again, and frees the ticket's handle. Do not
/// destroy that as well.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ticket_complete(ticket: Option<Box<moorage_ticket>>) -> moorage_status {
    guard(|| {
        // SAFETY: the promise in the comment above.
        unsafe { required(ticket, "ticket")?.0.complete() };
        Ok(())
    })
}

/// Ends a ticket without that promise. Its bytes stay mapped, and are never reused, unless a
/// moorage_peer owes the ticket.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ticket_destroy(ticket: Option<Box<moorage_ticket>>) {
    destroy(ticket);
}
