//! Memory that transports can reach.

mod atomic;
mod cache;
mod deregistrations;
mod descriptor;
mod domains;
mod handles;
mod list;
mod list_wire;
mod loopback;
mod name;
mod registered;
mod restricted;
mod rma;
mod transfer;
mod window_transfer;
mod wire;

pub use atomic::{Atomic, Width};
pub use cache::{CacheStats, Cached, RegistrationCache, RegistrationCacheBuilder};
pub use descriptor::Descriptor;
pub use domains::{DomainId, Domains};
pub use list::{ListDescriptor, ListEntry};
pub use loopback::Loopback;
pub use registered::Region;
pub use rma::{Rma, Window};
pub use transfer::{Completion, Direction, Transfer};

pub use crate::memory::access::Access;
pub use crate::memory::registration::{Adopted, Domain, Registration};

pub(crate) use atomic::forward_to_atomic;
pub(crate) use descriptor::Keyring;
pub(crate) use list::ListBuilder;
pub(crate) use registered::{new_generation, release_returned_regions};
pub(crate) use wire::VERSION as WIRE_VERSION;
