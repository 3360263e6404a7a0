//! What a peer needs to reach a range of memory.

use std::ffi::CStr;
use std::sync::Arc;

use super::name::Name;
use super::restricted::Restricted;
use super::{Access, Rma, Window, wire};
use crate::error::{Error, Refusal, Result, check_bounds};
use crate::memory::{MemoryType, RemoteAddress, Span};

/// A range of some process's memory, with a key for each domain through which it can be reached.
///
/// It owns nothing and keeps nothing registered. A key opens the whole chunk around the range, so
/// the bounds here guard against mistakes, not against a hostile peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub(super) memory: MemoryType,
    pub(super) address: RemoteAddress,
    /// The range does not pass the end of the address space.
    pub(super) len: usize,
    pub(super) access: Access,
    pub(super) generation: u64,
    /// Within the limits of the wire form.
    pub(super) keys: Arc<[Key]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) domain: Name,
    pub(super) bytes: Box<[u8]>,
}

/// The keys of one region for peers, each with the rights that it gives. It outlives the region.
#[derive(Debug)]
pub(crate) struct Keyring {
    pub(crate) generation: u64,
    pub(super) keys: Vec<(Access, Key)>,
    /// Why it has no key for these rights.
    pub(super) refusals: Vec<(Access, Refusal)>,
}

impl Keyring {
    /// Describes a part of the region, with the keys that give `access`.
    pub(crate) fn describe(&self, part: Span, access: Access) -> Result<Descriptor> {
        let suits = |rights: Access| access != Access::LOCAL && rights.contains(access);
        let keys =
            self.keys.iter().filter(|(rights, _)| suits(*rights)).map(|(_, key)| key.clone());
        let refusals = self.refusals.iter().map(|(rights, refusal)| (*rights, refusal));
        Descriptor::new(part, access, self.generation, keys.collect(), refusals)
    }
}

impl Descriptor {
    /// `refusals` have the rights that their domains would have given, and explain a lack of keys.
    pub(super) fn new<'a>(
        span: Span,
        access: Access,
        generation: u64,
        keys: Vec<Key>,
        refusals: impl Iterator<Item = (Access, &'a Refusal)>,
    ) -> Result<Self> {
        if keys.is_empty() && access != Access::LOCAL {
            let mut error = Self::unexposed(access);
            if let Error::Invalid { reason, .. } = &mut error {
                let to_blame = refusals.filter(|(rights, _)| rights.contains(access));
                reason.extend(to_blame.map(|(_, refusal)| format!("; {refusal}")));
            }
            return Err(error);
        }
        if let Some(key) = keys.iter().find(|key| key.bytes.len() > wire::MAX_KEY) {
            let reason = format!("{}'s has {} bytes", &*key.domain, key.bytes.len());
            return Err(Error::invalid("key", format!("{reason}; the most is {}", wire::MAX_KEY)));
        }
        Ok(Self { generation, keys: keys.into(), ..Self::keyless(span, access) })
    }

    /// Describes memory that needs no key, because it is empty or stays in this process.
    pub(crate) fn keyless(span: Span, access: Access) -> Self {
        let (memory, address) = (span.memory, RemoteAddress(span.address.0 as u64));
        Self { memory, address, len: span.len, access, generation: 0, keys: Arc::default() }
    }

    pub(crate) fn with_access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    pub(crate) fn with_generation(self, generation: u64) -> Self {
        Self { generation, ..self }
    }

    /// The same with one more key, whose domain it does not have yet.
    pub(crate) fn with_key(self, domain: &str, bytes: Box<[u8]>) -> Self {
        let added = Key { domain: domain.into(), bytes };
        Self { keys: self.keys.iter().cloned().chain([added]).collect(), ..self }
    }

    pub(crate) fn unexposed(access: Access) -> Error {
        Error::invalid("access", format_args!("no domain exposes this memory for {access}"))
    }

    /// What the memory is, in the process that has it.
    pub fn memory_type(&self) -> MemoryType {
        self.memory
    }

    /// Where the range starts, in the process that has it.
    pub fn address(&self) -> RemoteAddress {
        self.address
    }

    /// The bytes in the range.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the range has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the peer may do.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Names the registration behind the keys. Within the process that made them, it differs
    /// whenever they may, so a peer can keep unpacked keys under it. Only the key by which a loan is
    /// [imported](crate::share::Import) is new with each loan.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The names of the domains for which it has a key.
    pub fn domains(&self) -> impl ExactSizeIterator<Item = &str> {
        self.keys.iter().map(|key| &*key.domain)
    }

    /// As [`domains`](Self::domains), as C strings. A name that has a zero byte ends there.
    #[doc(hidden)]
    pub fn c_domains(&self) -> impl ExactSizeIterator<Item = &CStr> {
        self.keys.iter().map(|key| key.domain.as_c_str())
    }

    /// One domain's key, still packed.
    pub fn key(&self, domain: &str) -> Option<&[u8]> {
        self.keys.iter().find(|key| *key.domain == *domain).map(|key| &*key.bytes)
    }

    /// The descriptor of the `len` bytes at `offset`, if they lie inside this one.
    pub fn part(&self, offset: usize, len: usize) -> Result<Self> {
        check_bounds(offset, len, self.len)?;
        Ok(Self { address: RemoteAddress(self.address.0 + offset as u64), len, ..self.clone() })
    }

    /// The same range with only the key named `from`, which is now named `to`. An [`Rma`] finds its key
    /// by its transport's name, so this undoes the peer's [`rename`](super::Domains::rename).
    ///
    /// # Errors
    ///
    /// If it has bytes and no such key, or `to` is not 1 to 255 bytes long.
    pub fn rename(&self, from: &str, to: &str) -> Result<Self> {
        let domain = Name::from(to);
        domain.check().map_err(|reason| Error::invalid("name", reason))?;
        if self.is_empty() && self.keys.is_empty() {
            return Ok(self.clone());
        }
        let key = Key { domain, bytes: self.key_for(from)?.into() };
        Ok(Self { keys: [key].into(), ..self.clone() })
    }

    /// Its wire form, which every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        wire::encode(self)
    }

    /// Reads the wire form, and checks its checksum. Unpacks no key.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the bytes are damaged, truncated, of a later version, or those of a
    /// [list](super::ListDescriptor). The message says which.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        wire::decode(bytes).map_err(|reason| Error::invalid("descriptor", reason))
    }

    /// Unpacks the key that `rma` takes, to reach the range.
    ///
    /// The window refuses what [`access`](Self::access) does not allow, even where the key gives
    /// more, as every UCX key does. Nothing checks loads and stores through its mapping.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it has no key under the name of `rma`'s domain. The message lists the keys
    /// that it has: see [`rename`](Self::rename). Otherwise the transport's.
    ///
    /// # Safety
    ///
    /// The peer at the other end of `rma` made this descriptor. A transport trusts its keys, and
    /// the checksum only catches accidents.
    pub unsafe fn open(&self, rma: &dyn Rma) -> Result<Box<dyn Window>> {
        // SAFETY: the caller's promise.
        unsafe { self.open_unrestricted(rma) }.map(|window| Restricted::to(self.access, window))
    }

    /// As [`open`](Self::open), with all the rights that the key gives.
    ///
    /// # Safety
    ///
    /// As for `open`.
    pub(crate) unsafe fn open_unrestricted(&self, rma: &dyn Rma) -> Result<Box<dyn Window>> {
        let key = self.key_for(rma.domain_name())?;
        // SAFETY: the caller's promise.
        unsafe { rma.open_cached(key, self.generation, self.address, self.len) }
    }

    /// As [`key`](Self::key), with an error that names the keys that it does have.
    pub(crate) fn key_for(&self, name: &str) -> Result<&[u8]> {
        self.key(name).ok_or_else(|| {
            let known: Vec<_> = self.domains().collect();
            Error::invalid("descriptor", format!("it has no key for {name:?}, only for {known:?}"))
        })
    }
}
