//! Why a call was refused.

use core::fmt;

/// Why a call was refused. The allocator is as it was before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// No free range can hold the request.
    Exhausted {
        /// The size asked for.
        size: u64,
        /// Its alignment.
        alignment: u64,
    },
    /// A size is 0.
    ZeroSize,
    /// An alignment is not a power of two.
    Alignment(u64),
    /// A range would end past `u64::MAX`.
    Overflow {
        /// Where it starts.
        offset: u64,
        /// Its size.
        size: u64,
    },
    /// The handle's block was freed, or lost its first part.
    Stale {
        /// Where the block was.
        offset: u64,
    },
    /// The handle is another allocator's.
    Foreign,
    /// No block is at this offset.
    NotAllocated {
        /// The offset.
        offset: u64,
    },
    /// A range that must be free, or outside the allocator, is not.
    Occupied {
        /// Where it starts.
        offset: u64,
        /// Its size.
        size: u64,
    },
    /// There is no memory for the allocator's own records.
    Bookkeeping,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exhausted { size, alignment } => {
                write!(f, "no free range holds {size} at alignment {alignment}")
            }
            Self::ZeroSize => f.write_str("a range cannot have size 0"),
            Self::Alignment(alignment) => write!(f, "alignment {alignment} is not a power of two"),
            Self::Overflow { offset, size } => {
                write!(f, "{size} at offset {offset} overflows 64 bits")
            }
            Self::Stale { offset } => write!(f, "the block at offset {offset} was already freed"),
            Self::Foreign => f.write_str("the handle belongs to another allocator"),
            Self::NotAllocated { offset } => write!(f, "no block is at offset {offset}"),
            Self::Occupied { offset, size } => write!(f, "{size} at offset {offset} is in use"),
            Self::Bookkeeping => f.write_str("no memory is left for the allocator's records"),
        }
    }
}

impl core::error::Error for Error {}

/// Where a range that may not be empty ends.
pub(crate) fn end_of(offset: u64, size: u64) -> Result<u64, Error> {
    if size == 0 {
        return Err(Error::ZeroSize);
    }
    offset.checked_add(size).ok_or(Error::Overflow { offset, size })
}
