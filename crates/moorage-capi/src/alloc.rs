//! Allocating and freeing: the calls whose every instruction counts.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::pool::Request;
use moorage::{Address, Buffer, Error};

use crate::arguments::{give, lock, required, timeout, unless_zero};
use crate::block_pool::moorage_block_pool;
use crate::buffer_handle::OwnedBuffer;
use crate::pool::moorage_pool;
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};
use crate::stream_handle::StreamRef;

/// Fill the new memory with zeros: on the stream if there is one, or else by the CPU.
pub const MOORAGE_ALLOC_ZEROED: u32 = 1;
/// For contents that must last from one launch of a graph to the next, as those of an input do.
pub const MOORAGE_ALLOC_LASTING: u32 = 2;

impl moorage_pool {
    fn alloc(
        &self,
        size: usize,
        alignment: usize,
        stream: StreamRef,
        flags: u32,
    ) -> Outcome<Buffer> {
        let request = unless_zero(Request::new(size), alignment, Request::aligned);
        let request = stream.optional()?.into_iter().fold(request, Request::on);
        // C writes such memory through a bare pointer, which a graph's temporaries would overwrite.
        let lasts =
            flags & MOORAGE_ALLOC_LASTING != 0 || self.pool.memory_type().is_cpu_accessible();
        let request = if lasts { request.lasting() } else { request };
        match flags & !MOORAGE_ALLOC_LASTING {
            0 => Ok(self.pool.alloc_with(request)?),
            MOORAGE_ALLOC_ZEROED => Ok(self.pool.alloc_with(request.zeroed())?),
            _ => Err(invalid(format!("{flags} is no combination of MOORAGE_ALLOC flags"))),
        }
    }
}

/// Allocates a buffer. `alignment` may be 0. With a `stream`, which may be null, it can reuse bytes
/// on which that stream still has work.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_alloc(
    pool: Option<&moorage_pool>,
    size: usize,
    alignment: usize,
    stream: StreamRef,
    flags: u32,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    give(buffer, || required(pool, "pool")?.alloc(size, alignment, stream, flags).map(Into::into))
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
    give(address, || {
        let pool = required(pool, "pool")?;
        let buffer = pool.alloc(size, alignment, stream, flags)?;
        if buffer.is_empty() {
            return Ok(std::ptr::null_mut());
        }
        let address = buffer.address();
        lock(&pool.by_address.0).insert(address, buffer);
        Ok(address.as_ptr())
    })
}

/// Frees what moorage_pool_malloc gave, or null. It is reused only after the work that `stream` has
/// so far. With a null `stream`, your own work on it must have finished. After a failure the
/// memory is still yours.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_release(
    pool: Option<&moorage_pool>,
    address: *mut c_void,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let (by_address, address) = (&required(pool, "pool")?.by_address.0, Address::of(address));
        if address.0 == 0 {
            return Ok(());
        }
        let stream = stream.optional()?;
        let mut buffer = lock(by_address).remove(&address).ok_or(Error::UnknownAddress(address))?;
        let fenced = stream.map_or(Ok(()), |stream| buffer.use_on(stream).map(drop));
        if fenced.is_err() {
            lock(by_address).insert(address, buffer);
        }
        Ok(fenced?)
    })
}

/// Takes a block. At the quota it waits for one: not at all with 0, and for ever if negative. It
/// returns MOORAGE_TIMEOUT if none comes. It waits likewise where a budget or the driver is short
/// and memory may yet come back, and then returns MOORAGE_OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_acquire(
    pool: Option<&moorage_block_pool>,
    timeout_ms: i64,
    block: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    give(block, || Ok(required(pool, "pool")?.0.acquire_timeout(timeout(timeout_ms))?.into()))
}

/// Frees a buffer without blocking. Its bytes are not reused before the work on them has finished.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_free(buffer: OwnedBuffer) {
    destroy(buffer);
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
        let pool = moorage_pool { pool, by_address: Default::default() };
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
