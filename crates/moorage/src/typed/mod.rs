//! Typed memory on top of pools: arrays, and device objects with twins on the host.

mod array;
mod shadow;
mod view;

pub use array::Array;
pub use shadow::{Shadow, ShadowGuard, ShadowPool};
pub use view::{View, ViewMut};
