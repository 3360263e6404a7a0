//! Atomics, waits and signals in the heap.

use moorage::backend::sim::Sim;
use moorage::symmetric::{Signal, SymmetricHeap};
use moorage::{Error, Kind};

use crate::support::*;
use crate::word_checks::*;

#[test]
fn every_atomic_and_comparison_works_in_shared_memory_and_over_a_network() {
    let check = |heap: &mut SymmetricHeap| {
        let room = heap.malloc(ROOM).unwrap();
        check_all(heap, room);
    };
    with_heaps(3, check);
    for kind in [Kind::Host, Kind::Device] {
        let sim = Sim::new();
        let network = SimNetwork::new(sim.domain(), kind);
        in_threads(3, |it| run(on_network(it, &network).stream(&sim.stream().unwrap()), check));
        assert_clean(&sim);
    }
}

#[test]
fn shared_device_memory_can_be_set_and_awaited_and_refuses_the_rest() {
    in_threads(2, |group| {
        run(on_device(group, &Sim::new()), |heap| {
            let room = heap.malloc(ROOM).unwrap();
            check_waits::<i32>(heap, room);
            check_order(heap, room, false);
            let words = room.cast::<u64>().unwrap();
            let refusal = Error::NotCpuAccessible(heap.memory_type());
            assert_eq!(heap.atomic_swap(words, 1, 0), Err(refusal.clone()));
            assert_eq!(heap.put_with_signal(words, &[1], words, Signal::Add(1), 0), Err(refusal));
            assert_eq!(heap.atomic_fetch(words, 0), Ok(12));
        });
    });
}

#[test]
fn a_put_with_a_signal_that_is_refused_writes_neither() {
    on_every_carrier(|heap| {
        let words = heap.calloc::<u64>(2).unwrap();
        let (past_the_end, signal) = (words.view(2..).unwrap(), Signal::Set(1));
        assert_fails(heap.put_with_signal(words, &[1], past_the_end, signal, 0), "out of bounds");
        assert_fails(heap.put_with_signal(past_the_end, &[1], words, signal, 0), "out of bounds");
        heap.barrier().unwrap();
        assert_eq!(heap.to_vec(words, 0).unwrap(), [0, 0]);
    });
}
