//! Kinds of memory, addresses, and the [`Source`] that supplies chunks.

mod address;
mod chunk;
mod inspect;
mod kind;
mod process_maps;
mod sharing;
mod source;

pub use address::{Address, RemoteAddress, Span};
pub use chunk::Chunk;
pub use inspect::{DmaBuf, Inspected, Inspector};
pub use kind::{Kind, MemoryType, Vendor};
pub use sharing::{Export, ExportedPart, Mapped, SharedMemory, Sharing};
pub(crate) use source::not_shareable;
pub use source::{Allocation, Reservation, Source};

// A source may hand out memory that is already registered, so these are defined here. Users find
// them in `region`.
pub(crate) mod access;
pub(crate) mod registration;
