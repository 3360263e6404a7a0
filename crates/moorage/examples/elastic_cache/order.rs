//! What the server tells the other two processes.

use moorage::Descriptor;

use crate::Result;
use crate::link::Link;

/// The answers to an order.
pub(crate) const DONE: &[u8] = b"done";
pub(crate) const STALE: &[u8] = b"stale";

pub(crate) enum Order {
    /// The cache has a new key, which opens these bytes. It gets no answer.
    Unpack(Descriptor),
    /// The key of this generation has ended. It gets no answer.
    Forget(u64),
    /// Check that this loan has the contents of the tag, or put them there if it is for writing.
    Use(u8, Descriptor),
    UnmapAll,
}

impl Order {
    pub(crate) fn send(&self, link: &Link) -> Result<()> {
        link.send(&match self {
            Self::Unpack(extent) => [vec![0], extent.to_bytes()].concat(),
            Self::Forget(generation) => [&[1][..], &generation.to_le_bytes()].concat(),
            Self::Use(tag, loan) => [vec![2, *tag], loan.to_bytes()].concat(),
            Self::UnmapAll => vec![3],
        })
    }

    pub(crate) fn parse(message: &[u8]) -> Result<Self> {
        Ok(match message {
            [0, extent @ ..] => Self::Unpack(Descriptor::from_bytes(extent)?),
            [1, generation @ ..] => Self::Forget(u64::from_le_bytes(generation.try_into()?)),
            [2, tag, loan @ ..] => Self::Use(*tag, Descriptor::from_bytes(loan)?),
            [3] => Self::UnmapAll,
            _ => return Err("a message is no order".into()),
        })
    }
}
