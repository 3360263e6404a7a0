//! A pool's range of addresses, which is backed page by page.

use std::iter::repeat_n;
use std::sync::Arc;

use super::context::Context;
use super::driver::{HandleTypes, Rights};
use super::mappings::Mappings;
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryType, Reservation};

#[derive(Debug)]
pub(super) struct Pages {
    /// A shareable source looks at them too, when it exports.
    pub(super) mappings: Arc<Mappings>,
    page: usize,
    types: HandleTypes,
}

impl Pages {
    pub(super) fn reserve(
        context: &'static Context,
        size: usize,
        page: usize,
        types: HandleTypes,
    ) -> Result<Self> {
        check_size(size, page)?;
        let mappings = Arc::new(Mappings::reserve(context, size, page, Rights::ReadWrite)?);
        Ok(Self { mappings, page, types })
    }

    /// # Safety
    ///
    /// As for [`Reservation::commit_pieces`].
    unsafe fn map(&self, offset: usize, pieces: impl Iterator<Item = usize> + Clone) -> Result<()> {
        // SAFETY: the caller vouches for the pages, and each handle is new and of its piece's size.
        unsafe {
            self.mappings.map(offset, pieces, |it, size| it.create_physical(size, self.types))
        }
    }
}

/// Checks that `size` is one or more whole steps.
pub(super) fn check_size(size: usize, step: usize) -> Result<()> {
    if size > 0 && size.is_multiple_of(step) {
        return Ok(());
    }
    Err(Error::invalid("size", format_args!("{size} is not a positive multiple of {step}")))
}

// SAFETY: the start is aligned to the page, and a committed page is device memory of its own that
// stays mapped, and open to its device and the peers, until it is decommitted.
unsafe impl Reservation for Pages {
    fn address(&self) -> Address {
        self.mappings.address(0)
    }

    /// A driver unmaps only whole mappings, so any page can go only if each is a mapping.
    unsafe fn commit(&self, offset: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.map(offset, repeat_n(self.page, len / self.page)) }
    }

    unsafe fn commit_pieces(&self, offset: usize, pieces: &[usize]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.mappings.context.facts.mixes_mappings {
                true => self.map(offset, pieces.iter().copied()),
                false => self.commit(offset, pieces.iter().sum()),
            }
        }
    }

    unsafe fn decommit(&self, offset: usize, len: usize) -> Result<()> {
        // SAFETY: the caller is done with the pages.
        unsafe { self.mappings.unmap(offset..offset + len) }
    }

    fn grant_access(&self, peer: MemoryType) -> Result<()> {
        let peer = self.mappings.context.peer(peer)?;
        peer.map_or(Ok(()), |peer| self.mappings.open_to(peer.ordinal))
    }

    unsafe fn revoke_access(&self, peer: MemoryType) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.mappings.close_to(peer.device) }
    }
}
