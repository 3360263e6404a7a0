//! The bytes of a descriptor. `docs/registration.md` has the format.

use super::descriptor::{Descriptor, Key};
use super::{Access, Domains};
use crate::memory::{Kind, MemoryType, RemoteAddress, Vendor};

const MAGIC: [u8; 4] = *b"MOOR";
pub(crate) const VERSION: u16 = 1;
const HEADER: usize = 42;
const CHECKSUM: usize = 4;
pub(super) const MAX_KEY: usize = u16::MAX as usize;

/// Each is coded by its place, so new ones go at the end.
const KINDS: [Kind; 4] = [Kind::Host, Kind::Pinned, Kind::Device, Kind::Managed];
const VENDORS: [Vendor; 6] =
    [Vendor::System, Vendor::Sim, Vendor::Cuda, Vendor::Hip, Vendor::OpenCl, Vendor::Other];

fn code_of<T: PartialEq>(table: &[T], value: T) -> u8 {
    table.iter().take_while(|known| **known != value).count() as u8
}

pub(super) fn encode(descriptor: &Descriptor) -> Vec<u8> {
    let Descriptor { memory, address, len, access, generation, keys } = descriptor;
    let entries: usize = keys.iter().map(|key| 3 + key.domain.len() + key.bytes.len()).sum();
    let total = HEADER + entries + CHECKSUM;
    let mut out = Vec::with_capacity(total);
    out.extend(MAGIC);
    out.extend(VERSION.to_le_bytes());
    out.extend([code_of(&KINDS, memory.kind), code_of(&VENDORS, memory.vendor)]);
    out.extend((total as u32).to_le_bytes());
    out.extend(memory.device.to_le_bytes());
    out.extend(address.0.to_le_bytes());
    out.extend((*len as u64).to_le_bytes());
    out.extend(generation.to_le_bytes());
    out.extend([access.bits(), keys.len() as u8]);
    for key in keys.iter() {
        out.push(key.domain.len() as u8);
        out.extend(key.domain.as_bytes());
        out.extend((key.bytes.len() as u16).to_le_bytes());
        out.extend(&key.bytes);
    }
    out.extend(crc32fast::hash(&out).to_le_bytes());
    out
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8], String> {
        self.0.split_off(..len).ok_or_else(|| "it is truncated".into())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N)?);
        Ok(array)
    }

    fn key(&mut self) -> Result<Key, String> {
        let [name_len] = self.array()?;
        let name =
            str::from_utf8(self.bytes(name_len.into())?).ok().filter(|name| !name.is_empty());
        let domain = name.ok_or("a domain's name is empty or not UTF-8")?.into();
        let key_len = u16::from_le_bytes(self.array()?);
        Ok(Key { domain, bytes: self.bytes(key_len.into())?.into() })
    }
}

pub(super) fn decode(bytes: &[u8]) -> Result<Descriptor, String> {
    let mut reader = Reader(bytes);
    if reader.array()? != MAGIC {
        return Err("it does not start with MOOR".into());
    }
    let version = u16::from_le_bytes(reader.array()?);
    if version != VERSION {
        return Err(format!("it has version {version}, and this release reads version {VERSION}"));
    }
    let [kind, vendor] = reader.array()?;
    let total = u32::from_le_bytes(reader.array()?) as usize;
    if total != bytes.len() {
        return Err(format!("it states {total} bytes and has {}", bytes.len()));
    }
    let (body, checksum) = reader.0.split_last_chunk().ok_or("it is truncated")?;
    if u32::from_le_bytes(*checksum) != crc32fast::hash(&bytes[..total - CHECKSUM]) {
        return Err("its checksum does not match".into());
    }

    let mut reader = Reader(body);
    let kind = *KINDS.get(usize::from(kind)).ok_or("its kind of memory is unknown")?;
    let vendor = *VENDORS.get(usize::from(vendor)).ok_or("its vendor is unknown")?;
    let memory = MemoryType::new(kind, vendor, u32::from_le_bytes(reader.array()?));
    let address = u64::from_le_bytes(reader.array()?);
    let len = u64::from_le_bytes(reader.array()?);
    address.checked_add(len).ok_or("its range passes the end of the address space")?;
    let generation = u64::from_le_bytes(reader.array()?);
    let [access, count] = reader.array()?;
    let access = Access::from_bits(access).ok_or("its rights are unknown")?;
    if usize::from(count) > Domains::MAX {
        return Err(format!("it has {count} keys, and the most is {}", Domains::MAX));
    }
    let keys = (0..count).map(|_| reader.key()).collect::<Result<_, _>>()?;
    if !reader.0.is_empty() {
        return Err("it has bytes after its last key".into());
    }
    let (address, len) = (RemoteAddress(address), len as usize);
    Ok(Descriptor { memory, address, len, access, generation, keys })
}
