//! A heap in simulated device memory, and a driver that fails on one rank.

use moorage::backend::sim::{Call, Sim};
use moorage::symmetric::SymmetricHeap;
use moorage::{Address, ByteSize, Kind, Result};

use crate::ranks::in_processes;
use crate::support::*;

#[test]
fn processes_share_device_memory_beside_a_heap_of_host_memory() {
    in_processes(&[3], |group| {
        let (group, sim) = (std::sync::Arc::new(group), Sim::new());
        let mut heaps =
            [on_device(group.clone(), &sim), on_shm(group)].map(|it| it.build().unwrap());
        assert_eq!(heaps.each_ref().map(|it| it.memory_type().kind), [Kind::Device, Kind::Host]);
        [0, 1, 0].into_iter().for_each(|place| pass_round(&mut heaps[place]));
        heaps.iter_mut().for_each(|heap| heap.destroy().unwrap());
        assert_clean(&sim);
    });
}

#[test]
fn device_memory_needs_a_stream_of_its_own_device() {
    in_threads(2, |group| {
        let builder = SymmetricHeap::on_shared(group, Sim::new().sharing());
        assert_fails(builder.clone().build(), "memory needs one");
        assert_fails(builder.stream(&Sim::new().stream().unwrap()).build(), "cannot reach");
    });
}

#[test]
fn a_kernel_that_writes_to_a_peer_ends_before_the_memory_is_reused() {
    in_threads(2, |group| {
        let sim = Sim::new();
        run(on_device(group, &sim), |heap| {
            let (block, stream) = (heap.malloc::<u8>(4).unwrap(), sim.stream().unwrap());
            let target = Address::of(heap.ptr(block, next(heap)).unwrap().unwrap());
            let device = sim.clone();
            // SAFETY: the allocation is held until the kernel has run.
            sim.enqueue(&stream, move || unsafe { device.write(target, b"late") }.unwrap())
                .unwrap();
            heap.hold_until(block, stream.fence().unwrap()).unwrap();
            heap.free(block).unwrap();
            let successor = heap.malloc::<u8>(4).unwrap();
            assert_eq!(heap.to_vec(successor, heap.rank()).unwrap(), *b"late");
        });
        assert_clean(&sim);
    });
}

#[test]
fn a_failure_at_any_step_of_growing_undoes_it_on_every_rank() {
    for call in [Call::Allocate, Call::Export, Call::Register, Call::Attach] {
        let outcomes = in_threads(3, |group| {
            let sim = Sim::new();
            // SAFETY: nobody gets a key.
            let builder = unsafe { on_device(group, &sim).expose(sim.domain().domain()) };
            let outcome = run(builder, |heap| {
                let _failure = (heap.rank() == 1).then(|| sim.fail_nth_of(call, 0));
                let outcome = heap.grow(ByteSize(SEGMENT));
                assert_eq!(
                    (heap.capacity(), sim.allocations(), sim.registrations()),
                    (SEGMENT, 1, 1)
                );
                heap.grow(ByteSize(SEGMENT)).unwrap();
                pass_round(heap);
                outcome
            });
            assert_clean(&sim);
            outcome
        });
        assert_blames(the_same(outcomes), 1, "an injected failure");
    }
}

#[test]
fn a_segment_that_stays_registered_is_not_freed() {
    in_threads(1, |group| {
        let sim = Sim::new();
        let full = sim.domain_builder().name("full").max_keys(0).build().unwrap();
        // SAFETY: nobody gets a key.
        let builder =
            unsafe { on_device(group, &sim).expose(sim.domain().domain()).expose(full.domain()) };
        sim.fail_nth_of(Call::Deregister, 0);
        assert_fails(builder.build(), "domain full refused");
        assert_eq!((sim.registrations(), sim.allocations(), sim.violations()), (1, 1, vec![]));
    });
}

#[test]
fn whichever_driver_call_fails_every_rank_stops_at_the_same_collective() {
    fn life(heap: &mut SymmetricHeap, steps: &mut usize) -> Result<()> {
        let block = heap.calloc::<u8>(MIB).inspect(|_| *steps += 1)?;
        let block = heap.realloc(block, 3 * MIB).inspect(|_| *steps += 1)?;
        heap.free(block).inspect(|_| *steps += 1)?;
        heap.destroy()
    }
    for nth in 0.. {
        let ranks = in_threads(2, |group| {
            let (sim, mut steps) = (Sim::new(), 0);
            let builder = on_device(group.clone(), &sim).grow_to(ByteSize(GIB));
            let failure = (group.rank() == 1).then(|| sim.fail_nth(nth));
            let outcome = builder.build().and_then(|mut heap| life(&mut heap, &mut steps));
            assert_eq!(sim.violations(), [""; 0]);
            (failure.is_some_and(|it| it.fired()), (steps, outcome.is_ok()))
        });
        assert_eq!(ranks[0].1, ranks[1].1, "call {nth}");
        assert_eq!(ranks[1].0, !ranks[1].1.1, "call {nth}");
        if !ranks[1].0 {
            return assert!(nth > 10);
        }
    }
}
