//! The bytes of a descriptor, and the pieces that a list's bytes share with them.
//! `docs/registration.md` has both formats.

use std::sync::Arc;

use super::descriptor::{Descriptor, Key};
use super::{Access, Domains};
use crate::memory::{Kind, MemoryType, RemoteAddress, Vendor};

const MAGIC: [u8; 4] = *b"MOOR";
pub(super) const LIST_MAGIC: [u8; 4] = *b"MOOL";
pub(crate) const VERSION: u16 = 1;
/// The bytes before the keys and their count.
const HEADER: usize = 41;
pub(super) const CHECKSUM: usize = 4;
pub(super) const MAX_KEY: usize = u16::MAX as usize;

/// Each is coded by its place, so new ones go at the end.
const KINDS: [Kind; 4] = [Kind::Host, Kind::Pinned, Kind::Device, Kind::Managed];
const VENDORS: [Vendor; 6] =
    [Vendor::System, Vendor::Sim, Vendor::Cuda, Vendor::Hip, Vendor::OpenCl, Vendor::Other];

fn code_of<T: PartialEq>(table: &[T], value: T) -> u8 {
    table.iter().take_while(|known| **known != value).count() as u8
}

/// The codes of its kind and its vendor.
pub(super) fn codes_of(memory: MemoryType) -> [u8; 2] {
    [code_of(&KINDS, memory.kind), code_of(&VENDORS, memory.vendor)]
}

/// The bytes that [`write_keys`] adds.
pub(super) fn size_of_keys(keys: &[Key]) -> usize {
    1 + keys.iter().map(|key| 3 + key.domain.len() + key.bytes.len()).sum::<usize>()
}

pub(super) fn write_keys(out: &mut Vec<u8>, keys: &[Key]) {
    out.push(keys.len() as u8);
    for key in keys {
        out.push(key.domain.len() as u8);
        out.extend(key.domain.as_bytes());
        out.extend((key.bytes.len() as u16).to_le_bytes());
        out.extend(&key.bytes);
    }
}

pub(super) fn with_checksum(mut out: Vec<u8>) -> Vec<u8> {
    out.extend(crc32fast::hash(&out).to_le_bytes());
    out
}

pub(super) fn encode(descriptor: &Descriptor) -> Vec<u8> {
    let Descriptor { memory, address, len, access, generation, keys } = descriptor;
    let total = HEADER + size_of_keys(keys) + CHECKSUM;
    let mut out = Vec::with_capacity(total);
    out.extend(MAGIC);
    out.extend(VERSION.to_le_bytes());
    out.extend(codes_of(*memory));
    out.extend((total as u32).to_le_bytes());
    out.extend(memory.device.to_le_bytes());
    out.extend(address.0.to_le_bytes());
    out.extend((*len as u64).to_le_bytes());
    out.extend(generation.to_le_bytes());
    out.push(access.bits());
    write_keys(&mut out, keys);
    with_checksum(out)
}

/// What is left of a message. It allocates only to say what is wrong.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn bytes(&mut self, len: usize) -> Result<&'a [u8], String> {
        self.0.split_off(..len).ok_or_else(|| "it is truncated".into())
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N)?);
        Ok(array)
    }

    /// Reads the magic and the version, which must be these.
    pub(super) fn format(&mut self, magic: [u8; 4], known: u16) -> Result<(), String> {
        match self.array()? {
            found if found == magic => {}
            MAGIC => return Err("it is a single descriptor, which Descriptor reads".into()),
            LIST_MAGIC => return Err("it is a list, which ListDescriptor reads".into()),
            _ => return Err(format!("it does not start with {}", magic.escape_ascii())),
        }
        let version = u16::from_le_bytes(self.array()?);
        if version != known {
            return Err(format!(
                "it has version {version}, and this release reads version {known}"
            ));
        }
        Ok(())
    }

    /// Checks the length and the checksum of the whole `message`, and leaves the checksum off.
    pub(super) fn verify(&mut self, message: &[u8], total: u64) -> Result<(), String> {
        if total != message.len() as u64 {
            return Err(format!("it states {total} bytes and has {}", message.len()));
        }
        let (body, checksum) = self.0.split_last_chunk().ok_or("it is truncated")?;
        if u32::from_le_bytes(*checksum) != crc32fast::hash(&message[..message.len() - CHECKSUM]) {
            return Err("its checksum does not match".into());
        }
        self.0 = body;
        Ok(())
    }

    /// Reads a device's number, which goes with these codes.
    pub(super) fn memory_type(&mut self, [kind, vendor]: [u8; 2]) -> Result<MemoryType, String> {
        let kind = *KINDS.get(usize::from(kind)).ok_or("its kind of memory is unknown")?;
        let vendor = *VENDORS.get(usize::from(vendor)).ok_or("its vendor is unknown")?;
        Ok(MemoryType::new(kind, vendor, u32::from_le_bytes(self.array()?)))
    }

    pub(super) fn access(&mut self) -> Result<Access, String> {
        let [bits] = self.array()?;
        Ok(Access::from_bits(bits).ok_or("its rights are unknown")?)
    }

    pub(super) fn keys(&mut self) -> Result<PackedKeys<'a>, String> {
        let [count] = self.array()?;
        if usize::from(count) > Domains::MAX {
            return Err(format!("it has {count} keys, and the most is {}", Domains::MAX));
        }
        let first = *self;
        (0..count).try_for_each(|_| self.key().map(drop))?;
        Ok(PackedKeys { count, first })
    }

    /// A domain's name, and its key.
    fn key(&mut self) -> Result<(&'a str, &'a [u8]), String> {
        let [name_len] = self.array()?;
        let name =
            str::from_utf8(self.bytes(name_len.into())?).ok().filter(|name| !name.is_empty());
        let domain = name.ok_or("a domain's name is empty or not UTF-8")?;
        let key_len = u16::from_le_bytes(self.array()?);
        Ok((domain, self.bytes(key_len.into())?))
    }

    pub(super) fn end(self) -> Result<(), String> {
        self.0.is_empty().then_some(()).ok_or_else(|| "it has bytes after its last key".into())
    }
}

/// Keys that have been checked, and are still in their message.
pub(super) struct PackedKeys<'a> {
    count: u8,
    first: Reader<'a>,
}

impl PackedKeys<'_> {
    pub(super) fn copied(mut self) -> Arc<[Key]> {
        let keys = (0..self.count).map_while(|_| self.first.key().ok());
        keys.map(|(domain, bytes)| Key { domain: domain.into(), bytes: bytes.into() }).collect()
    }
}

pub(super) fn decode(bytes: &[u8]) -> Result<Descriptor, String> {
    let mut reader = Reader(bytes);
    reader.format(MAGIC, VERSION)?;
    let codes = reader.array()?;
    let total = u32::from_le_bytes(reader.array()?);
    reader.verify(bytes, total.into())?;

    let memory = reader.memory_type(codes)?;
    let address = u64::from_le_bytes(reader.array()?);
    let len = u64::from_le_bytes(reader.array()?);
    address.checked_add(len).ok_or("its range passes the end of the address space")?;
    let generation = u64::from_le_bytes(reader.array()?);
    let (access, keys) = (reader.access()?, reader.keys()?);
    reader.end()?;
    let (address, len) = (RemoteAddress(address), len as usize);
    Ok(Descriptor { memory, address, len, access, generation, keys: keys.copied() })
}
