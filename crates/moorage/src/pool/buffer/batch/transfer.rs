//! Moving a batch from or to the list of a peer's loan.

use super::Batch;
use crate::error::{Error, Result};
use crate::region::{Access, Direction, ListDescriptor, Rma, Transfer};

impl Batch<'_> {
    /// Blocks until it is [`ready`](Self::ready), and starts to read each entry of `list` into the
    /// buffer at its place.
    ///
    /// The buffers are on loan to the transport until that has finished with them, whatever becomes of
    /// the [`Transfer`]. Only its success says that the bytes have arrived.
    ///
    /// # Safety
    ///
    /// The peer at the other end of `rma` made the list, and its loan lasts until the transfer ends.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the batch only reads a buffer, if the counts or the lengths differ, or if
    /// the list lacks the right or a key for `rma`. Otherwise the transport's.
    pub unsafe fn get(self, list: &ListDescriptor, rma: &dyn Rma) -> Result<Transfer> {
        if let Some(at) = self.first_read() {
            let reason = format!("it only reads buffer {at}, which a get would write");
            return Err(Error::invalid("batch", reason));
        }
        // SAFETY: the caller's promise, and the batch may write every buffer.
        unsafe { self.transfer(Direction::Get, list, rma) }
    }

    /// As [`get`](Self::get), but writes each buffer to its entry. Add the buffers with
    /// [`read`](Self::read), so that others can read them meanwhile.
    ///
    /// # Safety
    ///
    /// As for `get`.
    pub unsafe fn put(self, list: &ListDescriptor, rma: &dyn Rma) -> Result<Transfer> {
        // SAFETY: the caller's promise, and a put only reads the buffers.
        unsafe { self.transfer(Direction::Put, list, rma) }
    }

    /// # Safety
    ///
    /// As for [`get`](Self::get), and the batch may do to each buffer what `direction` does.
    unsafe fn transfer(
        self,
        direction: Direction,
        list: &ListDescriptor,
        rma: &dyn Rma,
    ) -> Result<Transfer> {
        let spans = self.spans();
        let (_, ticket) = self.lend(Access::LOCAL)?;
        // SAFETY: the buffers are held until the ticket is completed. The caller answers for the rest.
        unsafe { list.transfer(direction, &spans, rma, ticket) }
    }
}
