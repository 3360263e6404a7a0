//! What a request of 1024 blocks costs the driver, and which of its copies go in one call.

use moorage::pool::BlockPool;
use moorage::{Batch, Buffer, Kind, Stream};
use moorage_doubles::ADD_U32_PTX;
use moorage_doubles::Double::Cuda;

use crate::assert_says;
use crate::child::{on, on_all};
use crate::kept::keep;
use crate::rig::{ILLEGAL_ADDRESS, OUT_OF_MEMORY, Rig, ok};
use crate::streams::wrap;

const BLOCKS: usize = 1024;
const BLOCK: usize = 4096;
/// Enough for a stream's events to be asked about and used again.
const STEPS: usize = 64;

/// Blocks of which no two are neighbours, so that no copies merge.
struct Scattered {
    blocks: Vec<Buffer>,
    /// It is dropped after them, and so releases their memory.
    _pool: BlockPool,
}

fn scattered(rig: &Rig, kind: Kind, count: usize) -> Scattered {
    let pool = BlockPool::builder(rig.gpu.source(kind).unwrap(), BLOCK).build().unwrap();
    let mut all: Vec<_> = (0..2 * count).map(|_| pool.acquire().unwrap()).collect();
    all.sort_by_key(Buffer::address);
    Scattered { blocks: all.into_iter().step_by(2).collect(), _pool: pool }
}

struct Kernel<'a>(&'a Rig, usize);

impl<'a> Kernel<'a> {
    fn load(rig: &'a Rig) -> Self {
        let (text, mut module, mut function) = (format!("{ADD_U32_PTX}\0"), 0usize, 0usize);
        ok!(rig, cuModuleLoadData(&raw mut module, text.as_ptr()));
        ok!(rig, cuModuleGetFunction(&raw mut function, module, c"add_u32".as_ptr()));
        Self(rig, function)
    }

    /// One step: it adds 1 to the first word of the batch.
    fn step(&self, batch: Batch, stream: &Stream, end: End) {
        let guard = batch.use_on(stream).unwrap();
        let (data, one) = (guard.spans()[0].address.0, 1u32);
        let arguments = [(&raw const data).cast(), &raw const one, &raw const one];
        let (raw, arguments) = (stream.raw(), arguments.as_ptr());
        ok!(
            self.0,
            cuLaunchKernel(
                self.1, 1u32, 1u32, 1u32, 1u32, 1u32, 1u32, 0u32, raw, arguments, 0usize
            )
        );
        if end == End::Finished {
            guard.finish().unwrap();
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum End {
    Dropped,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sort {
    Owned,
    Kept,
    Reported,
    Foreign,
}

fn stream_of(rig: &Rig, made: &Stream, sort: Sort) -> Stream {
    let stream = match sort {
        Sort::Owned => return made.clone(),
        Sort::Foreign => return wrap(&rig.gpu, made.raw()).unwrap(),
        Sort::Kept | Sort::Reported => keep(&rig.gpu, made.raw()).unwrap(),
    };
    if sort == Sort::Reported {
        // SAFETY: nothing is captured.
        unsafe { stream.report_captures() };
    }
    stream
}

/// The calls of `work` in a request whose blocks were just written on another stream of the same sort.
/// Earlier requests have left both streams events to use again.
fn calls_in_a_request(rig: &Rig, sort: Sort, written: End, work: Work) -> usize {
    let (_current, kernel) = (rig.gpu.make_current().unwrap(), Kernel::load(rig));
    let made = [(); 2].map(|()| rig.gpu.stream().unwrap());
    let [writer, stream] = made.each_ref().map(|made| stream_of(rig, made, sort));
    let request = || {
        let [mut device, mut pinned] =
            [Kind::Device, Kind::Pinned].map(|it| scattered(rig, it, BLOCKS));
        kernel.step(Batch::new().write(&mut device.blocks), &writer, written);
        let before = rig.calls(c"");
        match work {
            Work::Step => kernel.step(Batch::new().read(&device.blocks), &stream, End::Dropped),
            Work::Offload => {
                Buffer::copy_batch(&mut pinned.blocks, &device.blocks, &stream).unwrap()
            }
        }
        let calls = rig.calls(c"") - before;
        writer.synchronize().and(stream.synchronize()).unwrap();
        calls
    };
    request();
    request()
}

#[derive(Clone, Copy, Debug)]
enum Work {
    Step,
    Offload,
}

/// The calls on each sort of stream, after a writer's guard that was finished and one that was dropped.
fn calls_by_sort(rig: &Rig, work: Work) -> [[usize; 2]; 4] {
    [Sort::Owned, Sort::Kept, Sort::Reported, Sort::Foreign].map(|sort| {
        [End::Finished, End::Dropped].map(|written| calls_in_a_request(rig, sort, written, work))
    })
}

#[test]
fn the_first_step_after_another_stream_wrote_takes_five_calls_beside_the_writers_event() {
    on(&[Cuda], &[], |rig| {
        assert_eq!(calls_by_sort(rig, Work::Step), [[4, 6], [5, 8], [4, 6], [5, 5]]);
    });
}

#[test]
fn an_offload_takes_at_most_ten_calls() {
    on(&[Cuda], &[], |rig| {
        assert_eq!(calls_by_sort(rig, Work::Offload), [[5, 7], [6, 9], [5, 7], [6, 6]]);
        assert_eq!(rig.calls(c"MemcpyAsync"), 0);
    });
}

/// The calls of each of [`STEPS`] steps on a kept stream, after as many to warm up. `between` gets the
/// blocks, the stream that wrote them, and that of the steps.
fn calls_of_steps(rig: &Rig, between: impl Fn(&mut [Buffer], &Stream, &Stream)) -> Vec<usize> {
    let (_current, kernel) = (rig.gpu.make_current().unwrap(), Kernel::load(rig));
    let made = [(); 2].map(|()| rig.gpu.stream().unwrap());
    let [writer, stream] = made.each_ref().map(|made| stream_of(rig, made, Sort::Kept));
    let mut device = scattered(rig, Kind::Device, BLOCKS);
    kernel.step(Batch::new().write(&mut device.blocks), &writer, End::Dropped);
    let step = |_| {
        between(&mut device.blocks, &writer, &stream);
        let before = rig.calls(c"");
        kernel.step(Batch::new().read(&device.blocks), &stream, End::Dropped);
        rig.calls(c"") - before
    };
    (0..2 * STEPS).map(step).collect::<Vec<_>>().split_off(STEPS)
}

#[test]
fn each_step_on_a_kept_stream_takes_four_calls_or_five_if_another_stream_wrote_since() {
    on(&[Cuda], &[], |rig| {
        let calls = calls_of_steps(rig, |_, _, stream| stream.synchronize().unwrap());
        assert_eq!(calls, [4; STEPS]);
        for end in [End::Dropped, End::Finished] {
            let calls = calls_of_steps(rig, |blocks, writer, stream| {
                stream.synchronize().unwrap();
                Kernel::load(rig).step(Batch::new().write(blocks), writer, end);
            });
            assert_eq!(calls, [5; STEPS], "{end:?}");
        }
    });
}

#[test]
fn steps_whose_fences_nobody_asks_about_are_retired_many_at_a_time() {
    on(&[Cuda], &[], |rig| {
        let calls = calls_of_steps(rig, |_, _, stream| rig.synchronize(stream.raw()));
        // One step in 32 asks about two events, in the relaxed capture mode.
        assert!(calls.iter().sum::<usize>() <= 4 * STEPS + 4 * STEPS / 32, "{calls:?}");
    });
}

/// Copies three scattered blocks while their fills are still queued, and checks the bytes. Gives the
/// batched and the single copies that the driver got.
fn copies_of(rig: &Rig, to: Kind, from: Kind, stream: &Stream) -> [usize; 2] {
    let [mut targets, mut sources] = [to, from].map(|kind| scattered(rig, kind, 3));
    let stall = rig.stall(stream.raw());
    sources
        .blocks
        .iter_mut()
        .zip(1..)
        .for_each(|(source, byte)| source.fill(byte, stream).unwrap());
    let count = || [c"MemcpyBatch", c"MemcpyAsync"].map(|name| rig.calls(name));
    let before = count();
    Buffer::copy_batch(&mut targets.blocks, &sources.blocks, stream).unwrap();
    let after = count();
    drop(stall);
    stream.synchronize().unwrap();
    assert_eq!(
        Vec::from_iter(targets.blocks.iter().map(|it| rig.value(it.address(), BLOCK))),
        [1, 2, 3]
    );
    [after[0] - before[0], after[1] - before[1]]
}

#[test]
fn cuda_batches_copies_to_and_from_its_gpu_and_hip_makes_them_singly() {
    on_all(|rig| {
        let (stream, expected) =
            (rig.gpu.stream().unwrap(), if rig.is_cuda() { [1, 0] } else { [0, 3] });
        for (to, from) in [
            (Kind::Pinned, Kind::Device),
            (Kind::Device, Kind::Pinned),
            (Kind::Device, Kind::Device),
        ] {
            assert_eq!(copies_of(rig, to, from, &stream), expected);
        }
        assert_eq!(copies_of(rig, Kind::Device, Kind::Managed, &stream), [0, 3]);
        // These would block in CUDA's own copy, and with the stream stalled never return.
        assert_eq!(copies_of(rig, Kind::Pinned, Kind::Pinned, &stream)[0], 0);
    });
}

#[test]
fn a_long_batch_reaches_the_driver_in_pieces() {
    on(&[Cuda], &[], |rig| {
        let stream = rig.gpu.stream().unwrap();
        let [mut targets, mut sources] = [(); 2].map(|()| scattered(rig, Kind::Device, 8192 + 2));
        sources.blocks.iter_mut().for_each(|source| source.fill(7, &stream).unwrap());
        Buffer::copy_batch(&mut targets.blocks, &sources.blocks, &stream).unwrap();
        assert_eq!([c"MemcpyBatch", c"MemcpyAsync"].map(|name| rig.calls(name)), [2, 0]);
        stream.synchronize().unwrap();
        assert!(targets.blocks.iter().all(|target| rig.value(target.address(), BLOCK) == 7));
    });
}

#[test]
fn the_legacy_stream_copies_singly() {
    on(&[Cuda], &[], |rig| {
        let copies = [0, 1, 2]
            .map(|raw| copies_of(rig, Kind::Pinned, Kind::Device, &wrap(&rig.gpu, raw).unwrap()));
        assert_eq!(copies, [[0, 3], [0, 3], [1, 0]]);
    });
}

#[test]
fn so_does_a_driver_before_cuda_12_8() {
    on(&[Cuda], &[("MOORAGE_DOUBLE_VERSION", "12.7")], |rig| {
        assert_eq!(copies_of(rig, Kind::Pinned, Kind::Device, &rig.gpu.stream().unwrap())[1], 3);
    });
}

#[test]
fn cuda_13_still_has_the_call() {
    on(&[Cuda], &[("MOORAGE_DOUBLE_VERSION", "13.0")], |rig| {
        assert_eq!(copies_of(rig, Kind::Pinned, Kind::Device, &rig.gpu.stream().unwrap()), [1, 0]);
    });
}

#[test]
fn a_batch_that_the_driver_refuses_is_copied_singly_and_a_fault_is_reported() {
    on(&[Cuda], &[], |rig| {
        let stream = rig.gpu.stream().unwrap();
        rig.fail(c"MemcpyBatch", 0, OUT_OF_MEMORY);
        assert_eq!(copies_of(rig, Kind::Pinned, Kind::Device, &stream), [1, 3]);
        let [mut targets, sources] = [(); 2].map(|()| scattered(rig, Kind::Device, 3));
        rig.fail(c"MemcpyBatch", 0, ILLEGAL_ADDRESS);
        assert_says(
            Buffer::copy_batch(&mut targets.blocks, &sources.blocks, &stream),
            "cuMemcpyBatchAsync",
        );
        stream.synchronize().unwrap();
    });
}

#[test]
fn a_graph_captures_every_copy_of_a_batch() {
    on(&[Cuda], &[], |rig| {
        let made = rig.gpu.stream().unwrap();
        let stream = stream_of(rig, &made, Sort::Kept);
        let [mut targets, mut sources] = [(); 2].map(|()| scattered(rig, Kind::Device, 3));
        sources.blocks.iter_mut().for_each(|source| source.fill(7, &stream).unwrap());
        stream.synchronize().unwrap();
        rig.begin_capture(made.raw());
        Buffer::copy_batch(&mut targets.blocks, &sources.blocks, &stream).unwrap();
        rig.end_capture(made.raw()).unwrap().launch(made.raw());
        stream.synchronize().unwrap();
        assert!(targets.blocks.iter().all(|target| rig.value(target.address(), BLOCK) == 7));
    });
}
