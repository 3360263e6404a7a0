//! The bytes of a list. `docs/registration.md` has the format.
//!
//! An entry is three numbers: its group, its offset in that, and its length. Each of those columns is
//! as narrow as the list allows, so blocks of one size take two or three bytes each.

use super::wire::{self, CHECKSUM, LIST_MAGIC, PackedKeys, Reader};
use super::{Access, Descriptor, ListBuilder, ListDescriptor, ListEntry};
use crate::memory::{MemoryType, RemoteAddress};

const VERSION: u16 = 1;
const HEADER: usize = 35;
/// The bytes of a group's start.
const START: usize = 8;
/// The bytes of a group's memory type and generation.
const BEFORE_KEYS: usize = 14;

/// How the entries of one list are packed.
struct Columns {
    /// The bytes of an entry's group, offset and length. The offset has at least one, or else a few
    /// bytes could stand for a million entries.
    widths: [u8; 3],
    /// Offsets are stored without this many low bits, which are zero.
    shift: u8,
    /// Lengths are stored as what they have above this.
    shortest: u64,
}

impl Columns {
    fn narrowest(list: &ListDescriptor) -> Self {
        let (mut offset_bits, mut shortest, mut longest) = (0, u64::MAX, 0);
        for entry in list.entries() {
            offset_bits |= list.offset_of(entry) as u64;
            shortest = shortest.min(entry.len as u64);
            longest = longest.max(entry.len as u64);
        }
        // With no entries, or no offset but zero, both are zero.
        let (shortest, shift) = (shortest.min(longest), offset_bits.trailing_zeros() % u64::BITS);
        let last_group = list.groups().len().saturating_sub(1) as u64;
        let largest = [last_group, (offset_bits >> shift).max(1), longest - shortest];
        let widths = largest.map(|it| (u64::BITS - it.leading_zeros()).div_ceil(8) as u8);
        Self { widths, shift: shift as u8, shortest }
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self, String> {
        let shortest = u64::from_le_bytes(reader.array()?);
        let ([shift], widths) = (reader.array()?, reader.array()?);
        if !matches!((shift, widths), (0..64, [0..=3, 1..=8, 0..=8])) {
            return Err(format!("its shift of {shift} or its widths of {widths:?} cannot be"));
        }
        Ok(Self { widths, shift, shortest })
    }

    fn bytes_per_entry(&self) -> usize {
        self.widths.into_iter().map(usize::from).sum()
    }
}

pub(super) fn encode(list: &ListDescriptor) -> Vec<u8> {
    let (columns, groups) = (Columns::narrowest(list), list.groups());
    let size_of_group = |group: &Descriptor| START + BEFORE_KEYS + wire::size_of_keys(&group.keys);
    let tables =
        list.len() * columns.bytes_per_entry() + groups.iter().map(size_of_group).sum::<usize>();
    let total = HEADER + tables + CHECKSUM;

    let mut out = Vec::with_capacity(total);
    out.extend(LIST_MAGIC);
    out.extend(VERSION.to_le_bytes());
    out.extend((total as u64).to_le_bytes());
    out.push(list.access().bits());
    out.extend((list.len() as u32).to_le_bytes());
    out.extend((groups.len() as u32).to_le_bytes());
    out.extend(columns.shortest.to_le_bytes());
    out.push(columns.shift);
    out.extend(columns.widths);
    out.extend(groups.iter().flat_map(|group| group.address.0.to_le_bytes()));
    for entry in list.entries() {
        let offset = list.offset_of(entry) as u64 >> columns.shift;
        let numbers = [entry.group as u64, offset, entry.len as u64 - columns.shortest];
        for (number, width) in numbers.into_iter().zip(columns.widths) {
            // Storing a whole word and cutting it costs less than a copy of varying length.
            let end = out.len() + usize::from(width);
            out.extend_from_slice(&number.to_le_bytes());
            out.truncate(end);
        }
    }
    for group in groups {
        out.extend(wire::codes_of(group.memory));
        out.extend(group.memory.device.to_le_bytes());
        out.extend(group.generation.to_le_bytes());
        wire::write_keys(&mut out, &group.keys);
    }
    wire::with_checksum(out)
}

/// Goes through the message twice, so that nothing is allocated for one that is refused.
pub(super) fn decode(bytes: &[u8]) -> Result<ListDescriptor, String> {
    let message = Message::read(bytes)?;
    message.check()?;
    message.to_list()
}

/// A message whose header and checksum are right, cut into its tables.
struct Message<'a> {
    access: Access,
    columns: Columns,
    starts: &'a [u8],
    entries: &'a [u8],
    groups: Reader<'a>,
}

impl<'a> Message<'a> {
    fn read(bytes: &'a [u8]) -> Result<Self, String> {
        let mut reader = Reader(bytes);
        reader.format(LIST_MAGIC, VERSION)?;
        let total = u64::from_le_bytes(reader.array()?);
        reader.verify(bytes, total)?;

        let access = reader.access()?;
        let entries = u32::from_le_bytes(reader.array()?) as usize;
        let groups = u32::from_le_bytes(reader.array()?) as usize;
        let most = ListDescriptor::MAX_ENTRIES;
        if entries > most {
            return Err(format!("it has {entries} entries, and the most is {most}"));
        }
        if groups > entries {
            return Err(format!("it has {groups} groups for {entries} entries"));
        }
        let columns = Columns::read(&mut reader)?;
        let starts = reader.bytes(groups * START)?;
        let entries = reader.bytes(entries * columns.bytes_per_entry())?;
        Ok(Self { access, columns, starts, entries, groups: reader })
    }

    fn check(&self) -> Result<(), String> {
        // Groups are numbered as they first appear, so a count tells that each has an entry.
        let mut seen = 0;
        for (at, entry) in self.entries().enumerate() {
            let group = entry.map_err(|why| format!("entry {at} {why}"))?.group;
            if group > seen {
                return Err(format!("entry {at} is in group {group}, before any in group {seen}"));
            }
            seen = seen.max(group + 1);
        }
        if seen < self.starts.len() / START {
            return Err(format!("group {seen} has no entry"));
        }
        let mut groups = self.groups;
        (0..seen).try_for_each(|_| read_group(&mut groups).map(drop))?;
        groups.end()
    }

    fn to_list(&self) -> Result<ListDescriptor, String> {
        let (access, mut groups, entries) = (self.access, self.groups, self.entries());
        let mut list = ListBuilder::new(access, entries.len()).map_err(|it| it.to_string())?;
        for entry in entries {
            let entry @ ListEntry { group, address, len } = entry?;
            if group < list.groups() {
                list.push_entry(entry);
            } else {
                let (memory, generation, keys) = read_group(&mut groups)?;
                let keys = keys.copied();
                list.push_first(Descriptor { memory, address, len, access, generation, keys });
            }
        }
        Ok(list.finish())
    }

    fn entries(&self) -> impl ExactSizeIterator<Item = Result<ListEntry, &'static str>> {
        let Columns { widths, shift, shortest } = self.columns;
        self.entries.chunks_exact(self.columns.bytes_per_entry()).map(move |row| {
            let (group, rest) = row.split_at(widths[0].into());
            let (offset, len) = rest.split_at(widths[1].into());
            let group = number(group) as usize;
            let start = self.starts.get(group * START..).and_then(<[u8]>::first_chunk);
            let start = u64::from_le_bytes(*start.ok_or("is in a group that it does not have")?);
            let address = u128::from(start) + (u128::from(number(offset)) << shift);
            let len = u128::from(shortest) + u128::from(number(len));
            if address + len > u64::MAX.into() {
                return Err("passes the end of the address space");
            }
            Ok(ListEntry { group, address: RemoteAddress(address as u64), len: len as usize })
        })
    }
}

/// A group's memory type, generation and keys.
fn read_group<'a>(reader: &mut Reader<'a>) -> Result<(MemoryType, u64, PackedKeys<'a>), String> {
    let codes = reader.array()?;
    Ok((reader.memory_type(codes)?, u64::from_le_bytes(reader.array()?), reader.keys()?))
}

/// A little-endian number of up to 8 bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte))
}
