//! Which work each guard fences.

use moorage::Result;
use moorage::backend::sim::Sim;

use crate::support::*;

#[test]
fn a_guard_that_ends_in_a_capture_fences_the_kernel_from_before_it() -> Result<()> {
    let sim = Sim::new();
    let (mut buffer, stream) = (on_pinned(&sim).build()?.alloc(64)?, sim.foreign_stream()?);
    let guard = buffer.use_on(&stream)?;
    sim.enqueue(&stream, || ())?;
    sim.begin_capture(&stream)?;
    drop(guard);
    drop(sim.end_capture(&stream)?);
    assert_fails(buffer.try_as_slice(), "still in use");
    stream.synchronize()?;
    assert_eq!(buffer.try_as_slice()?.len(), 64);
    Ok(())
}

#[test]
fn of_two_fences_on_a_second_stream_the_later_one_counts() -> Result<()> {
    for order in [[0, 1], [1, 0]] {
        let sim = Sim::new();
        let (pool, writer, other) = (on_pinned(&sim).build()?, sim.stream()?, sim.stream()?);
        let mut buffer = filled(&pool, 64, 1, &writer);
        let after_a_kernel = || sim.enqueue(&other, || ()).and_then(|()| other.fence());
        let early = after_a_kernel()?;
        assert!(!early.poll()?);
        let fences = [early, after_a_kernel()?];
        order.into_iter().for_each(|which| buffer.hold_until(fences[which].clone()));
        assert!(sim.finish(&writer) && sim.advance(&other, 1) == 1);
        assert_fails(buffer.try_as_slice(), "still in use");
        assert!(sim.finish(&other));
        assert_eq!(buffer.try_as_slice()?, [1; 64]);
    }
    Ok(())
}

#[test]
fn overlapping_readers_on_one_stream_each_fence_their_own_kernel() -> Result<()> {
    let sim = Sim::new();
    let (mut buffer, stream) = (on_pinned(&sim).build()?.alloc(64)?, sim.stream()?);
    let [first, second] = [buffer.read_on(&stream)?, buffer.read_on(&stream)?];
    drop(first);
    stream.synchronize()?;
    sim.enqueue(&stream, || ())?;
    drop(second);
    assert_fails(buffer.try_as_mut_slice(), "still in use");
    assert!(sim.finish(&stream) && buffer.try_as_mut_slice().is_ok());
    Ok(())
}
