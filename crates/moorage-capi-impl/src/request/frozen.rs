//! Buffers that many may read, and nobody may write.

use std::mem::MaybeUninit;

use moorage::pool::Frozen;

use super::handles::{handle_of, moorage_buffer};
use crate::arguments::{create, give, required};
use crate::buffer_handle::OwnedBuffer;
use crate::descriptor::moorage_descriptor;
use crate::loan::moorage_ticket;
use crate::region::give_loan;
use crate::status::{destroy, moorage_status};

/// One holder of a read-only buffer. Streams, peers and the CPU read it side by side. Each waits only
/// for the last write, and none for another.
#[derive(Debug)]
pub struct moorage_frozen(Frozen);

/// Makes `*buffer` read-only and shared, and sets it to null. It does not block.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_freeze(
    buffer: Option<&mut OwnedBuffer>,
    frozen: Option<&mut MaybeUninit<*mut moorage_frozen>>,
) -> moorage_status {
    create(frozen, || Ok(moorage_frozen(required(buffer, "buffer")?.take_writable()?.freeze())))
}

/// Makes another holder of the same buffer.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_frozen_clone(
    frozen: Option<&moorage_frozen>,
    clone: Option<&mut MaybeUninit<*mut moorage_frozen>>,
) -> moorage_status {
    create(clone, || Ok(moorage_frozen(required(frozen, "frozen")?.0.clone())))
}

/// Ends a holder. After the last, the bytes go back to their pool behind all reads and loans.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_frozen_free(frozen: Option<Box<moorage_frozen>>) {
    destroy(frozen);
}

/// How many holders the buffer has, this one included. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_frozen_holders(frozen: Option<&moorage_frozen>) -> usize {
    frozen.map_or(0, |frozen| frozen.0.holders())
}

/// The buffer, for any function that takes one as const. It lasts as long as this holder, and you do
/// not free it. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_frozen_buffer(frozen: Option<&moorage_frozen>) -> *const moorage_buffer {
    frozen.map_or(std::ptr::null(), |frozen| handle_of(&frozen.0))
}

/// Gives the buffer to its last holder, and sets `*frozen` to null. It does not block: the next write
/// waits for the reads and loans. While there are other holders, it returns MOORAGE_BUSY.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_frozen_thaw(
    frozen: Option<&mut Option<Box<moorage_frozen>>>,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    give(buffer, || {
        let place = required(frozen, "frozen")?;
        let mut held = required(place.take(), "*frozen")?;
        match held.0.thaw() {
            Ok(buffer) => Ok(buffer.into()),
            Err(refused) => {
                held.0 = refused.value;
                *place = Some(held);
                Err(refused.cause.into())
            }
        }
    })
}

/// Waits for the last write, and lends the buffer out with MOORAGE_ACCESS_READ. The loan is not a
/// holder. Until the ticket is completed, the bytes are neither written nor reused.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_frozen_lend(
    frozen: Option<&moorage_frozen>,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    give_loan(descriptor, ticket, || Ok(required(frozen, "frozen")?.0.lend()?))
}

/// As moorage_frozen_lend, but returns MOORAGE_BUSY rather than wait.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_frozen_try_lend(
    frozen: Option<&moorage_frozen>,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    give_loan(descriptor, ticket, || Ok(required(frozen, "frozen")?.0.try_lend()?))
}
