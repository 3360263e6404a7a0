//! Memory that transports can reach.

mod access;
mod cache;
mod descriptor;
mod domain;
mod domains;
mod handles;
mod loopback;
mod registered;
mod rma;
mod wire;

pub use access::Access;
pub use cache::{CacheStats, Cached, RegistrationCache, RegistrationCacheBuilder};
pub use descriptor::Descriptor;
pub use domain::{Adopted, Domain, Registration};
pub use domains::{DomainId, Domains};
pub use loopback::Loopback;
pub use registered::Region;
pub use rma::{Rma, Window};

pub(crate) use registered::release_returned_regions;
pub(crate) use wire::VERSION as WIRE_VERSION;
