//! Kinds of memory, addresses, and the [`Source`] that supplies chunks.

mod address;
mod chunk;
mod kind;
mod source;

pub use address::{Address, RemoteAddress, Span};
pub use chunk::Chunk;
pub use kind::{Kind, MemoryType, Vendor};
pub use source::{Allocation, Reservation, Source};
