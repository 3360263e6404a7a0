//! Which work a buffer's fence waits for, and how often one stream waits for another.

use moorage::{Buffer, Error, Kind, Stream};

use crate::MIB;
use crate::child::on_all;
use crate::pools::pool;
use crate::rig::Rig;

/// The application's own fill, under a plain guard.
pub(crate) fn launch(rig: &Rig, buffer: &mut Buffer, stream: &Stream, value: u8) {
    let guard = buffer.use_on(stream).unwrap();
    rig.fill(stream.raw(), guard.span(), value);
}

#[test]
fn a_prompt_fence_passes_while_later_work_is_stuck() {
    on_all(|rig| {
        let (pool, stream) = (pool(&rig.gpu, Kind::Device), rig.gpu.stream().unwrap());
        type Write<'a> = &'a dyn Fn(&mut Buffer, u8);
        let uses: [Write; 3] = [
            &|buffer, value| {
                let guard = buffer.use_on(&stream).unwrap();
                rig.fill(stream.raw(), guard.span(), value);
                guard.finish().unwrap();
            },
            &|buffer, value| buffer.fill(value, &stream).unwrap(),
            &|buffer, value| {
                stream.set_eager(true);
                launch(rig, buffer, &stream, value);
            },
        ];
        for (value, write) in (1..).zip(uses) {
            let mut buffer = pool.alloc(MIB).unwrap();
            write(&mut buffer, value);
            let _later = rig.stall(stream.raw());
            buffer.wait().unwrap();
            assert_eq!(rig.calls(c"EventRecord"), value.into());
            assert_eq!(rig.value(buffer.address(), MIB), value);
        }
    });
}

#[test]
fn a_lazy_fence_lands_behind_later_work() {
    on_all(|rig| {
        let (pool, stream) = (pool(&rig.gpu, Kind::Pinned), rig.gpu.stream().unwrap());
        let mut buffer = pool.alloc(64).unwrap();
        drop(buffer.use_on(&stream).unwrap());
        let later = rig.stall(stream.raw());
        assert!(matches!(buffer.try_as_slice(), Err(Error::Busy(_))));
        drop(later);
        buffer.wait().unwrap();
        assert_eq!(rig.calls(c"EventRecord"), 1);
    });
}

#[test]
fn one_wait_orders_a_stream_after_many_buffers_and_lets_it_reuse_them() {
    on_all(|rig| {
        let pool = pool(&rig.gpu, Kind::Device);
        let [first, second] = [(); 2].map(|()| rig.gpu.stream().unwrap());
        let mut buffers = [(); 10].map(|()| pool.alloc(4096).unwrap());
        let mut dropped = pool.alloc(8 * MIB).unwrap();
        let stall = rig.stall(first.raw());
        buffers.iter_mut().chain([&mut dropped]).for_each(|it| launch(rig, it, &first, 1));
        let address = { dropped }.address();

        buffers.iter_mut().for_each(|buffer| launch(rig, buffer, &second, 2));
        let mut heir = pool.alloc_on(8 * MIB, &second).unwrap();
        launch(rig, &mut heir, &second, 2);
        assert_eq!((heir.address(), rig.calls(c"StreamWaitEvent")), (address, 1));
        drop(stall);
        [first, second].iter().for_each(|stream| stream.synchronize().unwrap());
        assert!(buffers.iter().chain([&heir]).all(|it| rig.value(it.address(), it.len()) == 2));
    });
}
