//! Addresses in this process and in a peer, as types that cannot be mixed up.

use std::{fmt, ptr};

use super::MemoryType;
use crate::error::{Error, Result, check_bounds};

/// An address in this process. Whether the CPU may touch it depends on its [`MemoryType`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Address(pub usize);

impl Address {
    /// The address of a pointer, whose provenance [`as_ptr`](Self::as_ptr) can then recover.
    #[inline]
    pub fn of<T: ?Sized>(pointer: *const T) -> Self {
        Self(pointer.cast::<u8>().expose_provenance())
    }

    /// The pointer to hand to a kernel or a driver.
    #[inline]
    pub fn as_ptr<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// The address `bytes` further on, wrapping.
    #[inline]
    #[must_use]
    pub const fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An address in the process that made a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct RemoteAddress(pub u64);

/// A run of bytes of one memory type. It owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The first byte.
    pub address: Address,
    /// How many bytes.
    pub len: usize,
    /// What they are.
    pub memory: MemoryType,
}

impl Span {
    /// Refuses a span that is empty, or that runs past the last address.
    pub(crate) fn check_is_range(self) -> Result<()> {
        if self.len == 0 || self.address.0.checked_add(self.len).is_none() {
            let reason = format!("{} bytes at {} are no range of memory", self.len, self.address);
            return Err(Error::invalid("span", reason));
        }
        Ok(())
    }

    /// The span of ordinary memory behind a slice.
    pub fn host(bytes: *const [u8]) -> Self {
        Self { address: Address::of(bytes), len: bytes.len(), memory: MemoryType::HOST }
    }

    /// The `len` bytes at `offset`, if they lie inside this span.
    pub fn part(self, offset: usize, len: usize) -> Result<Self> {
        check_bounds(offset, len, self.len)?;
        Ok(Self { address: self.address.offset(offset), len, memory: self.memory })
    }
}
