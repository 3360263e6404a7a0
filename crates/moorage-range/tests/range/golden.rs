//! Pins placement. The ranks of a symmetric heap never exchange offsets, so a change here needs
//! a new `RangeAllocator::PLACEMENT_VERSION`.

use moorage_range::{RangeAllocator, Realloc};

#[test]
fn the_same_calls_give_the_same_offsets() {
    let mut state = 1_u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state >> 33
    };
    let mut space = RangeAllocator::new(1 << 28);
    let (mut live, mut offsets) = (Vec::new(), Vec::new());
    for step in 0..50_000 {
        let size = 1 + random() % (1 << (random() % 22));
        let alignment = if step < 10_000 { 1 } else { 1 << (random() % 3 * 6) };
        let picked = random() as usize % live.len().max(1);
        match random() % 8 {
            0 if !live.is_empty() => {
                if let Ok(Realloc::Moved(new)) = space.realloc(live[picked], size, alignment) {
                    space.free(std::mem::replace(&mut live[picked], new)).unwrap();
                }
            }
            1..4 if !live.is_empty() => space.free(live.swap_remove(picked)).unwrap(),
            _ => live.extend(space.alloc_aligned(size, alignment)),
        }
        offsets.push(live.last().map_or(0, |block| block.offset()));
    }
    let digest = offsets.iter().fold(0_u64, |sum, at| (sum ^ at).wrapping_mul(0x100_0000_01b3));
    assert_eq!(
        (RangeAllocator::PLACEMENT_VERSION, live.len(), digest),
        (1, 5535, 2958192674514766392)
    );
}
