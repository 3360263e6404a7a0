//! The symmetric heap, from its making to its end.

use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use moorage_range::{Block, RangeAllocator};

use super::agreement::{Call, Council};
use super::builder::{Carrier, Options, SymmetricHeapBuilder};
use super::group::Group;
use super::handle::{OFFSET_BITS, Raw};
use super::in_flight::InFlight;
use super::network::Network;
use super::segment::{Fabric, SEGMENT_ALIGNMENT, Segment};
use super::table::Table;
use crate::error::{Error, Result, round_up};
use crate::memory::{Address, MemoryType, Sharing};
use crate::size::ByteSize;
use crate::stream::{FenceSet, Stream};

/// Memory in which each allocation has the same offset on every rank of a [`Group`].
///
/// Calls that take `&mut self` are collective: every rank makes them in the same order, with the
/// same arguments. If ranks differ, or one fails, all get the same error and the heap is as it was.
/// A timeout, a dead rank or a failed transfer poisons the heap, and every later call gives that
/// error. Other ranks learn of a failed transfer at the next collective.
///
/// The other calls are local. Threads that make them during a collective take an
/// [`accessor`](Self::accessor).
///
/// End it with [`destroy`](Self::destroy). Dropping it instead leaks the memory, because peers may
/// still be writing there.
///
/// ```
/// use std::sync::Arc;
/// use moorage::backend::shm::{LocalGroup, Shm};
/// use moorage::symmetric::SymmetricHeap;
///
/// let mut heap = SymmetricHeap::on_shared(Arc::new(LocalGroup::from_env()?), Shm::sharing()).build()?;
/// let inbox = heap.calloc::<u64>(1)?;
/// let (rank, next) = (heap.rank(), (heap.rank() + 1) % heap.ranks());
/// heap.put(inbox, &[42], next)?;
/// heap.barrier()?;
/// assert_eq!(heap.to_vec(inbox, rank)?, [42]);
/// heap.destroy()?;
/// # Ok::<(), moorage::Error>(())
/// ```
pub struct SymmetricHeap {
    pub(super) council: Council,
    pub(super) memory: MemoryType,
    pub(super) shared: Arc<Shared>,
    /// Its offsets are places, which depend on the calls alone and never on an address.
    pub(super) ranges: RangeAllocator,
    /// By slot.
    pub(super) allocations: Vec<Option<Allocation>>,
    pub(super) vacant_slots: Vec<usize>,
    pub(super) options: Options,
    pub(super) fabric: Fabric,
}

/// What local calls read, on any thread and also while a collective changes it.
///
/// A segment stays until `destroy`, which needs this to itself. So a call that races with a free at
/// worst reaches the bytes of another allocation, as a peer's can.
#[derive(Default)]
pub(super) struct Shared {
    /// Filled from the front.
    pub(super) segments: Table<OnceLock<Segment>, 4>,
    pub(super) slots: Table<Slot, 64>,
    pub(super) allocated: AtomicUsize,
    pub(super) in_flight: InFlight,
    /// Those that `copy_with` added.
    pub(super) streams: Mutex<Vec<Stream>>,
}

/// What local calls know of an allocation.
pub(super) struct Slot {
    /// That of the allocation's handles, or [`Slot::VACANT`].
    pub(super) serial: AtomicU64,
    pub(super) bytes: AtomicUsize,
    /// This rank's work on it.
    pub(super) fences: Mutex<FenceSet>,
}

impl Slot {
    pub(super) const VACANT: u64 = u64::MAX;
}

impl Default for Slot {
    fn default() -> Self {
        Self { serial: Self::VACANT.into(), bytes: 0.into(), fences: Mutex::default() }
    }
}

/// What collectives know of an allocation.
#[derive(Clone, Copy)]
pub(super) struct Allocation {
    pub(super) whole: Raw,
    /// `None` for a range that was made symmetric.
    pub(super) block: Option<Block>,
    pub(super) alignment: usize,
}

impl SymmetricHeap {
    /// Starts to describe a heap whose ranks share a machine and map each other's memory.
    pub fn on_shared(group: Arc<dyn Group>, sharing: Arc<dyn Sharing>) -> SymmetricHeapBuilder {
        SymmetricHeapBuilder::new(group, Carrier::Shared(sharing))
    }

    /// Starts to describe a heap whose ranks reach each other through a transport.
    pub fn on_network(group: Arc<dyn Group>, network: Arc<dyn Network>) -> SymmetricHeapBuilder {
        SymmetricHeapBuilder::new(group, Carrier::Network(network))
    }

    pub(super) fn new(council: Council, fabric: Fabric, options: Options) -> Self {
        let (shared, allocations, vacant_slots) = Default::default();
        let (memory, ranges) = (fabric.memory_type(), RangeAllocator::new(0));
        Self { council, memory, shared, ranges, allocations, vacant_slots, options, fabric }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.council.group.rank()
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.council.group.size()
    }

    /// The memory that it is made of.
    pub fn memory_type(&self) -> MemoryType {
        self.memory
    }

    /// The bytes of this rank's segments. Ranges that were made symmetric do not count.
    pub fn capacity(&self) -> usize {
        self.segments().filter(|it| !it.is_borrowed).map(|segment| segment.span.len).sum()
    }

    /// The bytes that allocations take of them.
    pub fn allocated(&self) -> usize {
        self.shared.allocated.load(Ordering::Relaxed)
    }

    /// The memory at `address`, if that lies in one of this rank's segments or in a range that it
    /// made symmetric. Linear in those.
    #[inline]
    #[doc(hidden)]
    pub fn memory_at(&self, address: Address) -> Option<MemoryType> {
        let mut spans = self.segments().map(|segment| segment.span);
        spans.find(|it| address.0.wrapping_sub(it.address.0) < it.len).map(|span| span.memory)
    }

    #[inline]
    pub(super) fn segments(&self) -> impl Iterator<Item = &Segment> {
        (0..).map_while(|number| self.shared.segments.get(number)?.get())
    }

    /// The segment that a live handle names.
    #[inline]
    pub(super) fn segment(&self, number: usize) -> &Segment {
        let segment = self.shared.segments.get(number).and_then(OnceLock::get);
        segment.expect("a segment outlasts its allocations")
    }

    /// Gives a segment the next number, and returns its first place.
    pub(super) fn add_segment(&mut self, segment: Segment) -> u64 {
        let number = self.segments().count();
        self.shared.segments.get_or_extend(number).get_or_init(|| segment);
        (number as u64) << OFFSET_BITS
    }

    /// Adds a segment, which is registered once and whose keys are exchanged once. Collective.
    ///
    /// # Errors
    ///
    /// [`Error::Peer`] if ranks give different sizes, or only some fail. If all fail alike, each gets
    /// the cause itself, such as [`Error::Exhausted`] from the driver or [`Error::Refused`] from a
    /// domain. No rank then has the segment.
    pub fn grow(&mut self, size: ByteSize) -> Result<()> {
        let size = match self.complete_transfers().and(self.segment_size(size.0)) {
            Ok(size) => size,
            refused => return self.council.agree(Call::Grow, [0; 2], refused.map(drop)),
        };
        let segment = Segment::create(&mut self.council, &self.fabric, &self.options, size)?;
        let base = self.add_segment(segment);
        let added = self.ranges.add_span(base, size as u64).map(drop);
        added.map_err(|cause| self.council.poisoned_by(Error::invalid("segment", cause)))
    }

    pub(super) fn segment_size(&self, size: usize) -> Result<usize> {
        let size = round_up(size.max(1), self.fabric.granularity())?;
        self.check_room_for_segment(size).map(|()| size)
    }

    pub(super) fn check_room_for_segment(&self, size: usize) -> Result<()> {
        let number = self.segments().count();
        if size >> OFFSET_BITS != 0 || number >= usize::from(u16::MAX) {
            let reason = format!("{size} bytes in segment {number} exceed a heap's limits");
            return Err(Error::invalid("size", reason));
        }
        Ok(())
    }

    /// The largest alignment that an offset gives an address on every rank.
    pub(super) fn largest_alignment(&self) -> usize {
        self.segments().map(|segment| segment.alignment).fold(SEGMENT_ALIGNMENT, usize::min)
    }

    /// Completes this rank's puts, and returns once every rank has. Collective.
    pub fn barrier(&mut self) -> Result<()> {
        let flushed = self.flush();
        self.council.agree(Call::Barrier, [0; 2], flushed)
    }

    /// Waits for this rank's fences and transfers, and frees every segment once all ranks have.
    /// Collective. Afterwards every call is an error.
    ///
    /// # Errors
    ///
    /// While every rank has an [`Accessor`](super::Accessor) it gives [`Error::Busy`], and while only
    /// some do, [`Error::Peer`]. The heap is then as it was. A poisoned heap gives the error that
    /// poisoned it, and its memory is never freed.
    pub fn destroy(&mut self) -> Result<()> {
        let mut wholes = self.allocations.iter().flatten().map(|it| it.whole);
        let idle = match Arc::strong_count(&self.shared) {
            1 => self.flush().and_then(|()| wholes.try_for_each(|it| self.await_work_on(it))),
            _ => self.council.check().and(Err(Error::Busy("an accessor of the heap"))),
        };
        self.council.agree(Call::Destroy, [0; 2], idle)?;
        // First, so that no handle outlives its segment even if a driver panics.
        let shared = Arc::into_inner(std::mem::take(&mut self.shared));
        (self.allocations, self.vacant_slots) = Default::default();
        self.ranges = RangeAllocator::new(0);
        let Shared { segments, in_flight, .. } =
            shared.expect("only `self` can make an accessor now");
        drop(in_flight);
        let segments = segments.into_entries().filter_map(OnceLock::into_inner).collect();
        let outcome = Segment::destroy(&mut self.council, segments);
        self.council.ended_by(Error::invalid("heap", "it was destroyed"));
        outcome
    }
}

impl fmt::Debug for SymmetricHeap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SymmetricHeap")
            .field("rank", &self.rank())
            .field("memory", &self.memory)
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}
