//! What agents tell each other: an address once, and a key for each registration.
//!
//! Both are a head of ours, and then NIXL's own metadata. The numbers in the head
//! are little-endian. The last byte of a tag is the version.
//!
//! | Form | Fields, with their bytes |
//! |---|---|
//! | Address | `NXA\x01`, agent id (8), metadata of its connections |
//! | Key | `NXK\x01`, agent id (8), serial (8), type (4), device (4), start (8), length (8), metadata |

use super::api::{NIXL_CAPI_MEM_DRAM, NIXL_CAPI_MEM_VRAM};
use super::metadata::Metadata;
use super::place::Place;
use crate::error::{Error, Result};

const ADDRESS_TAG: &[u8] = b"NXA\x01";
const KEY_TAG: &[u8] = b"NXK\x01";

/// How to reach an agent.
#[derive(Clone, Debug)]
pub(super) struct AgentAddress {
    /// Tells it from an earlier agent of the same name.
    pub(super) id: u64,
    /// Its connections, and none of its memory.
    pub(super) metadata: Metadata,
}

impl AgentAddress {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        [ADDRESS_TAG, &self.id.to_le_bytes(), &self.metadata.to_bytes()].concat()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let rest = &mut bytes.strip_prefix(ADDRESS_TAG)?;
            let id = u64::from_le_bytes(field(rest)?);
            Some(Self { id, metadata: Metadata::from_bytes(rest)? })
        };
        read().ok_or_else(|| Error::invalid("NIXL address", "`Nixl::address` did not make it"))
    }
}

/// How to reach one registration.
#[derive(Clone, Debug)]
pub(super) struct Key {
    pub(super) agent_id: u64,
    /// Counts the agent's registrations. Live ones never overlap, so of two keys that do, the one with
    /// the lower serial is stale.
    pub(super) serial: u64,
    pub(super) place: Place,
    /// NIXL's partial metadata for this registration alone.
    pub(super) metadata: Metadata,
}

impl Key {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let Place { kind, device, start, len } = self.place;
        [
            KEY_TAG,
            &self.agent_id.to_le_bytes(),
            &self.serial.to_le_bytes(),
            &kind.to_le_bytes(),
            &device.to_le_bytes(),
            &(start as u64).to_le_bytes(),
            &(len as u64).to_le_bytes(),
            &self.metadata.to_bytes(),
        ]
        .concat()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let rest = &mut bytes.strip_prefix(KEY_TAG)?;
            let [agent_id, serial] = [field(rest)?, field(rest)?].map(u64::from_le_bytes);
            let [kind, device] = [field(rest)?, field(rest)?].map(u32::from_le_bytes);
            let [start, len] = [field(rest)?, field(rest)?].map(u64::from_le_bytes);
            let is_range = len > 0 && usize::try_from(start.checked_add(len)?).is_ok();
            let is_known = matches!(kind, NIXL_CAPI_MEM_DRAM | NIXL_CAPI_MEM_VRAM);
            let place = Place { kind, device, start: start as usize, len: len as usize };
            let metadata = Metadata::from_bytes(rest)?;
            (is_range && is_known).then_some(Self { agent_id, serial, place, metadata })
        };
        read().ok_or_else(|| Error::invalid("NIXL key", "`Nixl::domain` did not make it"))
    }

    /// The `len` bytes at `start`, if they lie within the registration.
    pub(super) fn part(&self, start: u64, len: usize) -> Result<Place> {
        let start = usize::try_from(start).ok().filter(|start| start.checked_add(len).is_some());
        let part = start.map(|start| Place { start, len, ..self.place });
        part.filter(|part| self.place.covers(*part)).ok_or_else(|| {
            Error::invalid("NIXL key", "its registration does not hold the range that it came with")
        })
    }
}

fn field<const LEN: usize>(rest: &mut &[u8]) -> Option<[u8; LEN]> {
    let (field, after) = rest.split_first_chunk()?;
    *rest = after;
    Some(*field)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_metadata(head: &[u8]) -> Vec<u8> {
        [head, b"nixlSerDes|Agent", &6_usize.to_ne_bytes(), b"decode|m"].concat()
    }

    #[test]
    fn a_key_keeps_its_form_and_a_short_one_is_refused() {
        let bytes = with_metadata(
            b"NXK\x01\x07\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x01\0\0\0\x02\0\0\0\
              \0\x10\0\0\0\0\0\0\x40\0\0\0\0\0\0\0",
        );
        let key = Key::from_bytes(&bytes).unwrap();
        let place = Place { kind: NIXL_CAPI_MEM_VRAM, device: 2, start: 4096, len: 64 };
        assert_eq!((key.agent_id, key.serial, key.place), (7, 9, place));
        assert_eq!(key.to_bytes(), bytes);
        assert!((0..bytes.len()).all(|len| Key::from_bytes(&bytes[..len]).is_err()));
        assert!(key.part(4097, 63).is_ok());
        assert!(key.part(4097, 64).is_err() && key.part(u64::MAX, 2).is_err());
    }

    #[test]
    fn an_address_keeps_its_form_and_a_short_one_is_refused() {
        let bytes = with_metadata(b"NXA\x01\x07\0\0\0\0\0\0\0");
        let address = AgentAddress::from_bytes(&bytes).unwrap();
        assert_eq!((address.id, &*address.metadata.name), (7, c"decode"));
        assert_eq!(address.to_bytes(), bytes);
        assert!((0..bytes.len()).all(|len| AgentAddress::from_bytes(&bytes[..len]).is_err()));
    }
}
