//! Lending buffers to transports.

use std::mem::MaybeUninit;

use moorage::Ticket;
use moorage::pool::Loan;

use crate::arguments::{create, give, handle, required, timeout};
use crate::buffer_handle::OwnedBuffer;
use crate::descriptor::moorage_descriptor;
use crate::domain::access_of;
use crate::status::{destroy, guard, moorage_status};

/// A buffer that comes back when its ticket is completed.
#[derive(Debug)]
pub struct moorage_loan(Loan);

/// A transport's promise to say when it has finished with some memory.
#[derive(Debug)]
pub struct moorage_ticket(pub(crate) Ticket);

/// Waits for the work on `*buffer`, and lends it out with MOORAGE_ACCESS rights. On success the loan
/// has the buffer, and `*buffer` is null. On failure `*buffer` is still yours.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_lend(
    buffer: Option<&mut OwnedBuffer>,
    access: u32,
    loan: Option<&mut MaybeUninit<*mut moorage_loan>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    create(loan, || {
        let (place, ticket, access) =
            (required(buffer, "buffer")?, required(ticket, "ticket")?, access_of(access)?);
        match required(place.0.take(), "*buffer")?.lend(access) {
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

/// What a peer needs to reach the bytes.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_descriptor(
    loan: Option<&moorage_loan>,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(descriptor, || Ok(moorage_descriptor(required(loan, "loan")?.0.descriptor().clone())))
}

/// Waits for the ticket: not at all with 0, and for ever if negative. On success you have the
/// buffer, and `*loan` is null. On failure the loan is still yours.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_wait(
    loan: Option<&mut Option<Box<moorage_loan>>>,
    timeout_ms: i64,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    give(buffer, || {
        let place = required(loan, "loan")?;
        let mut held = required(place.take(), "*loan")?;
        match held.0.wait_timeout(timeout(timeout_ms)) {
            Ok(buffer) => Ok(buffer.into()),
            Err(refused) => {
                held.0 = refused.value;
                *place = Some(held);
                Err(refused.cause.into())
            }
        }
    })
}

/// Gives up on a loan. Its bytes are not reused before the ticket is completed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_loan_free(loan: Option<Box<moorage_loan>>) {
    destroy(loan);
}

/// Promises that nothing will touch the lent bytes again, and ends the ticket.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ticket_complete(ticket: Option<Box<moorage_ticket>>) -> moorage_status {
    guard(|| {
        // SAFETY: the promise in the comment above.
        unsafe { required(ticket, "ticket")?.0.complete() };
        Ok(())
    })
}

/// Ends a ticket without that promise. Its bytes stay mapped, and are never reused.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ticket_destroy(ticket: Option<Box<moorage_ticket>>) {
    destroy(ticket);
}
