//! Copies on a stream between a buffer and another process's memory.

use std::ops::Range;

use super::Buffer;
use super::copy::copy_and_end;
use crate::error::{Result, resolve_range};
use crate::share::Import;
use crate::stream::{Ending, Stream};

impl Buffer {
    /// Copies `range` of `source` to `offset`, asynchronously.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) unless the loan allows reads, and
    /// [`Error::Busy`](crate::Error::Busy) while `stream` is capturing, since a graph cannot have this
    /// copy. Otherwise as for [`copy_range_from`](Self::copy_range_from).
    pub fn copy_from_import(
        &mut self,
        offset: usize,
        source: &Import,
        range: Range<usize>,
        stream: &Stream,
    ) -> Result<()> {
        let range = resolve_range(range, source.len())?;
        let target = self.span().part(offset, range.len())?;
        let (from, reading) = source.copy_source_on(range.start, range.len(), stream)?;
        self.lease.uses.check_takes_contents(stream)?;
        let writing = self.copy_target_on(stream)?;
        let end = |ending: &Ending| {
            reading.end_at(ending);
            writing.end_at(ending);
        };
        // SAFETY: the caller of `Import::open` promised that the two sides share no bytes. The two uses
        // keep both until the copy has finished.
        unsafe { copy_and_end(target, from, stream, end) }
    }

    /// Copies `range` to `offset` in `target`, asynchronously. A graph cannot capture it.
    pub fn copy_to_import(
        &self,
        range: Range<usize>,
        target: &mut Import,
        offset: usize,
        stream: &Stream,
    ) -> Result<()> {
        let range = resolve_range(range, self.len())?;
        let from = self.span().part(range.start, range.len())?;
        let (target, writing) = target.copy_target_on(offset, from.len, stream)?;
        let reading = self.copy_source_on(stream)?;
        let end = |ending: &Ending| {
            reading.end_at(ending);
            writing.end_at(ending);
        };
        // SAFETY: as in `copy_from_import`.
        unsafe { copy_and_end(target, from, stream, end) }
    }
}
