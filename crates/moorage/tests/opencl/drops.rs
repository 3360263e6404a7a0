//! Dropping things in any order, on any thread, and after `fork`.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use moorage::backend::opencl::OpenCl;
use moorage::memory::Chunk;
use moorage::stream::Queue;
use moorage::{Error, Kind};

use crate::layer::{self, with_layer};
use crate::raw::{Gate, IN_ORDER, UserQueue};
use crate::support::*;

/// Waits until the driver holds only what a new stream needs, whose creation collects the rest.
fn assert_all_is_released() {
    eventually(|| {
        thread::sleep(A_WHILE / 10);
        let _stream = device().stream().unwrap();
        ["allocations", "queues", "events"].map(layer::count) == [0, 1, 0]
    });
}

#[test]
#[ignore = "needs PoCL"]
fn dropping_a_busy_stream_neither_blocks_nor_cancels() {
    with_layer(|| {
        let (device, observer) = (device(), device().stream().unwrap());
        let foreign = UserQueue::new(&device, IN_ORDER).stream(&device).unwrap();
        for (stream, value) in [(device.stream().unwrap(), 1), (foreign, 2)] {
            let chunk = chunk(Kind::Device, 4096);
            let gate = Gate::hold(&device, &stream);
            // SAFETY: the chunk outlives the wait for the fence.
            unsafe { queue(&stream).fill(chunk.span(), value) }.unwrap();
            let fence = stream.fence().unwrap();

            let dropper = thread::spawn(move || drop((stream, OpenCl::open(0).unwrap().stream())));
            eventually(|| dropper.is_finished());
            assert_eq!(fence.wait_timeout(A_WHILE), Ok(false));
            drop(gate);
            fence.wait().unwrap();
            assert_eq!(download(&observer, chunk.span()), [value; 4096]);
        }
        drop(observer);
        assert_all_is_released();
    });
}

#[test]
#[ignore = "needs PoCL"]
fn everything_drops_in_every_order_on_other_threads() {
    with_layer(|| {
        // Each of the 6! orders, as a number in the factorial base.
        for mut order in 0..720 {
            let device = device();
            let (source, stream) =
                (device.source(Kind::Managed).unwrap(), device.stream().unwrap());
            let chunk = Chunk::new(source.clone(), 1, 4096).unwrap();
            let (gate, fence) = (Gate::hold(&device, &stream), stream.fence().unwrap());
            assert_eq!(fence.poll(), Ok(false));
            let mut all: Vec<Box<dyn Any + Send>> = vec![
                Box::new(device),
                Box::new(source),
                Box::new(chunk),
                Box::new(stream),
                Box::new(gate),
                Box::new(fence),
            ];
            while let left @ 1.. = all.len() {
                let next = all.remove(order % left);
                thread::spawn(move || drop(next)).join().unwrap();
                order /= left;
            }
        }
        assert_all_is_released();
    });
}

#[test]
#[ignore = "needs PoCL"]
fn threads_make_use_and_drop_streams_at_once() {
    let shared = device().stream().unwrap();
    let work = |value| {
        for _ in 0..100 {
            let (stream, chunk) = (device().stream().unwrap(), chunk(Kind::Device, 4096));
            // SAFETY: the chunk outlives the download, which is ordered after the fill.
            unsafe { queue(&stream).fill(chunk.span(), value) }.unwrap();
            shared.wait(&stream.fence().unwrap()).unwrap();
            drop(stream);
            assert_eq!(download(&shared, chunk.span()), [value; 4096]);
        }
    };
    thread::scope(|scope| (1..=4).for_each(|value| drop(scope.spawn(move || work(value)))));
}

#[test]
#[ignore = "needs PoCL"]
fn a_forked_child_leaves_the_driver_alone() {
    with_layer(|| {
        let device = device();
        let (source, stream) = (device.source(Kind::Device).unwrap(), device.stream().unwrap());
        let (chunk, event) = (chunk(Kind::Device, 1), queue(&stream).record().unwrap());
        assert_eq!(event.wait(None), Ok(true));
        let counts = || ["allocations", "queues", "events"].map(layer::count);
        assert_eq!(counts(), [1, 1, 1]);

        // SAFETY: the other threads are idle, and the child ends in `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcome = panic::catch_unwind(AssertUnwindSafe(move || {
                assert_eq!(OpenCl::open(0).unwrap_err(), Error::Forked);
                assert_eq!(device.stream().unwrap_err(), Error::Forked);
                assert_eq!(source.allocate(4096, 1).unwrap_err(), Error::Forked);
                assert_eq!(event.query(), Err(Error::Forked));
                drop((chunk, event, stream, source));
                assert_eq!(counts(), [1, 1, 1]);
            }));
            // SAFETY: it ends the child without running the driver's exit handlers.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is a place for the result.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        upload(&stream, chunk.span(), &[3; 4096]);
        assert_eq!(download(&stream, chunk.span()), [3; 4096]);
    });
}
