//! What goes on while a flush waits for a slow rank.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use moorage::backend::sim::Sim;
use moorage::memory::{RemoteAddress, Source, Span};
use moorage::region::{Domain, Rma, Window};
use moorage::symmetric::{Group, Network, SymmetricHeap, SymmetricHeapBuilder};
use moorage::{ByteSize, Kind, Result};

use crate::support::*;
use crate::word_checks;

/// Once armed, it holds up the next flush, which meets the test as it begins and before it ends.
#[derive(Debug)]
struct Stall {
    is_armed: AtomicBool,
    meeting: Barrier,
}

/// A network, a connection or a window whose flushes can stall.
#[derive(Debug)]
struct Slow<T>(T, Arc<Stall>);

// SAFETY: all that carries data is the inner network's.
unsafe impl Network for Slow<Arc<SimNetwork>> {
    unsafe fn heap_source(&self) -> Result<Arc<dyn Source>> {
        // SAFETY: the caller's promise.
        unsafe { self.0.heap_source() }
    }

    fn domain(&self) -> Arc<dyn Domain> {
        self.0.domain()
    }

    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    unsafe fn connect(&self, address: &[u8]) -> Result<Arc<dyn Rma>> {
        // SAFETY: the caller's promise.
        Ok(Arc::new(Slow(unsafe { self.0.connect(address) }?, self.1.clone())))
    }

    fn progress(&self) -> Result<()> {
        self.0.progress()
    }
}

// SAFETY: the windows are the inner connection's.
unsafe impl Rma for Slow<Arc<dyn Rma>> {
    fn domain_name(&self) -> &str {
        self.0.domain_name()
    }

    unsafe fn open(&self, key: &[u8], at: RemoteAddress, len: usize) -> Result<Box<dyn Window>> {
        // SAFETY: the caller's promise.
        Ok(Box::new(Slow(unsafe { self.0.open(key, at, len) }?, self.1.clone())))
    }
}

// SAFETY: every call ends in the inner window's.
unsafe impl Window for Slow<Box<dyn Window>> {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.put(local, offset) }
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.get(local, offset) }
    }

    unsafe fn fetch_add(&self, offset: usize, value: u64, timeout: Duration) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.0.fetch_add(offset, value, timeout) }
    }

    unsafe fn compare_swap(&self, at: usize, old: u64, new: u64, timeout: Duration) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.0.compare_swap(at, old, new, timeout) }
    }

    fn flush(&self, timeout: Duration) -> Result<()> {
        if self.1.is_armed.swap(false, SeqCst) {
            self.1.meeting.wait();
            self.1.meeting.wait();
        }
        self.0.flush(timeout)
    }
}

/// Gets from rank 2 while another thread's flush waits for rank 1.
fn get_during_a_flush(heap: &mut SymmetricHeap, stall: &Stall) -> Option<Result<Vec<usize>>> {
    let word = heap.malloc::<usize>(1).unwrap();
    heap.put(word, &[heap.rank()], heap.rank()).unwrap();
    heap.barrier().unwrap();
    if heap.rank() != 0 {
        return None;
    }
    heap.put(word, &[7], 1).unwrap();
    stall.is_armed.store(true, SeqCst);
    let (heap, (sender, receiver)) = (&*heap, mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(|| heap.flush().unwrap());
        stall.meeting.wait();
        scope.spawn(|| sender.send(heap.to_vec(word, 2)));
        let got = receiver.recv_timeout(LONG).ok();
        stall.meeting.wait();
        got
    })
}

#[test]
fn a_get_does_not_wait_for_a_flush_to_another_rank() {
    let network = SimNetwork::new(Sim::new().domain(), Kind::Host);
    let got = in_threads(3, |group| {
        let (builder, stall) = slow_heap(group, &network);
        run(builder, |heap| get_during_a_flush(heap, &stall))
    });
    assert_eq!(got[0], Some(Ok(vec![2])));
}

fn slow_heap(
    group: Arc<dyn Group>,
    network: &Arc<SimNetwork>,
) -> (SymmetricHeapBuilder, Arc<Stall>) {
    let stall = Arc::new(Stall { is_armed: false.into(), meeting: Barrier::new(2) });
    let builder = SymmetricHeap::on_network(group, Arc::new(Slow(network.clone(), stall.clone())));
    (builder.size(ByteSize(SEGMENT)).timeout(2 * LONG), stall)
}

#[test]
fn a_put_does_not_wait_for_the_flush_with_which_a_collective_begins() {
    // In device memory, even a put to this rank goes through the network.
    let sim = Sim::new();
    let network = SimNetwork::new(sim.domain(), Kind::Device);
    in_threads(1, |group| {
        let (builder, stall) = slow_heap(group, &network);
        run(builder.stream(&sim.stream().unwrap()), |heap| {
            let (words, accessor) = (heap.calloc::<u64>(2).unwrap(), heap.accessor());
            heap.put(words, &[1], 0).unwrap();
            stall.is_armed.store(true, SeqCst);
            thread::scope(|scope| {
                scope.spawn(|| heap.malloc::<u8>(1).unwrap());
                stall.meeting.wait();
                let (sender, receiver) = mpsc::channel();
                scope.spawn(move || sender.send(accessor.put(words.view(1..).unwrap(), &[2], 0)));
                let put = receiver.recv_timeout(LONG);
                stall.meeting.wait();
                assert_eq!(put, Ok(Ok(())));
            });
            heap.flush().unwrap();
            assert_eq!(heap.to_vec(words, 0).unwrap(), [1, 2]);
        });
    });
}

#[test]
fn a_transport_with_two_atomics_has_all_of_64_bits_and_refuses_those_of_32() {
    let network = SimNetwork::new(Sim::new().domain(), Kind::Host);
    in_threads(3, |group| {
        run(slow_heap(group, &network).0, |heap| {
            let room = heap.calloc::<u8>(word_checks::ROOM).unwrap();
            word_checks::check_atomics::<i64>(heap, room);
            let refused = heap.atomic_add(room.cast::<u32>().unwrap(), 1, 0);
            assert_fails(refused, "no atomics of 32 bits");
        });
    });
}
