//! Allocating and freeing for callers who keep only the address. As in `alloc.rs`, each call tries its
//! warm case first.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::device::fences_of_unseen_work;
pub(crate) use moorage::pool::ByAddress;
use moorage::{Address, Buffer, Error, Fence};

use crate::alloc::{alloc_warm, free, rarely};
use crate::arguments::{give, required};
use crate::buffer_handle::OwnedBuffer;
use crate::pool::moorage_pool;
use crate::status::{Outcome, guard, moorage_status};
use crate::stream_handle::StreamRef;
use crate::this_thread::warm;

impl moorage_pool {
    /// Runs `work` on the buffer from `moorage_pool_malloc` in which `address` lies, if there is one.
    /// Its release waits meanwhile.
    pub(crate) fn with_buffer_at<R>(
        &self,
        address: Address,
        work: impl FnOnce(&mut Buffer) -> R,
    ) -> Option<R> {
        self.by_address.with_buffer_around(address, work)
    }

    #[inline(always)]
    pub(crate) fn malloc(
        &self,
        size: usize,
        alignment: usize,
        stream: StreamRef,
        flags: u32,
    ) -> Outcome<*mut c_void> {
        let buffer = self.alloc(size, alignment, stream, flags)?;
        if buffer.is_empty() {
            return Ok(std::ptr::null_mut());
        }
        let address = buffer.address();
        self.by_address.insert(buffer);
        Ok(address.as_ptr())
    }

    /// Frees a buffer that was taken from the table, behind what `hold` adds. On failure it goes back.
    #[inline(always)]
    pub(crate) fn free_behind(
        &self,
        mut buffer: Buffer,
        hold: impl FnOnce(&mut Buffer) -> Outcome,
    ) -> Outcome {
        match hold(&mut buffer) {
            Ok(()) => Ok(()),
            Err(cause) => {
                self.by_address.insert(buffer);
                Err(cause)
            }
        }
    }

    fn release(&self, address: *mut c_void, hold: impl FnOnce(&mut Buffer) -> Outcome) -> Outcome {
        if address.is_null() {
            return Ok(());
        }
        let address = Address::of(address);
        self.free_behind(
            self.by_address.remove(address).ok_or(Error::UnknownAddress(address))?,
            hold,
        )
    }
}

fn hold_for_stream(buffer: &mut Buffer, stream: StreamRef) -> Outcome {
    Ok(stream.optional()?.map_or(Ok(()), |stream| buffer.hold_for_stream(stream))?)
}

/// The ends of the work that any stream has so far.
pub(crate) fn fences_of_device(buffer: &Buffer) -> moorage::Result<Vec<Fence>> {
    match fences_of_unseen_work(buffer.memory_type()) {
        // Static objects are destroyed after the driver, and in forked children. No work is left there.
        Err(Error::ShutDown | Error::Forked) => Ok(Vec::new()),
        fences => fences,
    }
}

pub(crate) fn hold_for_device(buffer: &mut Buffer) -> Outcome {
    fences_of_device(buffer)?.into_iter().for_each(|fence| buffer.hold_until(fence));
    Ok(())
}

/// As moorage_pool_alloc, for callers who keep only the address. With a `stream`, use the memory in
/// that stream's order. A size of 0 gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_malloc(
    pool: Option<&moorage_pool>,
    size: usize,
    alignment: usize,
    stream: StreamRef,
    flags: u32,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    let (pool, address) = match (pool, flags, address) {
        (Some(pool), 0, Some(address)) => (pool, address),
        (pool, flags, address) => {
            return rarely!(malloc_slowly(pool, size, alignment, stream, flags, address));
        }
    };
    if let Some(thread) = warm()
        && let Some(buffer) = alloc_warm(thread, pool, size, alignment, stream)
    {
        address.write(buffer.address().as_ptr());
        return match thread.insert(&pool.by_address, buffer) {
            Some(refused) => rarely!(keep_slowly(pool, refused.into())),
            None => moorage_status::MOORAGE_OK,
        };
    }
    rarely!(malloc_slowly(Some(pool), size, alignment, stream, 0, Some(address)))
}

#[inline(never)]
extern "C" fn keep_slowly(pool: &moorage_pool, buffer: OwnedBuffer) -> moorage_status {
    guard(|| {
        buffer.0.into_iter().for_each(|buffer| pool.by_address.insert(buffer));
        Ok(())
    })
}

#[inline(never)]
extern "C" fn malloc_slowly(
    pool: Option<&moorage_pool>,
    size: usize,
    alignment: usize,
    stream: StreamRef,
    flags: u32,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(
        address,
        #[inline(always)]
        || required(pool, "pool")?.malloc(size, alignment, stream, flags),
    )
}

/// Frees what moorage_pool_malloc gave, or null. It is reused only after the work that `stream` has
/// so far. After a failure the memory is still yours.
///
/// A null `stream` is not the GPU's default stream: it says that your own work on the memory has
/// finished. If it may not have, wrap that stream, or call moorage_pool_release_after_device.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_release(
    pool: Option<&moorage_pool>,
    address: *mut c_void,
    stream: StreamRef,
) -> moorage_status {
    let (Some(thread), Some(pool)) = (warm(), pool) else {
        return rarely!(release_slowly(pool, address, stream));
    };
    let Some(mut buffer) = thread.remove(&pool.by_address, Address::of(address)) else {
        return rarely!(release_slowly(Some(pool), address, stream));
    };
    if stream.is_null() {
        return free(thread, buffer);
    }
    match stream.in_table() {
        Some(stream) if thread.hold_for_stream(&mut buffer, stream) => free(thread, buffer),
        _ => rarely!(free_on_slowly(pool, buffer.into(), stream)),
    }
}

#[inline(never)]
extern "C" fn free_on_slowly(
    pool: &moorage_pool,
    buffer: OwnedBuffer,
    stream: StreamRef,
) -> moorage_status {
    guard(|| pool.free_behind(required(buffer.0, "buffer")?, |it| hold_for_stream(it, stream)))
}

#[inline(never)]
extern "C" fn release_slowly(
    pool: Option<&moorage_pool>,
    address: *mut c_void,
    stream: StreamRef,
) -> moorage_status {
    guard(|| required(pool, "pool")?.release(address, |buffer| hold_for_stream(buffer, stream)))
}

/// As moorage_pool_release, but as safe as cudaFree and hipFree: the memory is reused only after the work
/// that every stream has so far. For device memory those are the streams of its own GPU and of the
/// current one, and for pinned and managed memory those of every GPU in use.
///
/// From CUDA 12.5 that records an event. On HIP and older CUDA it synchronises, and so blocks. Like
/// cudaFree, either spoils a graph capture, unless a capture scope is open: the memory then waits for the
/// end of all scopes. For memory that is not CUDA's, HIP's or the simulator's it waits for nothing.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_release_after_device(
    pool: Option<&moorage_pool>,
    address: *mut c_void,
) -> moorage_status {
    guard(|| required(pool, "pool")?.release(address, hold_for_device))
}

#[cfg(test)]
mod tests {
    use moorage::backend::sim::Sim;
    use moorage::{Kind, Pool};

    use super::*;

    /// Whether a capture's second `malloc` gets the bytes of its first.
    fn reuses_in_a_capture(kind: Kind) -> moorage::Result<bool> {
        let sim = Sim::new();
        let pool = Pool::builder(sim.source(kind)?).build()?;
        let pool = moorage_pool::from(pool);
        let stream = sim.foreign_stream()?;
        let malloc = || {
            let mut address = MaybeUninit::new(std::ptr::null_mut());
            let status = moorage_pool_malloc(
                Some(&pool),
                64,
                0,
                StreamRef::leaked(&stream),
                0,
                Some(&mut address),
            );
            assert_eq!(status, moorage_status::MOORAGE_OK);
            // SAFETY: it began initialised.
            unsafe { address.assume_init() }
        };
        let release = |address| {
            let status = moorage_pool_release(Some(&pool), address, StreamRef::leaked(&stream));
            assert_eq!(status, moorage_status::MOORAGE_OK);
        };
        sim.begin_capture(&stream)?;
        let first = malloc();
        release(first);
        let second = malloc();
        let _graph = sim.end_capture(&stream)?;
        release(second);
        Ok(first == second)
    }

    #[test]
    fn a_capture_reuses_only_memory_that_the_cpu_cannot_write() -> moorage::Result<()> {
        assert!(reuses_in_a_capture(Kind::Device)? && !reuses_in_a_capture(Kind::Pinned)?);
        Ok(())
    }
}
