//! Devices that involve more than one thread.

use std::sync::mpsc;
use std::thread;

use moorage::Error;
use moorage::backend::sim::{Call, Sim};

use crate::support::*;

fn with_workers() -> Sim {
    Sim::builder().worker_thread().build().unwrap()
}

#[test]
fn a_worker_runs_work_that_nobody_waits_for() {
    let sim = with_workers();
    let (stream, (send, ran_on)) = (sim.stream().unwrap(), mpsc::channel());
    let stall = sim.stall(&stream);
    sim.enqueue(&stream, move || send.send(thread::current().id()).unwrap()).unwrap();
    drop(stream);
    assert!(ran_on.recv_timeout(BRIEFLY).is_err());
    drop(stall);
    assert_ne!(ran_on.recv_timeout(PATIENTLY).unwrap(), thread::current().id());
}

#[test]
fn a_worker_ends_with_its_stream() {
    thread_local!(static ALIVE: std::cell::Cell<Option<mpsc::Sender<()>>> = const { std::cell::Cell::new(None) });
    let sim = with_workers();
    let (stream, (send, ended)) = (sim.stream().unwrap(), mpsc::channel());
    sim.enqueue(&stream, move || ALIVE.set(Some(send.clone()))).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(ended.recv_timeout(BRIEFLY), Err(mpsc::RecvTimeoutError::Timeout));
    drop(stream);
    assert_eq!(ended.recv_timeout(PATIENTLY), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn workers_keep_the_order_that_waits_impose() {
    let (sim, log) = (with_workers(), Log::default());
    let streams = [(); 3].map(|()| sim.stream().unwrap());
    for id in 0..900 {
        log.enqueue(&sim, &streams[id % 3], id);
        streams[(id + 1) % 3].wait(&streams[id % 3].fence().unwrap()).unwrap();
    }
    assert_eq!(streams[0].fence().unwrap().wait_timeout(PATIENTLY), Ok(true));
    assert_eq!(log.ran(), Vec::from_iter(0..900));
}

#[test]
fn threads_share_a_device_and_a_stream() {
    for sim in [Sim::new(), with_workers()] {
        let stream = sim.stream().unwrap();
        thread::scope(|scope| {
            for value in 0..4 {
                let (sim, stream) = (&sim, &stream);
                scope.spawn(move || {
                    for round in 1..200 {
                        let chunk = chunk(sim, round * 64);
                        fill(stream, chunk.span(), value).unwrap();
                        stream.synchronize().unwrap();
                        assert!(holds(sim, chunk.span(), value));
                    }
                });
            }
        });
        assert_eq!((sim.allocations(), sim.calls().of(Call::Release)), (0, 4 * 199));
        assert_clean(&sim);
    }
}

#[test]
fn a_blocking_free_waits_for_every_stream_and_blocks_nobody_else() {
    let sim = Sim::builder().blocking_free().build().unwrap();
    let (stream, freed) = (sim.stream().unwrap(), chunk(&sim, 256));
    sim.enqueue(&stream, || ()).unwrap();
    let (send, released) = mpsc::channel();
    thread::spawn(move || send.send(freed.release()));
    while sim.calls().of(Call::Release) == 0 {
        thread::yield_now();
    }
    let _other = chunk(&sim, 256);
    let early = released.recv_timeout(BRIEFLY);
    assert!(sim.finish(&stream) && early.is_err());
    assert_eq!(released.recv_timeout(PATIENTLY), Ok(Ok(())));
}

#[test]
fn a_shutdown_ends_waits_and_cancels_queued_work() {
    for sim in [Sim::new(), with_workers()] {
        let (stream, log) = (sim.stream().unwrap(), Log::default());
        let stall = sim.stall(&stream);
        log.enqueue(&sim, &stream, 0);
        let fence = stream.fence().unwrap();
        let waiter = thread::spawn(move || fence.wait_timeout(PATIENTLY));
        thread::sleep(BRIEFLY);
        sim.shut_down();
        assert_eq!(waiter.join().unwrap(), Err(Error::ShutDown));
        drop(stall);
        assert_eq!((sim.advance(&stream, 1), sim.finish_all(), log.ran()), (0, false, vec![]));
    }
}
