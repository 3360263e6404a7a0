//! Further segments, large ones, and many ranks.

use moorage::backend::sim::Sim;
use moorage::memory::Chunk;
use moorage::symmetric::SymmetricHeap;
use moorage::{ByteSize, Kind};

use crate::support::*;

/// Makes a fixed series of calls, and returns where each allocation went.
fn replay(heap: &mut SymmetricHeap) -> Vec<(usize, usize)> {
    let (mut live, mut places, mut state) = (Vec::new(), Vec::new(), 1_u64);
    for _ in 0..300 {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (pick, bytes) = ((state >> 56) as usize, 1 + (state >> 32) as usize % 100_000);
        let block = match pick % 4 {
            0 if !live.is_empty() => {
                heap.free(live.swap_remove(pick % live.len())).unwrap();
                continue;
            }
            1 if !live.is_empty() => heap.realloc(live.swap_remove(pick % live.len()), bytes),
            _ => heap.align::<u8>(1 << (pick % 13), bytes),
        };
        live.push(block.unwrap());
        places.extend(live.last().map(|block| (block.segment(), block.offset())));
    }
    places
}

#[test]
fn placement_is_the_same_whatever_the_order_of_addresses() {
    let ranks = in_threads(2, |group| {
        let sim = Sim::new();
        // Rank 1 frees a lower range after its first segment, and its second goes there.
        let lower = Chunk::new(sim.source(Kind::Device).unwrap(), 64 * MIB, SEGMENT).unwrap();
        let mut heap = on_device(group, &sim).build().unwrap();
        let _kept = (heap.rank() == 0).then_some(lower);
        heap.grow(ByteSize(8 * SEGMENT)).unwrap();
        let ends = [SEGMENT, 8 * SEGMENT].map(|bytes| heap.malloc::<u8>(bytes).unwrap());
        let [first, second] = ends.map(|block| heap.ptr(block, heap.rank()).unwrap());
        ends.into_iter().for_each(|block| heap.free(block).unwrap());
        let places = replay(&mut heap);
        heap.destroy().unwrap();
        (first < second, places)
    });
    assert_ne!(ranks[0].0, ranks[1].0);
    assert_eq!(ranks[0].1, ranks[1].1);
    assert!(ranks[0].1.iter().any(|&(segment, _)| segment == 1));
}

#[test]
fn a_heap_doubles_up_to_its_limit_and_keeps_its_data() {
    in_threads(2, |group| {
        run(on_shm(group).grow_to(ByteSize(13 * MIB)), |heap| {
            let first = heap.malloc::<u8>(SEGMENT).unwrap();
            heap.put(first, b"kept", next(heap)).unwrap();
            let mut capacities = Vec::new();
            while heap.malloc::<u8>(SEGMENT).is_ok() {
                capacities.push(heap.capacity() / MIB);
            }
            assert_eq!(capacities, [4, 8, 8, 12, 12]);
            assert_eq!(heap.to_vec(first, heap.rank()).unwrap()[..4], *b"kept");
        });
    });
}

#[test]
fn a_rank_without_room_to_double_makes_all_grow_by_less_and_then_fail_together() {
    let outcomes = in_threads(3, |group| {
        let capacity = if group.rank() == 1 { 10 * MIB } else { GIB };
        let sim = Sim::builder().capacity(ByteSize(capacity)).build().unwrap();
        let builder = on_device(group, &sim).size(ByteSize(8 * MIB)).grow_to(ByteSize(GIB));
        let outcome = run(builder, |heap| {
            heap.malloc::<u8>(8 * MIB).unwrap();
            assert_eq!(heap.malloc::<u8>(MIB).unwrap().segment(), 1);
            let outcome = heap.malloc::<u8>(2 * MIB).map(drop);
            assert_eq!((heap.capacity(), sim.device_bytes()), (10 * MIB, 10 * MIB));
            pass_round(heap);
            outcome
        });
        assert_clean(&sim);
        outcome
    });
    assert_blames(the_same(outcomes), 1, "failed in grow");
}

#[test]
fn offsets_beyond_32_bits_do_not_alias() {
    let sim = Sim::builder().address_only().build().unwrap();
    let network = SimNetwork::new(sim.domain(), Kind::Device);
    in_threads(2, |group| {
        let builder = on_network(group, &network).stream(&sim.stream().unwrap());
        run(builder.size(ByteSize(16 * GIB)), |heap| {
            let sizes = [2 * GIB, 2 * GIB, 4 * GIB + 16, 16];
            let blocks = sizes.map(|bytes| heap.malloc::<u8>(bytes).unwrap());
            let offsets = [0, 2 * GIB, 4 * GIB, 8 * GIB + 16];
            assert_eq!(blocks.map(|block| (block.offset(), block.len())).to_vec(), {
                offsets.into_iter().zip(sizes).collect::<Vec<_>>()
            });
            let remote =
                blocks.map(|block| heap.descriptor(block, next(heap)).unwrap().address().0);
            assert_eq!(remote.map(|address| (address - remote[0]) as usize), offsets);
        });
    });
}

#[test]
fn two_hundred_and_fifty_six_ranks_share_a_process() {
    let offsets = with_heaps(256, |heap| {
        let counter = heap.calloc::<u64>(1).unwrap();
        heap.fetch_add(counter, heap.rank() as u64, 0).unwrap();
        pass_round(heap);
        assert_eq!(heap.to_vec(counter, 0).unwrap(), [255 * 256 / 2]);
        heap.malloc::<u8>(100).unwrap().offset()
    });
    assert_eq!(the_same(offsets), 16);
}
