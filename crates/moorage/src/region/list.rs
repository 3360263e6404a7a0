//! What a peer needs to reach many ranges of memory.

use super::{Access, Descriptor};
use crate::error::{Error, Result};
use crate::memory::{RemoteAddress, Span};

/// Ranges of some process's memory, in order, with each key that reaches them named once.
///
/// It is to a [batch](crate::pool::Batch) what a [`Descriptor`] is to a buffer, and like that it owns
/// nothing and keeps nothing registered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListDescriptor {
    pub(super) access: Access,
    /// One for each registration, from its lowest entry to the end of its highest. Each has an entry,
    /// and this list's `access`.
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

    /// The descriptor of one entry.
    pub fn entry(&self, index: usize) -> Option<Descriptor> {
        let ListEntry { group, address, len } = *self.entries.get(index)?;
        Some(Descriptor { address, len, ..self.groups[group].clone() })
    }
}

/// A list that is being put together.
pub(crate) struct ListBuilder(ListDescriptor);

impl ListBuilder {
    pub(crate) fn new(access: Access, entries: usize) -> Result<Self> {
        if entries > ListDescriptor::MAX_ENTRIES {
            let most = ListDescriptor::MAX_ENTRIES;
            let reason = format!("it has {entries} buffers, and a list has at most {most}");
            return Err(Error::invalid("batch", reason));
        }
        let entries = Vec::with_capacity(entries);
        Ok(Self(ListDescriptor { access, groups: Vec::new(), entries }))
    }

    /// Adds the first entry of a new group, and returns that group.
    pub(crate) fn push_first(&mut self, first: Descriptor) -> usize {
        let group = self.0.groups.len();
        self.0.entries.push(ListEntry { group, address: first.address, len: first.len });
        self.0.groups.push(first);
        group
    }

    /// Adds an entry that the keys of `group` reach.
    #[inline]
    pub(crate) fn push(&mut self, group: usize, span: Span) {
        let (around, address) = (&mut self.0.groups[group], RemoteAddress(span.address.0 as u64));
        let end = (around.address.0 + around.len as u64).max(address.0 + span.len as u64);
        around.address = around.address.min(address);
        around.len = (end - around.address.0) as usize;
        self.0.entries.push(ListEntry { group, address, len: span.len });
    }

    pub(crate) fn finish(self) -> ListDescriptor {
        self.0
    }
}
