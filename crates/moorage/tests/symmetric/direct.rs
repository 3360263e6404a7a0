//! Puts and gets that take the local bytes where they lie.

use std::sync::atomic::Ordering;
use std::time::Instant;
use std::{fs, thread};

use moorage::backend::host::HostSourceBuilder;
use moorage::backend::sim::{Call, Sim};
use moorage::memory::Span;
use moorage::symmetric::{Signal, SymmetricHeap};
use moorage::{Access, Address, Batch, ByteSize, Device, Error, Kind, Pool, Result};

use crate::support::*;

fn pool_of(sim: &Sim, kind: Kind) -> Pool {
    Pool::builder(sim.source(kind).unwrap()).build().unwrap()
}

#[test]
fn the_heap_is_the_local_side_of_its_own_transfers() {
    on_every_carrier(|heap| {
        for len in [1, 2, 1000] {
            let [own, sent, fetched] = [(); 3].map(|()| heap.calloc::<u32>(len).unwrap());
            heap.put(own, &vec![heap.rank() as u32 + 1; len], heap.rank()).unwrap();
            heap.barrier().unwrap();
            heap.start_put(sent, own, next(heap)).unwrap();
            heap.start_get(own, fetched, next(heap)).unwrap();
            heap.flush().unwrap();
            assert!(heap.to_vec(fetched, heap.rank()).unwrap() == vec![next(heap) as u32 + 1; len]);
            heap.barrier().unwrap();
            assert!(
                heap.to_vec(sent, heap.rank()).unwrap() == vec![previous(heap) as u32 + 1; len]
            );
            assert_fails(heap.start_put(sent.view(1..).unwrap(), own, 0), "out of bounds");
            heap.free(own).unwrap();
            assert_fails(heap.start_get(sent, own, 0), "was freed");
        }
    });
}

#[test]
fn a_network_gets_the_callers_own_bytes_and_nothing_waits_before_the_flush() {
    let sim = Sim::new();
    let network = SimNetwork::preferring_registered_memory(sim.domain(), Kind::Device);
    in_threads(1, |group| {
        run(on_network(group, &network).stream(&sim.stream().unwrap()), |heap| {
            let [source, target] = [(); 2].map(|()| heap.calloc::<u8>(MIB).unwrap());
            let calls = || {
                [Call::Put, Call::Flush, Call::Copy, Call::Register].map(|it| sim.calls().of(it))
            };
            let before = calls();
            heap.start_put(target, source, 0).unwrap();
            assert_eq!(calls(), [before[0] + 1, before[1], before[2], before[3]]);
            // The simulated card reads at the flush, so a copy would have missed this.
            let address = Address::of(heap.ptr(source, 0).unwrap().unwrap());
            // SAFETY: the allocation is live, and nothing else touches it now.
            unsafe { sim.write(address, b"late") }.unwrap();
            heap.flush().unwrap();
            assert_eq!(heap.to_vec(target.view(..4).unwrap(), 0).unwrap(), *b"late");
        });
    });
    assert_clean(&sim);
}

/// Sends two device buffers to the next rank, and fetches them back into one.
fn send_buffers(heap: &mut SymmetricHeap, sim: &Sim) {
    let (pool, stream) = (pool_of(sim, Kind::Device), sim.stream().unwrap());
    let block = heap.malloc::<u8>(MIB + 5).unwrap();
    let [mut first, mut second, mut back] = [3, MIB + 2, MIB + 5].map(|it| pool.alloc(it).unwrap());
    first.fill(1, &stream).unwrap();
    second.fill(heap.rank() as u8 + 2, &stream).unwrap();
    heap.start_put_batch(block, Batch::new().read([&first, &second]), next(heap)).unwrap();
    heap.fence().unwrap();
    heap.start_get_batch(block, Batch::new().write([&mut back]), next(heap)).unwrap();
    let busy = Batch::new().read([&back]).try_lend(Access::LOCAL).map(drop);
    assert!(matches!(busy, Err(Error::Busy(_))));
    heap.flush().unwrap();
    let mut bytes = vec![0; MIB + 5];
    back.download(0, &mut bytes, &stream).unwrap();
    assert!(bytes[..3] == [1; 3] && bytes[3..] == vec![heap.rank() as u8 + 2; MIB + 2]);

    assert_fails(heap.start_get_batch(block, Batch::new().read([&back]), 0), "only reads");
    assert_fails(heap.start_put_batch(block, Batch::new().read([&back, &first]), 0), "bounds");
    first.fill(0, &stream).unwrap();
    stream.synchronize().unwrap();
}

#[test]
fn device_buffers_are_held_until_the_flush_on_every_carrier() {
    let sim = Sim::new();
    let stream = || sim.stream().unwrap();
    in_threads(2, |it| run(on_shm(it).stream(&stream()), |heap| send_buffers(heap, &sim)));
    in_threads(2, |it| run(on_device(it, &sim), |heap| send_buffers(heap, &sim)));
    let network = SimNetwork::new(sim.domain(), Kind::Host);
    in_threads(2, |it| run(on_network(it, &network), |heap| send_buffers(heap, &sim)));
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn device_memory_needs_a_stream_on_a_heap_of_host_memory() {
    with_heaps(2, |heap| {
        let sim = Sim::new();
        let (stream, mut buffer) =
            (sim.stream().unwrap(), pool_of(&sim, Kind::Device).alloc(8).unwrap());
        buffer.upload(0, b"a device", &stream).unwrap();
        let (block, flag) = (heap.calloc::<u8>(8).unwrap(), heap.calloc::<u64>(1).unwrap());
        let span = Span { address: buffer.address(), len: 8, memory: buffer.memory_type() };
        // SAFETY: the buffer is idle, and outlives the call.
        let send =
            || unsafe { heap.put_span_with_signal(block, span, flag, Signal::Add(1), next(heap)) };
        assert_fails(send(), "no stream that copies");
        heap.copy_with(&stream);
        send().unwrap();
        assert_eq!(heap.wait_until(flag, LONG, |count| count != 0), Ok(1));
        assert_eq!(heap.to_vec(block, heap.rank()).unwrap(), *b"a device");
    });
}

#[test]
fn a_stream_is_never_given_ends_that_overlap() {
    in_threads(1, |group| {
        let sim = Sim::new();
        run(on_device(group, &sim), |heap| {
            let block = heap.calloc::<u8>(8).unwrap();
            heap.start_put(block, block, 0).unwrap();
            assert_fails(heap.start_put(block, block.view(1..).unwrap(), 0), "overlap");
        });
        assert_clean(&sim);
    });
}

#[test]
fn a_buffer_whose_transfer_may_still_run_is_never_reused() {
    let sim = Sim::new();
    let network = SimNetwork::new(sim.domain(), Kind::Device);
    in_threads(1, |group| {
        let builder = on_network(group, &network).stream(&sim.stream().unwrap());
        let (mut heap, pool) = (builder.build().unwrap(), pool_of(&sim, Kind::Pinned));
        let (block, mut buffer) = (heap.malloc::<u8>(64).unwrap(), pool.alloc(64).unwrap());
        heap.start_get_batch(block, Batch::new().write([&mut buffer]), 0).unwrap();
        sim.fail_nth_of(Call::Flush, 0);
        assert_fails(heap.flush(), "an injected failure");
        let address = buffer.address();
        drop((heap, buffer));
        assert_ne!(pool.alloc(64).unwrap().address(), address);
    });
}

#[test]
fn a_batch_that_follows_the_heaps_own_loan_needs_no_flush_between() {
    on_every_carrier(|heap| {
        let pool = Pool::builder(HostSourceBuilder::new().build().unwrap()).build().unwrap();
        let [own, sent] = [(); 2].map(|()| heap.calloc::<u8>(8).unwrap());
        let mut buffer = pool.alloc(8).unwrap();
        heap.put(own, &[heap.rank() as u8 + 1; 8], heap.rank()).unwrap();
        heap.barrier().unwrap();
        heap.start_get_batch(own, Batch::new().write([&mut buffer]), next(heap)).unwrap();
        heap.start_put_batch(sent, Batch::new().read([&buffer]), heap.rank()).unwrap();
        heap.flush().unwrap();
        assert_eq!(heap.to_vec(sent, heap.rank()).unwrap(), [next(heap) as u8 + 1; 8]);
    });
}

#[test]
fn a_rank_serves_its_peers_while_it_waits_for_a_batch() {
    let sim = Sim::new();
    let network = SimNetwork::new(sim.domain(), Kind::Host);
    in_threads(1, |group| {
        run(on_network(group, &network), |heap| {
            let block = heap.malloc::<u8>(8).unwrap();
            let mut buffer = pool_of(&sim, Kind::Pinned).alloc(8).unwrap();
            let (_, ticket) = Batch::new().write([&mut buffer]).lend(Access::LOCAL).unwrap();
            let served = || network.progress_calls.load(Ordering::Relaxed);
            let (enough, start) = (served() + 10, Instant::now());
            thread::scope(|scope| {
                scope.spawn(|| {
                    while served() < enough && start.elapsed() < LONG {
                        thread::yield_now();
                    }
                    // SAFETY: nothing has used the loan.
                    unsafe { ticket.complete() };
                });
                heap.start_put_batch(block, Batch::new().read([&buffer]), 0).unwrap();
            });
            assert!(served() >= enough);
        });
    });
}

#[test]
fn a_mapping_of_bare_page_frames_is_host_memory() {
    let _driver = Sim::new();
    // The kernel maps its clock as it does a card's pages or XPMEM's.
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    for line in maps.lines().filter(|line| line.contains("[vvar")) {
        let start = usize::from_str_radix(line.split_once('-').unwrap().0, 16).unwrap();
        assert!(Device::holding(Address(start)).unwrap().is_none());
    }
}

#[test]
fn every_collective_ends_the_loans_of_earlier_transfers() {
    let collectives: [fn(&mut SymmetricHeap) -> Result<()>; 4] = [
        SymmetricHeap::barrier,
        |heap| heap.malloc::<u8>(1).map(drop),
        |heap| heap.alloc_many(&[]).map(drop),
        |heap| heap.grow(ByteSize(1)),
    ];
    with_heaps(2, |heap| {
        let pool = Pool::builder(HostSourceBuilder::new().build().unwrap()).build().unwrap();
        let (block, mut buffer) = (heap.malloc::<u8>(8).unwrap(), pool.alloc(8).unwrap());
        for collective in collectives {
            heap.start_get_batch(block, Batch::new().write([&mut buffer]), next(heap)).unwrap();
            collective(heap).unwrap();
            let (_, ticket) = Batch::new().read([&buffer]).try_lend(Access::LOCAL).unwrap();
            // SAFETY: nothing has used the loan.
            unsafe { ticket.complete() };
        }
    });
}
