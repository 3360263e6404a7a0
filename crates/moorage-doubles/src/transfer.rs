//! Fills and copies.

use std::ops::Range;

use moorage::Address;

use crate::entry::entries;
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
    fn end(&self, start: usize, len: usize) -> Outcome<End> {
        if self.block(start).is_none() && self.range(start).is_none() {
            return require(start != 0, INVALID_VALUE).map(|()| End::Pageable(Address(start)));
        }
        // A copy crosses between GPUs, where a kernel cannot.
        self.check_access(u8::MAX, start, len).map(|()| End::Known(start))
    }
}

fn fill(start: usize, value: u8, len: usize, stream: usize) -> Outcome {
    let mut locked = state();
    locked.current()?;
    let gpu = locked.line(stream)?.gpu;
    locked.check_access(1 << gpu, start, len)?;
    locked.enqueue(stream, move || {
        let bytes = vec![value; len.min(STEP)];
        steps(len).for_each(|step| state().write(start + step.start, &bytes[..step.len()]));
    })
}

/// As with a driver, pageable memory is read before this returns, and written before it too.
///
/// # Safety
///
/// An end that the driver does not know is host memory of that length.
unsafe fn copy(to: usize, from: usize, len: usize, stream: usize) -> Outcome {
    let mut locked = state();
    locked.current()?;
    if len == 0 {
        return Ok(());
    }
    let capturing = locked.line(stream)?.capture.is_some();
    let (target, mut source) = (locked.end(to, len)?, locked.end(from, len)?);
    let blocks = matches!(target, End::Pageable(_)) && !capturing;
    if let (End::Pageable(at), false) = (&source, blocks || capturing) {
        // SAFETY: the caller vouches for it.
        source = End::Staged(unsafe { std::slice::from_raw_parts(at.as_ptr(), len) }.to_vec());
    }
    locked.enqueue(stream, move || {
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

entries! {
    fn cuMemsetD8Async(start: usize, value: u8, len: usize, stream: usize) {
        fill(start, value, len, stream)
    }

    fn hipMemsetAsync(start: usize, value: i32, len: usize, stream: usize) {
        fill(start, value as u8, len, stream)
    }

    fn cuMemsetD8_v2(start: usize, value: u8, len: usize) {
        fill(start, value, len, 0)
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

    fn hipMemcpyAsync(to: usize, from: usize, len: usize, direction: u32, stream: usize) {
        require(direction <= 4, INVALID_VALUE)?;
        // SAFETY: the caller passes valid ranges.
        unsafe { copy(to, from, len, stream) }
    }
}
