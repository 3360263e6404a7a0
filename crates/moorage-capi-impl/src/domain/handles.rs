//! What each domain made of a region or a buffer: its own handle, or a refusal.

use std::any::Any;
use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::backend::ucx::UcxRegistration;
use moorage::backend::uring::FixedBuffer;
use moorage::region::{Domain, DomainId, Domains, Region, Registration};
use moorage::{Buffer, Error, Refusal};

use super::callbacks::UserRegistration;
use super::{moorage_domain, moorage_domains};
use crate::arguments::{give, required};
use crate::buffer_handle::BufferRef;
use crate::region::moorage_region;
use crate::status::{Failure, Outcome, invalid, moorage_status};

/// Why a preferred domain did not register some memory.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_refusal {
    /// What a required domain's refusal would have returned.
    pub status: moorage_status,
    /// The domain's name in its set.
    pub domain: [c_char; 256],
    /// The cause, cut short if it is longer.
    pub cause: [c_char; 512],
    /// Zeros, and room for later fields.
    pub spare: [u64; 4],
}

/// A region or a buffer.
pub(crate) trait Registered {
    fn registration_in(&self, domain: &Arc<dyn Domain>) -> Option<&dyn Registration>;

    /// The domain's own handle, or null if it has none.
    fn handle_or_null(&self, domain: Option<&moorage_domain>) -> *mut c_void {
        let registration = domain.and_then(|domain| self.registration_in(&domain.0));
        registration.and_then(native_value).unwrap_or(std::ptr::null_mut())
    }

    fn domain_map(&self, domains: Option<&moorage_domains>) -> u64 {
        map_of(domains, |domain, _| self.registration_in(domain).is_some())
    }
}

impl Registered for Region {
    fn registration_in(&self, domain: &Arc<dyn Domain>) -> Option<&dyn Registration> {
        self.registration(self.domains().id_of(domain)?)
    }
}

impl Registered for Buffer {
    fn registration_in(&self, domain: &Arc<dyn Domain>) -> Option<&dyn Registration> {
        self.registration(self.domains()?.id_of(domain)?)
    }
}

fn native_value(registration: &dyn Registration) -> Option<*mut c_void> {
    let any: &dyn Any = registration;
    let native = (any.downcast_ref::<UserRegistration>().map(|it| it.handle.0))
        .or_else(|| any.downcast_ref::<UcxRegistration>().map(|it| it.as_raw()))
        .or_else(|| {
            any.downcast_ref::<FixedBuffer>().map(|it| usize::from(it.index()) as *mut c_void)
        });
    #[cfg(feature = "verbs")]
    let native = native.or_else(|| {
        any.downcast_ref::<moorage::backend::verbs::MemoryRegion>().map(|it| it.as_raw())
    });
    native
}

/// The transport's own value for the registration that `find` has in `domain`. If it has none,
/// `refusals` may say why.
pub(crate) fn native_handle<'a>(
    domains: &Domains,
    refusals: &[Refusal],
    domain: Option<&moorage_domain>,
    find: impl FnOnce(DomainId) -> Option<&'a dyn Registration>,
) -> Outcome<*mut c_void> {
    let id = domains.id_of(&required(domain, "domain")?.0);
    required_handle(id.and_then(find)).map_err(|Failure(status, mut message)| {
        let name = id.and_then(|id| domains.iter().nth(id.0)).map(|(_, name)| name);
        let its_own = refusals.iter().filter(|refusal| Some(&*refusal.domain) == name);
        message.extend(its_own.map(|refusal| format!("; {refusal}")));
        Failure(status, message)
    })
}

/// The transport's own value for a registration, or an error that says why there is none.
pub(crate) fn required_handle(registration: Option<&dyn Registration>) -> Outcome<*mut c_void> {
    let registration =
        registration.ok_or_else(|| invalid("it is not registered with that domain"))?;
    let has_none = || Error::Unsupported("that domain has no handles of its own".into());
    Ok(native_value(registration).ok_or_else(has_none)?)
}

/// A bit for each of `domains` that `has` accepts, which is given its name too.
pub(crate) fn map_of(
    domains: Option<&moorage_domains>,
    has: impl Fn(&Arc<dyn Domain>, &str) -> bool,
) -> u64 {
    let places = domains.iter().flat_map(|set| set.0.iter()).zip(0..Domains::MAX);
    places.fold(0, |map, ((domain, name), place)| map | u64::from(has(domain, name)) << place)
}

/// As much of `text` as fits before a terminator, in whole characters.
fn terminated<const ROOM: usize>(text: &str) -> [c_char; ROOM] {
    let len = (0..ROOM).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
    std::array::from_fn(|at| if at < len { text.as_bytes()[at] as c_char } else { 0 })
}

/// Writes as many as fit to `out`, which has room for `capacity`, and returns how many there are.
unsafe fn write_refusals(
    refusals: &[Refusal],
    out: *mut moorage_refusal,
    capacity: usize,
) -> Outcome<usize> {
    if out.is_null() && capacity > 0 {
        return Err(invalid("refusals is null"));
    }
    for (at, refusal) in refusals.iter().take(capacity).enumerate() {
        let Failure(status, cause) = refusal.cause.clone().into();
        let (domain, cause) = (terminated(&refusal.domain), terminated(&cause));
        // SAFETY: the caller's promise.
        unsafe { out.add(at).write(moorage_refusal { status, domain, cause, spare: [0; 4] }) };
    }
    Ok(refusals.len())
}

/// As moorage_buffer_handle, but gives null where that fails, as for a domain that refused or is not
/// in the set. An io_uring's first index is null too; moorage_buffer_domain_map tells them apart.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_handle_or_null(
    buffer: BufferRef,
    domain: Option<&moorage_domain>,
) -> *mut c_void {
    buffer.optional().map_or(std::ptr::null_mut(), |buffer| buffer.handle_or_null(domain))
}

/// A bit, 1 << i, for the i-th domain of `domains` if the buffer is registered with it. That may be
/// any set, such as one of all your domains. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_domain_map(
    buffer: BufferRef,
    domains: Option<&moorage_domains>,
) -> u64 {
    buffer.optional().map_or(0, |buffer| buffer.domain_map(domains))
}

/// Counts the preferred domains that would not register the buffer, and describes the first
/// `capacity` of them. With a capacity of 0, `refusals` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_refusals(
    buffer: BufferRef,
    refusals: *mut moorage_refusal,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    // SAFETY: `refusals` is null or has room for `capacity`.
    give(count, || unsafe {
        write_refusals(buffer.required("buffer")?.refusals(), refusals, capacity)
    })
}

/// As moorage_buffer_handle_or_null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_handle_or_null(
    region: Option<&moorage_region>,
    domain: Option<&moorage_domain>,
) -> *mut c_void {
    region.map_or(std::ptr::null_mut(), |region| region.0.handle_or_null(domain))
}

/// As moorage_buffer_domain_map.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_region_domain_map(
    region: Option<&moorage_region>,
    domains: Option<&moorage_domains>,
) -> u64 {
    region.map_or(0, |region| region.0.domain_map(domains))
}

/// As moorage_buffer_refusals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_region_refusals(
    region: Option<&moorage_region>,
    refusals: *mut moorage_refusal,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    // SAFETY: `refusals` is null or has room for `capacity`.
    give(count, || unsafe {
        write_refusals(required(region, "region")?.0.refusals(), refusals, capacity)
    })
}

#[cfg(test)]
mod tests {
    use super::terminated;

    #[test]
    fn a_long_text_is_cut_between_characters() {
        assert_eq!(terminated::<4>("ab\u{e9}").map(|it| it as u8), *b"ab\0\0");
        assert_eq!(terminated::<4>("abcd").map(|it| it as u8), *b"abc\0");
        assert_eq!(terminated::<4>("a").map(|it| it as u8), *b"a\0\0\0");
    }
}
