//! Checks of sizes, ranges and alignments, which fail with the numbers.

use std::ops::{Bound, Range, RangeBounds};

use super::{Error, Result};

/// Checks that `len` units at `offset` lie within `bound`.
pub(crate) fn check_bounds(offset: usize, len: usize, bound: usize) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= bound => Ok(()),
        _ => Err(Error::OutOfBounds { offset, len, bound }),
    }
}

/// The indices of `range`, if they lie within `len`.
#[inline]
pub(crate) fn resolve_range(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len.max(start),
    };
    let reversed = || Error::invalid("range", format!("{start}..{end} ends before it starts"));
    check_bounds(start, end.checked_sub(start).ok_or_else(reversed)?, len)?;
    Ok(start..end)
}

#[inline]
pub(crate) fn check_alignment(alignment: usize) -> Result<()> {
    if alignment.is_power_of_two() { Ok(()) } else { Err(Error::Alignment(alignment)) }
}

/// The bytes in `count` items, which like any Rust object may not pass `isize::MAX`.
pub(crate) fn byte_count(count: usize, item_size: usize) -> Result<usize> {
    count
        .checked_mul(item_size)
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or(Error::Overflow { count, item_size })
}

/// Rounds `size` up to a multiple of `step`.
#[inline(always)]
pub(crate) fn round_up(size: usize, step: usize) -> Result<usize> {
    match size.checked_next_multiple_of(step) {
        Some(rounded) if isize::try_from(rounded).is_ok() => Ok(rounded),
        _ => Err(Error::Overflow { count: size, item_size: 1 }),
    }
}
