//! MPI's non-blocking collectives, with a deadline.
//!
//! The `mpi` crate's own requests ignore status codes, and panic if dropped unfinished. A
//! collective cannot be cancelled, so one that is given up keeps its memory for good.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use mpi::ffi;

use crate::error::{Error, Result};
use crate::symmetric::Patience;
use crate::sync::Deadline;

/// Starts a collective on `memory`, waits for it, and gives the memory back.
///
/// # Safety
///
/// This thread may call MPI. If `start` succeeds it has set the request, and has given MPI no
/// memory but what `memory` owns.
pub(super) unsafe fn run<T>(
    call: &'static str,
    memory: Box<T>,
    start: impl FnOnce(&mut T, &mut ffi::MPI_Request) -> c_int,
    deadline: Deadline,
    patience: Patience<'_>,
) -> Result<Box<T>> {
    let mut memory = ManuallyDrop::new(memory);
    // SAFETY: a constant of the library.
    let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
    check(call, start(&mut memory, &mut request))?;
    let is_done = deadline.poll(|| {
        let mut flag = 0;
        // SAFETY: the request is live, and its memory is freed only once this has said so.
        check(call, unsafe { ffi::MPI_Test(&mut request, &mut flag, ffi::RSMPI_STATUS_IGNORE) })?;
        if let (0, Some(progress)) = (flag, patience.progress) {
            progress();
        }
        Ok(flag != 0)
    })?;
    if is_done {
        return Ok(ManuallyDrop::into_inner(memory));
    }
    Err(Error::Timeout { what: call, after: patience.timeout })
}

pub(super) fn check(call: &'static str, code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = ([0_u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the text has the room that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let detail = String::from_utf8_lossy(text.get(..len as usize).unwrap_or_default()).into_owned();
    Err(Error::Driver { call, code: code.into(), detail })
}
