//! Puts and gets, whose local side may be any memory, and their order.

use std::ffi::c_void;

use moorage::memory::Span;
use moorage::symmetric::{Signal, Symmetric, SymmetricHeap};
use moorage::{Address, Batch, Device, MemoryType};

use super::atomics::{MOORAGE_ATOMIC_ADD, MOORAGE_ATOMIC_SET};
use super::moorage_heap;
use crate::arguments::{bytes, bytes_mut, lock, required};
use crate::request::batch::{Members, moorage_batch};
use crate::status::{Outcome, guard, invalid, moorage_status};

impl moorage_heap {
    /// The local side of a transfer.
    #[inline(always)]
    fn local(&self, data: *const c_void, len: usize) -> Outcome<Span> {
        let address = Address::of(data);
        if !data.is_null() && (self.has_only_host_data || Device::is_plainly_host(address)) {
            return Ok(Span { address, len, memory: MemoryType::HOST });
        }
        Ok(Span { address, len, memory: self.look_up(address, len)? })
    }

    /// The memory at any address. If that is a device's and outside the heap, the heap gets a stream for it.
    #[inline(never)]
    fn look_up(&self, address: Address, len: usize) -> Outcome<MemoryType> {
        if address.0 == 0 {
            return Err(invalid(format!("{len} bytes at {address} are no array")));
        }
        if let Some(memory) = self.heap.memory_at(address) {
            return Ok(memory);
        }
        let Some((device, memory)) = Device::holding(address)? else { return Ok(MemoryType::HOST) };
        let mut copied = lock(&self.copied);
        if !copied.contains(&memory) {
            self.heap.copy_with(&device.stream()?);
            copied.push(memory);
        }
        Ok(memory)
    }
}

/// Runs the body of a put or a get, unless it has no bytes.
#[inline(always)]
fn transfer(
    heap: Option<&moorage_heap>,
    data: *const c_void,
    size: usize,
    body: impl FnOnce(&moorage_heap, Span) -> Outcome,
) -> moorage_status {
    guard(
        #[inline(always)]
        || {
            let it = required(heap, "heap")?;
            if size == 0 { Ok(()) } else { body(it, it.local(data, size)?) }
        },
    )
}

/// shmem_putmem, within one allocation. A size of 0 does nothing. `data` is free again when it
/// returns, and the write has arrived after moorage_heap_flush.
///
/// `data` may be memory of CUDA, HIP or the simulator, whose kernels must have finished. Then the
/// call includes a flush, and after a failure the bytes may still be in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_put(
    heap: Option<&moorage_heap>,
    target: *mut c_void,
    data: *const c_void,
    size: usize,
    rank: usize,
) -> moorage_status {
    // SAFETY: `data` has `size` bytes, which stay until the flush.
    transfer(
        heap,
        data,
        size,
        #[inline(always)]
        |it, local| unsafe {
            if local.memory.is_cpu_accessible() {
                return Ok(it.heap.put(it.rest(target)?, bytes(data, size)?, rank)?);
            }
            it.heap.start_put_span(it.rest(target)?, local, rank)?;
            Ok(it.heap.flush()?)
        },
    )
}

/// shmem_getmem, within one allocation. A size of 0 does nothing. `data` may be device memory, as
/// for moorage_heap_put.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_get(
    heap: Option<&moorage_heap>,
    data: *mut c_void,
    source: *const c_void,
    size: usize,
    rank: usize,
) -> moorage_status {
    // SAFETY: `data` has `size` bytes, which stay until the flush.
    transfer(
        heap,
        data,
        size,
        #[inline(always)]
        |it, local| unsafe {
            if local.memory.is_cpu_accessible() {
                return Ok(it.heap.get(it.rest(source)?, bytes_mut(data, size)?, rank)?);
            }
            it.heap.start_get_span(it.rest(source)?, local, rank)?;
            Ok(it.heap.flush()?)
        },
    )
}

/// shmem_putmem_nbi: as moorage_heap_put, but `data` is read where it lies. Leave it alone until
/// moorage_heap_flush has succeeded. A network card copies nothing if `data` is symmetric, or is
/// registered with the domain of the options' `ucx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_start_put(
    heap: Option<&moorage_heap>,
    target: *mut c_void,
    data: *const c_void,
    size: usize,
    rank: usize,
) -> moorage_status {
    // SAFETY: the promise in the comment above.
    transfer(heap, data, size, |it, local| unsafe {
        Ok(it.heap.start_put_span(it.rest(target)?, local, rank)?)
    })
}

/// shmem_getmem_nbi: as moorage_heap_start_put, in the other direction.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_start_get(
    heap: Option<&moorage_heap>,
    data: *mut c_void,
    source: *const c_void,
    size: usize,
    rank: usize,
) -> moorage_status {
    // SAFETY: as for `moorage_heap_start_put`.
    transfer(heap, data, size, |it, local| unsafe {
        Ok(it.heap.start_get_span(it.rest(source)?, local, rank)?)
    })
}

/// `batch` is null, or has the size that it states and valid arrays.
unsafe fn transfer_batch(
    heap: Option<&moorage_heap>,
    address: *const c_void,
    batch: *const moorage_batch,
    start: impl FnOnce(&SymmetricHeap, Symmetric, Batch) -> moorage::Result<()>,
) -> moorage_status {
    guard(|| {
        // SAFETY: the caller's promise.
        let (it, mut members) = (required(heap, "heap")?, unsafe { Members::of(batch) }?);
        for span in
            members.batch().spans().into_iter().filter(|span| span.len != 0 && span.memory.is_gpu())
        {
            if !lock(&it.copied).contains(&span.memory) {
                it.look_up(span.address, span.len)?;
            }
        }
        Ok(start(&it.heap, it.rest(address)?, members.batch())?)
    })
}

/// As moorage_heap_start_put, of a batch's buffers one after another. It first waits for their
/// earlier work, and flushes if that is a loan. They are on loan until moorage_heap_flush, and may be
/// freed at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_start_put_batch(
    heap: Option<&moorage_heap>,
    target: *mut c_void,
    batch: *const moorage_batch,
    rank: usize,
) -> moorage_status {
    // SAFETY: `batch` is null or valid.
    unsafe {
        transfer_batch(heap, target, batch, |it, part, batch| it.start_put_batch(part, batch, rank))
    }
}

/// As moorage_heap_start_put_batch, into buffers that the batch may write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_start_get_batch(
    heap: Option<&moorage_heap>,
    batch: *const moorage_batch,
    source: *const c_void,
    rank: usize,
) -> moorage_status {
    // SAFETY: `batch` is null or valid.
    unsafe {
        transfer_batch(heap, source, batch, |it, part, batch| it.start_get_batch(part, batch, rank))
    }
}

/// shmem_putmem_signal: moorage_heap_put, and then MOORAGE_ATOMIC_SET or MOORAGE_ATOMIC_ADD of
/// `value` on `rank`'s copy of `word`. Whoever sees the signal sees this data. A size of 0 only signals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_put_with_signal(
    heap: Option<&moorage_heap>,
    target: *mut c_void,
    data: *const c_void,
    size: usize,
    word: *mut u64,
    value: u64,
    operation: u32,
    rank: usize,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        let signal = match operation {
            MOORAGE_ATOMIC_SET => Signal::Set(value),
            MOORAGE_ATOMIC_ADD => Signal::Add(value),
            _ => return Err(invalid("a signal is MOORAGE_ATOMIC_SET or MOORAGE_ATOMIC_ADD")),
        };
        let (heap, word) = (&it.heap, it.word(word)?);
        if size == 0 {
            return Ok(heap.put_with_signal(word, &[], word, signal, rank)?);
        }
        let (target, local) = (it.rest(target)?, it.local(data, size)?);
        // SAFETY: `data` has `size` bytes, and either call has finished with them when it succeeds.
        Ok(unsafe {
            match local.memory.is_cpu_accessible() {
                true => heap.put_with_signal(target, bytes(data, size)?, word, signal, rank),
                false => heap.put_span_with_signal(target, local, word, signal, rank),
            }
        }?)
    })
}

/// shmem_fence: this rank's earlier puts arrive before its later puts and atomics. It blocks for
/// those that a network or a stream still has.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_fence(heap: Option<&moorage_heap>) -> moorage_status {
    guard(|| Ok(required(heap, "heap")?.heap.fence()?))
}

/// shmem_quiet: blocks until this rank's puts and gets have arrived. It also serves peers.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_flush(heap: Option<&moorage_heap>) -> moorage_status {
    guard(|| {
        let heap = &required(heap, "heap")?.heap;
        Ok(heap.flush().and_then(|()| heap.progress())?)
    })
}

/// Serves peers without blocking. Over UCX, call it in a loop that spins on memory by itself.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_progress(heap: Option<&moorage_heap>) -> moorage_status {
    guard(|| Ok(required(heap, "heap")?.heap.progress()?))
}
