//! One segment of a heap: this rank's part, and the way to each other rank's.

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::agreement::{Call, Council};
use super::allocation::LEAST_ALIGNMENT;
use super::builder::Options;
use super::handle::Raw;
use super::process_window::{LOCKS, open_all};
use crate::error::{Error, Result};
use crate::memory::{Address, Chunk, Export, MemoryType, SharedMemory, Sharing, Source, Span};
use crate::region::{Access, Descriptor, Domains, Region, Rma, Window};

/// Segments are multiples of this, and so aligned where the source allows.
pub(super) const SEGMENT_ALIGNMENT: usize = 2 << 20;

/// Where segments come from, and how peers reach them.
#[derive(Clone, Debug)]
pub(super) enum Fabric {
    Shared(Arc<dyn Sharing>),
    /// With one connection for each rank.
    Network(Arc<dyn Source>, Vec<Arc<dyn Rma>>),
}

/// The way to one rank's part.
#[derive(Debug, Default)]
pub(super) struct Reach {
    /// The part's address in its own process.
    pub(super) start: u64,
    /// Where loads and stores reach the part.
    pub(super) mapped: Option<Address>,
    /// Where offset 0 of a handle lies, if the CPU does this rank's puts and gets to the part.
    pub(super) by_cpu: Option<Address>,
    pub(super) window: Option<Box<dyn Window>>,
    pub(super) descriptor: Option<Box<Descriptor>>,
}

/// Dropping it leaks, since peers may still use it.
#[derive(Debug)]
pub(super) struct Segment {
    pub(super) span: Span,
    /// The largest power of two that divides every rank's address, and so limits an allocation's.
    pub(super) alignment: usize,
    /// Whether it is a range of the program's own, in which nothing is allocated.
    pub(super) is_borrowed: bool,
    /// The offset that handles give to its first byte, so that they are aligned as its address is.
    pub(super) lead: usize,
    /// Whether its windows have finished with the local bytes when a put or get returns.
    pub(super) has_prompt_windows: bool,
    /// By rank.
    pub(super) reach: ManuallyDrop<Vec<Reach>>,
    region: ManuallyDrop<Region>,
    /// Its bytes, or in a borrowed one the locks of its words.
    shared: ManuallyDrop<Option<Box<dyn SharedMemory>>>,
}

impl Fabric {
    pub(super) fn memory_type(&self) -> MemoryType {
        match self {
            Self::Shared(sharing) => sharing.memory_type(),
            Self::Network(source, _) => source.memory_type(),
        }
    }

    pub(super) fn granularity(&self) -> usize {
        SEGMENT_ALIGNMENT.max(match self {
            Self::Shared(sharing) => sharing.granularity(),
            Self::Network(source, _) => source.granularity(),
        })
    }
}

impl Segment {
    /// Collective. If any rank fails, all give their parts back.
    pub(super) fn create(
        council: &mut Council,
        fabric: &Fabric,
        options: &Options,
        size: usize,
    ) -> Result<Self> {
        let allocated = Self::allocate(council, fabric, &options.domains, size);
        Self::share(council, fabric, options, (Call::Grow, size), allocated)
    }

    /// As [`create`](Self::create), of bytes that the program has already.
    ///
    /// # Safety
    ///
    /// As for [`make_symmetric`](super::SymmetricHeap::make_symmetric).
    pub(super) unsafe fn borrow(
        council: &mut Council,
        fabric: &Fabric,
        options: &Options,
        span: Result<Span>,
    ) -> Result<Self> {
        let size = span.as_ref().map_or(0, |span| span.len);
        let part = span.and_then(|span| {
            let (rank, ranks) = (council.group.rank(), council.group.size());
            let locks = match fabric {
                Fabric::Shared(it) => Some(it.create(LOCKS.max(it.granularity()), rank, ranks)?),
                Fabric::Network(..) => None,
            };
            let export = locks.as_ref().map(|locks| locks.export()).transpose()?;
            // SAFETY: the caller keeps the bytes mapped until `release` has ended the region.
            let region = unsafe { Region::borrow(span, &Domains::new()) }?;
            let mut segment = Self::register(council, region, locks, &options.domains, size)?;
            segment.is_borrowed = true;
            segment.lead = span.address.0 % LEAST_ALIGNMENT;
            segment.has_prompt_windows = export.is_some();
            Ok((segment, export))
        });
        Self::share(council, fabric, options, (Call::MakeSymmetric, size), part)
    }

    /// Lets every rank reach this one's part. Collective.
    fn share(
        council: &mut Council,
        fabric: &Fabric,
        options: &Options,
        (call, size): (Call, usize),
        part: Result<(Self, Option<Export>)>,
    ) -> Result<Self> {
        let (mut part, outcome) = match part {
            Ok((segment, export)) => (Some(segment), Ok(export)),
            Err(cause) => (None, Err(cause)),
        };
        let agreed = council.agree(call, [size as u64, 0], outcome);
        let (mut segment, export) = match (part.take(), agreed) {
            (Some(segment), Ok(export)) => (segment, export),
            (unshared, agreed) => {
                drop(unshared.map(Self::release));
                return Err(agreed.err().unwrap_or(Error::ShutDown));
            }
        };
        let attached = segment.attach(council, fabric, export, options.rights);
        match council.agree(Call::Attach, [0; 2], attached) {
            Ok(()) => Ok(segment),
            Err(cause) => {
                let _ = Self::destroy(council, vec![segment]);
                Err(cause)
            }
        }
    }

    fn allocate(
        council: &Council,
        fabric: &Fabric,
        domains: &Domains,
        size: usize,
    ) -> Result<(Self, Option<Export>)> {
        let (region, shared, export) = match fabric {
            Fabric::Shared(sharing) => {
                let shared = sharing.create(size, council.group.rank(), council.group.size())?;
                let export = shared.export()?;
                let span =
                    Span { address: shared.address(), len: size, memory: sharing.memory_type() };
                // SAFETY: `release` ends the region before the memory, and nothing else frees it.
                (unsafe { Region::borrow(span, &Domains::new()) }?, Some(shared), Some(export))
            }
            Fabric::Network(source, _) => {
                let chunk = Chunk::new(Arc::clone(source), size, SEGMENT_ALIGNMENT)?;
                (Region::new(chunk, &Domains::new())?, None, None)
            }
        };
        Ok((Self::register(council, region, shared, domains, size)?, export))
    }

    fn register(
        council: &Council,
        region: Region,
        shared: Option<Box<dyn SharedMemory>>,
        domains: &Domains,
        size: usize,
    ) -> Result<Self> {
        let mut reach: Vec<_> = (0..council.group.size()).map(|_| Reach::default()).collect();
        let span = Span { len: size, ..region.span() };
        reach[council.group.rank()].mapped = Some(span.address);
        let (reach, region, shared) =
            (ManuallyDrop::new(reach), ManuallyDrop::new(region), ManuallyDrop::new(shared));
        let mut segment = Self {
            span,
            alignment: SEGMENT_ALIGNMENT,
            is_borrowed: false,
            lead: 0,
            has_prompt_windows: false,
            reach,
            region,
            shared,
        };
        // Last, so that a registration which cannot be undone keeps its memory.
        match segment.region.set_domains(domains) {
            Ok(()) => Ok(segment),
            Err(cause) => {
                let _ = segment.release();
                Err(cause)
            }
        }
    }

    /// Makes every collective whatever fails here, so that the ranks stay in step.
    fn attach(
        &mut self,
        council: &Council,
        fabric: &Fabric,
        export: Option<Export>,
        rights: Access,
    ) -> Result<()> {
        let starts = council.gather_word(self.span.address.0 as u64)?;
        self.reach.iter_mut().zip(&starts).for_each(|(reach, &start)| reach.start = start);
        if !self.is_borrowed {
            let all_bits = starts.iter().fold(SEGMENT_ALIGNMENT as u64, |all, it| all | it);
            self.alignment = 1 << all_bits.trailing_zeros();
        }
        let passes_files = matches!(export, Some(Export::File(_)));
        let mut mapped = export.map_or(Ok(()), |export| self.map_peers(council, export));
        if let Some(locks) = self.shared.as_ref().filter(|_| self.is_borrowed) {
            let opened =
                open_all(council, passes_files, locks.address(), self.span.len, &mut self.reach);
            mapped = mapped.and(opened);
        }
        let described = match self.region.domains().is_empty() {
            true => Ok(Vec::new()),
            false => self.region.describe(self.span, rights).map(|it| it.to_bytes()),
        };
        let all = council.gather(described.as_deref().unwrap_or_default())?;
        mapped.and(described)?;
        for (rank, bytes) in all.iter().enumerate().filter(|(_, bytes)| !bytes.is_empty()) {
            let (descriptor, reach) = (Descriptor::from_bytes(bytes)?, &mut self.reach[rank]);
            if let Fabric::Network(_, connections) = fabric {
                let whole = descriptor.part(0, self.span.len)?;
                // SAFETY: the group delivered this rank's own descriptor. The network's key has all
                // rights, whatever another domain lacks.
                let window = unsafe { whole.open_unrestricted(&*connections[rank]) }?;
                reach.mapped = reach.mapped.or(window.mapped());
                reach.window = Some(window);
            }
            reach.descriptor = Some(Box::new(descriptor));
        }
        if self.span.memory.is_cpu_accessible() && !self.has_prompt_windows {
            let back = self.lead.wrapping_neg();
            self.reach.iter_mut().for_each(|it| it.by_cpu = it.mapped.map(|at| at.offset(back)));
        }
        Ok(())
    }

    /// How far into each rank's part a handle lies.
    #[inline]
    pub(super) fn offset_of(&self, part: Raw) -> usize {
        part.offset() - self.lead
    }

    fn map_peers(&mut self, council: &Council, export: Export) -> Result<()> {
        let (Some(shared), mut outcome) = (&mut *self.shared, Ok(())) else { return Ok(()) };
        let mut attach = |rank: usize, export| {
            // SAFETY: the ranks agreed on the size, and the group delivers each one's export once.
            match unsafe { shared.attach(rank, export) } {
                Ok(address) => self.reach[rank].mapped = Some(address),
                Err(cause) => outcome = Err(cause),
            }
        };
        match export {
            Export::File(file) => council.collective(|group, patience| {
                group.exchange_files(
                    file.as_fd(),
                    &mut |rank, file| attach(rank, Export::File(file)),
                    patience,
                )
            })?,
            Export::Bytes(bytes) => (council.gather(&bytes)?.into_iter().enumerate())
                .filter(|&(rank, _)| rank != council.group.rank())
                .for_each(|(rank, bytes)| attach(rank, Export::Bytes(bytes))),
        }
        outcome
    }

    /// Collective. No rank frees its parts before all have let go of them.
    pub(super) fn destroy(council: &mut Council, mut segments: Vec<Self>) -> Result<()> {
        council.check()?;
        let detached = segments.iter_mut().try_for_each(|segment| {
            drop(std::mem::take(&mut *segment.reach));
            // SAFETY: the addresses went with `reach`.
            segment.shared.as_mut().map_or(Ok(()), |shared| unsafe { shared.detach() })
        });
        council.agree(Call::Destroy, [0; 2], detached)?;
        segments.into_iter().map(Self::release).fold(Ok(()), Result::and)
    }

    /// Only for a part that no peer can reach.
    fn release(self) -> Result<()> {
        drop(ManuallyDrop::into_inner(self.reach));
        ManuallyDrop::into_inner(self.region).release()?;
        drop(ManuallyDrop::into_inner(self.shared));
        Ok(())
    }
}
