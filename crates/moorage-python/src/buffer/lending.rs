//! A buffer's side of a loan.

use moorage::pool::RangeLending;
use moorage::stream::FenceSet;
use moorage::{Access, Descriptor, Fence};
use pyo3::prelude::*;

use super::Buffer;
use super::state::Touch;
use crate::arguments::Size;
use crate::error::OrRaise;
use crate::interpreter::python_item;

/// A local transport may write, unless the buffer is frozen.
fn touch_of(access: Access, is_frozen: bool) -> Touch {
    let only_reads = access == Access::REMOTE_READ || (access == Access::LOCAL && is_frozen);
    if only_reads { Touch::Read } else { Touch::Write }
}

impl Buffer {
    pub(crate) fn work_before_loan(&self, access: Access) -> moorage::Result<FenceSet> {
        let mut locked = self.lock_unchecked()?;
        let touch = touch_of(access, locked.is_frozen);
        locked.check_allows(touch)?;
        locked.own()?;
        locked.earlier_work(touch)
    }

    /// Returns the descriptor, and the fence at which this range's loan ends.
    pub(crate) fn add_to_loan(
        &self,
        lending: &mut RangeLending,
        offset: usize,
        len: usize,
        access: Access,
    ) -> moorage::Result<(Descriptor, Fence)> {
        let mut locked = self.lock_unchecked()?;
        let touch = touch_of(access, locked.is_frozen);
        locked.check_allows(touch)?;
        // SAFETY: the loan is handed out after the earlier work. If it may write, `hold_until` makes later
        // slices wait for it.
        let (descriptor, end) = unsafe { lending.add(locked.own()?, offset, len, access) }?;
        match touch {
            Touch::Read => locked.read_loans.insert(end.clone()),
            Touch::Write => locked.own()?.hold_until(end.clone()),
        }
        Ok((descriptor, end))
    }

    fn lend_by<'py>(
        slf: &Bound<'py, Self>,
        function: &str,
        (access, offset, nbytes): (&str, Size, Option<Size>),
    ) -> PyResult<Bound<'py, PyAny>> {
        let ranges = [(slf, offset.0, slf.get().len_from(offset, nbytes).or_raise(slf.py())?)];
        python_item(slf.py(), "moorage._waiting", function)?.call1((ranges, access, false))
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
