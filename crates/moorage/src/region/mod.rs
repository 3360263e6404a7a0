//! Memory that transports can reach.

mod access;
mod domain;
mod rma;

pub use access::Access;
pub use domain::{Adopted, Domain, Registration};
pub use rma::{Rma, Window};
