//! Allocating from a buffer's pool, for owners that must not keep a handle: dropping the last
//! handle blocks.

use crate::error::{Result, round_up};
use crate::pool::buffer::Buffer;
use crate::pool::cache::class::UNCACHED;
use crate::pool::engine::lease::Record;
use crate::pool::heap::Need;
use crate::stream::Stream;

impl Buffer {
    /// `len` more bytes for `stream`, even if the pool's handles are gone. It skips the caches.
    pub(crate) fn alloc_beside(&self, len: usize, alignment: usize, on: &Stream) -> Result<Self> {
        on.check()?;
        let home = &self.record.home;
        let alignment = alignment.max(home.alignment);
        if len == 0 {
            return Ok(Self::new(Record::dangling(home, alignment)));
        }
        let size = if home.reuses { round_up(len, home.alignment)? } else { len };
        home.take(&Need { len, size, class: UNCACHED, alignment, stream: Some(on) }).map(Self::new)
    }
}
