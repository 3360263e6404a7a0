//! A block whose bytes have several owners.
//!
//! Each part is a lease with no place in a heap, and with its own uses and keys. It leaves its work
//! with the whole when it is dropped, and the last part to go frees the block. A part of a part belongs
//! to the same whole, so nothing nests.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::lease::{Lease, Leased};
use crate::stream::Touch;
use crate::sync::lock;

pub(super) struct Whole {
    len: usize,
    block: Mutex<Leased>,
}

impl Leased {
    /// Parts for these ranges of its bytes, which lie within it and do not overlap.
    pub(in crate::pool) fn split(
        mut self,
        ranges: impl Iterator<Item = Range<usize>>,
    ) -> Vec<Self> {
        self.uses.record_before(Touch::Write);
        let part = |range: Range<usize>| {
            let mut part = Lease::new(&self.engine, self.arena());
            (part.address, part.len) = (self.address.offset(range.start), range.len());
            (part.uses, part.region) = (self.uses.of_part(), self.region.clone());
            part
        };
        let parts: Vec<_> = ranges.map(part).collect();
        let whole = match self.whole() {
            Some(whole) => Arc::clone(whole),
            None => Arc::new(Whole { len: self.len, block: Mutex::new(self) }),
        };
        let of_whole = |mut part: Box<Lease>| {
            part.set_whole(Arc::clone(&whole));
            Self::new(part)
        };
        parts.into_iter().map(of_whole).collect()
    }

    /// Whether `next` is the part of the same whole that starts where this one ends.
    pub(in crate::pool) fn is_followed_by(&self, next: &Self) -> bool {
        self.whole().zip(next.whole()).is_some_and(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
            && self.address.offset(self.len) == next.address
    }

    /// One part for the bytes of this one and of `following`, each of which follows the one before.
    /// If no other part is left and that is all of the whole, it is the whole's own lease.
    pub(in crate::pool) fn join(mut self, following: impl Iterator<Item = Self>) -> Self {
        for mut next in following {
            self.uses.absorb(&mut next.uses);
            self.len += next.len;
        }
        let len = self.len;
        let Some(whole) = self.take_whole() else { return self };
        // Its keys need not reach the bytes that it has gained.
        self.release_keys_after_work();
        match if len == whole.len { Arc::try_unwrap(whole) } else { Err(whole) } {
            Ok(Whole { block, .. }) => {
                let mut block = block.into_inner().unwrap_or_else(PoisonError::into_inner);
                block.uses.absorb(&mut self.into_lease().uses);
                block
            }
            Err(whole) => {
                self.set_whole(whole);
                self
            }
        }
    }
}

/// Drops a part of `whole`.
#[cold]
pub(super) fn free_part(mut part: Box<Lease>, whole: Arc<Whole>) {
    // In a forked child, whoever held the whole's lock may not exist.
    if !part.engine.is_here() {
        return std::mem::forget((part, whole));
    }
    part.release_keys_after_work();
    lock(&whole.block).uses.absorb(&mut part.uses);
    // Its segment can be released as soon as the whole is freed, and must then have no other owner.
    drop(part);
    drop(whole);
}
