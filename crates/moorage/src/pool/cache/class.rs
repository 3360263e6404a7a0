//! The size classes of the thread caches: 32 per octave, so rounding wastes at most 3%.

/// Larger buffers would cost more footprint in a cache than they save time.
pub(in crate::pool) const LARGEST_CACHED: usize = 1 << 20;
/// Enough for [`LARGEST_CACHED`] at an alignment of 1.
pub(in crate::pool) const CLASSES: usize = 512;
/// The class of a buffer that no cache takes.
pub(in crate::pool) const UNCACHED: usize = usize::MAX;

/// The class of `size`, which is from 1 to [`LARGEST_CACHED`], and the size of its blocks.
/// Blocks are multiples of `1 << unit_shift`.
#[inline(always)]
pub(in crate::pool) fn class_of(size: usize, unit_shift: u32) -> (usize, usize) {
    let last_unit = (size - 1) >> unit_shift;
    let step_shift = (last_unit | 32).ilog2() - 5;
    let step = last_unit >> step_shift;
    (step_shift as usize * 32 + step, (step + 1) << step_shift << unit_shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_size_that_holds_its_requests() {
        for unit_shift in [0, 8, 21] {
            let mut sizes = [0; CLASSES];
            for size in 1..=LARGEST_CACHED {
                let (class, block) = class_of(size, unit_shift);
                assert!(block >= size && block % (1 << unit_shift) == 0);
                assert!(block < size + (size / 32).max(1 << unit_shift) + 1);
                assert!(sizes[class] == 0 || sizes[class] == block);
                sizes[class] = block;
            }
        }
    }
}
