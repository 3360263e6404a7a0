//! The symmetric heap, by local addresses as in OpenSHMEM.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::backend::gpu::Share;
use moorage::backend::shm::Shm;
use moorage::backend::ucx::Ucx;
use moorage::symmetric::{Symmetric, SymmetricHeap, SymmetricHeapBuilder};
use moorage::{Address, ByteSize, Device, Error};

use crate::arguments::{
    bytes, bytes_mut, create, give, offer, read_versioned, required, timeout, unless_zero,
};
use crate::descriptor::moorage_descriptor;
use crate::device::moorage_device;
use crate::domain::moorage_domain;
use crate::group::moorage_group;
use crate::status::{Outcome, guard, invalid, moorage_status};

/// Ranks on one machine map each other's memory.
pub const MOORAGE_TRANSPORT_SHM: u64 = 0;
/// Ranks reach each other's host memory through UCX.
pub const MOORAGE_TRANSPORT_UCX: u64 = 1;

/// Memory at the same offset on every rank. Calls that take it without const are collective: if
/// ranks differ or one fails, all get an error. But a rank that passes a null handle or output, or
/// malformed options, fails alone and leaves the others waiting. A timeout poisons the heap.
#[derive(Debug)]
pub struct moorage_heap {
    heap: SymmetricHeap,
    by_address: BTreeMap<usize, Symmetric>,
    /// Stands in for a bad address, so that the other ranks learn of it too.
    stale: Symmetric,
}

/// A heap's options.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_heap_options {
    /// sizeof(moorage_heap_options).
    pub struct_size: usize,
    /// A MOORAGE_TRANSPORT.
    pub transport: u64,
    /// A GPU, for a heap in its memory. The default is the host.
    pub device: *const moorage_device,
    /// The bytes on each rank. The default is SHMEM_SYMMETRIC_SIZE, or 64 MiB.
    pub size: usize,
    /// The total up to which it adds segments when it is full. The default is none.
    pub grow_to: usize,
    /// How long to wait for other ranks. The default is a minute, and negative is for ever.
    pub timeout_ms: i64,
    /// Your own transport, to register each segment with for moorage_heap_descriptor.
    pub domain: *const moorage_domain,
}

fn builder_on(
    group: &moorage_group,
    transport: u64,
    device: &Device,
) -> Outcome<SymmetricHeapBuilder> {
    let (files, ranks) = (group.passes_files, Arc::clone(&group.group));
    let sharing = match (transport, device.name(), device.as_gpu(), device.as_sim()) {
        (MOORAGE_TRANSPORT_UCX, "host", ..) => {
            return Ok(SymmetricHeap::on_network(ranks, Arc::new(Ucx::open()?)));
        }
        (MOORAGE_TRANSPORT_SHM, "host", ..) if files => Shm::sharing(),
        (MOORAGE_TRANSPORT_SHM, "host", ..) => Shm::sharing_by_key(),
        (MOORAGE_TRANSPORT_SHM, _, Some(gpu), _) if files => {
            gpu.sharing(Share::File).or_else(|_| gpu.sharing(Share::Handle))?
        }
        (MOORAGE_TRANSPORT_SHM, _, Some(gpu), _) => gpu.sharing(Share::Handle)?,
        (MOORAGE_TRANSPORT_SHM, _, _, Some(sim)) => sim.sharing(),
        (_, name, ..) => {
            return Err(invalid(format!("transport {transport} cannot carry a heap on {name}")));
        }
    };
    Ok(SymmetricHeap::on_shared(ranks, sharing).stream(&device.stream()?))
}

impl moorage_heap {
    fn note(&mut self, allocation: Symmetric) -> Outcome<*mut c_void> {
        if allocation.is_empty() {
            return Ok(std::ptr::null_mut());
        }
        let address =
            required(self.heap.ptr(allocation, self.heap.rank())?, "this rank's address")?;
        self.by_address.insert(address.addr(), allocation);
        Ok(address.cast())
    }

    fn whole(&self, address: *mut c_void) -> Symmetric {
        let unknown = if address.is_null() { Symmetric::empty() } else { self.stale };
        self.by_address.get(&address.addr()).copied().unwrap_or(unknown)
    }

    /// From `address` to the end of its allocation.
    fn rest(&self, address: *const c_void) -> Outcome<Symmetric> {
        let below = self.by_address.range(..=address.addr()).next_back();
        let rest = below.and_then(|(start, whole)| whole.view(address.addr() - start..).ok());
        Ok(rest
            .filter(|rest| !rest.is_empty())
            .ok_or(Error::UnknownAddress(Address::of(address)))?)
    }

    fn word(&self, address: *const u64) -> Outcome<Symmetric<u64>> {
        Ok(self.rest(address.cast())?.view(..8)?.cast()?)
    }
}

/// Makes a heap. `options` may be null. Collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_create(
    group: Option<&moorage_group>,
    options: *const moorage_heap_options,
    heap: Option<&mut MaybeUninit<*mut moorage_heap>>,
) -> moorage_status {
    create(heap, || {
        // SAFETY: `options` is null, or has the size that it states and valid pointers.
        let (device, domain, options) = unsafe {
            let options = read_versioned(options)?;
            (options.device.as_ref(), options.domain.as_ref(), options)
        };
        let device = device.map_or_else(Device::host, |device| device.0.clone());
        let mut builder = builder_on(required(group, "group")?, options.transport, &device)?
            .grow_to(ByteSize(options.grow_to));
        builder = unless_zero(builder, options.size, |it, size| it.size(ByteSize(size)));
        builder = unless_zero(builder, options.timeout_ms as usize, |it, _| {
            it.timeout(timeout(options.timeout_ms))
        });
        // SAFETY: the user's transport finishes with the heap before it is destroyed.
        let mut heap = domain
            .into_iter()
            .fold(builder, |it, by| unsafe { it.expose(Arc::clone(&by.0)) })
            .build()?;
        let stale = heap.malloc(1)?;
        heap.free(stale)?;
        Ok(moorage_heap { heap, by_address: BTreeMap::new(), stale })
    })
}

/// Frees the heap once every rank has called it, and ends the handle. After a failure the handle
/// is gone too, and the memory stays mapped. Your own transfers must have finished.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_destroy(heap: Option<Box<moorage_heap>>) -> moorage_status {
    guard(|| Ok(heap.map_or(Ok(()), |mut it| it.heap.destroy())?))
}

/// shmem_malloc. A size of 0 gives null at once.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_malloc(
    heap: Option<&mut moorage_heap>,
    size: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    moorage_heap_align(heap, 0, size, address)
}

/// shmem_align, up to 2 MiB. `alignment` may be 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_align(
    heap: Option<&mut moorage_heap>,
    alignment: usize,
    size: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        let it = required(heap, "heap")?;
        let allocation = it.heap.align(alignment.max(1), size)?;
        it.note(allocation)
    })
}

/// shmem_calloc.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_calloc(
    heap: Option<&mut moorage_heap>,
    count: usize,
    size: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        let it = required(heap, "heap")?;
        // A product that overflows still takes part in the collective, which refuses it.
        let allocation = it.heap.calloc(count.saturating_mul(size))?;
        it.note(allocation)
    })
}

/// shmem_realloc. On failure `old` is as it was.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_realloc(
    heap: Option<&mut moorage_heap>,
    old: *mut c_void,
    size: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        let it = required(heap, "heap")?;
        let allocation = it.heap.realloc(it.whole(old), size)?;
        it.by_address.remove(&old.addr());
        it.note(allocation)
    })
}

/// shmem_free. A null `address` needs nothing.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_release(
    heap: Option<&mut moorage_heap>,
    address: *mut c_void,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        it.heap.free(it.whole(address))?;
        it.by_address.remove(&address.addr());
        Ok(())
    })
}

/// Adds a segment.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_grow(
    heap: Option<&mut moorage_heap>,
    size: usize,
) -> moorage_status {
    guard(|| Ok(required(heap, "heap")?.heap.grow(ByteSize(size))?))
}

/// shmem_barrier_all.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_barrier(heap: Option<&mut moorage_heap>) -> moorage_status {
    guard(|| Ok(required(heap, "heap")?.heap.barrier()?))
}

/// The bytes of the allocation that `address` lies in.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_size(
    heap: Option<&moorage_heap>,
    address: *const c_void,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(size, || required(heap, "heap").and_then(|it| Ok(it.heap.size_of(it.rest(address)?)?)))
}

/// shmem_ptr: where loads and stores reach `rank`'s copy, or null if they do not.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_ptr(
    heap: Option<&moorage_heap>,
    address: *const c_void,
    rank: usize,
    remote: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(remote, || {
        let it = required(heap, "heap")?;
        Ok(it.heap.ptr(it.rest(address)?, rank)?.map_or(std::ptr::null_mut(), <*mut u8>::cast))
    })
}

/// What a transport needs to reach `size` bytes of `rank`'s copy.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_descriptor(
    heap: Option<&moorage_heap>,
    address: *const c_void,
    size: usize,
    rank: usize,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(descriptor, || {
        let it = required(heap, "heap")?;
        Ok(moorage_descriptor(it.heap.descriptor(it.rest(address)?.view(..size)?, rank)?))
    })
}

/// shmem_putmem, within one allocation. `data` is host memory. A size of 0 does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_put(
    heap: Option<&moorage_heap>,
    target: *mut c_void,
    data: *const c_void,
    size: usize,
    rank: usize,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        if size == 0 {
            return Ok(());
        }
        // SAFETY: `data` has `size` bytes.
        Ok(it.heap.put(it.rest(target)?, unsafe { bytes(data, size) }?, rank)?)
    })
}

/// shmem_getmem, within one allocation. `data` is host memory. A size of 0 does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_get(
    heap: Option<&moorage_heap>,
    data: *mut c_void,
    source: *const c_void,
    size: usize,
    rank: usize,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        if size == 0 {
            return Ok(());
        }
        // SAFETY: `data` has `size` bytes.
        Ok(it.heap.get(it.rest(source)?, unsafe { bytes_mut(data, size) }?, rank)?)
    })
}

/// Adds to `rank`'s copy of a word, atomically, and gives what it held. `old` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_fetch_add(
    heap: Option<&moorage_heap>,
    word: *mut u64,
    value: u64,
    rank: usize,
    old: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        Ok(it.heap.fetch_add(it.word(word)?, value, rank).map(|held| offer(old, held))?)
    })
}

/// Replaces `rank`'s copy of a word if it holds `expected`, atomically, and gives what it held.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_compare_swap(
    heap: Option<&moorage_heap>,
    word: *mut u64,
    expected: u64,
    value: u64,
    rank: usize,
    old: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(old, || {
        required(heap, "heap")
            .and_then(|it| Ok(it.heap.compare_swap(it.word(word)?, expected, value, rank)?))
    })
}

/// Waits until this rank's copy of a word is from `least` to `most`, and gives it. A negative
/// timeout is for ever. `value` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_wait_until(
    heap: Option<&moorage_heap>,
    word: *const u64,
    least: u64,
    most: u64,
    timeout_ms: i64,
    value: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        let within = |value| (least..=most).contains(&value);
        offer(value, it.heap.wait_until(it.word(word)?, timeout(timeout_ms), within)?);
        Ok(())
    })
}

/// shmem_quiet: blocks until this rank's puts have arrived. It also lets the transport serve peers.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_flush(heap: Option<&moorage_heap>) -> moorage_status {
    guard(|| {
        required(heap, "heap")
            .and_then(|it| Ok(it.heap.flush().and_then(|()| it.heap.progress())?))
    })
}
