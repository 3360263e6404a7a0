//! Moving data between two processes, and within one.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{slice, thread};

use moorage::backend::ucx::Ucx;
use moorage::memory::{Kind, RemoteAddress, Span, Vendor};
use moorage::{Error, MemoryType};

use crate::harness::*;

on_every_path!(put_and_get, atomics, threads_share_a_window, connects_to_itself);

on_both_transports!(workers_reach_each_other_and_leave_in_turn);

fn workers_reach_each_other_and_leave_in_turn(settings: Settings) {
    const RANKS: usize = 3;
    isolated(settings, || {
        let workers = [(); RANKS].map(|()| Ucx::open().unwrap());
        let memories = workers.each_ref().map(|ucx| Exposed::new(ucx, Backing::Allocated, 4096));
        let finished = AtomicUsize::new(0);
        let run = |ucx: &Ucx| {
            for (peer, memory) in workers.iter().zip(&memories) {
                // SAFETY: the address is a worker's, whose memory allows everything.
                unsafe {
                    let window = memory.open(&*ucx.connect(&peer.address()).unwrap());
                    window.fetch_add(0, 1, LONG).unwrap();
                    window.flush(LONG).unwrap();
                }
            }
            finished.fetch_add(1, SeqCst);
            while finished.load(SeqCst) < RANKS {
                ucx.progress().unwrap();
                thread::yield_now();
            }
        };
        thread::scope(|scope| workers.iter().for_each(|ucx| drop(scope.spawn(|| run(ucx)))));
        for (ucx, memory) in workers.into_iter().zip(memories) {
            ucx.progress().unwrap();
            assert_eq!(memory.bytes()[..8], RANKS.to_ne_bytes());
        }
    });
}

fn put_and_get(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = target.window(&ucx);
        let registered = Exposed::new(&ucx, backing, LEN);
        let data = pattern(LEN);
        let mut expected = vec![0; LEN];
        for (offset, len) in [(0, 0), (3, 1), (100, 4000), (LEN - 70_001, 70_001), (8192, 5 << 20)]
        {
            target.work();
            let mut back = vec![0_u8; len];
            let local = registered.span.part(1, len).unwrap();
            // SAFETY: each local span is left alone until the flush after its transfer.
            unsafe {
                window.put(Span::host(&data[..len]), offset).unwrap();
                window.flush(LONG).unwrap();
                window.get(Span::host(&raw mut back[..]), offset).unwrap();
                window.get(local, offset).unwrap();
                window.flush(LONG).unwrap();
                window.put(local, offset / 2).unwrap();
                window.flush(LONG).unwrap();
            }
            assert!(back == data[..len] && registered.bytes()[1..][..len] == data[..len]);
            expected[offset..][..len].copy_from_slice(&data[..len]);
            expected[offset / 2..][..len].copy_from_slice(&data[..len]);
            assert!(target.bytes() == expected, "{len} bytes at {offset}");
        }
    });
}

fn atomics(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = target.window(&ucx);
        target.work();
        // SAFETY: the target allows everything.
        unsafe {
            assert_eq!(window.fetch_add(8, 1 << 40, LONG), Ok(0));
            assert_eq!(window.fetch_add(8, u64::MAX, LONG), Ok(1 << 40));
            assert_eq!(window.compare_swap(8, 5, 6, LONG), Ok((1 << 40) - 1));
            assert_eq!(window.compare_swap(8, (1 << 40) - 1, 7, LONG), Ok((1 << 40) - 1));
        }
        assert_eq!(target.bytes()[..24], *bytemuck::bytes_of(&[0_u64, 7, 0]));
    });
}

fn threads_share_a_window(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = target.window(&ucx);
        target.work();
        let count = |_| {
            // SAFETY: the target allows everything, and the put's bytes are static.
            let draw = |_| unsafe {
                let drawn = window.fetch_add(0, 1, LONG).unwrap();
                window.put(Span::host(&[9_u8][..]), 8 + drawn as usize).unwrap();
                window.flush(LONG).unwrap();
                drop(Exposed::new(&ucx, backing, 4096));
            };
            (0..25).for_each(draw);
        };
        thread::scope(|scope| (0..4).for_each(|index| drop(scope.spawn(move || count(index)))));
        let bytes = target.bytes();
        assert_eq!(bytes[..8], 100_u64.to_ne_bytes());
        assert_eq!((&bytes[8..108], bytes[108]), (&[9; 100][..], 0));
    });
}

fn connects_to_itself(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let ucx = Ucx::open().unwrap();
        let memory = Exposed::new(&ucx, backing, 1 << 20);
        let data = pattern(500_000);
        // SAFETY: the address is our own, and `data` outlives the flush.
        unsafe {
            let rma = ucx.connect(&ucx.address()).unwrap();
            assert_eq!(rma.domain_name(), ucx.domain().name());
            let window = memory.open(&*rma);
            window.put(Span::host(&data[..]), 8).unwrap();
            assert_eq!(window.fetch_add(0, 3, LONG), Ok(0));
            window.flush(LONG).unwrap();
        }
        assert_eq!(memory.bytes()[..8], 3_u64.to_ne_bytes());
        assert!(memory.bytes()[8..][..data.len()] == data);
    });
}

#[test]
#[ignore = "needs UCX"]
fn allocated_memory_is_one_sided_and_mapped_even_with_tcp_on_offer() {
    isolated(&[("UCX_TLS", "self,sm,tcp"), ("UCX_NET_DEVICES", "lo")], || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(Backing::Allocated));
        let data = pattern(1 << 20);
        // SAFETY: the address and key are the target's, `data` outlives the flush, and the mapping
        // is read while the window is open and idle.
        unsafe {
            let rma = ucx.connect(&target.address).unwrap();
            let window =
                rma.open(&target.key, RemoteAddress(target.start.0 + 64), 2 << 20).unwrap();
            window.put(Span::host(&data[..]), 8).unwrap();
            assert_eq!(window.fetch_add(0, 1, LONG), Ok(0));
            window.flush(LONG).unwrap();
            let mapped = window.mapped().unwrap().offset(8);
            assert!(slice::from_raw_parts(mapped.as_ptr::<u8>(), data.len()) == data);
        }
        assert!(target.bytes()[72..][..data.len()] == data);
    });
}

#[test]
#[ignore = "needs UCX"]
fn bad_arguments_are_errors_and_change_nothing() {
    isolated(TCP, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(Backing::Registered));
        let window = target.window(&ucx);
        assert_eq!(window.mapped(), None);
        target.work();
        let local = Span::host(&[1_u8; 16][..]);
        let simulated = Span { memory: MemoryType::new(Kind::Device, Vendor::Sim, 0), ..local };
        let outside = |offset, len| Error::OutOfBounds { offset, len, bound: LEN };
        // SAFETY: each call is refused before it reaches UCX.
        unsafe {
            assert_eq!(window.put(local, LEN - 15), Err(outside(LEN - 15, 16)));
            assert_eq!(window.get(local, usize::MAX), Err(outside(usize::MAX, 16)));
            assert_eq!(window.fetch_add(LEN, 1, LONG), Err(outside(LEN, 8)));
            assert!(matches!(window.compare_swap(4, 0, 1, LONG), Err(Error::Invalid { .. })));
            assert!(matches!(window.put(simulated, 0), Err(Error::Unsupported(_))));
            assert!(matches!(ucx.connect(&[]), Err(Error::Invalid { .. })));
            let rma = ucx.connect(&target.address).unwrap();
            assert!(matches!(rma.open(&[0; 8], target.start, 1), Err(Error::Invalid { .. })));
            let wrapping = rma.open(&target.key, RemoteAddress(u64::MAX), 2);
            assert!(matches!(wrapping, Err(Error::OutOfBounds { .. })));
        }
        window.flush(LONG).unwrap();
        assert!(target.bytes() == vec![0; LEN]);
    });
}
