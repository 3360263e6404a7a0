//! A descriptor is serialised as its wire form, so it keeps its version and its checksum.

use std::fmt;

use ::serde::de::{Error, SeqAccess, Visitor};
use ::serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::region::Descriptor;

impl Serialize for Descriptor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.to_bytes())
    }
}

impl<'de> Deserialize<'de> for Descriptor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(WireForm)
    }
}

struct WireForm;

impl<'de> Visitor<'de> for WireForm {
    type Value = Descriptor;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the bytes of a Moorage descriptor")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Descriptor, E> {
        Descriptor::from_bytes(bytes).map_err(E::custom)
    }

    /// Formats such as JSON have no bytes, only lists of numbers.
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Descriptor, A::Error> {
        let bytes = std::iter::from_fn(|| list.next_element::<u8>().transpose());
        self.visit_bytes(&bytes.collect::<Result<Vec<_>, _>>()?)
    }
}
