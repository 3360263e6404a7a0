//! Tables of steps, from which a program draws at random.

/// Its name, its weight, and what it does. That gives `Some` only if it did what its name says.
pub(crate) type Step<F> = (&'static str, u32, F);

pub(crate) fn draw<F: Copy>(steps: &[Step<F>], random: &mut fastrand::Rng) -> (&'static str, F) {
    let mut lot = random.u32(..steps.iter().map(|&(_, weight, _)| weight).sum::<u32>());
    for &(name, weight, step) in steps {
        let Some(rest) = lot.checked_sub(weight) else { return (name, step) };
        lot = rest;
    }
    unreachable!("the lot is below the sum of the weights")
}

pub(crate) fn names<F>(steps: &[Step<F>]) -> impl Iterator<Item = &'static str> {
    steps.iter().map(|&(name, ..)| name)
}
