//! One use for all the buffers of a kernel.

use std::mem::MaybeUninit;

use moorage::pool::{BatchGuard, OpenBatchUse};
use moorage::{Error, Stream};

use super::batch::{Members, moorage_batch};
use crate::arguments::{create, required};
use crate::status::{Outcome, guard, moorage_status};
use crate::stream::fence::{moorage_fence, offer_fence};
use crate::stream_handle::StreamRef;

/// A batch's use in progress. It only borrows: end it before you free any of its buffers, or destroy
/// the driver's stream. The arrays of the batch may go at once.
#[derive(Debug)]
pub struct moorage_batch_use {
    members: Members,
    stream: Stream,
    /// `None` only if continuing it has failed.
    open: Option<OpenBatchUse>,
}

impl moorage_batch_use {
    fn check_thread(&self) -> Outcome {
        if self.stream.is_for_this_thread() { Ok(()) } else { Err(Error::WrongThread.into()) }
    }

    fn guard(&mut self) -> Outcome<BatchGuard<'_>> {
        let batch = self.members.batch();
        Ok(match self.open.take() {
            // SAFETY: it was left open by these buffers on this stream.
            Some(open) => unsafe { batch.continue_use(&self.stream, open) },
            None => batch.use_on(&self.stream),
        }?)
    }
}

/// Takes a use that this thread may end.
fn take(place: Option<&mut Option<Box<moorage_batch_use>>>) -> Outcome<Box<moorage_batch_use>> {
    let place = required(place, "use")?;
    required(place.as_ref(), "*use")?.check_thread()?;
    required(place.take(), "*use")
}

/// As moorage_buffer_use_on for the buffers that the batch writes, and moorage_buffer_read_on for the
/// others. `stream` waits once for each other stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_batch_use_on(
    batch: *const moorage_batch,
    stream: StreamRef,
    use_: Option<&mut MaybeUninit<*mut moorage_batch_use>>,
) -> moorage_status {
    create(use_, || {
        // SAFETY: `batch` is null, or has the size that it states and valid arrays.
        let (mut members, stream) = (unsafe { Members::of(batch) }?, stream.required()?);
        let open = Some(members.batch().use_on(stream)?.leave_open());
        Ok(moorage_batch_use { members, stream: stream.clone(), open })
    })
}

/// As moorage_use_end, with at most one event. It sets `*use_` to null, unless the stream is another
/// thread's default stream.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_batch_use_end(
    use_: Option<&mut Option<Box<moorage_batch_use>>>,
) -> moorage_status {
    guard(|| take(use_)?.guard().map(drop))
}

/// As moorage_use_finish, with one event. It sets `*use_` to null as moorage_batch_use_end does, even
/// if there is no fence to give.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_batch_use_finish(
    use_: Option<&mut Option<Box<moorage_batch_use>>>,
    fence: Option<&mut MaybeUninit<*mut moorage_fence>>,
) -> moorage_status {
    guard(|| {
        offer_fence(fence, take(use_)?.guard()?.finish()?);
        Ok(())
    })
}

/// As moorage_use_note_capture.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_batch_use_note_capture(
    use_: Option<&mut moorage_batch_use>,
) -> moorage_status {
    guard(|| {
        let use_ = required(use_, "use")?;
        use_.check_thread()?;
        let using = use_.guard()?;
        let noted = using.note_capture();
        use_.open = Some(using.leave_open());
        Ok(noted?)
    })
}
