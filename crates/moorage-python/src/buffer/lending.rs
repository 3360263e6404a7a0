//! A buffer's side of a loan.

use moorage::pool::RangeLending;
use moorage::stream::FenceSet;
use moorage::{Access, Descriptor, Fence};
use pyo3::prelude::*;

use super::Buffer;
use super::state::{Touch, lock_all};
use crate::arguments::Size;
use crate::error::OrRaise;
use crate::interpreter::call_python;

/// With its offset and its length.
#[derive(FromPyObject)]
pub(crate) struct BufferRange(Py<Buffer>, Size, pub(crate) Size);

/// A local transport may write, unless the buffer is frozen.
fn touch_of(access: Access, is_frozen: bool) -> Touch {
    let only_reads = access == Access::REMOTE_READ || (access == Access::LOCAL && is_frozen);
    if only_reads { Touch::Read } else { Touch::Write }
}

/// Adds the work that the loan must wait for to `earlier`, and gives each range's descriptor and end.
///
/// All are locked at once, so that two loans of the same buffers cannot wait for each other.
pub(crate) fn add_to_loan(
    ranges: &[BufferRange],
    lending: &mut RangeLending,
    access: Access,
    earlier: &mut FenceSet,
) -> moorage::Result<Vec<(Descriptor, Fence)>> {
    let locked = lock_all(&ranges.iter().map(|range| range.0.get()).collect::<Vec<_>>())?;
    let mut added = Vec::with_capacity(ranges.len());
    for (mut buffer, BufferRange(_, offset, len)) in locked.into_iter().zip(ranges) {
        let touch = touch_of(access, buffer.is_frozen);
        buffer.check_allows(touch)?;
        buffer.note_unseen_work(None)?;
        earlier.extend(buffer.earlier_work(touch)?.unfinished());
        // SAFETY: the loan is handed out after the earlier work. If it may write, `hold_until` makes later
        // slices wait for it.
        let (descriptor, end) = unsafe { lending.add(buffer.own()?, offset.0, len.0, access) }?;
        match touch {
            Touch::Read => buffer.read_loans.insert(end.clone()),
            Touch::Write => buffer.own()?.hold_until(end.clone()),
        }
        added.push((descriptor, end));
    }
    Ok(added)
}

impl Buffer {
    fn lend_by<'py>(
        slf: &Bound<'py, Self>,
        function: &str,
        (access, offset, nbytes): (&str, Size, Option<Size>),
    ) -> PyResult<Bound<'py, PyAny>> {
        let ranges = [(slf, offset.0, slf.get().len_from(offset, nbytes).or_raise(slf.py())?)];
        call_python(slf.py(), "moorage._waiting", function, (ranges, access, false))
    }
}

#[pymethods]
impl Buffer {
    /// Blocks until the earlier work on it is over, and gives a `Loan` of it, or of `nbytes` at `offset`.
    ///
    /// `access` is what peers may do: "read", "write", "read-write", "all", or "local" for a transport
    /// of this process. Peers need a domain of the pool, or a shareable pool. Whatever conflicts with the
    /// loan waits until its ticket is completed, and so does reuse.
    #[pyo3(
        signature = (access = "read", *, offset = Size(0), nbytes = None),
        text_signature = "($self, access='read', *, offset=0, nbytes=None)"
    )]
    fn lend<'py>(
        slf: &Bound<'py, Self>,
        access: &str,
        offset: Size,
        nbytes: Option<Size>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::lend_by(slf, "lend", (access, offset, nbytes))
    }

    /// As `lend`, for `await`. Cancelling it lends nothing.
    #[pyo3(
        signature = (access = "read", *, offset = Size(0), nbytes = None),
        text_signature = "($self, access='read', *, offset=0, nbytes=None)"
    )]
    fn lend_async<'py>(
        slf: &Bound<'py, Self>,
        access: &str,
        offset: Size,
        nbytes: Option<Size>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::lend_by(slf, "lend_async", (access, offset, nbytes))
    }
}
