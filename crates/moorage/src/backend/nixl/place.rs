//! Ranges of memory as NIXL names them, and a table of such ranges.

use std::collections::BTreeMap;
use std::ffi::c_uint;

use super::api::{NIXL_CAPI_MEM_DRAM, NIXL_CAPI_MEM_VRAM};
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};

/// A range of an agent's memory. Its end does not overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// `DRAM` or `VRAM`.
    pub(super) kind: c_uint,
    pub(super) device: u32,
    pub(super) start: usize,
    pub(super) len: usize,
}

/// NIXL's type and device id for `memory`.
pub(super) fn kind_and_device(memory: MemoryType) -> Result<(c_uint, u32)> {
    if memory.is_host() {
        // NIXL's users give host memory the id 0, whichever GPU's driver pinned it.
        Ok((NIXL_CAPI_MEM_DRAM, 0))
    } else if memory.is_cuda() || memory.is_rocm() {
        Ok((NIXL_CAPI_MEM_VRAM, memory.device))
    } else {
        Err(Error::Unsupported(format!("NIXL does not take {memory} memory")))
    }
}

impl Place {
    pub(super) fn of(span: Span) -> Result<Self> {
        span.check_is_range()?;
        let (kind, device) = kind_and_device(span.memory)?;
        Ok(Self { kind, device, start: span.address.0, len: span.len })
    }

    pub(super) fn end(self) -> usize {
        self.start + self.len
    }

    pub(super) fn covers(self, other: Self) -> bool {
        self.shares_addresses_with(other) && self.start <= other.start && other.end() <= self.end()
    }

    fn shares_addresses_with(self, other: Self) -> bool {
        (self.kind, self.device) == (other.kind, other.device)
    }
}

/// Places that are not empty and do not overlap, each with a value.
#[derive(Debug)]
pub(super) struct Places<T>(pub(super) BTreeMap<Place, T>);

impl<T> Places<T> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// The entries that share a byte with `place`, from the highest down.
    pub(super) fn overlapping(&self, place: Place) -> impl Iterator<Item = (Place, &T)> {
        let below_end = self.0.range(..Place { start: place.end(), len: 0, ..place }).rev();
        below_end
            .map(|(entry, value)| (*entry, value))
            .take_while(move |(it, _)| it.shares_addresses_with(place) && it.end() > place.start)
    }

    pub(super) fn covering(&self, place: Place) -> Option<&T> {
        self.overlapping(place).next().filter(|(it, _)| it.covers(place)).map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Kind, Vendor};

    #[test]
    fn each_memory_type_has_its_nixl_type_and_device() {
        let of = |kind, vendor| kind_and_device(MemoryType::new(kind, vendor, 3)).ok();
        assert_eq!(of(Kind::Host, Vendor::System), Some((NIXL_CAPI_MEM_DRAM, 0)));
        assert_eq!(of(Kind::Pinned, Vendor::Cuda), Some((NIXL_CAPI_MEM_DRAM, 0)));
        assert_eq!(of(Kind::Device, Vendor::Cuda), Some((NIXL_CAPI_MEM_VRAM, 3)));
        assert_eq!(of(Kind::Device, Vendor::Hip), Some((NIXL_CAPI_MEM_VRAM, 3)));
        assert_eq!(of(Kind::Device, Vendor::Sim), None);
        assert_eq!(of(Kind::Managed, Vendor::Cuda), None);
    }

    #[test]
    fn neighbours_and_other_devices_do_not_overlap() {
        let at = |device, start, len| Place { kind: NIXL_CAPI_MEM_VRAM, device, start, len };
        let entries = [(at(0, 10, 90), 'a'), (at(1, 10, 10), 'b'), (at(1, 20, 10), 'c')];
        let places = Places(entries.into());
        let found = |place| places.overlapping(place).map(|(_, name)| name).collect::<String>();
        assert_eq!(found(at(1, 0, 10)), "");
        assert_eq!(found(at(1, 10, 10)), "b");
        assert_eq!(found(at(1, 19, 2)), "cb");
        assert_eq!(found(at(1, 30, 10)), "");
        assert_eq!(places.covering(at(1, 20, 10)), Some(&'c'));
        assert_eq!(places.covering(at(1, 19, 2)), None);
    }
}
