//! A descriptor or a list is serialised as its wire form, so it keeps its version and its checksum.

use std::fmt;

use ::serde::de::{Error, SeqAccess, Visitor};
use ::serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::region::{Descriptor, ListDescriptor};

impl Serialize for Descriptor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.to_bytes())
    }
}

impl<'de> Deserialize<'de> for Descriptor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(WireForm { what: "descriptor", parse: Self::from_bytes })
    }
}

impl Serialize for ListDescriptor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.to_bytes())
    }
}

impl<'de> Deserialize<'de> for ListDescriptor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(WireForm { what: "list", parse: Self::from_bytes })
    }
}

struct WireForm<T> {
    what: &'static str,
    parse: fn(&[u8]) -> crate::Result<T>,
}

impl<'de, T> Visitor<'de> for WireForm<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the bytes of a Moorage {}", self.what)
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<T, E> {
        (self.parse)(bytes).map_err(E::custom)
    }

    /// Formats such as JSON have no bytes, only lists of numbers.
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<T, A::Error> {
        let bytes = std::iter::from_fn(|| list.next_element::<u8>().transpose());
        self.visit_bytes(&bytes.collect::<Result<Vec<_>, _>>()?)
    }
}
