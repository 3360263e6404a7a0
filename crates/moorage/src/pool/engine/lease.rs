//! What a pool knows about one block, and the list that strings such records together.

use std::sync::Arc;

use moorage_range::Block;

use crate::memory::Address;
use crate::pool::cache::class::UNCACHED;
use crate::pool::engine::Shared;
use crate::region::Region;
use crate::stream::{Stream, Uses};

/// It moves between a buffer and a cache by pointer, so a hit counts no references.
#[repr(C, align(64))]
pub(in crate::pool) struct Record {
    next: Option<Box<Record>>,
    pub(in crate::pool) home: Arc<Shared>,
    pub(in crate::pool) class: usize,
    /// The bytes of the block.
    pub(in crate::pool) size: usize,
    /// The bytes that its owner asked for.
    pub(in crate::pool) len: usize,
    pub(in crate::pool) address: Address,
    pub(in crate::pool) uses: Uses,
    /// `None` for an empty buffer and for a spare record.
    pub(in crate::pool) block: Option<Block>,
    /// Its segment, if the pool has domains.
    pub(in crate::pool) region: Option<Arc<Region>>,
}

impl Record {
    /// Whether a cached record may go to a request at once.
    #[inline(always)]
    pub(in crate::pool) fn suits(&self, alignment: usize, stream: Option<&Stream>) -> bool {
        self.address.0 & (alignment - 1) == 0
            && match (self.uses.last(), stream) {
                (None, _) => true,
                (Some(last), Some(stream)) if last.is_on(&stream.timeline) => true,
                (Some(last), _) => last.has_passed(),
            }
    }

    /// The record of an empty buffer, whose address is aligned and points at nothing.
    pub(in crate::pool) fn dangling(home: &Arc<Shared>, alignment: usize) -> Box<Self> {
        let mut record = Self::empty(home);
        record.address.0 = alignment.max(home.alignment);
        record
    }

    /// A record of no bytes.
    pub(in crate::pool) fn empty(home: &Arc<Shared>) -> Box<Self> {
        Box::new(Self {
            next: None,
            home: Arc::clone(home),
            class: UNCACHED,
            size: 0,
            len: 0,
            address: Address(home.alignment),
            uses: Uses::default(),
            block: None,
            region: None,
        })
    }
}

/// A stack of records.
#[derive(Default)]
pub(in crate::pool) struct Records(Option<Box<Record>>);

impl Records {
    pub(in crate::pool) const EMPTY: Self = Self(None);

    #[inline(always)]
    pub(in crate::pool) fn push(&mut self, mut record: Box<Record>) {
        // The old link is always `None`; forgetting it keeps a destructor out of the fast path.
        std::mem::forget(std::mem::replace(&mut record.next, self.0.take()));
        std::mem::forget(self.0.replace(record));
    }

    #[inline(always)]
    pub(in crate::pool) fn pop(&mut self) -> Option<Box<Record>> {
        Self::unlink(&mut self.0)
    }

    #[inline(always)]
    pub(in crate::pool) fn top(&self) -> Option<&Record> {
        self.0.as_deref()
    }

    /// Takes the first that is `wanted` among the top `depth`.
    pub(in crate::pool) fn take(
        &mut self,
        depth: usize,
        wanted: impl Fn(&Record) -> bool,
    ) -> Option<Box<Record>> {
        let mut link = &mut self.0;
        for _ in 0..depth {
            if wanted(link.as_ref()?) {
                return Self::unlink(link);
            }
            link = &mut link.as_mut()?.next;
        }
        None
    }

    #[inline(always)]
    fn unlink(link: &mut Option<Box<Record>>) -> Option<Box<Record>> {
        let mut record = link.take()?;
        std::mem::forget(std::mem::replace(link, record.next.take()));
        Some(record)
    }

    pub(in crate::pool) fn iter(&self) -> impl Iterator<Item = &Record> {
        std::iter::successors(self.0.as_deref(), |record| record.next.as_deref())
    }
}

impl Drop for Records {
    /// One at a time, since the default would recurse down the list.
    #[inline]
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
