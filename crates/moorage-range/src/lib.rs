//! A deterministic allocator of `u64` ranges that keeps its state outside the memory.
//!
//! It deals in offsets only, so it can place things in a GPU's memory, a file or a peer's heap.
//! The same calls give the same offsets on every machine.
//!
//! ```
//! use moorage_range::{Error, RangeAllocator};
//!
//! let mut space = RangeAllocator::new(1 << 20);
//! let header = space.alloc(100)?;
//! let table = space.alloc_aligned(4096, 4096)?;
//! assert_eq!((header.offset(), table.offset()), (0, 4096));
//!
//! space.free(header)?;
//! assert_eq!(space.free(header), Err(Error::Stale { offset: 0 }));
//! # Ok::<(), Error>(())
//! ```

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod allocator;
mod bins;
mod by_offset;
mod edit;
mod error;
mod nodes;
mod resize;
mod search;
mod spans;

pub use allocator::{Block, RangeAllocator};
pub use error::Error;
pub use resize::Realloc;
pub use spans::Hole;
