//! Device objects with twins on the host.

pub mod uses;

mod kept;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use moorage::backend::host::Host;
use moorage::device::fences_of_unseen_work;
use moorage::memory::Vendor;
use moorage::typed::ShadowPool;
use moorage::{Address, Device, Fence, Kind, MemoryType, Pool, Stream};

use self::kept::KeptTwins;
use crate::arguments::{create, give, offer, required};
use crate::buffer::abandoned_fence;
use crate::pool::moorage_pool;
use crate::status::{Outcome, guard, moorage_status};
use crate::stream_handle::StreamRef;

/// C takes it for granted that memory suits any type, as malloc's does.
const LEAST_ALIGNMENT: usize = 16;

/// Objects in device memory, each with a twin of the same layout on the host. In its calls, a null
/// stream is the default stream of the objects' GPU. Other devices have none, so there it is one
/// that the pool makes. The output for an object or a twin may be null.
#[derive(Debug)]
pub struct moorage_shadow_pool {
    objects: ShadowPool,
    kept: KeptTwins,
    /// Where the objects live.
    memory: MemoryType,
    /// Made by the first call with a null stream.
    default_stream: Option<Stream>,
    /// Whether a use has ended, with no allocation or other use since. Such a caller tells of its kernels.
    knows_of_kernels: bool,
}

impl moorage_shadow_pool {
    fn new(device: &Pool, host: Pool) -> Outcome<Self> {
        Ok(Self {
            // C keeps twins' addresses, and copies them with no guard.
            objects: ShadowPool::new(device.clone(), host)?.fence_all_twins(),
            kept: KeptTwins::default(),
            memory: device.memory_type(),
            default_stream: None,
            knows_of_kernels: false,
        })
    }

    fn device(&self) -> moorage::Result<Device> {
        match self.memory {
            MemoryType { vendor: Vendor::System, .. } => Ok(Device::host()),
            MemoryType { vendor, device, .. } => Device::open(&format!("{vendor}:{device}")),
        }
    }

    fn stream_or_default(&mut self, stream: StreamRef) -> Outcome<Stream> {
        if let Some(stream) = stream.optional()?.or(self.default_stream.as_ref()) {
            return Ok(stream.clone());
        }
        let device = self.device()?;
        let stream = match device.as_gpu() {
            // SAFETY: the default stream lasts as long as its GPU.
            Some(gpu) => unsafe { gpu.foreign_stream(0) },
            None => device.stream(),
        }?;
        Ok(self.default_stream.insert(stream).clone())
    }

    /// Kernels follow pointers to the objects from streams that the pool has never seen.
    fn wait_for_unseen_work(&mut self) -> moorage::Result<()> {
        // A kernel that runs until this thread stops it would make the wait endless, so it needs a cause.
        if self.knows_of_kernels || self.objects.is_empty() {
            return Ok(());
        }
        let fences = fences_of_unseen_work(self.memory);
        let fences = fences.inspect_err(|_| self.objects.hold_until(&abandoned_fence()))?;
        // If the wait fails, these fences go back to the pools with the objects.
        fences.iter().for_each(|fence| self.objects.hold_until(fence));
        fences.iter().try_for_each(Fence::wait)
    }
}

/// Takes objects from `device` and twins from `host`. With pinned twins every copy is asynchronous,
/// so your own copy of a twin reads it only when the copy runs: leave the twin alone until then.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_pool_create(
    device: Option<&moorage_pool>,
    host: Option<&moorage_pool>,
    pool: Option<&mut MaybeUninit<*mut moorage_shadow_pool>>,
) -> moorage_status {
    create(pool, || {
        let (device, host) = (required(device, "device")?, required(host, "host")?);
        moorage_shadow_pool::new(&device.pool, host.pool.clone())
    })
}

/// As moorage_shadow_pool_create, with pageable twins as NCCL has. The driver reads such a twin
/// before your cudaMemcpyAsync or hipMemcpyAsync returns, so you may write it again at once.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_pool_create_pageable(
    device: Option<&moorage_pool>,
    pool: Option<&mut MaybeUninit<*mut moorage_shadow_pool>>,
) -> moorage_status {
    create(pool, || {
        let device = required(device, "device")?;
        moorage_shadow_pool::new(&device.pool, Pool::builder(Host::source(Kind::Host)?).build()?)
    })
}

/// Ends a shadow pool, with all its objects. Their memory is reused only after their transfers and uses.
///
/// It does not block if no object is left, or if a use has ended since the last allocation and no other
/// has begun. Otherwise it knows nothing of your kernels, so it waits for all the work that the objects'
/// CUDA or HIP GPU has so far, on any stream. If that fails, their memory is never reused.
///
/// As cudaFree would, the wait spoils a graph capture on the GPU, unless it is in a capture scope. While
/// one of those is open it does not wait, and the memory stays out of use until that work is over.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_pool_destroy(pool: Option<Box<moorage_shadow_pool>>) {
    guard(|| Ok(pool.map_or(Ok(()), |mut pool| pool.wait_for_unseen_work())?));
}

/// Allocates an object with both halves zeroed, the device's by `stream`. It waits for no transfer.
/// Both are aligned to 16 bytes, or to `alignment` if that is more. Size 0 gives null for both.
///
/// Asking for the twin marks it as changed, as moorage_shadow_edit does.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_alloc(
    pool: Option<&mut moorage_shadow_pool>,
    size: usize,
    alignment: usize,
    stream: StreamRef,
    object: Option<&mut MaybeUninit<*mut c_void>>,
    twin: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    guard(|| {
        let pool = required(pool, "pool")?;
        if alignment != 0 && !alignment.is_power_of_two() {
            return Err(moorage::Error::Alignment(alignment).into());
        }
        let (mut on_device, mut on_host) = (null_mut(), null_mut());
        if size != 0 {
            let stream = pool.stream_or_default(stream)?;
            let alignment = alignment.max(LEAST_ALIGNMENT);
            let address = pool.objects.alloc_bytes(size, alignment, &stream)?.address();
            pool.knows_of_kernels = false;
            on_device = address.as_ptr();
            if twin.is_some() {
                on_host = pool.objects.twin_ptr(address)?.cast();
                pool.objects.mark_changed(address)?;
            }
        }
        offer(object, on_device);
        offer(twin, on_host);
        Ok(())
    })
}

/// Frees an object, or null. Both its halves are reused only after the work that `stream` has so far,
/// which needs no moorage_shadow_begin_use.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_release(
    pool: Option<&mut moorage_shadow_pool>,
    object: *mut c_void,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let pool = required(pool, "pool")?;
        if !object.is_null() {
            let (shadow, stream) =
                (pool.objects.find(Address::of(object))?, pool.stream_or_default(stream)?);
            pool.objects.free(shadow, &stream)?;
            pool.kept.forget(shadow.address());
        }
        Ok(())
    })
}

/// How many objects it has. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_count(pool: Option<&moorage_shadow_pool>) -> usize {
    pool.map_or(0, |pool| pool.objects.len())
}

/// The bytes of an object. A null object gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_size(
    pool: Option<&moorage_shadow_pool>,
    object: *const c_void,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(size, || {
        let objects = &required(pool, "pool")?.objects;
        Ok(if object.is_null() { 0 } else { objects.twin_ptr(Address::of(object))?.len() })
    })
}

/// Runs the body of a function whose output may be null.
fn offer_twin<T>(
    twin: Option<&mut MaybeUninit<T>>,
    find: impl FnOnce() -> Outcome<T>,
) -> moorage_status {
    guard(|| find().map(|found| offer(twin, found)))
}

/// An object's twin once its downloads have finished, or null for a null object.
fn downloaded_twin(
    pool: Option<&moorage_shadow_pool>,
    object: *const c_void,
) -> Outcome<*mut c_void> {
    let (objects, address) = (&required(pool, "pool")?.objects, Address::of(object));
    if object.is_null() {
        return Ok(null_mut());
    }
    objects.twin(address)?;
    Ok(objects.twin_ptr(address)?.cast())
}

/// An object's twin, to read. It waits for downloads. A null object gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_twin(
    pool: Option<&moorage_shadow_pool>,
    object: *const c_void,
    twin: Option<&mut MaybeUninit<*const c_void>>,
) -> moorage_status {
    offer_twin(twin, || Ok(downloaded_twin(pool, object)?.cast_const()))
}

/// As ncclShadowPoolToHost: an object's twin, for you to write and to copy to the device yourself.
/// It is not marked as changed, and it waits only for downloads. A null object gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_to_host(
    pool: Option<&moorage_shadow_pool>,
    object: *const c_void,
    twin: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    offer_twin(twin, || downloaded_twin(pool, object))
}

/// An object's twin, to write. It waits for transfers, and marks the twin as changed, so the next
/// upload replaces what the device has written there. A null object gives null.
///
/// You may keep the pointer, and write again once an upload has run: the next one finds the change.
/// After a download of the object, call this again.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_edit(
    pool: Option<&mut moorage_shadow_pool>,
    object: *const c_void,
    twin: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    offer_twin(twin, || {
        let (objects, address) = (&mut required(pool, "pool")?.objects, Address::of(object));
        if object.is_null() {
            return Ok(null_mut());
        }
        objects.twin_mut(address)?;
        Ok(objects.twin_ptr(address)?.cast())
    })
}

/// Copies a twin to the device, asynchronously. A null `object` means all that are marked as changed,
/// or were written since their last upload. To find those, the pool keeps a copy of each twin that was
/// marked and uploaded, and compares them all.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_upload(
    pool: Option<&mut moorage_shadow_pool>,
    object: *const c_void,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let pool = required(pool, "pool")?;
        let stream = pool.stream_or_default(stream)?;
        match object.is_null() {
            true => pool.kept.upload_changed(&mut pool.objects, &stream),
            false => pool.kept.upload(&mut pool.objects, Address::of(object), &stream),
        }
    })
}

/// Copies an object over its twin, asynchronously. A null `object` means all.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_download(
    pool: Option<&mut moorage_shadow_pool>,
    object: *const c_void,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let pool = required(pool, "pool")?;
        let stream = pool.stream_or_default(stream)?;
        match object.is_null() {
            true => pool.kept.download_all(&mut pool.objects, &stream),
            false => pool.kept.download(&mut pool.objects, Address::of(object), &stream),
        }
    })
}
