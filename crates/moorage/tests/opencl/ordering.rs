//! Fences, waits between streams, and queues that the user made.

use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use moorage::stream::{Ownership, Queue};
use moorage::{Error, Kind, Stream};

use crate::layer::{self, with_layer};
use crate::raw::{Gate, IN_ORDER, OUT_OF_ORDER, UserQueue};
use crate::support::*;

#[test]
#[ignore = "needs PoCL"]
fn a_fence_is_pending_until_its_work_is_over() {
    let (device, stream) = (device(), device().stream().unwrap());
    assert_eq!(queue(&stream).ownership(), Ownership::Owned);
    let gate = Gate::hold(&device, &stream);
    let fence = stream.fence().unwrap();
    assert_eq!(fence.poll(), Ok(false));
    assert_eq!(fence.wait_timeout(A_WHILE), Ok(false));
    drop(gate);
    eventually(|| fence.poll().unwrap());
}

#[test]
#[ignore = "needs PoCL"]
fn the_driver_calls_back_and_wakes_a_task_when_the_work_is_over() {
    struct Bell(mpsc::Sender<()>);

    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }

    let (device, stream) = (device(), device().stream().unwrap());
    let gate = Gate::hold(&device, &stream);
    let [(of_driver, callbacks), (of_task, wakes)] = [(); 2]
        .map(|()| mpsc::channel())
        .map(|(it, rings)| (Waker::from(Arc::new(Bell(it))), rings));
    // The callback outlives our reference to its event.
    assert!(queue(&stream).record().unwrap().wake_when_complete(of_driver));
    let mut future = std::pin::pin!(stream.fence().unwrap().into_future());
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&of_task));
    assert_eq!(poll(), Poll::Pending);
    assert!(callbacks.recv_timeout(A_WHILE).is_err());
    drop(gate);
    callbacks.recv_timeout(300 * A_WHILE).unwrap();
    while poll().map(Result::unwrap).is_pending() {
        wakes.recv_timeout(300 * A_WHILE).unwrap();
    }
}

/// Holds back a write of 1 on `first`, and has `second` write 2 to the same bytes. Returns the
/// value that is left.
fn reuse(first: &Stream, second: &Stream, ordered: bool) -> u8 {
    let chunk = chunk(Kind::Device, 4096);
    let gate = Gate::hold(&device(), first);
    // SAFETY: the chunk outlives both streams' work, and the gate keeps the fills apart in time.
    unsafe { queue(first).fill(chunk.span(), 1) }.unwrap();
    if ordered {
        // A wait on the CPU would never return, since this thread holds the gate.
        second.wait(&first.fence().unwrap()).unwrap();
    }
    // SAFETY: as above.
    unsafe { queue(second).fill(chunk.span(), 2) }.unwrap();
    if ordered {
        assert_eq!(second.fence().unwrap().wait_timeout(A_WHILE), Ok(false));
    } else {
        second.synchronize().unwrap();
    }
    drop(gate);
    first.synchronize().unwrap();
    download(second, chunk.span())[4095]
}

#[test]
#[ignore = "needs PoCL"]
fn a_late_write_lands_on_the_next_owner_unless_its_stream_waits() {
    let (first, second) = (device().stream().unwrap(), device().stream().unwrap());
    assert_eq!(reuse(&first, &second, false), 1);
    assert_eq!(reuse(&first, &second, true), 2);
}

#[test]
#[ignore = "needs PoCL"]
fn two_streams_hand_data_back_and_forth() {
    const STEP: usize = 4096;
    const ROUNDS: usize = 200;
    let streams = [device().stream().unwrap(), device().stream().unwrap()];
    let chunk = chunk(Kind::Device, (ROUNDS + 1) * STEP);
    let slot = |index| chunk.span().part(index * STEP, STEP).unwrap();
    upload(&streams[1], chunk.span(), &vec![0; chunk.span().len]);
    let gate = Gate::hold(&device(), &streams[1]);
    // SAFETY: the chunk outlives the download, which follows all this work.
    unsafe { queue(&streams[1]).fill(slot(0), 9) }.unwrap();
    for round in 0..ROUNDS {
        let (this, other) = (&streams[round % 2], &streams[1 - round % 2]);
        this.wait(&other.fence().unwrap()).unwrap();
        // SAFETY: as above, and the slots are apart.
        unsafe { queue(this).copy(slot(round + 1), slot(round)) }.unwrap();
    }
    drop(gate);
    assert!(download(&streams[1], chunk.span()).iter().all(|&byte| byte == 9));
}

#[test]
#[ignore = "needs PoCL"]
fn a_foreign_stream_outlives_the_users_reference_and_orders_both_ways() {
    let (device, owned) = (device(), device().stream().unwrap());
    let theirs = UserQueue::new(&device, IN_ORDER);
    let foreign = theirs.stream(&device).unwrap();
    assert_eq!((foreign.raw(), queue(&foreign).ownership()), (theirs.0, Ownership::Foreign));
    drop(theirs);
    assert_eq!(reuse(&foreign, &owned, true), 2);
    assert_eq!(reuse(&owned, &foreign, true), 2);
}

#[test]
#[ignore = "needs PoCL"]
fn unsuitable_foreign_queues_are_refused() {
    let device = device();
    let refusals = [
        (UserQueue::new(&device, OUT_OF_ORDER).stream(&device), "out of order"),
        (UserQueue::in_a_new_context(&device).stream(&device), "another context"),
        // SAFETY: 0 is allowed.
        (unsafe { device.foreign_stream(0) }, "null"),
    ];
    for (result, reason) in refusals {
        let error = result.unwrap_err();
        assert!(matches!(error, Error::Invalid { what: "command queue", .. }));
        assert_says(error, reason);
    }
}

/// The failure comes from the layer, since PoCL 3.1 aborts when a user event is made to fail.
#[test]
#[ignore = "needs PoCL"]
fn a_failed_command_is_an_error_and_its_fence_never_passes() {
    with_layer(|| {
        let asks: [fn(&moorage::Fence) -> Option<Error>; 3] = [
            |fence| fence.poll().err(),
            |fence| fence.wait().err(),
            |fence| fence.wait_timeout(A_WHILE).err(),
        ];
        for ask in asks {
            let stream = device().stream().unwrap();
            let fence = stream.fence().unwrap();
            layer::set("event_state", -5);
            let error = ask(&fence).unwrap();
            assert!(matches!(error, Error::Driver { code: -5, .. }), "{error:?}");
            layer::set("event_state", 0);
            assert_eq!(fence.poll(), Err(error));
        }
    });
}
