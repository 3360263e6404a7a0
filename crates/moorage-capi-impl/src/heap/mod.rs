//! The symmetric heap, by local addresses as in OpenSHMEM: its handle, and its collectives.

mod addresses;
pub mod atomics;
pub mod options;
pub mod transfers;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use moorage::memory::Span;
use moorage::symmetric::{Accessor, KernelView, Symmetric, SymmetricHeap};
use moorage::{ByteSize, Error, MemoryType};

use self::addresses::Addresses;
use self::options::moorage_heap_options;
use crate::arguments::{array, create, give, read_versioned, required};
use crate::descriptor::moorage_descriptor;
use crate::group::moorage_group;
use crate::status::{Outcome, guard, invalid, moorage_status};
use crate::stream::fence::moorage_fence;

/// Memory at the same offset on every rank. Calls that take it without const are collective: if
/// ranks differ or one fails, all get an error. But a rank that passes a null handle or output, or
/// malformed options, fails alone and leaves the others waiting. A timeout poisons the heap.
///
/// As under SHMEM_THREAD_MULTIPLE, other threads may make the const calls during a collective, and
/// are not held up by it. A second collective meanwhile is MOORAGE_BUSY. Only moorage_heap_destroy
/// needs the heap to itself.
#[derive(Debug)]
pub struct moorage_heap {
    /// For every call that is not collective.
    heap: Accessor,
    addresses: Addresses,
    /// Whether the options promise that the local side of a put or get is never device memory.
    has_only_host_data: bool,
    /// The device memory for which the heap was given a stream.
    copied: Mutex<Vec<MemoryType>>,
    owner: Mutex<SymmetricHeap>,
    /// Stands in for a bad address, so that the other ranks learn of it too.
    stale: Symmetric,
}

/// Where a heap is mapped, for kernels. moorage/kernel_view.h defines it.
#[derive(Debug)]
pub struct moorage_kernel_view;

/// Begins a collective. The pointer is not `&mut`, since other threads have the heap too.
///
/// `heap` is null or live.
unsafe fn enter<'a>(
    heap: *mut moorage_heap,
) -> Outcome<(&'a moorage_heap, MutexGuard<'a, SymmetricHeap>)> {
    // SAFETY: the caller's promise.
    let it = required(unsafe { heap.as_ref() }, "heap")?;
    match it.owner.try_lock() {
        Ok(owner) => Ok((it, owner)),
        Err(TryLockError::Poisoned(owner)) => Ok((it, owner.into_inner())),
        Err(TryLockError::WouldBlock) => Err(Error::Busy("another collective of this rank").into()),
    }
}

impl moorage_heap {
    fn note(&self, allocation: Symmetric) -> Outcome<*mut c_void> {
        if allocation.is_empty() {
            return Ok(std::ptr::null_mut());
        }
        let address =
            required(self.heap.ptr(allocation, self.heap.rank())?, "this rank's address")?;
        self.addresses.insert(address.addr(), allocation);
        Ok(address.cast())
    }

    fn whole(&self, address: *mut c_void) -> Symmetric {
        let unknown = if address.is_null() { Symmetric::empty() } else { self.stale };
        self.addresses.starting_at(address.addr()).unwrap_or(unknown)
    }

    /// From `address` to the end of its allocation.
    #[inline(always)]
    fn rest(&self, address: *const c_void) -> Outcome<Symmetric> {
        Ok(self.addresses.rest(address)?)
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
        let options = unsafe { read_versioned(options) }?;
        // SAFETY: as above.
        let mut owner = unsafe { options.builder(required(group, "group")?) }?.build()?;
        let stale = owner.malloc(1)?;
        owner.free(stale)?;
        Ok(moorage_heap {
            heap: owner.accessor(),
            addresses: Addresses::default(),
            has_only_host_data: options.has_only_host_data(),
            copied: Mutex::default(),
            owner: Mutex::new(owner),
            stale,
        })
    })
}

/// Frees the heap once every rank has called it, and ends the handle. After a failure the handle
/// is gone too, and the memory stays mapped. Your own transfers must have finished.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_destroy(heap: Option<Box<moorage_heap>>) -> moorage_status {
    guard(|| {
        let Some(moorage_heap { heap, owner, .. }) = heap.map(|it| *it) else { return Ok(()) };
        drop(heap);
        Ok(owner.into_inner().unwrap_or_else(PoisonError::into_inner).destroy()?)
    })
}

/// shmem_malloc. A size of 0 gives null at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_malloc(
    heap: *mut moorage_heap,
    size: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    // SAFETY: `heap` is null or live.
    unsafe { moorage_heap_align(heap, 0, size, address) }
}

/// shmem_align, up to 2 MiB. `alignment` may be 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_align(
    heap: *mut moorage_heap,
    alignment: usize,
    size: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        // SAFETY: `heap` is null or live.
        let (it, mut owner) = unsafe { enter(heap) }?;
        it.note(owner.align(alignment.max(1), size)?)
    })
}

/// shmem_calloc.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_calloc(
    heap: *mut moorage_heap,
    count: usize,
    size: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        // SAFETY: `heap` is null or live.
        let (it, mut owner) = unsafe { enter(heap) }?;
        // A product that overflows still takes part in the collective, which refuses it.
        it.note(owner.calloc(count.saturating_mul(size))?)
    })
}

/// Makes `count` allocations in one collective: all or none. `alignments` may be null, and each may
/// be 0. A size of 0 gives null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_alloc_many(
    heap: *mut moorage_heap,
    sizes: *const usize,
    alignments: *const usize,
    count: usize,
    addresses: *mut *mut c_void,
) -> moorage_status {
    guard(|| {
        if addresses.is_null() && count != 0 {
            return Err(invalid("addresses is null"));
        }
        // SAFETY: each array is null or has `count` elements.
        let (sizes, alignments) = unsafe {
            let given = if alignments.is_null() { 0 } else { count };
            (array(sizes, count, "sizes")?, array(alignments, given, "alignments")?)
        };
        let alignment_of = |at| alignments.get(at).map_or(1, |&it: &usize| it.max(1));
        let requests: Vec<_> = (0..count).map(|at| (sizes[at], alignment_of(at))).collect();
        // SAFETY: `heap` is null or live.
        let (it, mut owner) = unsafe { enter(heap) }?;
        let noted = owner.alloc_many(&requests)?.into_iter().map(|allocation| it.note(allocation));
        let noted = noted.collect::<Outcome<Vec<_>>>()?;
        // SAFETY: `addresses` has room for `count`.
        noted.into_iter().enumerate().for_each(|(at, it)| unsafe { addresses.add(at).write(it) });
        Ok(())
    })
}

/// shmem_realloc. On failure `old` is as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_realloc(
    heap: *mut moorage_heap,
    old: *mut c_void,
    size: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        // SAFETY: `heap` is null or live.
        let (it, mut owner) = unsafe { enter(heap) }?;
        let allocation = owner.realloc(it.whole(old), size)?;
        it.addresses.remove(old.addr());
        it.note(allocation)
    })
}

/// shmem_free. A null `address` needs nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_release(
    heap: *mut moorage_heap,
    address: *mut c_void,
) -> moorage_status {
    guard(|| {
        // SAFETY: `heap` is null or live.
        let (it, mut owner) = unsafe { enter(heap) }?;
        owner.free(it.whole(address))?;
        it.addresses.remove(address.addr());
        Ok(())
    })
}

/// Makes host memory that each rank has already, such as its globals, symmetric until the heap is
/// destroyed. Ranks give one size, at any addresses, and the bytes keep their contents. Keep them
/// mapped until moorage_heap_destroy has succeeded.
///
/// Without UCX peers cannot map the range: moorage_heap_ptr gives null for them, each operation is a
/// system call or two, and atomics are atomic with the heap's own but not with the CPU's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_make_symmetric(
    heap: *mut moorage_heap,
    address: *mut c_void,
    size: usize,
) -> moorage_status {
    guard(|| {
        // SAFETY: `heap` is null or live.
        let (it, mut owner) = unsafe { enter(heap) }?;
        let span = Span::host(std::ptr::slice_from_raw_parts(address.cast(), size));
        // SAFETY: the promise in the comment above. The heap refuses what the CPU cannot write.
        it.note(unsafe { owner.make_symmetric(span) }?).map(drop)
    })
}

/// Adds a segment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_grow(heap: *mut moorage_heap, size: usize) -> moorage_status {
    // SAFETY: `heap` is null or live.
    guard(|| Ok(unsafe { enter(heap) }?.1.grow(ByteSize(size))?))
}

/// shmem_barrier_all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_barrier(heap: *mut moorage_heap) -> moorage_status {
    // SAFETY: `heap` is null or live.
    guard(|| Ok(unsafe { enter(heap) }?.1.barrier()?))
}

/// shmem_my_pe. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_rank(heap: Option<&moorage_heap>) -> usize {
    heap.map_or(0, |it| it.heap.rank())
}

/// shmem_n_pes. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_ranks(heap: Option<&moorage_heap>) -> usize {
    heap.map_or(0, |it| it.heap.ranks())
}

/// The bytes of this rank's segments. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_capacity(heap: Option<&moorage_heap>) -> usize {
    heap.map_or(0, |it| it.heap.capacity())
}

/// The bytes that allocations take of them. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_allocated(heap: Option<&moorage_heap>) -> usize {
    heap.map_or(0, |it| it.heap.allocated())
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

/// Notes this rank's own work on the allocation that `address` lies in, such as a kernel. Releasing or
/// resizing that, and destroying the heap, wait for the fence. Its handle stays yours.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_heap_hold_until(
    heap: Option<&moorage_heap>,
    address: *const c_void,
    fence: Option<&moorage_fence>,
) -> moorage_status {
    guard(|| {
        let it = required(heap, "heap")?;
        Ok(it.heap.hold_until(it.rest(address)?, required(fence, "fence")?.0.clone())?)
    })
}

/// Fills the struct with which a kernel does what moorage_heap_ptr does. It knows the segments that
/// the heap has now, so take a new one after the heap has grown. It has room for 16 of them, and for
/// 128 mapped parts that lie at no fixed stride, as those of UCX and of GPU IPC handles do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_heap_kernel_view(
    heap: Option<&moorage_heap>,
    view: *mut moorage_kernel_view,
) -> moorage_status {
    // SAFETY: `view` is null or has room for the header's struct, which is laid out as this one.
    let view = unsafe { view.cast::<MaybeUninit<KernelView>>().as_mut() };
    give(view, || Ok(required(heap, "heap")?.heap.kernel_view()?))
}

const _: () =
    assert!(size_of::<KernelView>() == 1552, "the size of the struct in moorage/kernel_view.h");
