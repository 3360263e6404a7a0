//! The registration cache, for memory that no pool owns.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::memory::{Inspector, Span};
use moorage::region::{Cached, Region, RegistrationCache, RegistrationCacheBuilder};
use moorage::{Access, ByteSize, Descriptor, MemoryType, Ticket};

use super::memory::{moorage_memory_type, moorage_span, span_at};
use super::{give_loan, moorage_region};
use crate::arguments::{create, give, read_versioned, required, unless_zero, write_versioned};
use crate::descriptor::moorage_descriptor;
use crate::device::moorage_device;
use crate::domain::{access_of, moorage_domain, moorage_domains, native_handle};
use crate::loan::moorage_ticket;
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

/// Have the kernel report when host memory is unmapped, moved or discarded, so that nobody need
/// invalidate it. This starts one thread for the rest of the process, costs each look-up a system
/// call, and needs userfaultfd of Linux 5.11.
pub const MOORAGE_CACHE_WATCH: u64 = 1;
/// Where held entries fill a limit, register for the one transfer instead of failing.
pub const MOORAGE_CACHE_SOFT_LIMITS: u64 = 2;
/// Keep nothing, so that each look-up registers for its one transfer.
pub const MOORAGE_CACHE_KEEP_NOTHING: u64 = 4;

/// Keeps the registrations of memory that someone else allocated, for the next transfer. A hit takes
/// no lock. After fork the child may only destroy it.
#[derive(Debug)]
pub struct moorage_cache {
    pub(super) cache: Arc<RegistrationCache>,
    inspector: Option<Arc<dyn Inspector>>,
}

/// A registration from a cache. It stays for as long as this handle, even if it is invalidated.
#[derive(Debug)]
pub struct moorage_cached {
    /// Before the cache, from which it borrows.
    found: Found<'static>,
    _cache: Arc<RegistrationCache>,
}

/// What a look-up gives.
#[derive(Debug)]
pub(super) enum Found<'a> {
    Entry(Cached<'a>),
    /// For no bytes, which the cache does not take.
    Empty(Box<Region>),
}

/// A cache's options.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_cache_options {
    /// sizeof(moorage_cache_options).
    pub struct_size: usize,
    /// The most registrations at once, held ones included. The default is 4096, and the most 2^22.
    pub max_entries: usize,
    /// The most bytes registered at once. The default is 16 GiB. A larger range is registered for its
    /// one transfer.
    pub max_bytes: usize,
    /// MOORAGE_CACHE flags, combined with |.
    pub flags: u64,
    /// A device whose driver is asked about its memory at each look-up. Its device and managed
    /// allocations are then registered whole and need no invalidation, and a look-up need not state the
    /// memory's type. Pinned memory then counts as host memory, which only the watch covers.
    pub device: *const moorage_device,
}

/// A cache's figures.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_cache_stats {
    /// sizeof(moorage_cache_stats).
    pub struct_size: usize,
    /// The registrations that count against its limits.
    pub entries: usize,
    /// Their bytes.
    pub bytes: usize,
    /// The look-ups that had to register.
    pub misses: u64,
    /// The registrations that went to make room.
    pub evictions: u64,
    /// The misses that it could not keep within its limits.
    pub uncached: u64,
    /// The misses that it did not keep because the kernel would not watch their memory.
    pub unwatched: u64,
    /// The registrations that could not be ended, whose keys may still work.
    pub failed_deregistrations: u64,
}

impl moorage_cache {
    /// Gives `span` the type that the driver knows, if it is not in host memory.
    ///
    /// Pinned memory stays the host's. A domain may pin what it registers, and that must not make the
    /// next look-up miss.
    pub(super) fn with_detected_type(&self, span: Span) -> Outcome<Span> {
        let Some(inspector) = self.inspector.as_ref().filter(|_| span.len > 0) else {
            return Ok(span);
        };
        let found = inspector.inspect(span.address)?.map(|found| found.span.memory);
        Ok(Span { memory: found.filter(|it| !it.is_host()).unwrap_or(span.memory), ..span })
    }

    /// `span` is empty, or is as [`RegistrationCache::get`] asks.
    pub(super) unsafe fn find(&self, span: Span) -> Outcome<Found<'_>> {
        Ok(match span.len {
            0 => {
                Found::Empty(Region::empty(span.address, span.memory, self.cache.domains())?.into())
            }
            // SAFETY: the caller's promise.
            _ => Found::Entry(unsafe { self.cache.get(span) }?),
        })
    }
}

impl Found<'_> {
    pub(super) fn region(&self) -> &Region {
        match self {
            Self::Entry(entry) => entry.region(),
            Self::Empty(region) => region,
        }
    }

    fn span(&self) -> Span {
        match self {
            Self::Entry(entry) => entry.span(),
            Self::Empty(region) => region.span(),
        }
    }

    pub(super) fn lend(&self, access: Access) -> moorage::Result<(Descriptor, Ticket)> {
        match self {
            Self::Entry(entry) => entry.lend(access),
            Self::Empty(region) => region.lend(access),
        }
    }
}

fn with_flags(
    mut builder: RegistrationCacheBuilder,
    flags: u64,
) -> Outcome<RegistrationCacheBuilder> {
    if flags & !(MOORAGE_CACHE_WATCH | MOORAGE_CACHE_SOFT_LIMITS | MOORAGE_CACHE_KEEP_NOTHING) != 0
    {
        return Err(invalid(format!("{flags} is no combination of MOORAGE_CACHE flags")));
    }
    if flags & MOORAGE_CACHE_WATCH != 0 {
        builder = builder.watch();
    }
    if flags & MOORAGE_CACHE_SOFT_LIMITS != 0 {
        builder = builder.soft_limits();
    }
    if flags & MOORAGE_CACHE_KEEP_NOTHING != 0 {
        builder = builder.max_entries(0);
    }
    Ok(builder)
}

/// Makes a cache that registers with `domains`. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_cache_create(
    domains: Option<&moorage_domains>,
    options: *const moorage_cache_options,
    cache: Option<&mut MaybeUninit<*mut moorage_cache>>,
) -> moorage_status {
    create(cache, || {
        // SAFETY: `options` is null, or has the size that it states and valid pointers.
        let (device, options) = unsafe {
            let options = read_versioned(options)?;
            (options.device.as_ref(), options)
        };
        let inspector = device.map(moorage_device::inspector).transpose()?.flatten();
        let mut builder = RegistrationCache::builder(required(domains, "domains")?.0.clone());
        builder = unless_zero(builder, options.max_entries, RegistrationCacheBuilder::max_entries);
        builder = unless_zero(builder, options.max_bytes, |it, most| it.max_bytes(ByteSize(most)));
        builder = inspector.iter().cloned().fold(builder, RegistrationCacheBuilder::inspector);
        Ok(moorage_cache { cache: with_flags(builder, options.flags)?.build()?.into(), inspector })
    })
}

/// Ends a cache's handle. Its registrations end with the last moorage_cached, or if they are on loan,
/// with moorage_collect. This reports no failure, so call moorage_cache_clear first.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_cache_destroy(cache: Option<Box<moorage_cache>>) {
    destroy(cache);
}

/// Finds or makes a registration that contains `size` bytes at `address`. A size of 0 registers
/// nothing. If `memory` is null, the bytes are the host's unless the cache's device knows them.
///
/// Keep them mapped while the result lives, and until the tickets of its loans are completed. Call
/// moorage_cache_invalidate before you unmap or free them, unless they are host memory that the cache
/// watches, or device or managed memory of its device. For a pool's memory use moorage_pool_lend.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_cache_get(
    cache: Option<&moorage_cache>,
    address: *const c_void,
    size: usize,
    memory: Option<&moorage_memory_type>,
    cached: Option<&mut MaybeUninit<*mut moorage_cached>>,
) -> moorage_status {
    create(cached, || {
        let cache = required(cache, "cache")?;
        let span = match memory {
            Some(memory) => span_at(address, size, memory.checked()?)?,
            None => cache.with_detected_type(span_at(address, size, MemoryType::HOST)?)?,
        };
        // SAFETY: the promise in the comment above. The result borrows only what is inside the `Arc`,
        // which the handle keeps for longer than the result.
        let found = unsafe { std::mem::transmute::<Found<'_>, Found<'static>>(cache.find(span)?) };
        Ok(moorage_cached { found, _cache: Arc::clone(&cache.cache) })
    })
}

/// Makes later look-ups miss every registration that overlaps the range, and deregisters those that
/// nobody holds. Free the memory only after MOORAGE_OK.
///
/// MOORAGE_BUSY means that one is held or on loan, so its key still works: call again once that is over.
/// Any look-up on another thread may hold one for a moment. Another error means that one could not be
/// ended, now or earlier. Its key may work for good, so never free that memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_cache_invalidate(
    cache: Option<&moorage_cache>,
    address: *const c_void,
    size: usize,
) -> moorage_status {
    guard(|| {
        let span = span_at(address, size, MemoryType::HOST)?;
        Ok(required(cache, "cache")?.cache.try_invalidate(span)?)
    })
}

/// As moorage_cache_invalidate, for everything.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_cache_clear(cache: Option<&moorage_cache>) -> moorage_status {
    guard(|| Ok(required(cache, "cache")?.cache.try_clear()?))
}

/// Fills `stats`, whose struct_size you set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_cache_read_stats(
    cache: Option<&moorage_cache>,
    stats: *mut moorage_cache_stats,
) -> moorage_status {
    guard(|| {
        let now = required(cache, "cache")?.cache.stats();
        let value = moorage_cache_stats {
            struct_size: 0,
            entries: now.entries,
            bytes: now.bytes,
            misses: now.misses,
            evictions: now.evictions,
            uncached: now.uncached,
            unwatched: now.unwatched,
            failed_deregistrations: now.failed_deregistrations,
        };
        // SAFETY: `stats` is null or has the size that it states.
        unsafe { write_versioned(stats, &value) }
    })
}

/// The bytes that were asked for, with their memory type.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_cached_span(
    cached: Option<&moorage_cached>,
    span: Option<&mut MaybeUninit<moorage_span>>,
) -> moorage_status {
    give(span, || Ok(required(cached, "cached")?.found.span().into()))
}

/// The whole registration that contains them, for its span, its handles and its refusals. It lasts as
/// long as `cached`; do not destroy it. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_cached_region(cached: Option<&moorage_cached>) -> *const moorage_region {
    cached.map_or(std::ptr::null(), |cached| moorage_region::view_of(cached.found.region()))
}

/// As moorage_buffer_handle. It is valid while `cached` lives or one of its loans is out.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_cached_handle(
    cached: Option<&moorage_cached>,
    domain: Option<&moorage_domain>,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(handle, || {
        let region = required(cached, "cached")?.found.region();
        native_handle(region.domains(), region.refusals(), domain, |id| region.registration(id))
    })
}

/// As moorage_region_lend, for the bytes that were asked for.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_cached_lend(
    cached: Option<&moorage_cached>,
    access: u32,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    give_loan(descriptor, ticket, || {
        Ok(required(cached, "cached")?.found.lend(access_of(access)?)?)
    })
}

/// Lets go of a registration. One that was invalidated or never kept is then deregistered, which may
/// block.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_cached_destroy(cached: Option<Box<moorage_cached>>) {
    destroy(cached);
}
