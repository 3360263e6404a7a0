//! The name of one object.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use crate::memory::Address;

/// Names one object of a [`ShadowPool`](super::ShadowPool): a `T`, or with `[u8]` some bytes.
///
/// After the object is freed the handle is refused, even if its address is reused.
pub struct Shadow<T: ?Sized> {
    pub(super) address: Address,
    pub(super) serial: u64,
    pub(super) object: PhantomData<fn(&T)>,
}

impl<T: ?Sized> Shadow<T> {
    /// Where the object is on the device.
    pub fn address(self) -> Address {
        self.address
    }
}

impl<T: ?Sized> Clone for Shadow<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Shadow<T> {}

impl<T: ?Sized> PartialEq for Shadow<T> {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl<T: ?Sized> Eq for Shadow<T> {}

impl<T: ?Sized> Hash for Shadow<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.serial.hash(state);
    }
}

impl<T: ?Sized> fmt::Debug for Shadow<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shadow").field(&self.address).finish()
    }
}
