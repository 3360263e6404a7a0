//! Where a heap is mapped, as plain data for a kernel.

use super::heap::SymmetricHeap;
use super::segment::Segment;
use crate::error::{Error, Result};
use crate::memory::Address;

const MOST_SEGMENTS: usize = 16;
const MOST_PARTS: usize = 128;

/// Finds a peer's copy of an address with no call into Moorage. Pass it to a kernel by value.
///
/// It is `moorage_kernel_view` of the header `moorage/kernel_view.h`, which has the same lookup for CUDA
/// and HIP. It knows the segments that the heap had when it was made, and is good until `destroy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct KernelView {
    rank: u32,
    ranks: u32,
    segment_count: u64,
    segments: [SegmentView; MOST_SEGMENTS],
    /// The addresses of parts that lie at no fixed stride, with 0 for one that is not mapped.
    parts: [usize; MOST_PARTS],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
struct SegmentView {
    /// This rank's part.
    start: usize,
    size: usize,
    /// No rank outside `first_rank..first_rank + rank_count` is mapped.
    first_rank: u32,
    rank_count: u32,
    /// 1 if those ranks' parts lie side by side, and else 0.
    is_strided: u32,
    /// Otherwise, where among the view's `parts` theirs begin.
    first_part: u32,
}

// SAFETY: it has only integers, and no padding.
unsafe impl bytemuck::Zeroable for KernelView {}
// SAFETY: as above. A lookup checks every index.
unsafe impl bytemuck::Pod for KernelView {}

impl KernelView {
    /// Where loads and stores reach `rank`'s copy of this rank's `address`, if they do. It does not
    /// know which bytes are allocated.
    pub fn ptr<T>(&self, address: *const T, rank: usize) -> Option<*mut T> {
        let mut segments = self.segments.iter().take(self.segment_count as usize);
        let segment = segments.find(|it| address.addr().wrapping_sub(it.start) < it.size)?;
        let index = rank.checked_sub(segment.first_rank as usize)?;
        let part = match segment.is_strided {
            _ if index >= segment.rank_count as usize => return None,
            0 => *self.parts.get(segment.first_part as usize + index).filter(|&&it| it != 0)?,
            _ => strided(segment.start, segment.size, self.rank as usize, rank),
        };
        Some(Address(part).offset(address.addr().wrapping_sub(segment.start)).as_ptr())
    }
}

impl SymmetricHeap {
    /// Describes where the ranks' segments are mapped. Local. Take a new one after the heap has grown.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] beyond 16 segments, or 128 mapped parts that lie at no fixed stride.
    pub fn kernel_view(&self) -> Result<KernelView> {
        self.council.check()?;
        let too_many = |most, what| {
            Error::Unsupported(format!(
                "a kernel's view has room for {most} {what}; give the heap a larger first segment, \
                 or pass the results of `ptr`"
            ))
        };
        let (mut view, mut parts) = (<KernelView as bytemuck::Zeroable>::zeroed(), Vec::new());
        (view.rank, view.ranks) = (self.rank() as u32, self.ranks() as u32);
        for (number, segment) in self.segments().enumerate() {
            let entry = view.segments.get_mut(number);
            *entry.ok_or_else(|| too_many(MOST_SEGMENTS, "segments"))? =
                describe(segment, self.rank(), &mut parts);
            view.segment_count += 1;
        }
        let room = view.parts.get_mut(..parts.len());
        room.ok_or_else(|| too_many(MOST_PARTS, "scattered parts"))?.copy_from_slice(&parts);
        Ok(view)
    }
}

/// Adds to `parts` if the segment's lie at no fixed stride.
fn describe(segment: &Segment, own_rank: usize, parts: &mut Vec<usize>) -> SegmentView {
    let (start, size, reach) = (segment.span.address.0, segment.span.len, &segment.reach);
    let first = reach.iter().position(|it| it.mapped.is_some()).unwrap_or(own_rank);
    let last = reach.iter().rposition(|it| it.mapped.is_some()).unwrap_or(own_rank);
    let address_of = |rank: usize| reach[rank].mapped.map_or(0, |address| address.0);
    let is_strided = (first..=last).all(|it| address_of(it) == strided(start, size, own_rank, it));
    let first_part = parts.len() as u32;
    if !is_strided {
        parts.extend((first..=last).map(address_of));
    }
    let (first_rank, rank_count) = (first as u32, (last - first + 1) as u32);
    SegmentView { start, size, first_rank, rank_count, is_strided: is_strided.into(), first_part }
}

fn strided(own_start: usize, size: usize, own_rank: usize, rank: usize) -> usize {
    own_start.wrapping_add(rank.wrapping_sub(own_rank).wrapping_mul(size))
}
