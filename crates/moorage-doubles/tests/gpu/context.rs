//! The calling thread's state, other threads, shutdown and `fork`.

use std::any::Any;
use std::thread;

use moorage::backend::gpu::{Share, Variant};
use moorage::memory::Chunk;
use moorage::{Error, Kind};

use crate::PAGE;
use crate::child::on_all;
use crate::rig::{DEINITIALIZED, Rig, ok};

/// One of everything whose drop calls the driver.
fn belongings(rig: &Rig) -> Vec<Box<dyn Any + Send>> {
    let (gpu, stream) = (&rig.gpu, rig.gpu.stream().unwrap());
    let fence = stream.fence().unwrap();
    fence.poll().unwrap();
    vec![
        Box::new([Kind::Device, Kind::Pinned, Kind::Managed].map(|kind| rig.chunk(kind, PAGE))),
        Box::new(Chunk::new(gpu.variant(Variant::DriverPool).unwrap(), PAGE, 1).unwrap()),
        Box::new(gpu.source(Kind::Device).unwrap().reserve(PAGE, PAGE).ok()),
        Box::new(gpu.sharing(Share::Handle).unwrap().create(PAGE, 0, 1).unwrap()),
        Box::new((stream, fence)),
    ]
}

#[test]
fn the_callers_gpu_and_capture_mode_are_restored() {
    on_all(|rig| {
        let exchange = |mut mode: u32| {
            ok!(
                rig,
                cuThreadExchangeStreamCaptureMode
                    | hipThreadExchangeStreamCaptureMode(&raw mut mode)
            );
            mode
        };
        let check = || {
            let before = rig.current();
            exchange(1);
            let made = belongings(rig);
            assert_eq!((rig.used(&rig.gpu) > 0, rig.used(&rig.other)), (true, 0));
            drop(made);
            assert!(rig.gpu.source(Kind::Device).unwrap().allocate(1 << 40, 1).is_err());
            assert_eq!((rig.current(), exchange(0)), (before, 1));
        };
        check();
        rig.with(&rig.other, check);
    });
}

#[test]
fn any_thread_may_make_or_drop_anything() {
    on_all(|rig| {
        let made = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(|| belongings(rig))).map(|maker| maker.join().unwrap())
        });
        for dropper in made.map(|things| thread::spawn(move || drop(things))) {
            dropper.join().unwrap();
        }
        assert_eq!(rig.used(&rig.gpu), 0);
    });
}

#[test]
fn after_shutdown_nothing_reaches_the_driver() {
    on_all(|rig| {
        let (made, stream) = (belongings(rig), rig.gpu.stream().unwrap());
        rig.fail(c"", 0, DEINITIALIZED);
        assert_eq!(rig.gpu.stream().unwrap_err(), Error::ShutDown);
        let calls = rig.calls(c"");
        assert_eq!(stream.synchronize(), Err(Error::ShutDown));
        let source = rig.other.source(Kind::Device).unwrap();
        assert_eq!(source.allocate(PAGE, 1).unwrap_err(), Error::ShutDown);
        drop((made, stream));
        assert_eq!(rig.calls(c""), calls);
    });
}

#[test]
fn the_child_of_a_fork_leaves_the_driver_alone() {
    on_all(|rig| {
        let made = belongings(rig);
        let mut status = -1;
        // SAFETY: the child only drops what it inherited and exits, and the parent reaps it.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                // The double aborts at any call.
                drop(made);
                libc::_exit((rig.gpu.stream().err() != Some(Error::Forked)).into());
            }
            libc::waitpid(child, &raw mut status, 0);
        }
        assert_eq!(status, 0);
    });
}
