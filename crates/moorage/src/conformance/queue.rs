//! What every queue must do.

use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::probe::{Verdict, ensure, ensure_holds, pattern};
use crate::error::Result;
use crate::memory::Source;
use crate::pool::{Buffer, Pool};
use crate::size::ByteSize;
use crate::stream::Stream;

type Check = fn(&Arc<dyn Source>, [Stream; 2]) -> Verdict;

pub(super) const CHECKS: [(&str, Check); 8] = [
    ("fills and copies touch only their range", ranges_are_exact),
    ("a fence passes after its work", a_fence_passes),
    ("a second stream waits for the first", streams_are_ordered),
    ("another stream gets no memory that is still in use", no_reuse_race),
    ("the same stream reuses memory in order", reuse_in_order),
    ("a fence outlives its stream", a_fence_outlives_its_stream),
    ("a batch copies each pair, in stream order", a_batch_copies_each_pair),
    ("a callback comes, and not before its work", a_callback_follows_its_work),
];

/// Large enough that a real device is still at work when the next call is made.
const LARGE: usize = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

fn pool_of(source: &Arc<dyn Source>, buffers: usize) -> Result<Pool> {
    let limit = ByteSize(buffers * LARGE);
    Pool::builder(Arc::clone(source)).limit(limit).patience(PATIENCE).build()
}

/// Keeps `stream` busy for a while, and leaves `byte` in the buffer.
fn fill_slowly(buffer: &mut Buffer, byte: u8, stream: &Stream) -> Result<()> {
    (0..16).rev().try_for_each(|left| buffer.fill(byte.wrapping_add(left), stream))
}

fn ranges_are_exact(source: &Arc<dyn Source>, [stream, _]: [Stream; 2]) -> Verdict {
    let pool = pool_of(source, 1)?;
    let (mut expected, data) = (pattern(5000, 1), pattern(5000, 2));
    let (mut target, mut from) = (pool.alloc(5000)?, pool.alloc(5000)?);
    target.upload(0, &expected, &stream)?;
    from.upload(0, &data, &stream)?;
    target.fill_range(3..1030, 0x5C, &stream)?;
    expected[3..1030].fill(0x5C);
    target.copy_range_from(1001, &from, 7..2010, &stream)?;
    expected[1001..3004].copy_from_slice(&data[7..2010]);
    ensure_holds(&target, &expected, &stream)
}

fn a_fence_passes(source: &Arc<dyn Source>, [stream, other]: [Stream; 2]) -> Verdict {
    let mut buffer = pool_of(source, 1)?.alloc(LARGE)?;
    fill_slowly(&mut buffer, 1, &stream)?;
    let fence = stream.fence()?;
    ensure(fence.wait_timeout(PATIENCE)?, "the fence did not pass in time")?;
    ensure(fence.poll()?, "a fence that was waited for is pending")?;
    ensure_holds(&buffer, &vec![1; LARGE], &other)
}

fn streams_are_ordered(source: &Arc<dyn Source>, [first, second]: [Stream; 2]) -> Verdict {
    let pool = pool_of(source, 2)?;
    let (mut written, mut copy) = (pool.alloc(LARGE)?, pool.alloc(LARGE)?);
    fill_slowly(&mut written, 2, &first)?;
    copy.copy_from(&written, &second)?;
    written.fill(3, &first)?;
    ensure_holds(&copy, &vec![2; LARGE], &second)
}

fn no_reuse_race(source: &Arc<dyn Source>, [first, second]: [Stream; 2]) -> Verdict {
    reuse(source, &first, &second)
}

fn reuse_in_order(source: &Arc<dyn Source>, [stream, _]: [Stream; 2]) -> Verdict {
    reuse(source, &stream, &stream)
}

/// The limit leaves the new owner only the bytes that the old one dropped while still at work.
fn reuse(source: &Arc<dyn Source>, old: &Stream, new: &Stream) -> Verdict {
    let pool = pool_of(source, 2)?;
    let (mut witness, mut dropped) = (pool.alloc(LARGE)?, pool.alloc_on(LARGE, old)?);
    fill_slowly(&mut dropped, 0x40, old)?;
    witness.copy_from(&dropped, old)?;
    let address = dropped.address();
    drop(dropped);
    let mut reused = pool.alloc_on(LARGE, new)?;
    reused.fill(0xBB, new)?;
    new.synchronize()?;
    old.synchronize()?;
    ensure(reused.address() == address, "the memory was not reused")?;
    ensure_holds(&reused, &vec![0xBB; LARGE], new)?;
    ensure_holds(&witness, &vec![0x40; LARGE], old)
}

fn a_fence_outlives_its_stream(source: &Arc<dyn Source>, [gone, other]: [Stream; 2]) -> Verdict {
    let mut buffer = pool_of(source, 1)?.alloc(LARGE)?;
    fill_slowly(&mut buffer, 9, &gone)?;
    drop(gone);
    ensure_holds(&buffer, &vec![9; LARGE], &other)
}

fn a_batch_copies_each_pair(source: &Arc<dyn Source>, [stream, other]: [Stream; 2]) -> Verdict {
    let (pool, lens) = (pool_of(source, 4)?, [LARGE, 1, 5000, 4097]);
    let allocate = || lens.iter().map(|&len| pool.alloc(len)).collect::<Result<Vec<_>>>();
    let (mut sources, mut targets) = (allocate()?, allocate()?);
    // The sources are still being written when the batch is enqueued, and again after it.
    sources.iter_mut().zip(1..).try_for_each(|(it, byte)| fill_slowly(it, byte, &stream))?;
    Buffer::copy_batch(&mut targets, &sources, &stream)?;
    sources.iter_mut().try_for_each(|it| it.fill(0, &stream))?;
    targets
        .iter()
        .zip(1..)
        .try_for_each(|(it, byte)| ensure_holds(it, &vec![byte; it.len()], &other))
}

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

fn a_callback_follows_its_work(source: &Arc<dyn Source>, [stream, _]: [Stream; 2]) -> Verdict {
    let (mut buffer, (bell, rings)) = (pool_of(source, 1)?.alloc(LARGE)?, mpsc::channel());
    fill_slowly(&mut buffer, 4, &stream)?;
    let event = stream.live_queue()?.record()?;
    // A backend need not have callbacks.
    let is_promised = event.wake_when_complete(Waker::from(Arc::new(Bell(bell))));
    // Some backends work only while they are waited for, so this one gets a moment to ring by itself.
    let has_rung = rings.recv_timeout(Duration::from_millis(20)).is_ok();
    ensure(!has_rung || event.query()?, "the callback came before its event had completed")?;
    ensure(event.wait(Some(PATIENCE))?, "the event did not complete in time")?;
    ensure(!is_promised || has_rung || rings.recv_timeout(PATIENCE).is_ok(), "no callback came")
}
