//! One call that copies many pairs.

use std::sync::{Arc, Mutex};

use moorage::backend::host::Host;
use moorage::backend::sim::Call;
use moorage::memory::Span;
use moorage::pool::{BlockPool, Growth};
use moorage::stream::{Event, Ownership, Queue};
use moorage::{Buffer, Error, Kind, MemoryType, Result, Stream};

use crate::rig::*;
use crate::support::*;

/// Copies at once, and notes the length of each copy.
#[derive(Debug)]
struct Noting(Arc<Mutex<Vec<usize>>>);

// SAFETY: its work is over when each call returns.
unsafe impl Queue for Noting {
    fn device_name(&self) -> String {
        "noting".into()
    }

    fn ownership(&self) -> Ownership {
        Ownership::Synchronous
    }

    fn raw(&self) -> usize {
        0
    }

    fn reaches(&self, memory: MemoryType) -> bool {
        memory.is_cpu_accessible()
    }

    unsafe fn fill(&self, _: Span, _: u8) -> Result<()> {
        Err(Error::Unsupported("fills".into()))
    }

    unsafe fn copy(&self, target: Span, source: Span) -> Result<()> {
        self.0.lock().unwrap().push(target.len);
        // SAFETY: the caller's promise.
        unsafe { target.address.as_ptr::<u8>().copy_from(source.address.as_ptr(), source.len) };
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Err(Error::Unsupported("events".into()))
    }

    fn wait_event(&self, _: &dyn Event) -> Result<bool> {
        Ok(false)
    }
}

/// The lengths of the copies that the pairs become, in blocks. Each target must get its source's bytes.
fn copies_of(mut targets: Vec<Buffer>, mut sources: Vec<Buffer>) -> Result<Vec<usize>> {
    for (byte, source) in (1..).zip(&mut sources) {
        source.as_mut_slice()?.fill(byte);
    }
    let lens = Arc::default();
    Buffer::copy_batch(&mut targets, &sources, &Stream::new(Noting(Arc::clone(&lens))))?;
    for (target, source) in targets.iter().zip(&sources) {
        assert_eq!(target.as_slice()?, source.as_slice()?);
    }
    let mut lens: Vec<_> = lens.lock().unwrap().iter().map(|len| len / BLOCK).collect();
    lens.sort_unstable();
    Ok(lens)
}

fn host_blocks(per_segment: usize, count: usize) -> Vec<Buffer> {
    let builder = BlockPool::builder(Host::source(Kind::Host).unwrap(), BLOCK);
    take(&builder.blocks_per_segment(per_segment).build().unwrap(), count)
}

#[test]
fn pairs_that_are_neighbours_on_both_sides_become_one_copy_in_any_order() -> Result<()> {
    let [mut targets, mut sources] = [(); 2].map(|()| host_blocks(8, 8));
    for blocks in [&mut targets, &mut sources] {
        blocks.rotate_left(3);
        blocks.swap(0, 6);
    }
    assert_eq!(copies_of(targets, sources)?, [8]);

    let [targets, mut sources] = [(); 2].map(|()| host_blocks(8, 8));
    sources.swap(2, 3);
    assert_eq!(copies_of(targets, sources)?, [1, 1, 2, 4]);

    let pool = on_host(Growth::Pages).build()?;
    let parts = || pool.alloc(6 * BLOCK).unwrap().split(BLOCK).unwrap();
    assert_eq!(copies_of(parts(), parts())?, [6]);
    Ok(())
}

#[test]
fn no_copy_spans_two_allocations_of_the_driver_even_if_they_touch() -> Result<()> {
    // The kernel tends to put one mapping right below the last.
    let touches = |blocks: &[Buffer]| blocks[3].address().offset(BLOCK) == blocks[4].address();
    let tries: Vec<_> = (0..64).map(|_| host_blocks(4, 8)).collect();
    let mut touching = tries.into_iter().filter(|blocks| touches(blocks));
    assert_eq!(copies_of(touching.next().unwrap(), host_blocks(8, 8))?, [4, 4]);
    assert_eq!(copies_of(host_blocks(8, 8), touching.next().unwrap())?, [4, 4]);
    Ok(())
}

#[test]
fn an_offload_waits_once_and_ends_with_one_event() -> Result<()> {
    let rig = Rig::new();
    let [device, pinned] =
        [Kind::Device, Kind::Pinned].map(|it| rig.blocks(it, 8).build().unwrap());
    let (mut blocks, mut host) = (take(&device, 32), take(&pinned, 32));
    (1..).zip(&mut blocks).try_for_each(|(byte, block)| block.fill(byte, &rig.compute))?;
    let blocks: Vec<_> = blocks.into_iter().rev().map(Buffer::freeze).collect();
    let offload = || Buffer::copy_batch(&mut host, &blocks, &rig.other);
    assert_eq!(rig.count([Call::WaitEvent, Call::Record], offload)?, [1, 1]);
    drop(blocks);
    assert_eq!(device.stats().pending, 32 * BLOCK);
    let _later_work = rig.sim.stall(&rig.other);
    for (byte, block) in (1..=32).rev().zip(&host) {
        assert_eq!(block.as_slice()?, [byte; BLOCK]);
    }
    assert_clean(&rig.sim);
    Ok(())
}

#[test]
fn pairs_that_do_not_match_are_named_and_nothing_is_copied() -> Result<()> {
    let rig = Rig::new();
    let pool = on_device(&rig.sim, Growth::Pages).build()?;
    let of = |lens: &[usize]| lens.iter().map(|&len| pool.alloc(len).unwrap()).collect::<Vec<_>>();
    let copy =
        |to: &[usize], from: &[usize]| Buffer::copy_batch(&mut of(to), &of(from), &rig.other);
    assert_fails(copy(&[8, 8], &[8]), "there are 1, and 2 targets");
    assert_fails(copy(&[8, 8], &[8, 9]), "number 1 has 9 bytes and its target 8");
    copy(&[], &[]).and(copy(&[0, 0], &[0, 0]))?;
    assert_eq!(rig.sim.queued(&rig.other), 0);
    Ok(())
}

#[test]
fn whichever_call_fails_no_block_is_reused_under_a_copy() -> Result<()> {
    let mut failures = 0;
    for nth in 0..8 {
        let rig = Rig::new();
        let pool = rig.blocks(Kind::Device, 1).quota(6).build()?;
        let (mut targets, mut sources) = (take(&pool, 3), take(&pool, 3));
        sources.iter_mut().try_for_each(|source| source.fill(1, &rig.compute))?;
        let injection = rig.sim.fail_nth(nth);
        failures += usize::from(Buffer::copy_batch(&mut targets, &sources, &rig.other).is_err());
        drop((injection, targets));
        rig.sim.finish(&rig.compute);
        assert!(rig.sim.queued(&rig.other) == 0 || !matches!(pool.try_acquire(), Ok(Some(_))));
    }
    assert!(failures >= 3);
    Ok(())
}
