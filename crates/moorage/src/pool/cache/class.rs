//! The size classes of the thread caches: 32 per octave, so rounding wastes at most 3%.

/// Larger buffers would cost more footprint in a cache than they save time.
pub(in crate::pool) const LARGEST_CACHED: usize = 1 << 20;
/// Enough for [`LARGEST_CACHED`] at an alignment of 1.
pub(super) const CLASSES: usize = 512;
/// The class of a buffer that no cache takes.
pub(in crate::pool) const UNCACHED: usize = u32::MAX as usize;

/// The classes of all sizes at the default alignment, by their last unit. A load is quicker than the
/// logarithm.
static CLASS_BY_UNIT: [u8; 4096] = {
    let (mut classes, mut unit) = ([0; 4096], 0);
    while unit < classes.len() {
        classes[unit] = class_of_unit(unit) as u8;
        unit += 1;
    }
    classes
};

const fn class_of_unit(last_unit: usize) -> usize {
    let step_shift = (last_unit | 32).ilog2() - 5;
    step_shift as usize * 32 + (last_unit >> step_shift)
}

/// The class of `len` bytes, in a pool whose blocks are multiples of `1 << unit_shift`.
#[inline(always)]
pub(in crate::pool) fn class_of(len: usize, unit_shift: u32) -> Option<usize> {
    let last_byte = Some(len.wrapping_sub(1)).filter(|&last| last < LARGEST_CACHED)?;
    let unit = last_byte >> unit_shift;
    Some(CLASS_BY_UNIT.get(unit).map_or_else(|| class_of_unit(unit), |&class| class.into()))
}

/// The size of a class's blocks.
#[inline]
pub(in crate::pool) fn size_of_class(class: usize, unit_shift: u32) -> usize {
    let step_shift = (class / 32).saturating_sub(1);
    (class - step_shift * 32 + 1) << step_shift << unit_shift
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_size_that_holds_its_requests() {
        for unit_shift in [0, 8, 21] {
            let mut sizes = [0; CLASSES];
            for size in 1..=LARGEST_CACHED {
                let class = class_of(size, unit_shift).unwrap();
                let block = size_of_class(class, unit_shift);
                assert!(block >= size && block.is_multiple_of(1 << unit_shift));
                assert!(block < size + (size / 32).max(1 << unit_shift) + 1);
                assert!(sizes[class] == 0 || sizes[class] == block);
                sizes[class] = block;
            }
        }
    }
}
