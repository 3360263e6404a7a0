//! Registration domains, the user's own among them, and sets of them.

use std::any::Any;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, PoisonError};

use moorage::backend::ucx::{Ucx, UcxRegistration};
use moorage::backend::uring::{FixedBuffer, Uring};
use moorage::device::Transport;
use moorage::memory::Span;
use moorage::region::{Domain, DomainId, Domains, Registration};
use moorage::{Access, Error, MemoryType};

use crate::arguments::{Context, create, read_versioned, required, text};
use crate::device::{KINDS, moorage_device};
use crate::status::{Outcome, callback_outcome, destroy, guard, invalid, moorage_status};

/// No remote rights.
pub const MOORAGE_ACCESS_LOCAL: u32 = 0;
/// Peers may read. Combine rights with |.
pub const MOORAGE_ACCESS_READ: u32 = 1;
/// Peers may write.
pub const MOORAGE_ACCESS_WRITE: u32 = 2;
/// Peers may use atomics.
pub const MOORAGE_ACCESS_ATOMIC: u32 = 4;
/// The room that a domain's callback has for a key.
pub const MOORAGE_MAX_KEY: usize = 1024;

/// Something with which memory is registered.
#[derive(Debug)]
pub struct moorage_domain(pub(crate) Arc<dyn Domain>);

/// Up to 64 domains, each with its rights.
#[derive(Debug)]
pub struct moorage_domains(pub(crate) Domains);

/// Your own domain. Callbacks return 0, or MOORAGE_OUT_OF_MEMORY if giving other memory back could
/// help, or any other code. One pool's registrations never overlap.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_domain_callbacks {
    /// sizeof(moorage_domain_callbacks).
    pub struct_size: usize,
    /// The name of its keys in descriptors. It is copied.
    pub name: *const c_char,
    /// The first argument of each callback.
    pub context: *mut c_void,
    /// A bit, 1 << kind, for each MOORAGE_KIND that it registers. The default is all.
    pub kinds: u64,
    /// The most bytes in one registration. The default is no limit.
    pub max_registration: usize,
    /// Registers memory. It sets `handle`, and may write up to MOORAGE_MAX_KEY bytes for peers to
    /// `key` and their count to `key_size`.
    pub register_memory: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            address: *mut c_void,
            size: usize,
            access: u32,
            handle: *mut *mut c_void,
            key: *mut u8,
            key_size: *mut usize,
        ) -> c_int,
    >,
    /// Ends a registration. If it fails, the memory is never released.
    pub deregister_memory:
        Option<unsafe extern "C" fn(context: *mut c_void, handle: *mut c_void) -> c_int>,
    /// Called once no other callback will be, which can be after the handle is destroyed. May be null.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

#[derive(Debug)]
struct Table(moorage_domain_callbacks);

// SAFETY: the header says that callbacks may run on any thread, and `name` is not read again.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: the user's own callback, with its context.
        self.0.release.inspect(|release| unsafe { release(self.0.context) });
    }
}

#[derive(Debug)]
struct UserDomain(String, Arc<Table>);

#[derive(Debug)]
struct UserRegistration {
    table: Arc<Table>,
    handle: Context,
    key: Vec<u8>,
    has_ended: Mutex<bool>,
}

// SAFETY: the callbacks keep the trait's promises, as the header asks.
unsafe impl Domain for UserDomain {
    fn name(&self) -> &str {
        &self.0
    }

    fn supports(&self, memory: MemoryType) -> bool {
        let kinds = self.1.0.kinds;
        kinds == 0
            || KINDS.iter().position(|&it| it == memory.kind).is_some_and(|it| kinds >> it & 1 == 1)
    }

    fn max_registration(&self) -> usize {
        Some(self.1.0.max_registration).filter(|&most| most != 0).unwrap_or(usize::MAX)
    }

    unsafe fn register(
        &self,
        span: Span,
        access: Access,
    ) -> moorage::Result<Box<dyn Registration>> {
        let (table, mut handle, mut key, mut key_size) =
            (&self.1.0, std::ptr::null_mut(), [0; MOORAGE_MAX_KEY], 0);
        let (address, access) = (span.address.as_ptr(), access.bits().into());
        // SAFETY: the user's own callback, with its context and the room that it was promised.
        let code = table.register_memory.map_or(-1, |register| unsafe {
            register(
                table.context,
                address,
                span.len,
                access,
                &mut handle,
                key.as_mut_ptr(),
                &mut key_size,
            )
        });
        callback_outcome("register_memory", span.len, code)?;
        let (table, key) = (Arc::clone(&self.1), key[..key_size.min(MOORAGE_MAX_KEY)].into());
        let (handle, has_ended) = (Context(handle), Mutex::new(false));
        let registration = Box::new(UserRegistration { table, handle, key, has_ended });
        if key_size > MOORAGE_MAX_KEY {
            registration.deregister()?;
            return Err(Error::Invalid {
                what: "key_size",
                reason: format!("{key_size} is above MOORAGE_MAX_KEY"),
            });
        }
        Ok(registration)
    }
}

impl Registration for UserRegistration {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn deregister(self: Box<Self>) -> moorage::Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        true
    }

    fn revoke(&self) -> moorage::Result<()> {
        let mut has_ended = self.has_ended.lock().unwrap_or_else(PoisonError::into_inner);
        if *has_ended {
            return Ok(());
        }
        let table = &self.table.0;
        // SAFETY: the user's own callback, with its context and the handle that it made.
        let code =
            table.deregister_memory.map_or(-1, |end| unsafe { end(table.context, self.handle.0) });
        callback_outcome("deregister_memory", 0, code).inspect(|()| *has_ended = true)
    }
}

pub(crate) fn access_of(bits: u32) -> Outcome<Access> {
    let access = u8::try_from(bits).ok().and_then(Access::from_bits);
    access.ok_or_else(|| invalid(format!("{bits} is no combination of MOORAGE_ACCESS rights")))
}

/// The transport's own value for the registration that `find` has in `domain`.
pub(crate) fn native_handle<'a>(
    domains: &Domains,
    domain: Option<&moorage_domain>,
    find: impl FnOnce(DomainId) -> Option<&'a dyn Registration>,
) -> Outcome<*mut c_void> {
    let registration = domains.id_of(&required(domain, "domain")?.0).and_then(find);
    let any: &dyn Any =
        registration.ok_or_else(|| invalid("it is not registered with that domain"))?;
    let native = (any.downcast_ref::<UserRegistration>().map(|it| it.handle.0))
        .or_else(|| any.downcast_ref::<UcxRegistration>().map(|it| it.as_raw()))
        .or_else(|| {
            any.downcast_ref::<FixedBuffer>().map(|it| usize::from(it.index()) as *mut c_void)
        });
    #[cfg(feature = "verbs")]
    let native = native.or_else(|| {
        any.downcast_ref::<moorage::backend::verbs::MemoryRegion>().map(|it| it.as_raw())
    });
    Ok(native.ok_or_else(|| Error::Unsupported("that domain has no handles of its own".into()))?)
}

/// Opens "sim", "uring", "ucx", "verbs", "cuda" or "hip", on a context of its own. No call gives
/// that context, so to make transfers with the keys, use one of the four functions below instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_domain_open(
    name: *const c_char,
    device: Option<&moorage_device>,
    domain: Option<&mut MaybeUninit<*mut moorage_domain>>,
) -> moorage_status {
    create(domain, || {
        // SAFETY: `name` is null or a C string.
        let name = required(unsafe { text(name) }?, "name")?;
        Ok(moorage_domain(Transport::open(name, &required(device, "device")?.0)?.domain))
    })
}

/// Registers on your ucp_context_h, which needs UCP_FEATURE_RMA and mt_workers_shared. Keep it
/// until all memory of this domain is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_domain_ucx(
    context: *mut c_void,
    domain: Option<&mut MaybeUninit<*mut moorage_domain>>,
) -> moorage_status {
    // SAFETY: the caller's promise.
    create(domain, || Ok(moorage_domain(unsafe { Ucx::from_raw(context, ()) }?.domain())))
}

/// Registers fixed buffers on your io_uring, in a new table of `slots` entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_domain_uring(
    ring: c_int,
    slots: usize,
    domain: Option<&mut MaybeUninit<*mut moorage_domain>>,
) -> moorage_status {
    create(domain, || {
        if ring < 0 {
            return Err(invalid(format!("{ring} is no file descriptor")));
        }
        // SAFETY: the ring is open during this call.
        Ok(moorage_domain(Uring::on_ring(unsafe { BorrowedFd::borrow_raw(ring) }, slots)?.domain()))
    })
}

/// Registers on your ibv_pd, if the library was built with verbs. Keep it until all memory of this
/// domain is released. `device` is where GPU memory comes from, and may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_domain_verbs(
    pd: *mut c_void,
    device: Option<&moorage_device>,
    domain: Option<&mut MaybeUninit<*mut moorage_domain>>,
) -> moorage_status {
    create(domain, || match (pd, device.and_then(|it| it.0.inspector())) {
        #[cfg(feature = "verbs")]
        (pd, inspector) => {
            // SAFETY: the caller's promise.
            let card = unsafe { moorage::backend::verbs::Verbs::on_protection_domain(pd) }?;
            Ok(moorage_domain(
                inspector.into_iter().fold(card, |it, by| it.with_inspector(by)).domain(),
            ))
        }
        #[cfg(not(feature = "verbs"))]
        (_, _) => {
            let reason = "libmoorage was built without the feature verbs".into();
            Err(Error::Unavailable { name: "verbs".into(), reason }.into())
        }
    })
}

/// Makes a domain of your callbacks. Nothing may reach memory after it is deregistered. After a
/// failure `release` is not called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_domain_create(
    callbacks: *const moorage_domain_callbacks,
    domain: Option<&mut MaybeUninit<*mut moorage_domain>>,
) -> moorage_status {
    create(domain, || {
        // SAFETY: `callbacks` is null or has the size that it states, and its name is a C string.
        let (name, table) = unsafe {
            let table = read_versioned(callbacks)?;
            (required(text(table.name)?, "the domain's name")?, table)
        };
        required(table.register_memory, "register_memory")?;
        required(table.deregister_memory, "deregister_memory")?;
        Ok(moorage_domain(Arc::new(UserDomain(name.into(), Arc::new(Table(table))))))
    })
}

/// Ends a domain's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domain_destroy(domain: Option<Box<moorage_domain>>) {
    destroy(domain);
}

/// Makes an empty set.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_create(
    domains: Option<&mut MaybeUninit<*mut moorage_domains>>,
) -> moorage_status {
    create(domains, || Ok(moorage_domains(Domains::new())))
}

/// Adds a domain whose refusal is an error, with MOORAGE_ACCESS rights. A key exposes a whole
/// segment or run of pages, so peers must touch only what is on loan to them.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_require(
    domains: Option<&mut moorage_domains>,
    domain: Option<&moorage_domain>,
    access: u32,
) -> moorage_status {
    guard(|| {
        let (set, domain) = (&mut required(domains, "domains")?.0, required(domain, "domain")?);
        // SAFETY: the promise in the comment above.
        *set = unsafe { set.clone().expose(Arc::clone(&domain.0), access_of(access)?) };
        Ok(())
    })
}

/// Adds a domain for local access, which may refuse.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_prefer(
    domains: Option<&mut moorage_domains>,
    domain: Option<&moorage_domain>,
) -> moorage_status {
    guard(|| {
        let set = &mut required(domains, "domains")?.0;
        *set = set.clone().prefer(Arc::clone(&required(domain, "domain")?.0));
        Ok(())
    })
}

/// Ends a set. Those who were given it have their own copy.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_destroy(domains: Option<Box<moorage_domains>>) {
    destroy(domains);
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    /// Fails the first call, and counts all in its context.
    unsafe extern "C" fn fail_once(calls: *mut c_void, _: *mut c_void) -> c_int {
        // SAFETY: the context is the test's counter.
        (unsafe { &*calls.cast::<AtomicUsize>() }.fetch_add(1, Relaxed) == 0).into()
    }

    #[test]
    fn revoking_calls_back_until_it_has_succeeded() {
        let calls = AtomicUsize::new(0);
        let table = Arc::new(Table(moorage_domain_callbacks {
            context: (&raw const calls).cast_mut().cast(),
            deregister_memory: Some(fail_once),
            // SAFETY: zeros are a table without callbacks.
            ..unsafe { std::mem::zeroed() }
        }));
        let (handle, has_ended) = (Context(std::ptr::null_mut()), Mutex::new(false));
        let registration = UserRegistration { table, handle, key: vec![7], has_ended };
        assert_eq!([(); 3].map(|()| registration.revoke().is_ok()), [false, true, true]);
        assert_eq!(registration.key(), [7]);
        drop(registration);
        assert_eq!(calls.into_inner(), 2);
    }
}
