//! Fills and copies.

use std::ops::Range;

use moorage::Address;

use crate::context::gpu_of;
use crate::device::gpu_numbered;
use crate::entry::{Out, entries};
use crate::graph::Footprint;
use crate::settings::{SETTINGS, is_cuda};
use crate::state::{State, state};
use crate::status::*;
use crate::stream::synchronize;

/// Work gives up the lock after this many bytes, so that other calls go on meanwhile.
const STEP: usize = 256 << 10;

fn steps(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(STEP).map(move |start| start..len.min(start + STEP))
}

/// One end of a copy.
enum End {
    Known(usize),
    Pageable(Address),
    /// What pageable memory held when the copy was enqueued.
    Staged(Vec<u8>),
}

impl State {
    /// An end that `gpu` reads or writes.
    fn end(&self, gpu: usize, start: usize, len: usize) -> Outcome<End> {
        if self.block(start).is_none() && self.range(start).is_none() {
            return require(start != 0, INVALID_VALUE).map(|()| End::Pageable(Address(start)));
        }
        self.check_copy(gpu, start, len).map(|()| End::Known(start))
    }

    fn is_on_host(&self, end: &End) -> bool {
        let End::Known(start) = end else { return true };
        self.block(*start).is_some_and(|(_, block)| block.sort.is_host())
    }
}

/// Writes `count` copies of a value of `N` bytes, to an address that is aligned for it.
fn fill<const N: usize>(start: usize, value: [u8; N], count: usize, stream: usize) -> Outcome {
    let len = count.checked_mul(N).filter(|_| start.is_multiple_of(N)).ok_or(INVALID_VALUE)?;
    let mut locked = state();
    locked.current()?;
    let gpu = locked.line(stream)?.gpu;
    locked.check_fill(gpu, start, len)?;
    locked.enqueue_touching(stream, Footprint::writing(start, len), move || {
        let bytes = value.repeat(len.min(STEP) / N);
        steps(len).for_each(|step| state().write(start + step.start, &bytes[..step.len()]));
    })
}

/// A copy that the stream's own GPU makes.
///
/// # Safety
///
/// An end that the driver does not know is host memory of that length.
unsafe fn copy(to: usize, from: usize, len: usize, stream: usize) -> Outcome {
    let gpu = state().line(stream)?.gpu;
    // SAFETY: the caller's promise.
    unsafe { copy_between((to, gpu), (from, gpu), len, stream) }
}

/// Copies between two addresses, each with the GPU that touches it.
///
/// As with a driver, pageable memory is read before this returns, and written before it too. CUDA
/// also finishes every copy from host to host.
///
/// # Safety
///
/// As for [`copy`].
unsafe fn copy_between(
    (to, writer): (usize, usize),
    (from, reader): (usize, usize),
    len: usize,
    stream: usize,
) -> Outcome {
    let mut locked = state();
    locked.current()?;
    if len == 0 {
        return Ok(());
    }
    let capturing = locked.line(stream)?.capture.is_some();
    let (target, mut source) = (locked.end(writer, to, len)?, locked.end(reader, from, len)?);
    if matches!(target, End::Known(_)) {
        locked.check_writable(writer, to, len)?;
    }
    let stays_on_host = locked.is_on_host(&target) && locked.is_on_host(&source);
    let blocks = !capturing && (matches!(target, End::Pageable(_)) || is_cuda() && stays_on_host);
    if let (End::Pageable(at), false) = (&source, blocks || capturing) {
        // SAFETY: the caller vouches for it.
        source = End::Staged(unsafe { std::slice::from_raw_parts(at.as_ptr(), len) }.to_vec());
    }
    let footprint = Footprint { reads: from..from + len, writes: to..to + len };
    locked.enqueue_touching(stream, footprint, move || {
        let mut bounce = vec![0; len.min(STEP)];
        for step in steps(len) {
            let (offset, bytes) = (step.start, &mut bounce[..step.len()]);
            match &source {
                End::Known(start) => state().read(start + offset, bytes),
                End::Staged(staged) => bytes.copy_from_slice(&staged[step]),
                // SAFETY: the caller is still waiting, or keeps it for the life of its graph.
                End::Pageable(at) => unsafe {
                    bytes.as_mut_ptr().copy_from(at.offset(offset).as_ptr(), bytes.len());
                },
            }
            match &target {
                // SAFETY: as above.
                End::Pageable(at) => unsafe {
                    at.offset(offset).as_ptr::<u8>().copy_from(bytes.as_ptr(), bytes.len());
                },
                _ => state().write(to + offset, bytes),
            }
        }
    })?;
    drop(locked);
    if blocks { synchronize(stream) } else { Ok(()) }
}

/// `CUmemcpyAttributes`.
#[repr(C)]
struct CopyAttributes {
    source_order: u32,
    _hints: [u32; 4],
    _flags: u32,
}

const IN_STREAM_ORDER: u32 = 1;

/// Enqueues the copies last first, since a driver may run them in any order.
///
/// # Safety
///
/// Each list has `count` items, and each copy is as [`copy`] needs.
unsafe fn copy_batch(
    lists: [*const usize; 3],
    count: usize,
    attributes: (Option<&CopyAttributes>, Option<&usize>, usize),
    stream: usize,
) -> Outcome {
    let (Some(attributes), Some(0), 1) = attributes else { return Err(INVALID_VALUE) };
    require(count > 0 && lists.iter().all(|list| !list.is_null()), INVALID_VALUE)?;
    if attributes.source_order != IN_STREAM_ORDER {
        crash("a batched copy may read its sources before the stream has written them");
    }
    let mut locked = state();
    let line = locked.line(stream)?;
    require(!line.is_legacy(), INVALID_VALUE)?;
    // Unlike other refusals, this one leaves the capture intact.
    require(line.capture.is_none(), CAPTURE_UNSUPPORTED)?;
    drop(locked);
    // SAFETY: the caller's promise.
    unsafe {
        let [targets, sources, lens] = lists.map(|list| std::slice::from_raw_parts(list, count));
        (0..count).rev().try_for_each(|it| copy(targets[it], sources[it], lens[it], stream))
    }
}

entries! {
    fn cuMemsetD8Async(start: usize, value: u8, len: usize, stream: usize) {
        fill(start, [value], len, stream)
    }

    fn cuMemsetD32Async(start: usize, value: u32, count: usize, stream: usize) {
        fill(start, value.to_ne_bytes(), count, stream)
    }

    fn cuStreamWriteValue32_v2(stream: usize, at: usize, value: u32, flags: u32) {
        // The one flag drops a memory barrier.
        require(flags <= 1, INVALID_VALUE)?;
        fill(at, value.to_ne_bytes(), 1, stream)
    }

    fn hipMemsetAsync(start: usize, value: i32, len: usize, stream: usize) {
        fill(start, [value as u8], len, stream)
    }

    fn cuMemsetD8_v2(start: usize, value: u8, len: usize) {
        fill(start, [value], len, 0)
    }

    fn cuMemcpyAsync | cuMemcpyHtoDAsync_v2 | cuMemcpyDtoHAsync_v2 | cuMemcpyDtoDAsync_v2(
        to: usize,
        from: usize,
        len: usize,
        stream: usize,
    ) {
        // SAFETY: the caller passes valid ranges.
        unsafe { copy(to, from, len, stream) }
    }

    fn cuMemcpy | cuMemcpyHtoD_v2 | cuMemcpyDtoH_v2 | cuMemcpyDtoD_v2(
        to: usize,
        from: usize,
        len: usize,
    ) {
        // SAFETY: the caller passes valid ranges.
        unsafe { copy(to, from, len, 0) }.and_then(|()| synchronize(0))
    }

    fn cuMemcpyBatchAsync(
        targets: *const usize,
        sources: *const usize,
        lens: *const usize,
        count: usize,
        attributes: Option<&CopyAttributes>,
        first_copies: Option<&usize>,
        attribute_count: usize,
        failed: Out<usize>,
        stream: usize,
    ) {
        // An older driver lacks the symbol, which one library cannot play.
        require(SETTINGS.version >= (12, 8), NOT_SUPPORTED)?;
        failed.offer(usize::MAX);
        let attributes = (attributes, first_copies, attribute_count);
        // SAFETY: the caller passes valid lists of valid ranges.
        unsafe { copy_batch([targets, sources, lens], count, attributes, stream) }
    }

    fn cuMemcpyPeerAsync(
        to: usize,
        to_context: usize,
        from: usize,
        from_context: usize,
        len: usize,
        stream: usize,
    ) {
        let (to, from) = ((to, gpu_of(to_context)?), (from, gpu_of(from_context)?));
        state().line(stream)?.refuse_if_capturing(CAPTURE_UNSUPPORTED)?;
        // SAFETY: the caller passes valid ranges.
        unsafe { copy_between(to, from, len, stream) }
    }

    fn hipMemcpyPeerAsync(
        to: usize,
        to_device: i32,
        from: usize,
        from_device: i32,
        len: usize,
        stream: usize,
    ) {
        let (to, from) = ((to, gpu_numbered(to_device)?), (from, gpu_numbered(from_device)?));
        if state().line(stream)?.capture.is_some() {
            crash("HIP runs a peer copy at once, and leaves it out of the graph");
        }
        // SAFETY: the caller passes valid ranges.
        unsafe { copy_between(to, from, len, stream) }
    }

    fn hipMemcpyAsync(to: usize, from: usize, len: usize, direction: u32, stream: usize) {
        require(direction <= 4, INVALID_VALUE)?;
        // SAFETY: the caller passes valid ranges.
        unsafe { copy(to, from, len, stream) }
    }
}
