//! Loans by bare address, of a pool's memory or of anyone's.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::memory::Span;
use moorage::region::{Domain, Domains, Region, Registration};
use moorage::{Access, Buffer, Descriptor, MemoryType, Ticket};

use super::cache::moorage_cache;
use super::give_loan;
use super::memory::span_at;
use crate::arguments::{array, give, read_versioned, required};
use crate::descriptor::moorage_descriptor;
use crate::domain::handles::{Registered, required_handle};
use crate::domain::{access_of, moorage_domain};
use crate::loan::moorage_ticket;
use crate::pool::moorage_pool;
use crate::status::{Failure, Outcome, invalid, moorage_status};

/// Where moorage_address_lend looks for an address. Fill it once, and keep the handles that it names.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_lenders {
    /// sizeof(moorage_lenders).
    pub struct_size: usize,
    /// Pools, whose memory from moorage_pool_malloc is lent under the keys that it has.
    pub pools: *const *const moorage_pool,
    /// How many.
    pub pool_count: usize,
    /// The cache for all other memory. If it is null, such memory is an error.
    pub cache: *const moorage_cache,
    /// The domains whose handles are wanted.
    pub domains: *const *const moorage_domain,
    /// How many.
    pub domain_count: usize,
}

/// A loan, with what `ask` found out about the memory.
type Lent<T> = (Descriptor, Ticket, T);

/// A buffer inside `with_buffer_at`, where warm calls wait for us and so no domain may be called.
struct InTable<'a>(&'a Buffer);

impl Registered for InTable<'_> {
    fn registration_in(&self, domain: &Arc<dyn Domain>) -> Option<&dyn Registration> {
        self.0.existing_registration(domain)
    }
}

/// `None` unless the pool's `malloc` gave the first byte of `range`.
fn lend_from_pool<T>(
    pool: &moorage_pool,
    range: Span,
    access: Access,
    ask: impl FnOnce(&dyn Registered) -> T,
) -> Outcome<Option<Lent<T>>> {
    let found = pool.with_buffer_at(range.address, |buffer| {
        let offset = range.address.0 - buffer.address().0;
        // SAFETY: the earlier work is awaited below, and C makes no slices.
        unsafe { buffer.lend_range(offset, range.len, access) }
            .map(|lent| (lent, ask(&InTable(buffer))))
    });
    let Some(((descriptor, ticket, earlier), answer)) = found.transpose()? else { return Ok(None) };
    // Waiting inside `with_buffer_at` would hold up other threads' calls.
    if let Err(cause) = earlier.unfinished().try_for_each(|fence| fence.wait()) {
        // SAFETY: the descriptor has not left the library.
        unsafe { ticket.complete() };
        return Err(cause.into());
    }
    Ok(Some((descriptor, ticket, answer)))
}

/// For a range that nothing has. No bytes need no owner, and any others are an error.
fn lend_unowned(range: Span, access: Access) -> Outcome<(Descriptor, Ticket)> {
    match range.len {
        0 => Ok(Region::empty(range.address, range.memory, &Domains::new())?.lend(access)?),
        _ => Err(not_from_malloc(range)),
    }
}

fn not_from_malloc(range: Span) -> Failure {
    invalid(format!("{} is in no memory that moorage_pool_malloc gave", range.address))
}

/// Lends `size` bytes anywhere inside one allocation from moorage_pool_malloc, under the keys that it has.
///
/// It waits for the work that the allocation began with, such as its zeroing, and not for yours: finish
/// that first. Loans may overlap. You may release the memory meanwhile, and it is not reused before each
/// ticket is completed. A size of 0 needs no memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_lend(
    pool: Option<&moorage_pool>,
    address: *const c_void,
    size: usize,
    access: u32,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    give_loan(descriptor, ticket, || {
        let (pool, access) = (required(pool, "pool")?, access_of(access)?);
        let range = span_at(address, size, pool.pool.memory_type())?;
        match lend_from_pool(pool, range, access, |_| ())? {
            Some((descriptor, ticket, ())) => Ok((descriptor, ticket)),
            None => lend_unowned(range, access),
        }
    })
}

/// As moorage_buffer_handle, for the allocation from moorage_pool_malloc that holds `address`. It is valid
/// until that is released and its loans have ended.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_handle(
    pool: Option<&moorage_pool>,
    address: *const c_void,
    domain: Option<&moorage_domain>,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(handle, || {
        let range = span_at(address, 0, MemoryType::HOST)?;
        let (pool, domain) = (required(pool, "pool")?, &required(domain, "domain")?.0);
        let found = pool.with_buffer_at(range.address, |buffer| {
            required_handle(InTable(buffer).registration_in(domain))
        });
        found.ok_or_else(|| not_from_malloc(range))?
    })
}

/// Lends `size` bytes at a pointer of unknown origin: as moorage_pool_lend if one of the pools has it, and
/// otherwise as moorage_cache_get with no memory type, whose rules then hold.
///
/// Lend a pool's buffers and blocks with moorage_buffer_lend, since the cache cannot keep them from reuse.
/// Their addresses are an error if that pool has domains and is one of the lenders, and go unnoticed if not.
///
/// `handles` gets one for each of the lenders' domains, as from moorage_buffer_handle_or_null, and may be
/// null if there are none. They are valid until the ticket is completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_address_lend(
    lenders: *const moorage_lenders,
    address: *const c_void,
    size: usize,
    access: u32,
    handles: *mut *mut c_void,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    give_loan(descriptor, ticket, || {
        required(std::ptr::NonNull::new(lenders.cast_mut()), "lenders")?;
        // SAFETY: `lenders` has the size that it states, and its arrays have their counts of pointers,
        // each null or a handle.
        let (pools, cache, domains) = unsafe {
            let it = read_versioned(lenders)?;
            let pools = array(it.pools.cast::<Option<&moorage_pool>>(), it.pool_count, "pools")?;
            let domains = array(it.domains.cast(), it.domain_count, "domains")?;
            (pools, it.cache.as_ref(), domains)
        };
        if handles.is_null() && !domains.is_empty() {
            return Err(invalid("handles is null"));
        }
        let range = span_at(address, size, MemoryType::HOST)?;
        // SAFETY: the promise in the comment above.
        let (descriptor, ticket, found) =
            unsafe { lend_from_any(pools, cache, domains, range, access_of(access)?) }?;
        // SAFETY: `handles` has room for each domain.
        found.into_iter().enumerate().for_each(|(at, it)| unsafe { handles.add(at).write(it) });
        Ok((descriptor, ticket))
    })
}

/// Unless a pool has it, `range` is as the cache's `find` asks, but for its memory type.
unsafe fn lend_from_any(
    pools: &[Option<&moorage_pool>],
    cache: Option<&moorage_cache>,
    domains: &[Option<&moorage_domain>],
    range: Span,
    access: Access,
) -> Outcome<Lent<Vec<*mut c_void>>> {
    let handles_of = |memory: &dyn Registered| -> Vec<_> {
        domains.iter().map(|&domain| memory.handle_or_null(domain)).collect()
    };
    for &pool in pools {
        let pool = required(pool, "one of the pools")?;
        if let Some(lent) = lend_from_pool(pool, range, access, handles_of)? {
            return Ok(lent);
        }
    }
    if pools.iter().flatten().any(|it| it.registered.overlap(&it.pool, range)) {
        return Err(invalid(format!(
            "{} bytes at {} reach into a pool, and are no allocation of moorage_pool_malloc; \
             lend a buffer with moorage_buffer_lend",
            range.len, range.address
        )));
    }
    let Some(cache) = cache else {
        let (descriptor, ticket) = lend_unowned(range, access)?;
        return Ok((descriptor, ticket, vec![std::ptr::null_mut(); domains.len()]));
    };
    // SAFETY: the caller's promise.
    let found = unsafe { cache.find(cache.with_detected_type(range)?) }?;
    let (descriptor, ticket) = found.lend(access)?;
    Ok((descriptor, ticket, handles_of(found.region())))
}
