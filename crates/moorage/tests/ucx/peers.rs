//! Peers that come and go.

use std::thread;
use std::time::Instant;

use moorage::Error;
use moorage::backend::ucx::Ucx;
use moorage::region::Window;

use crate::harness::*;

/// More than the unused endpoints that a worker keeps.
const MANY: usize = 20;

/// Runs `operation` while another thread makes progress for `peer`.
fn served_by<T: Send>(peer: &Ucx, operation: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let operation = scope.spawn(operation);
        while !operation.is_finished() {
            peer.progress().unwrap();
            thread::yield_now();
        }
        operation.join().unwrap()
    })
}

fn window_on(ucx: &Ucx, peer: &Ucx, memory: &Exposed) -> Box<dyn Window> {
    // SAFETY: the address is a worker's.
    memory.open(&*unsafe { ucx.connect(&peer.address()) }.unwrap())
}

fn write(window: &dyn Window) -> moorage::Result<()> {
    // SAFETY: the local bytes are never freed, and the memory allows everything.
    unsafe { window.put(leaked(8), 0) }.and_then(|()| window.flush(LONG))
}

/// Makes a worker, writes to it, and drops it.
fn visit_a_new_peer(ucx: &Ucx) {
    let peer = Ucx::open().unwrap();
    let memory = Exposed::new(&peer, Backing::Allocated, 4096);
    let window = window_on(ucx, &peer, &memory);
    served_by(&peer, || write(&*window)).unwrap();
}

on_both_transports!(
    peers_that_came_and_went_leave_nothing_behind,
    closing_an_endpoint_leaves_the_peers_own_windows_working,
    connecting_again_and_again_takes_one_endpoint
);

fn peers_that_came_and_went_leave_nothing_behind(settings: Settings) {
    isolated(settings, || {
        let ucx = Ucx::open().unwrap();
        let [first, second] = [(); 2].map(|()| {
            (0..MANY).for_each(|_| visit_a_new_peer(&ucx));
            (0..100).for_each(|_| ucx.progress().unwrap());
            resources()
        });
        assert_eq!(first, second);
    });
}

fn closing_an_endpoint_leaves_the_peers_own_windows_working(settings: Settings) {
    isolated(settings, || {
        let [ucx, peer] = [(); 2].map(|()| Ucx::open().unwrap());
        let [ours, theirs] = [&ucx, &peer].map(|it| Exposed::new(it, Backing::Registered, 4096));
        let (out, back) = (window_on(&ucx, &peer, &theirs), window_on(&peer, &ucx, &ours));
        served_by(&peer, || write(&*out)).unwrap();
        served_by(&ucx, || write(&*back)).unwrap();
        drop(out);
        (0..MANY).for_each(|_| visit_a_new_peer(&ucx));
        served_by(&ucx, || write(&*back)).unwrap();
        // SAFETY: the memory allows everything.
        assert_eq!(served_by(&ucx, || unsafe { back.fetch_add(8, 1, LONG) }), Ok(0));
        let again = window_on(&ucx, &peer, &theirs);
        served_by(&peer, || write(&*again)).unwrap();
    });
}

fn connecting_again_and_again_takes_one_endpoint(settings: Settings) {
    isolated(settings, || {
        let [ucx, peer] = [(); 2].map(|()| Ucx::open().unwrap());
        let memory = Exposed::new(&peer, Backing::Registered, 4096);
        let [first, second] = [(); 2].map(|()| {
            for _ in 0..MANY {
                let window = window_on(&ucx, &peer, &memory);
                served_by(&peer, || write(&*window)).unwrap();
            }
            resources()
        });
        assert_eq!(first, second);
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_flush_covers_the_puts_on_an_endpoint_that_was_to_be_closed() {
    isolated(SHM_WITHOUT_CMA, || {
        let [ucx, peer] = [(); 2].map(|()| Ucx::open().unwrap());
        let memory = Exposed::new(&peer, Backing::Registered, 4096);
        let window = window_on(&ucx, &peer, &memory);
        served_by(&peer, || write(&*window)).unwrap();
        // SAFETY: the local bytes are never freed, and the memory allows everything.
        unsafe { window.put(leaked(8), 8) }.unwrap();
        drop(window);
        (0..MANY).for_each(|_| visit_a_new_peer(&ucx));
        let window = window_on(&ucx, &peer, &memory);
        // The put lands only once the peer makes progress.
        assert!(matches!(window.flush(SHORT), Err(Error::Timeout { .. })));
        served_by(&peer, || window.flush(LONG)).unwrap();
        assert_eq!(memory.bytes()[8..16], pattern(8));
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_dead_peer_is_detected_over_shared_memory_on_request() {
    isolated_with_output(&[("UCX_TLS", "self,sm"), ("UCX_KEEPALIVE_INTERVAL", "10ms")], || {
        let ucx = Ucx::builder().detect_dead_peers().open().unwrap();
        let [mut dead, live] = [(); 2].map(|()| Target::start_detecting(Backing::Allocated));
        let [lost, kept] = [&dead, &live].map(|target| {
            let window = target.window(&ucx);
            target.work();
            write(&*window).unwrap();
            window
        });
        dead.kill();
        let start = Instant::now();
        while lost.flush(LONG).is_ok() {
            assert!(start.elapsed() < LONG, "the death went unnoticed");
            thread::yield_now();
        }
        assert!(matches!(write(&*lost), Err(Error::Driver { .. })));
        drop(lost);
        write(&*kept).unwrap();
    });
}

#[test]
#[ignore = "needs UCX"]
fn atomics_that_detection_rules_out_are_refused_by_name() {
    isolated(TCP, || {
        let [ucx, peer] = [(); 2].map(|()| Ucx::builder().detect_dead_peers().open().unwrap());
        let memory = Exposed::new(&peer, Backing::Registered, 4096);
        let (window, version) = (window_on(&ucx, &peer, &memory), Ucx::version().unwrap());
        // SAFETY: the memory allows everything.
        let added = served_by(&peer, || unsafe { window.fetch_add(8, 1, LONG) });
        if version.split('.').nth(1).unwrap().parse::<u32>().unwrap() < 16 {
            assert_eq!(added, Ok(0));
        } else {
            assert!(matches!(added, Err(Error::Unsupported(why)) if why.contains(&version)));
        }
        served_by(&peer, || write(&*window)).unwrap();
    });
}
