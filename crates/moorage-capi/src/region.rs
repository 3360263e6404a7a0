//! Regions: single ranges of registered memory.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::Address;
use moorage::memory::{Chunk, Span};
use moorage::region::Region;

use crate::arguments::{create, give, handle, required};
use crate::descriptor::moorage_descriptor;
use crate::device::moorage_source;
use crate::domain::{access_of, moorage_domain, moorage_domains, native_handle};
use crate::loan::moorage_ticket;
use crate::status::{destroy, guard, moorage_status};

/// Memory that is registered with a set of domains.
#[derive(Debug)]
pub struct moorage_region(Region);

/// Allocates `size` bytes from `source`, and registers them. `alignment` may be 0.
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
        let chunk = Chunk::new(Arc::clone(&required(source, "source")?.0), size, alignment.max(1))?;
        Ok(moorage_region(Region::new(chunk, domains).map_err(|refused| refused.cause)?))
    })
}

/// Registers your own memory, of the type that `like` supplies. Keep it mapped until the region is
/// destroyed and its tickets are completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_region_borrow(
    like: Option<&moorage_source>,
    address: *mut c_void,
    size: usize,
    domains: Option<&moorage_domains>,
    region: Option<&mut MaybeUninit<*mut moorage_region>>,
) -> moorage_status {
    create(region, || {
        let address = Address::of(required(std::ptr::NonNull::new(address), "address")?.as_ptr());
        let span = Span { address, len: size, memory: required(like, "like")?.0.memory_type() };
        // SAFETY: the promise in the comment above.
        Ok(moorage_region(unsafe { Region::borrow(span, &required(domains, "domains")?.0) }?))
    })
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
        native_handle(region.domains(), domain, |id| region.registration(id))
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
    create(descriptor, || {
        let ticket = required(ticket, "ticket")?;
        let (descriptor, promised) = required(region, "region")?.0.lend(access_of(access)?)?;
        ticket.write(handle(moorage_ticket(promised)));
        Ok(moorage_descriptor(descriptor))
    })
}
