//! What a peer needs to reach many ranges of memory.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::{Access, Descriptor, Domains, list_wire};
use crate::error::{Error, Result, check_bounds};
use crate::memory::{RemoteAddress, Span};

/// Ranges of some process's memory, in order, with each key that reaches them named once.
///
/// It is to a [batch](crate::pool::Batch) what a [`Descriptor`] is to a buffer, and like that it owns
/// nothing and keeps nothing registered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListDescriptor {
    pub(super) access: Access,
    /// One for each registration, from its lowest entry to the end of its highest. Each has an entry,
    /// and this list's `access`. They are in the order of their first entries.
    pub(super) groups: Vec<Descriptor>,
    pub(super) entries: Vec<ListEntry>,
}

/// One range of a [`ListDescriptor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListEntry {
    /// The place in [`groups`](ListDescriptor::groups) of the descriptor that has its keys.
    pub group: usize,
    /// Where it starts, in the process that has it.
    pub address: RemoteAddress,
    /// Its bytes.
    pub len: usize,
}

impl ListDescriptor {
    /// The most entries in a list.
    pub const MAX_ENTRIES: usize = 1 << 20;

    /// A list of single descriptors, all from one process, that gives `access` to each.
    ///
    /// # Errors
    ///
    /// If one of them does not give `access`, or there are more than [`MAX_ENTRIES`](Self::MAX_ENTRIES).
    pub fn from_descriptors<'a>(
        access: Access,
        descriptors: impl IntoIterator<Item = &'a Descriptor>,
    ) -> Result<Self> {
        let descriptors = one_more_than_fits(descriptors);
        let mut list = ListBuilder::new(access, descriptors.len())?;
        let mut groups = HashMap::new();
        for (at, descriptor) in descriptors.into_iter().enumerate() {
            let Descriptor { memory, address, len, access: given, generation, ref keys } =
                *descriptor;
            if !given.contains(access) {
                let reason = format!("descriptor {at} gives {given}, not {access}");
                return Err(Error::invalid("access", reason));
            }
            // A shareable pool adds a key of its own to those of its domains.
            if keys.len() > Domains::MAX {
                let reason = format!("descriptor {at} has more than {} keys", Domains::MAX);
                return Err(Error::invalid("list", reason));
            }
            // Empty buffers have no key. Two in one group would give that bytes which no key reaches.
            let apart = (len == 0 && keys.is_empty()).then_some(address);
            match groups.entry((memory, generation, keys, apart)) {
                Entry::Occupied(known) => {
                    list.push_entry(ListEntry { group: *known.get(), address, len });
                }
                Entry::Vacant(new) => _ = new.insert(list.push_first(descriptor.clone())),
            }
        }
        Ok(list.finish())
    }

    /// What the peer may do.
    pub fn access(&self) -> Access {
        self.access
    }

    /// How many entries it has.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Its ranges, in the order in which they were lent.
    pub fn entries(&self) -> &[ListEntry] {
        &self.entries
    }

    /// A descriptor for each registration that it names, around all the entries in that. Only the
    /// entries are on loan, and not the bytes between them.
    pub fn groups(&self) -> &[Descriptor] {
        &self.groups
    }

    /// The bytes of its entries, in the process that made it.
    pub(crate) fn local_spans(&self) -> impl ExactSizeIterator<Item = Span> {
        self.entries.iter().map(|&ListEntry { group, address, len }| Span {
            address: crate::memory::Address(address.0 as usize),
            len,
            memory: self.groups[group].memory,
        })
    }

    /// The descriptor of one entry.
    pub fn describe_entry(&self, index: usize) -> Option<Descriptor> {
        let ListEntry { group, address, len } = *self.entries.get(index)?;
        Some(Descriptor { address, len, ..self.groups[group].clone() })
    }

    /// The list of the entries at `indices`, in that order, such as the blocks that a peer lacks. It
    /// has only the keys that they need.
    ///
    /// # Errors
    ///
    /// If there is no entry at one of them, or there are more than [`MAX_ENTRIES`](Self::MAX_ENTRIES).
    pub fn select(&self, indices: impl IntoIterator<Item = usize>) -> Result<Self> {
        let missing =
            |at| Error::invalid("index", format!("{at} is past a list of {} entries", self.len()));
        let entries =
            indices.into_iter().map(|at| self.entries.get(at).copied().ok_or_else(|| missing(at)));
        self.with_entries(entries)
    }

    /// The list of the `len` bytes at `offset` in each entry, such as one layer of every block.
    ///
    /// # Errors
    ///
    /// If they do not lie inside each entry.
    pub fn part_of_each(&self, offset: usize, len: usize) -> Result<Self> {
        self.with_entries(self.entries.iter().map(|entry| {
            check_bounds(offset, len, entry.len)?;
            Ok(ListEntry { address: RemoteAddress(entry.address.0 + offset as u64), len, ..*entry })
        }))
    }

    /// As [`Descriptor::rename`], for each of its groups.
    pub fn rename(&self, from: &str, to: &str) -> Result<Self> {
        let groups = self.groups.iter().map(|it| it.rename(from, to)).collect::<Result<_>>()?;
        Ok(Self { access: self.access, groups, entries: self.entries.clone() })
    }

    /// Its wire form, which every later release reads. Blocks of one size take a few bytes each.
    pub fn to_bytes(&self) -> Vec<u8> {
        list_wire::encode(self)
    }

    /// Reads the wire form. Unpacks no key.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged, truncated, beyond the format's bounds or of a later version. That is
    /// found before anything is allocated for the list.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        list_wire::decode(bytes).map_err(|reason| Error::invalid("list", reason))
    }

    /// Where one of its entries starts in its group.
    #[inline]
    pub(crate) fn offset_of(&self, entry: &ListEntry) -> usize {
        (entry.address.0 - self.groups[entry.group].address.0) as usize
    }

    /// A list of other ranges in the same groups.
    fn with_entries(&self, entries: impl Iterator<Item = Result<ListEntry>>) -> Result<Self> {
        let entries = one_more_than_fits(entries);
        let mut list = ListBuilder::new(self.access, entries.len())?;
        let mut renumbered = vec![None; self.groups.len()];
        for entry in entries {
            let ListEntry { group, address, len } = entry?;
            if let Some(group) = renumbered[group] {
                list.push_entry(ListEntry { group, address, len });
            } else {
                let first = Descriptor { address, len, ..self.groups[group].clone() };
                renumbered[group] = Some(list.push_first(first));
            }
        }
        Ok(list.finish())
    }
}

/// Stops where a list is known to be too long, so that an endless iterator is refused too.
fn one_more_than_fits<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    items.into_iter().take(ListDescriptor::MAX_ENTRIES + 1).collect()
}

/// A list that is being put together.
pub(crate) struct ListBuilder(ListDescriptor);

impl ListBuilder {
    /// Makes room for as many entries as will be added.
    pub(crate) fn new(access: Access, entries: usize) -> Result<Self> {
        if entries > ListDescriptor::MAX_ENTRIES {
            let reason = format!("it would have more than {} entries", ListDescriptor::MAX_ENTRIES);
            return Err(Error::invalid("list", reason));
        }
        let entries = Vec::with_capacity(entries);
        Ok(Self(ListDescriptor { access, groups: Vec::new(), entries }))
    }

    /// Adds the first entry of a new group, and returns that group.
    pub(crate) fn push_first(&mut self, first: Descriptor) -> usize {
        let group = self.0.groups.len();
        self.0.entries.push(ListEntry { group, address: first.address, len: first.len });
        self.0.groups.push(first.with_access(self.0.access));
        group
    }

    /// Adds an entry that the keys of `group` reach.
    #[inline]
    pub(crate) fn push(&mut self, group: usize, span: Span) {
        let address = RemoteAddress(span.address.0 as u64);
        self.push_entry(ListEntry { group, address, len: span.len });
    }

    #[inline]
    pub(super) fn push_entry(&mut self, entry: ListEntry) {
        let around = &mut self.0.groups[entry.group];
        let end = (around.address.0 + around.len as u64).max(entry.address.0 + entry.len as u64);
        around.address = around.address.min(entry.address);
        around.len = (end - around.address.0) as usize;
        self.0.entries.push(entry);
    }

    /// How many groups it has so far.
    pub(super) fn groups(&self) -> usize {
        self.0.groups.len()
    }

    pub(crate) fn finish(self) -> ListDescriptor {
        self.0
    }
}
