//! What every `Group` does.

use moorage::symmetric::Group;

use crate::ranks::LONG;

/// Around each size at which a group changes its method.
const LENGTHS: [usize; 14] = [0, 1, 7, 8, 9, 47, 48, 49, 56, 57, 16383, 16384, 16385, 100_003];

fn bytes_of(rank: usize, len: usize, round: usize) -> impl Iterator<Item = u8> {
    (0..len).map(move |place| ((place + rank * 31 + round * 7) % 251) as u8)
}

pub(crate) fn gather_and_compare(group: &dyn Group, len: usize, round: usize) {
    let mine: Vec<_> = bytes_of(group.rank(), len, round).collect();
    let mut all = vec![255; len * group.size()];
    group.all_gather(&mine, &mut all, LONG.into()).unwrap();
    let expected = (0..group.size()).flat_map(|rank| bytes_of(rank, len, round));
    assert!(all.into_iter().eq(expected), "{len} bytes in round {round}");
}

pub(crate) fn check(group: &dyn Group) {
    for (round, len) in LENGTHS.into_iter().enumerate() {
        gather_and_compare(group, len, round);
        group.barrier(LONG.into()).unwrap();
    }
    // Back to back, so that a fast rank would overwrite what a slow one has yet to read.
    (0..300).for_each(|round| gather_and_compare(group, round % 70, round));
}
