//! A failure at every driver call.

use moorage::Result;
use moorage::backend::sim::Call;
use moorage::typed::Array;

use crate::support::*;

#[test]
fn a_failed_allocation_leaves_no_object_and_the_next_one_is_whole() -> Result<()> {
    for len in [24, 100_000] {
        let mut struck = Vec::new();
        for n in 0.. {
            let rig = Rig::new()?;
            let (mut pool, stream) = (rig.shadows()?, &rig.stream);
            let failure = rig.sim.fail_nth(n);
            let outcome = pool.alloc_bytes(len, 8, stream);
            failure.disarm();
            let Some(call) = failure.struck() else { break };
            struck.push(call);
            assert_fails(outcome, "an injected failure");
            assert_eq!((pool.len(), rig.device.stats().live, rig.pinned.stats().live), (0, 0, 0));
            // Work that got no event fails its stream for good.
            let is_lost = matches!(call, Call::Capture | Call::Record);
            assert_eq!(stream.fence().is_err(), is_lost);
            let stream = &if is_lost { rig.sim.stream()? } else { stream.clone() };
            let address = pool.alloc_bytes(len, 8, stream)?.address();
            assert!(
                pool.twin(address)? == vec![0; len] && rig.settled(address, len) == vec![0; len]
            );
        }
        assert_eq!(struck, [Call::Commit, Call::Allocate, Call::Fill, Call::Capture, Call::Record]);
    }
    Ok(())
}

#[test]
fn a_failed_stream_does_not_spoil_later_objects_of_the_same_size() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, failing) = (rig.shadows()?, rig.sim.stream()?);
    pool.alloc::<u64>(&failing)?;
    rig.sim.fail_nth_of(Call::Wait, 0);
    assert_fails(failing.synchronize(), "an injected failure");
    assert_fails(pool.alloc::<u64>(&failing), "an injected failure");
    let later = pool.alloc::<u64>(&rig.stream)?;
    assert_eq!((pool.len(), rig.settled(later.address(), 8)), (2, vec![0; 8]));
    Ok(())
}

#[test]
fn a_failed_upload_leaves_the_objects_marked_as_changed() -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, stream) = (rig.shadows()?, &rig.stream);
    let addresses = [8, 800].map(|len| pool.alloc_bytes(len, 8, stream).unwrap().address());
    addresses.iter().try_for_each(|&address| pool.twin_mut(address).map(|twin| twin.fill(3)))?;
    rig.sim.fail_nth_of(Call::Copy, 1);
    assert_fails(pool.upload_changed(stream), "an injected failure");
    assert_eq!(pool.upload_changed(stream)?, 2);
    assert_eq!(addresses.map(|address| rig.settled(address, 8)), [[3; 8]; 2]);
    Ok(())
}

#[test]
fn a_failed_resize_leaves_the_array_as_it_was() -> Result<()> {
    for call in [Call::Commit, Call::Copy, Call::Fill] {
        let Rig { sim, device, stream, .. } = &Rig::new()?;
        let mut array = Array::from_slice(device, &[1u32, 2], stream)?;
        let address = array.as_ptr();
        sim.fail_nth_of(call, 0);
        assert_fails(array.resize(1 << 20, stream), "an injected failure");
        assert_eq!((array.as_ptr(), array.to_vec(stream)?), (address, vec![1, 2]));
        assert_eq!(device.stats().live, 8);
    }
    Ok(())
}

#[test]
fn a_download_that_fails_never_writes_the_callers_slice() -> Result<()> {
    for call in [Call::Copy, Call::Record, Call::Wait] {
        let Rig { sim, device, stream, .. } = &Rig::new()?;
        let (array, mut seen) = (Array::from_slice(device, &[1u8; 4], stream)?, [9; 4]);
        sim.fail_nth_of(call, 0);
        assert_fails(array.download(&mut seen, stream), "an injected failure");
        assert!(sim.finish_all() && seen == [9; 4]);
    }
    Ok(())
}
