//! The collectives that allocate and free.
//!
//! Ranks agree first and place afterwards. Undoing a placement on some ranks would leave their
//! allocators in another state than the rest.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytemuck::Pod;
use moorage_range::Block;

use super::agreement::{Call, mix};
use super::handle::{Raw, Symmetric};
use super::heap::{Allocation, Slot, SymmetricHeap};
use crate::error::{Error, Result, byte_count, check_alignment, round_up};
use crate::memory::Span;
use crate::size::ByteSize;
use crate::stream::{Fence, FenceSet};
use crate::sync::{Deadline, lock, racy_copy};

/// Enough for any of C's types.
pub(super) const LEAST_ALIGNMENT: usize = 16;

#[derive(Clone, Copy)]
struct Shape {
    bytes: usize,
    alignment: usize,
}

impl Shape {
    fn words(shape: &Result<Self>) -> [u64; 2] {
        shape.as_ref().map_or([0; 2], |shape| [shape.bytes as u64, shape.alignment as u64])
    }

    fn block_size(self) -> u64 {
        self.bytes.next_multiple_of(LEAST_ALIGNMENT) as u64
    }
}

impl SymmetricHeap {
    /// `count` elements with unspecified contents, aligned for any type. Collective, except that no
    /// elements give [`Symmetric::empty`] at once.
    ///
    /// # Errors
    ///
    /// [`Error::Exhausted`] if the heap is full and may not grow by enough: free something, or
    /// [`grow`](Self::grow) it. [`Error::Peer`] if ranks make different calls, or only some fail. The
    /// heap is still usable, unless a rank has died or timed out.
    pub fn malloc<T: Pod>(&mut self, count: usize) -> Result<Symmetric<T>> {
        self.malloc_aligned(count, 1)
    }

    /// As [`malloc`](Self::malloc), at a multiple of a power of two up to 2 MiB on every rank.
    ///
    /// # Errors
    ///
    /// Those of `malloc`. [`Error::Alignment`] if `alignment` is no power of two, and
    /// [`Error::Invalid`] if it is above what the heap's segments are aligned to.
    pub fn malloc_aligned<T: Pod>(
        &mut self,
        count: usize,
        alignment: usize,
    ) -> Result<Symmetric<T>> {
        self.allocate(Call::Malloc, self.shape::<T>(count, alignment)).map(Symmetric::new)
    }

    /// [`malloc_aligned`](Self::malloc_aligned), with the name and the order of `shmem_align`.
    pub fn align<T: Pod>(&mut self, alignment: usize, count: usize) -> Result<Symmetric<T>> {
        self.malloc_aligned(count, alignment)
    }

    /// As [`malloc`](Self::malloc), and zeroed on every rank before it returns on any.
    pub fn calloc<T: Pod>(&mut self, count: usize) -> Result<Symmetric<T>> {
        let raw = self.allocate(Call::Calloc, self.shape::<T>(count, 1))?;
        if raw.bytes > 0 {
            let zeroed = self.zero(self.own_span(raw));
            self.council.agree(Call::Calloc, [0; 2], zeroed).inspect_err(|_| self.release(raw))?;
        }
        Ok(Symmetric::new(raw))
    }

    /// One allocation for each size and alignment, or none at all, in a single collective.
    pub fn alloc_many(&mut self, requests: &[(usize, usize)]) -> Result<Vec<Symmetric>> {
        let shapes = requests.iter().map(|&(bytes, alignment)| self.shape::<u8>(bytes, alignment));
        let checksum = requests.iter().flat_map(|&(a, b)| [a as u64, b as u64]).fold(0, mix);
        let shapes = shapes.collect::<Result<Vec<_>>>();
        let mut placed = Vec::new();
        for shape in self.enter(Call::AllocMany, [requests.len() as u64, checksum], shapes)? {
            match self.place(shape) {
                Ok(raw) => placed.push(raw),
                Err(cause) => {
                    placed.into_iter().rev().for_each(|raw| self.release(raw));
                    return Err(cause);
                }
            }
        }
        Ok(placed.into_iter().map(Symmetric::new).collect())
    }

    /// Resizes in place if it can, and otherwise moves, keeping the alignment and the elements that
    /// fit. The old handle and its views are then refused.
    ///
    /// Collective. An empty `old` allocates, and a `count` of 0 frees.
    ///
    /// # Errors
    ///
    /// Those of [`malloc`](Self::malloc) and [`free`](Self::free). The allocation is then as it was,
    /// and `old` is still its handle.
    pub fn realloc<T: Pod>(&mut self, old: Symmetric<T>, count: usize) -> Result<Symmetric<T>> {
        if old.raw.serial == 0 {
            return self.malloc(count);
        }
        if count == 0 {
            return self.free(old).map(|()| Symmetric::empty());
        }
        let old = old.raw;
        let found = self
            .quiesce(old)
            .and_then(|(block, alignment)| Ok((block, self.shape::<T>(count, alignment)?)));
        let bytes = found.as_ref().map_or(0, |(_, shape)| shape.bytes as u64);
        let (block, shape) = self.enter(Call::Realloc, [old.place, bytes], found)?;
        if self.ranges.resize(block, shape.block_size()).is_ok() {
            self.unlist(old);
            return Ok(Symmetric::new(self.list_block(block, shape)));
        }
        let new = self.place(shape)?;
        let kept = |raw| self.own_span(Raw { bytes: old.bytes.min(new.bytes), ..raw });
        let copied = self.copy_within(kept(new), kept(old));
        let agreed = self.council.agree(Call::Realloc, [old.place, bytes], copied);
        self.release(if agreed.is_ok() { old } else { new });
        agreed.map(|()| Symmetric::new(new))
    }

    /// Waits for this rank's transfers and its fences on the allocation, and frees it once all
    /// ranks have. Collective, except that an empty one needs nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a handle that was freed or resized, is another heap's, is only a view, or
    /// is of a range that was [made symmetric](Self::make_symmetric). [`Error::Peer`] if ranks differ,
    /// or only some fail. Nothing is freed then. A fence that outlasts the heap's timeout poisons the
    /// heap.
    pub fn free<T>(&mut self, allocation: Symmetric<T>) -> Result<()> {
        let raw = allocation.raw;
        if raw.serial != 0 {
            let idle = self.quiesce(raw);
            self.enter(Call::Free, [raw.place, 0], idle)?;
            self.release(raw);
        }
        Ok(())
    }

    /// The bytes of the whole allocation that `part` belongs to.
    pub fn size_of<T>(&self, part: Symmetric<T>) -> Result<usize> {
        if part.raw.serial == 0 {
            return Ok(0);
        }
        let bytes = self.slot(part.raw)?.bytes.load(Ordering::Acquire);
        // Another thread may have given the slot to a new allocation meanwhile.
        self.slot(part.raw).map(|_| bytes)
    }

    /// Notes this rank's own work on an allocation, such as a kernel or a transfer by descriptor.
    /// Freeing, resizing and destroying wait for it.
    pub fn hold_until<T>(&self, part: Symmetric<T>, fence: Fence) -> Result<()> {
        lock(&self.slot(part.raw)?.fences).insert(fence);
        Ok(())
    }

    fn shape<T>(&self, count: usize, alignment: usize) -> Result<Shape> {
        check_alignment(alignment)?;
        let bytes = byte_count(count, size_of::<T>())?;
        round_up(bytes, LEAST_ALIGNMENT)?;
        let (alignment, largest) =
            (alignment.max(align_of::<T>()).max(LEAST_ALIGNMENT), self.largest_alignment());
        if alignment > largest {
            return Err(Error::invalid(
                "alignment",
                format!("{alignment} is above the heap's {largest}"),
            ));
        }
        Ok(Shape { bytes, alignment })
    }

    fn allocate(&mut self, call: Call, shape: Result<Shape>) -> Result<Raw> {
        if shape.as_ref().is_ok_and(|shape| shape.bytes == 0) {
            return Ok(Raw::default());
        }
        let shape = self.enter(call, Shape::words(&shape), shape)?;
        self.place(shape)
    }

    /// The barrier that starts each of these collectives.
    fn enter<T>(&mut self, call: Call, arguments: [u64; 2], local: Result<T>) -> Result<T> {
        // A failure poisons the heap, which `agree` tells every rank.
        let _ = self.complete_transfers();
        self.council.agree(call, if self.options.checked { arguments } else { [0; 2] }, local)
    }

    /// Has the same outcome on every rank.
    fn place(&mut self, shape: Shape) -> Result<Raw> {
        if shape.bytes == 0 {
            return Ok(Raw::default());
        }
        let (size, alignment) = (shape.block_size(), shape.alignment as u64);
        let mut placed = self.ranges.alloc_aligned(size, alignment);
        if placed.is_err() {
            self.grow_for(shape)?;
            self.shape::<u8>(shape.bytes, shape.alignment)?;
            placed = self.ranges.alloc_aligned(size, alignment);
        }
        let block =
            placed.map_err(|cause| self.council.poisoned_by(Error::invalid("heap", cause)))?;
        Ok(self.list_block(block, shape))
    }

    /// Doubles the heap where the limit and the memory allow, and else adds just enough.
    #[cold]
    fn grow_for(&mut self, shape: Shape) -> Result<()> {
        let (capacity, step) = (self.capacity(), self.segment_size(1)?);
        let room = self.options.grow_to.saturating_sub(capacity) / step * step;
        if shape.bytes <= room {
            let (ample, least) = (capacity.min(room), shape.bytes.next_multiple_of(step));
            return match self.grow(ByteSize(ample.max(least))) {
                // Unchecked, the failure may be that other ranks are not growing at all.
                Err(_) if ample > least && self.options.checked => self.grow(ByteSize(least)),
                outcome => outcome,
            };
        }
        let largest_gap = self.ranges.holes().map(|hole| hole.size).max().unwrap_or(0);
        let allocated = self.allocated();
        let setting = match self.options.grow_to {
            0 => self.options.size_setting,
            _ => "the heap's `grow_to`",
        };
        Err(Error::Exhausted {
            call: "a symmetric allocation",
            requested: shape.bytes,
            detail: format!(
                "every rank has {allocated} of {capacity} bytes in use, and a largest gap of \
                 {largest_gap}; raise {setting}"
            ),
        })
    }

    fn list_block(&mut self, block: Block, shape: Shape) -> Raw {
        let whole = self.list(block.offset(), shape.bytes, Some(block), shape.alignment);
        self.council.history = mix(mix(self.council.history, whole.place), shape.bytes as u64);
        self.publish_allocated();
        whole
    }

    /// Gives an allocation a slot, and so makes its handle good.
    pub(super) fn list(
        &mut self,
        place: u64,
        bytes: usize,
        block: Option<Block>,
        alignment: usize,
    ) -> Raw {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let slot = self.vacant_slots.pop().unwrap_or_else(|| {
            self.allocations.push(None);
            self.allocations.len() - 1
        });
        let whole = Raw { serial: SERIALS.fetch_add(1, Ordering::Relaxed), slot, place, bytes };
        self.allocations[slot] = Some(Allocation { whole, block, alignment });
        let slot = self.shared.slots.get_or_extend(slot);
        slot.bytes.store(bytes, Ordering::Release);
        slot.serial.store(whole.serial, Ordering::Release);
        whole
    }

    fn unlist(&mut self, raw: Raw) -> Option<Block> {
        let allocation = self.allocations.get_mut(raw.slot)?.take_if(|it| it.whole == raw)?;
        let slot = self.shared.slots.get(raw.slot)?;
        slot.serial.store(Slot::VACANT, Ordering::Release);
        *lock(&slot.fences) = FenceSet::default();
        self.vacant_slots.push(raw.slot);
        self.council.history = mix(self.council.history, raw.place);
        allocation.block
    }

    fn release(&mut self, raw: Raw) {
        let freed = self.unlist(raw).map_or(Ok(()), |block| self.ranges.free(block));
        debug_assert!(freed.is_ok(), "a listed block is allocated");
        self.publish_allocated();
    }

    fn publish_allocated(&self) {
        self.shared.allocated.store(self.ranges.allocated() as usize, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn slot(&self, part: Raw) -> Result<&Slot> {
        match self.shared.slots.get(part.slot) {
            Some(slot) if slot.serial.load(Ordering::Acquire) == part.serial => Ok(slot),
            _ => Err(stale()),
        }
    }

    /// The block and alignment of a whole allocation, once this rank has finished with it.
    fn quiesce(&self, raw: Raw) -> Result<(Block, usize)> {
        self.council.check()?;
        self.slot(raw)?;
        let Allocation { whole, block, alignment } =
            self.allocations[raw.slot].ok_or_else(stale)?;
        let refusal = |reason| Error::invalid("allocation", reason);
        let block =
            block.ok_or_else(|| refusal("it was made symmetric, and stays so until `destroy`"))?;
        if whole != raw {
            return Err(refusal("it is only a view of one"));
        }
        self.await_work_on(raw).map(|()| (block, alignment))
    }

    /// Waits for the fences that were given to [`hold_until`](Self::hold_until).
    pub(super) fn await_work_on(&self, allocation: Raw) -> Result<()> {
        let fences = lock(&self.slot(allocation)?.fences).clone();
        self.await_fences(&fences)
    }

    pub(super) fn await_fences(&self, fences: &FenceSet) -> Result<()> {
        let after = self.council.timeout;
        for fence in fences.unfinished() {
            if !self.serve_until(&fence, Deadline::after(after))? {
                return Err(self
                    .council
                    .poisoned_by(Error::Timeout { what: "a fence on the heap", after }));
            }
        }
        Ok(())
    }

    /// Serves peers until `fence` has passed, and says whether that was in time.
    pub(super) fn serve_until(&self, fence: &Fence, deadline: Deadline) -> Result<bool> {
        const TURN: Duration = Duration::from_micros(100);
        deadline.poll(|| self.progress().and_then(|()| fence.wait_timeout(TURN)))
    }

    /// This rank's copy of a live handle.
    pub(super) fn own_span(&self, raw: Raw) -> Span {
        let segment = self.segment(raw.segment());
        let address = segment.span.address.offset(segment.offset_of(raw));
        Span { address, len: raw.bytes, ..segment.span }
    }

    fn zero(&self, span: Span) -> Result<()> {
        if span.memory.is_cpu_accessible() {
            // Another thread's put may still be writing an allocation that lay here.
            static ZEROS: [u8; 8192] = [0; 8192];
            for offset in (0..span.len).step_by(ZEROS.len()) {
                let len = ZEROS.len().min(span.len - offset);
                // SAFETY: the span lies in a segment, into which no reference exists.
                unsafe { racy_copy(span.address.offset(offset).as_ptr(), ZEROS.as_ptr(), len) };
            }
            return Ok(());
        }
        // SAFETY: as above, and the segment stays until the stream is known to have finished.
        self.on_stream(|stream| unsafe { stream.live_queue()?.fill(span, 0) })
    }

    fn copy_within(&self, target: Span, source: Span) -> Result<()> {
        if target.memory.is_cpu_accessible() {
            // SAFETY: the spans are of one length and lie in segments, into which no reference exists.
            unsafe { racy_copy(target.address.as_ptr(), source.address.as_ptr(), source.len) };
            return Ok(());
        }
        // SAFETY: as above, and the segments stay until the stream is known to have finished.
        self.on_stream(|stream| unsafe { stream.live_queue()?.copy(target, source) })
    }
}

#[cold]
fn stale() -> Error {
    Error::invalid("allocation", "it is empty, was freed or resized, or is another heap's")
}
