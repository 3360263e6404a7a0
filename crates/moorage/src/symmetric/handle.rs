//! The name of a symmetric allocation, or of a part of one.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use crate::error::resolve_range;
use crate::error::{Error, Result};

/// A segment's number is above this many bits of a place, and the offset in it below.
pub(super) const OFFSET_BITS: u32 = 48;

/// Elements of `T` that lie at the same offset on every rank of a heap.
///
/// It is only a name, good on the rank that got it: the heap refuses it after it is freed or
/// resized. It gives no slices, because peers can always write.
pub struct Symmetric<T = u8> {
    pub(super) raw: Raw,
    element: PhantomData<fn() -> T>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Raw {
    /// Unique in the process, and 0 for the empty allocation.
    pub(super) serial: u64,
    pub(super) slot: usize,
    pub(super) place: u64,
    pub(super) bytes: usize,
}

impl Raw {
    pub(super) fn segment(self) -> usize {
        (self.place >> OFFSET_BITS) as usize
    }

    pub(super) fn offset(self) -> usize {
        (self.place & ((1 << OFFSET_BITS) - 1)) as usize
    }
}

impl<T: Pod> Symmetric<T> {
    pub(super) fn new(raw: Raw) -> Self {
        Self { raw, element: PhantomData }
    }

    /// What an allocation of no elements gives, like OpenSHMEM's null pointer.
    pub fn empty() -> Self {
        Self::new(Raw::default())
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.raw.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }

    /// Whether it has no elements.
    pub fn is_empty(self) -> bool {
        self.raw.bytes == 0
    }

    /// The number of its segment, the same on every rank.
    pub fn segment(self) -> usize {
        self.raw.segment()
    }

    /// Its byte offset in that segment, the same on every rank. A range that was
    /// [made symmetric](super::SymmetricHeap::make_symmetric) starts at its address modulo 16.
    pub fn offset(self) -> usize {
        self.raw.offset()
    }

    /// Some of its elements. A view is not collective and reserves nothing.
    #[inline]
    pub fn view(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve_range(range, self.len())?;
        let place = self.raw.place + (range.start * size_of::<T>()) as u64;
        Ok(Self::new(Raw { place, bytes: range.len() * size_of::<T>(), ..self.raw }))
    }

    /// The same bytes as other elements, if their size and alignment fit.
    pub fn cast<U: Pod>(self) -> Result<Symmetric<U>> {
        let (bytes, offset) = (self.raw.bytes, self.offset());
        if bytes.is_multiple_of(size_of::<U>()) && offset.is_multiple_of(align_of::<U>()) {
            return Ok(Symmetric::new(self.raw));
        }
        let name = std::any::type_name::<U>();
        Err(Error::invalid(
            "type",
            format!("{bytes} bytes at offset {offset} are no array of {name}"),
        ))
    }
}

impl<T> Clone for Symmetric<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Symmetric<T> {}

impl<T> PartialEq for Symmetric<T> {
    fn eq(&self, other: &Self) -> bool {
        self.raw == other.raw
    }
}

impl<T> Eq for Symmetric<T> {}

impl<T> Hash for Symmetric<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.raw.hash(state);
    }
}

impl<T> fmt::Debug for Symmetric<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Symmetric")
            .field("segment", &self.raw.segment())
            .field("offset", &self.raw.offset())
            .field("bytes", &self.raw.bytes)
            .finish()
    }
}
