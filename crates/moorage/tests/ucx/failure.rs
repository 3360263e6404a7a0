//! Peers that stall or die.

use std::time::{Duration, Instant};

use moorage::Error;
use moorage::backend::ucx::Ucx;
use moorage::memory::Span;
use moorage::region::Window;

use crate::harness::*;

macro_rules! where_the_target_must_help {
    ($($test:ident),*) => {$(
        mod $test {
            crate::harness::on_every_path!(@ $test: shm SHM_WITHOUT_CMA Registered, tcp TCP Registered);
        }
    )*};
}

where_the_target_must_help!(
    late_put_lands,
    late_atomic_lands,
    dropped_window_finishes_its_transfers,
    drops_do_not_wait_for_a_stalled_peer,
    peer_killed_during_transfers,
    peer_killed_before_the_first_transfer
);
on_every_path!(peer_killed_before_connecting, target_outlives_its_initiator);

/// A window that has been used, on a target that now makes no progress.
fn stalled(ucx: &Ucx, target: &Target) -> Box<dyn Window> {
    let window = target.window(ucx);
    target.work();
    // SAFETY: the target allows everything.
    assert_eq!(unsafe { window.fetch_add(0, 0, LONG) }, Ok(0));
    target.rest();
    window
}

/// Starts more than the transport can hold.
fn flood(window: &dyn Window) {
    // SAFETY: the target allows everything, and the local bytes are never freed.
    unsafe {
        window.get(leaked(1 << 20), 0).unwrap();
        window.put(leaked(LEN), 0).unwrap();
        window.put(leaked(8), 0).unwrap();
    }
    assert!(matches!(window.flush(SHORT), Err(Error::Timeout { .. })));
}

fn late_put_lands(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = stalled(&ucx, &target);
        let data = pattern(LEN);
        // SAFETY: `data` outlives the flush that succeeds.
        unsafe { window.put(Span::host(&data[..]), 0) }.unwrap();
        assert_eq!(window.flush(SHORT), Err(Error::Timeout { what: "a UCX flush", after: SHORT }));
        assert!((0..1000).all(|_| window.flush(Duration::ZERO).is_err()));
        assert!(target.bytes() == vec![0; LEN]);
        target.work();
        window.flush(LONG).unwrap();
        assert!(target.bytes() == data);
    });
}

fn late_atomic_lands(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = stalled(&ucx, &target);
        // SAFETY: the target allows everything.
        unsafe {
            assert!(matches!(window.fetch_add(0, 5, SHORT), Err(Error::Timeout { .. })));
            assert!(matches!(window.compare_swap(0, 5, 9, SHORT), Err(Error::Timeout { .. })));
        }
        // These would take the place of the replies' memory, had it been freed.
        let canaries: Vec<_> = (0..64).map(|_| Box::new([u64::MAX; 4])).collect();
        target.work();
        window.flush(LONG).unwrap();
        assert!(canaries.iter().all(|canary| **canary == [u64::MAX; 4]));
        assert_eq!(target.bytes()[..8], 9_u64.to_ne_bytes());
    });
}

fn dropped_window_finishes_its_transfers(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = stalled(&ucx, &target);
        // SAFETY: the local bytes are never freed.
        unsafe { window.put(leaked(LEN), 0) }.unwrap();
        drop(window);
        target.work();
        target.window(&ucx).flush(LONG).unwrap();
        assert!(target.bytes() == pattern(LEN));
    });
}

fn drops_do_not_wait_for_a_stalled_peer(settings: Settings, backing: Backing) {
    isolated_with_output(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(backing));
        let (used, fresh_target) = (stalled(&ucx, &target), Target::start(backing));
        let fresh = fresh_target.window(&ucx);
        flood(&*used);
        flood(&*fresh);
        // SAFETY: the target allows everything.
        assert!(matches!(unsafe { used.fetch_add(0, 1, SHORT) }, Err(Error::Timeout { .. })));
        let start = Instant::now();
        drop((ucx, used, fresh));
        assert!(start.elapsed() < Duration::from_secs(5));
    });
}

/// Checks that nothing succeeds on a dead peer, and that the worker still serves a live one.
fn assert_dead(settings: Settings, ucx: &Ucx, window: Box<dyn Window>) {
    if settings == TCP {
        let error = window.flush(LONG).unwrap_err();
        assert!(matches!(error, Error::Driver { .. }), "{error}");
    }
    assert!(window.flush(SHORT).is_err());
    // SAFETY: the target allowed everything.
    assert!(unsafe { window.fetch_add(0, 1, SHORT) }.is_err());
    drop(window);
    ucx.progress().unwrap();
    let target = Target::start(Backing::Registered);
    stalled(ucx, &target);
}

fn peer_killed_during_transfers(settings: Settings, backing: Backing) {
    isolated_with_output(settings, || {
        let (ucx, mut target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = stalled(&ucx, &target);
        flood(&*window);
        target.kill();
        assert_dead(settings, &ucx, window);
    });
}

fn peer_killed_before_the_first_transfer(settings: Settings, backing: Backing) {
    isolated_with_output(settings, || {
        let (ucx, mut target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = target.window(&ucx);
        target.kill();
        // SAFETY: the local bytes are never freed.
        let _ = unsafe { window.put(leaked(8), 0) };
        assert_dead(settings, &ucx, window);
    });
}

fn peer_killed_before_connecting(settings: Settings, backing: Backing) {
    isolated_with_output(settings, || {
        let (ucx, mut target) = (Ucx::open().unwrap(), Target::start(backing));
        target.kill();
        // SAFETY: the address and key are as the target's UCX made them, and the local bytes are
        // never freed.
        let outcome = unsafe {
            (ucx.connect(&target.address))
                .and_then(|rma| rma.open(&target.key, target.start, LEN))
                .and_then(|window| window.put(leaked(8), 0).and_then(|()| window.flush(SHORT)))
        };
        assert!(
            matches!(outcome, Err(Error::Driver { .. } | Error::Timeout { .. })),
            "{outcome:?}"
        );
    });
}

fn target_outlives_its_initiator(settings: Settings, backing: Backing) {
    isolated_with_output(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(backing));
        let window = stalled(&ucx, &target);
        // SAFETY: the target allows everything, and the local bytes are never freed.
        unsafe {
            window.get(leaked(LEN), 0).unwrap();
            let _ = window.fetch_add(8, 1, SHORT);
        }
        drop((ucx, window));
        // It now answers a worker that is gone, and then a new one.
        stalled(&Ucx::open().unwrap(), &target);
    });
}

#[test]
#[ignore = "needs UCX"]
fn target_outlives_a_killed_writer_over_shm() {
    target_outlives_a_killed_writer(SHM);
}

#[test]
#[ignore = "needs UCX 1.22, since 1.13 aborts when it cannot acknowledge a put"]
fn target_outlives_a_killed_writer_over_tcp() {
    target_outlives_a_killed_writer(TCP);
}

fn target_outlives_a_killed_writer(settings: Settings) {
    isolated_with_output(settings, || {
        let (ucx, mut writer) = (Ucx::open().unwrap(), Target::start(Backing::Registered));
        let memory = Exposed::new(&ucx, Backing::Registered, LEN);
        writer.write_to(&ucx, &memory);
        writer.kill();
        let start = Instant::now();
        while start.elapsed() < 4 * SHORT {
            ucx.progress().unwrap();
        }
        assert!(memory.bytes()[..8] == pattern(8));
        stalled(&ucx, &Target::start(Backing::Registered));
    });
}
