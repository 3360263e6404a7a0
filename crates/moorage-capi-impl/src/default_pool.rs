//! The process's own pools, one for each GPU and kind, which stand in for cudaMalloc and its kin.
//!
//! They are never dropped, so that no destructor calls a driver that has shut down.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock};

use moorage::backend::cuda::Cuda;
use moorage::backend::hip::Hip;
use moorage::pool::{Growth, Warm};
use moorage::{Address, Buffer, Device, Error, Kind, Pool};

use crate::arguments::{give, lock, offer};
use crate::by_address::{hold_for_device, moorage_pool_malloc};
use crate::device::kind_of;
use crate::pool::moorage_pool;
use crate::status::{Outcome, guard, moorage_status};
use crate::stream_handle::StreamRef;

/// Where default memory comes from. It is chosen once.
enum Choice {
    Fixed(Device),
    CurrentGpu { driver: &'static str, current: fn() -> moorage::Result<u32> },
}

impl Choice {
    fn get() -> moorage::Result<&'static Self> {
        static CHOICE: OnceLock<Choice> = OnceLock::new();
        if let Some(choice) = CHOICE.get() {
            return Ok(choice);
        }
        let is_named = std::env::var_os("MOORAGE_DEVICE").is_some_and(|name| !name.is_empty());
        let choice = if !is_named && Cuda::count().is_ok() {
            Self::CurrentGpu { driver: "cuda", current: Cuda::current }
        } else if !is_named && Hip::count().is_ok() {
            Self::CurrentGpu { driver: "hip", current: Hip::current }
        } else {
            Self::Fixed(Device::best()?)
        };
        Ok(CHOICE.get_or_init(|| choice))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    kind: Kind,
    /// 0 where the device is fixed, and for pageable memory, which is no GPU's.
    gpu: u32,
    /// Whether each buffer is an allocation of the driver's, which goes back when it is freed.
    is_direct: bool,
}

/// A link of a list that only grows, so that threads read it without a lock.
struct DefaultPool {
    key: Key,
    pool: moorage_pool,
    next: OnceLock<Box<DefaultPool>>,
}

static FIRST: OnceLock<Box<DefaultPool>> = OnceLock::new();

fn all() -> impl Iterator<Item = &'static DefaultPool> {
    std::iter::successors(FIRST.get(), |it| it.next.get()).map(|it| &**it)
}

/// The pool of the GPU that is current now.
fn current_pool(kind: u32, is_direct: bool) -> Outcome<&'static moorage_pool> {
    static MAKING: Mutex<()> = Mutex::new(());
    let (kind, choice) = (kind_of(kind.into())?, Choice::get()?);
    let gpu = match choice {
        Choice::CurrentGpu { current, .. } if kind != Kind::Host => current()?,
        _ => 0,
    };
    let key = Key { kind, gpu, is_direct };
    let find = || all().find(|it| it.key == key).map(|it| &it.pool);
    if let Some(pool) = find() {
        return Ok(pool);
    }
    let _alone = lock(&MAKING);
    if let Some(pool) = find() {
        return Ok(pool);
    }
    let device = match choice {
        _ if kind == Kind::Host => Device::host(),
        Choice::Fixed(device) => device.clone(),
        Choice::CurrentGpu { driver, .. } => Device::open(&format!("{driver}:{gpu}"))?,
    };
    let builder = Pool::builder(device.source(kind)?);
    let pool = if is_direct { builder.growth(Growth::PassThrough) } else { builder }.build()?;
    let pool = moorage_pool::from(pool);
    let end = all().last().map_or(&FIRST, |last| &last.next);
    Ok(&end.get_or_init(|| Box::new(DefaultPool { key, pool, next: OnceLock::new() })).pool)
}

/// Takes a buffer from whichever default pool has it.
fn take(address: Address) -> Outcome<(&'static DefaultPool, Buffer)> {
    // A full search of the wrong pool would disturb other threads, so that comes second.
    let on_own_shelf =
        |it: &'static DefaultPool| Some((it, Warm::get().remove(&it.pool.by_address, address)?));
    let anywhere = |it: &'static DefaultPool| Some((it, it.pool.by_address.remove(address)?));
    let found = all().find_map(on_own_shelf).or_else(|| all().find_map(anywhere));
    Ok(found.ok_or(Error::UnknownAddress(address))?)
}

/// The default pool of one MOORAGE_KIND. There is one for each GPU and kind in the whole process, and
/// it lasts as long. This gives that of the GPU that is current on the calling thread, unless
/// MOORAGE_DEVICE named a device at the first call. Without a GPU it is that of the best device.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_default_pool(
    kind: u32,
    pool: Option<&mut MaybeUninit<*const moorage_pool>>,
) -> moorage_status {
    give(pool, || current_pool(kind, false).map(std::ptr::from_ref))
}

/// Whether moorage_default_pool gave it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_is_default(pool: *const moorage_pool) -> bool {
    all().any(|it| std::ptr::eq(&it.pool, pool))
}

/// moorage_pool_malloc on moorage_default_pool(kind). Free it with moorage_default_release.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_default_malloc(
    kind: u32,
    size: usize,
    alignment: usize,
    stream: StreamRef,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    let mut pool = None;
    match guard(|| current_pool(kind, false).map(|it| pool = Some(it))) {
        moorage_status::MOORAGE_OK => {
            moorage_pool_malloc(pool, size, alignment, stream, 0, address)
        }
        failed => failed,
    }
}

/// As moorage_default_malloc, but each call is one of the driver's, as with cudaMalloc: the memory can
/// have an IPC handle, and moorage_default_release waits for the GPU and gives it back at once.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_direct_malloc(
    kind: u32,
    size: usize,
    alignment: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || current_pool(kind, true)?.malloc(size, alignment, StreamRef::NULL, 0))
}

/// Frees null, or memory by address from any default pool, whichever GPU is current. With a `stream` it is
/// moorage_pool_release, and without one moorage_pool_release_after_device.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_default_release(
    address: *mut c_void,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let stream = stream.optional()?;
        if address.is_null() {
            return Ok(());
        }
        let (DefaultPool { key, pool, .. }, buffer) = take(Address::of(address))?;
        pool.free_behind(buffer, |buffer| {
            match stream {
                Some(stream) => buffer.hold_for_stream(stream)?,
                None => hold_for_device(buffer)?,
            }
            // Where it cannot be waited for now, a later call gives it back.
            let _ = key.is_direct.then(|| buffer.wait());
            Ok(())
        })?;
        let _ = key.is_direct.then(|| pool.pool.trim());
        Ok(())
    })
}

/// moorage_pool_trim on every default pool. Call it when the driver's own allocator runs out.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_default_trim(
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        let trimmed: Vec<_> = all().map(|it| it.pool.pool.trim()).collect();
        offer(released, trimmed.into_iter().sum::<moorage::Result<_>>()?);
        Ok(())
    })
}
