//! Regions: single ranges of registered memory.

pub mod address;
pub mod cache;
pub mod keys;
pub mod memory;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::memory::{Chunk, Span};
use moorage::region::Region;
use moorage::{Address, Descriptor, Ticket};

use self::memory::{moorage_span, span_at};
use crate::arguments::{create, give, handle, required};
use crate::descriptor::moorage_descriptor;
use crate::device::moorage_source;
use crate::domain::{access_of, moorage_domain, moorage_domains, native_handle};
use crate::loan::moorage_ticket;
use crate::status::{Outcome, destroy, guard, moorage_status};

/// Memory that is registered with a set of domains.
#[derive(Debug)]
pub struct moorage_region(pub(crate) Region);

impl moorage_region {
    /// A handle for a region that another handle owns.
    fn view_of(region: &Region) -> *const Self {
        // The sizes are equal, so the one field is at offset 0. `repr(transparent)` would say so too, but
        // then the header would name the field's type.
        const { assert!(size_of::<Self>() == size_of::<Region>()) };
        const { assert!(align_of::<Self>() == align_of::<Region>()) };
        std::ptr::from_ref(region).cast()
    }

    /// `span` is empty, or is as [`Region::borrow`] asks.
    unsafe fn borrow(span: Span, domains: Option<&moorage_domains>) -> Outcome<Self> {
        let domains = &required(domains, "domains")?.0;
        Ok(Self(match span.len {
            0 => Region::empty(span.address, span.memory, domains)?,
            // SAFETY: the caller's promise.
            _ => unsafe { Region::borrow(span, domains) }?,
        }))
    }
}

/// Runs the body of a function that lends. Both outputs are checked first, since a ticket that nobody
/// gets would quarantine its memory.
pub(crate) fn give_loan(
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
    lend: impl FnOnce() -> Outcome<(Descriptor, Ticket)>,
) -> moorage_status {
    create(descriptor, || {
        let ticket = required(ticket, "ticket")?;
        let (descriptor, promised) = lend()?;
        ticket.write(handle(moorage_ticket(promised)));
        Ok(moorage_descriptor(descriptor))
    })
}

/// The header lets any thread use a handle, and several at once.
const _: fn() = || {
    fn for_any_thread<T: Send + Sync>() {}
    for_any_thread::<(cache::moorage_cache, cache::moorage_cached)>();
    for_any_thread::<(keys::moorage_key_watch, keys::moorage_extent)>();
};

/// Allocates `size` bytes from `source`, and registers them. `alignment` may be 0. A size of 0
/// gives a region with no handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_create(
    source: Option<&moorage_source>,
    size: usize,
    alignment: usize,
    domains: Option<&moorage_domains>,
    region: Option<&mut MaybeUninit<*mut moorage_region>>,
) -> moorage_status {
    create(region, || {
        let domains = &required(domains, "domains")?.0;
        let source = &required(source, "source")?.0;
        if size == 0 {
            return Ok(moorage_region(Region::empty(Address(0), source.memory_type(), domains)?));
        }
        let chunk = Chunk::new(Arc::clone(source), size, alignment.max(1))?;
        Ok(moorage_region(Region::new(chunk, domains).map_err(|refused| refused.cause)?))
    })
}

/// Registers your own memory, of the type that `like` supplies. Keep it mapped until the region is
/// destroyed and its tickets are completed. With a size of 0, `address` may be null and no domain is
/// called: the region has no handle, and its loans have no key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_region_borrow(
    like: Option<&moorage_source>,
    address: *mut c_void,
    size: usize,
    domains: Option<&moorage_domains>,
    region: Option<&mut MaybeUninit<*mut moorage_region>>,
) -> moorage_status {
    create(region, || {
        let span = span_at(address, size, required(like, "like")?.0.memory_type())?;
        // SAFETY: the promise in the comment above.
        unsafe { moorage_region::borrow(span, domains) }
    })
}

/// As moorage_region_borrow, for memory whose type you know or have from moorage_device_inspect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_region_borrow_span(
    span: Option<&moorage_span>,
    domains: Option<&moorage_domains>,
    region: Option<&mut MaybeUninit<*mut moorage_region>>,
) -> moorage_status {
    // SAFETY: the promise of `moorage_region_borrow`.
    create(region, || unsafe {
        moorage_region::borrow(required(span, "span")?.checked()?, domains)
    })
}

/// As moorage_region_destroy, and says whether all was given back. The handle ends whatever the
/// result. After MOORAGE_BUSY a loan is still out. After another error a key may work for good, so
/// never free borrowed memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_release(region: Option<Box<moorage_region>>) -> moorage_status {
    guard(|| Ok(required(region, "region")?.0.release()?))
}

/// Deregisters, and then releases. While a loan is out, both are put off until moorage_collect.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_destroy(region: Option<Box<moorage_region>>) {
    destroy(region);
}

/// Where it starts. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_address(region: Option<&moorage_region>) -> *mut c_void {
    region.map_or(std::ptr::null_mut(), |region| region.0.span().address.as_ptr())
}

/// Its address, size and memory type.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_span(
    region: Option<&moorage_region>,
    span: Option<&mut MaybeUninit<moorage_span>>,
) -> moorage_status {
    give(span, || Ok(required(region, "region")?.0.span().into()))
}

/// Moves to another set of domains. A refusal leaves it as it was. An error during a loan.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_set_domains(
    region: Option<&mut moorage_region>,
    domains: Option<&moorage_domains>,
) -> moorage_status {
    guard(|| Ok(required(region, "region")?.0.set_domains(&required(domains, "domains")?.0)?))
}

/// As moorage_buffer_handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_handle(
    region: Option<&moorage_region>,
    domain: Option<&moorage_domain>,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(handle, || {
        let region = &required(region, "region")?.0;
        native_handle(region.domains(), region.refusals(), domain, |id| region.registration(id))
    })
}

/// Describes the region for a peer. Its registrations stay until the ticket is completed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_lend(
    region: Option<&moorage_region>,
    access: u32,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
) -> moorage_status {
    give_loan(descriptor, ticket, || Ok(required(region, "region")?.0.lend(access_of(access)?)?))
}
