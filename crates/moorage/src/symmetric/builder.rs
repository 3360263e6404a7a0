//! A symmetric heap's options, and the collective that makes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::agreement::{Call, Council, mix};
use super::connect::{ESTABLISHES, connect_all, establish_all};
use super::group::Group;
use super::heap::SymmetricHeap;
use super::network::Network;
use super::segment::Fabric;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Sharing};
use crate::region::{Access, Domain, Domains};
use crate::size::ByteSize;
use crate::stream::Stream;

const DEFAULT_SIZE: usize = 64 << 20;

#[derive(Clone, Debug)]
pub(super) enum Carrier {
    Shared(Arc<dyn Sharing>),
    Network(Arc<dyn Network>),
}

/// The options of a [`SymmetricHeap`]. Every rank must give the same sizes and checking.
#[derive(Clone, Debug)]
#[must_use]
pub struct SymmetricHeapBuilder {
    group: Arc<dyn Group>,
    carrier: Carrier,
    size: Option<ByteSize>,
    timeout: Duration,
    /// Each exposed domain, with its rights.
    exposed: Vec<(Arc<dyn Domain>, Access)>,
    options: Options,
}

#[derive(Clone, Debug)]
pub(super) struct Options {
    /// What sets the first segment's size, for the error of a full heap.
    pub(super) size_setting: &'static str,
    pub(super) grow_to: usize,
    pub(super) checked: bool,
    pub(super) domains: Domains,
    /// The rights that every one of `domains` gives.
    pub(super) rights: Access,
    pub(super) stream: Option<Stream>,
}

impl SymmetricHeapBuilder {
    pub(super) fn new(group: Arc<dyn Group>, carrier: Carrier) -> Self {
        let options = Options {
            size_setting: "SHMEM_SYMMETRIC_SIZE",
            grow_to: 0,
            checked: true,
            domains: Domains::new(),
            rights: Access::REMOTE_ALL,
            stream: None,
        };
        let timeout = Duration::from_secs(60);
        Self { group, carrier, size: None, timeout, exposed: Vec::new(), options }
    }

    /// The size of the first segment on each rank, which is rounded up to 2 MiB. The default is
    /// `SHMEM_SYMMETRIC_SIZE`, or `SMA_SYMMETRIC_SIZE`, or 64 MiB.
    pub fn size(mut self, size: ByteSize) -> Self {
        self.options.size_setting = "the heap's `size`";
        Self { size: Some(size), ..self }
    }

    /// Lets an allocation that does not fit add a segment, up to this total. By default only
    /// [`SymmetricHeap::grow`] adds one.
    pub fn grow_to(mut self, limit: ByteSize) -> Self {
        self.options.grow_to = limit.0;
        self
    }

    /// How long to wait for other ranks and for transfers: 60 seconds by default. A timeout
    /// poisons the heap.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Waits for ever, as OpenSHMEM does. A rank whose death the group or the network notices still
    /// gives an error.
    pub fn no_timeout(self) -> Self {
        self.timeout(Duration::MAX)
    }

    /// Stops comparing the arguments of allocations between ranks. Ranks that differ then reach the
    /// wrong bytes, and get an error only at the next collective.
    pub fn unchecked(mut self) -> Self {
        self.options.checked = false;
        self
    }

    /// The stream that fills and copies memory which the CPU cannot reach. Such a heap needs one.
    /// Any other takes it to copy from and to that stream's device.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.options.stream = Some(stream.clone());
        self
    }

    /// Registers each segment with your own transport, for [`SymmetricHeap::descriptor`]. It asks
    /// for all rights, so on a card without atomics use [`expose_for`](Self::expose_for).
    ///
    /// # Safety
    ///
    /// Whoever gets a key finishes with it before the heap is destroyed.
    pub unsafe fn expose(self, domain: Arc<dyn Domain>) -> Self {
        // SAFETY: the caller's promise.
        unsafe { self.expose_for(domain, Access::REMOTE_ALL) }
    }

    /// As [`expose`](Self::expose), with only these rights. Descriptors give the rights that all
    /// exposed domains share, so there must be one. The heap's own operations are not limited.
    ///
    /// # Safety
    ///
    /// As for [`expose`](Self::expose).
    pub unsafe fn expose_for(mut self, domain: Arc<dyn Domain>, access: Access) -> Self {
        self.exposed.retain(|(earlier, _)| !Arc::ptr_eq(earlier, &domain));
        self.exposed.push((Arc::clone(&domain), access));
        let shared = self.exposed.iter().fold(u8::MAX, |bits, (_, access)| bits & access.bits());
        self.options.rights = Access::from_bits(shared).unwrap_or_default();
        // SAFETY: the heap makes no reference into its memory, so peers may write it at any time.
        self.options.domains = unsafe { self.options.domains.expose(domain, access) };
        self
    }

    /// Makes the heap. Collective.
    ///
    /// # Errors
    ///
    /// If it fails on any rank, it fails on all: with [`Error::Peer`] if ranks differ in their
    /// settings, or only some fail. [`Error::Invalid`] if the size's variable is malformed, the exposed
    /// domains share no right, or device memory has no [`stream`](Self::stream). The first segment can
    /// fail as in [`SymmetricHeap::grow`].
    pub fn build(mut self) -> Result<SymmetricHeap> {
        static HEAPS: AtomicU64 = AtomicU64::new(0);
        let network =
            if let Carrier::Network(it) = &self.carrier { Some(Arc::clone(it)) } else { None };
        let mut council = Council::new(Arc::clone(&self.group), network.clone(), self.timeout);
        let prepared = self.prepare();
        let (mut fabric, size) = council.agree(Call::Create, [0; 2], prepared)?;
        council.compare(&self.describe(&fabric))?;
        let serials = council.gather_word(HEAPS.fetch_add(1, Ordering::Relaxed) | ESTABLISHES)?;
        council.history = serials.iter().copied().fold(0, mix);
        if let (Some(network), Fabric::Network(_, connections)) = (network, &mut fabric) {
            *connections = connect_all(&mut council, &*network)?;
            if serials.iter().all(|serial| serial & ESTABLISHES != 0) {
                establish_all(&mut council, &*network, connections)?;
            }
            // SAFETY: as in `expose`. Only ranks get the keys, and `destroy` waits for them.
            self = unsafe { self.expose(network.domain()) };
        }
        let mut heap = SymmetricHeap::new(council, fabric, self.options);
        heap.grow(size).map(|()| heap)
    }

    /// All that must be alike on every rank. A transport trusts the addresses and keys of its
    /// peers, so it must never get those of another.
    fn describe(&self, fabric: &Fabric) -> String {
        let MemoryType { kind, vendor, .. } = fabric.memory_type();
        let checking = if self.options.checked { "a checked" } else { "an unchecked" };
        let carrier = match &self.carrier {
            Carrier::Shared(_) => "shared mappings".into(),
            Carrier::Network(network) => format!("the network {:?}", network.domain().name()),
        };
        let (step, limit) = (fabric.granularity(), self.options.grow_to);
        format!(
            "{checking} heap of {vendor:?} {kind:?} memory on {carrier}, \
             in steps of {step} bytes and growing to {limit}"
        )
    }

    fn prepare(&self) -> Result<(Fabric, ByteSize)> {
        if self.options.rights == Access::LOCAL {
            return Err(Error::invalid("access", "the exposed domains share no remote right"));
        }
        let size = self.size.map_or_else(super::size::from_environment, |size| Ok(Some(size)))?;
        let fabric = match &self.carrier {
            Carrier::Shared(sharing) => Fabric::Shared(Arc::clone(sharing)),
            Carrier::Network(network) => {
                // SAFETY: the heap makes no reference into its memory.
                Fabric::Network(unsafe { network.heap_source() }?, Vec::new())
            }
        };
        let memory = fabric.memory_type();
        match &self.options.stream {
            _ if memory.is_cpu_accessible() => {}
            Some(stream) => stream.check_reaches(memory)?,
            None => {
                return Err(Error::invalid(
                    "stream",
                    format!("a heap of {memory} memory needs one"),
                ));
            }
        }
        Ok((fabric, size.unwrap_or(ByteSize(DEFAULT_SIZE))))
    }
}
