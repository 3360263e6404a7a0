//! Device objects with twins on the host.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::Address;
use moorage::typed::ShadowPool;

use crate::arguments::{create, give, offer, required};
use crate::buffer::{abandoned_fence, leaves_work_unfenced};
use crate::pool::moorage_pool;
use crate::status::{destroy, guard, moorage_status};
use crate::stream_handle::StreamRef;

/// Objects in device memory, each with a twin of the same layout on the host.
#[derive(Debug)]
pub struct moorage_shadow_pool(ShadowPool);

/// Takes objects from `device` and twins from `host`, which should be pinned.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_pool_create(
    device: Option<&moorage_pool>,
    host: Option<&moorage_pool>,
    pool: Option<&mut MaybeUninit<*mut moorage_shadow_pool>>,
) -> moorage_status {
    create(pool, || {
        let (device, host) = (required(device, "device")?, required(host, "host")?);
        Ok(moorage_shadow_pool(ShadowPool::new(device.pool.clone(), host.pool.clone())?))
    })
}

/// Ends a shadow pool, with all its objects.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_pool_destroy(pool: Option<Box<moorage_shadow_pool>>) {
    destroy(pool);
}

/// Allocates an object with both halves zeroed. `alignment` may be 0. `twin` may be null; if it is
/// not, this is also a moorage_shadow_edit.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_alloc(
    pool: Option<&mut moorage_shadow_pool>,
    size: usize,
    alignment: usize,
    stream: StreamRef,
    object: Option<&mut MaybeUninit<*mut c_void>>,
    twin: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(object, || {
        let (pool, stream) = (&mut required(pool, "pool")?.0, stream.required()?);
        let address = pool.alloc_bytes(size, alignment.max(1), stream)?.address();
        if twin.is_some() {
            offer(twin, pool.twin_mut(address)?.as_mut_ptr().cast());
        }
        Ok(address.as_ptr())
    })
}

/// Frees an object, or null. Its memory is reused only after the work that `stream` has so far.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_release(
    pool: Option<&mut moorage_shadow_pool>,
    object: *mut c_void,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let (pool, stream) = (&mut required(pool, "pool")?.0, stream.required()?);
        if object.is_null() {
            Ok(())
        } else {
            Ok(pool.free(pool.find(Address::of(object))?, stream)?)
        }
    })
}

/// An object's twin, to read. It waits for downloads.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_twin(
    pool: Option<&moorage_shadow_pool>,
    object: *const c_void,
    twin: Option<&mut MaybeUninit<*const c_void>>,
) -> moorage_status {
    give(twin, || Ok(required(pool, "pool")?.0.twin(Address::of(object))?.as_ptr().cast()))
}

/// An object's twin, to write until the next transfer. It waits for transfers, and marks it changed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_edit(
    pool: Option<&mut moorage_shadow_pool>,
    object: *const c_void,
    twin: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(twin, || Ok(required(pool, "pool")?.0.twin_mut(Address::of(object))?.as_mut_ptr().cast()))
}

/// Copies a twin to the device, asynchronously. A null `object` means all that are changed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_upload(
    pool: Option<&mut moorage_shadow_pool>,
    object: *const c_void,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let (pool, stream) = (&mut required(pool, "pool")?.0, stream.required()?);
        Ok(match object.is_null() {
            true => pool.upload_changed(stream).map(drop),
            false => pool.upload(pool.find(Address::of(object))?, stream),
        }?)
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
        let (pool, stream) = (&mut required(pool, "pool")?.0, stream.required()?);
        Ok(match object.is_null() {
            true => pool.download_all(stream),
            false => pool.download(pool.find(Address::of(object))?, stream),
        }?)
    })
}

/// As moorage_buffer_begin_use, for every object.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_begin_use(
    pool: Option<&mut moorage_shadow_pool>,
    stream: StreamRef,
) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.0.use_on(stream.required()?).map(drop)?))
}

/// As moorage_buffer_end_use, for every object.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_end_use(
    pool: Option<&mut moorage_shadow_pool>,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let pool = &mut required(pool, "pool")?.0;
        let fenced = pool.use_on(stream.required()?).map(drop);
        if leaves_work_unfenced(&fenced) {
            pool.hold_until(&abandoned_fence());
        }
        Ok(fenced?)
    })
}
