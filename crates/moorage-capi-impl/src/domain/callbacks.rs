//! A domain that is made of a user's callbacks.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use moorage::memory::Span;
use moorage::region::{Domain, Registration};
use moorage::{Access, Error, MemoryType};

use super::moorage_domain;
use crate::arguments::{Callbacks, Context, create, lock, read_versioned, required, text};
use crate::device::KINDS;
use crate::status::{call_back, moorage_status};

/// The room that a domain's callback has for a key.
pub const MOORAGE_MAX_KEY: usize = 1024;

/// Your own domain. Callbacks return 0, or MOORAGE_OUT_OF_MEMORY if giving other memory back could
/// help, or any other code. An errno is no status: see moorage_set_callback_error.
///
/// One pool's registrations never overlap, unless `allows_overlap` is set. Those of a cache may.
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
    /// `key` and their count to `key_size`, which arrives as 0.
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
    /// Called once no other callback will be, and `context` must live until then. May be null.
    ///
    /// That can be long after the handle is destroyed: once the last buffer is freed and the last ticket
    /// completed, it may still wait for moorage_collect. After an abandoned ticket it is never called.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Not 0 if registrations may overlap, and each is used only through its own handle or key. A
    /// pool of pages then packs as if it had no domain.
    pub allows_overlap: u64,
}

type Table = Callbacks<moorage_domain_callbacks>;

#[derive(Debug)]
struct UserDomain {
    name: String,
    table: Arc<Table>,
}

#[derive(Debug)]
pub(super) struct UserRegistration {
    table: Arc<Table>,
    pub(super) handle: Context,
    key: Vec<u8>,
    has_ended: Mutex<bool>,
}

// SAFETY: the callbacks keep the trait's promises, as the header asks.
unsafe impl Domain for UserDomain {
    fn name(&self) -> &str {
        &self.name
    }

    fn supports(&self, memory: MemoryType) -> bool {
        let kinds = self.table.kinds;
        kinds == 0
            || KINDS.iter().position(|&it| it == memory.kind).is_some_and(|it| kinds >> it & 1 == 1)
    }

    fn max_registration(&self) -> usize {
        Some(self.table.max_registration).filter(|&most| most != 0).unwrap_or(usize::MAX)
    }

    fn allows_overlap(&self) -> bool {
        self.table.allows_overlap != 0
    }

    unsafe fn register(
        &self,
        span: Span,
        access: Access,
    ) -> moorage::Result<Box<dyn Registration>> {
        let (table, mut handle, mut key, mut key_size) =
            (&self.table, std::ptr::null_mut(), [0; MOORAGE_MAX_KEY], 0);
        let (address, access) = (span.address.as_ptr(), access.bits().into());
        call_back("register_memory", span.len, || {
            // SAFETY: the user's own callback, with its context and the room that it was promised.
            table.register_memory.map_or(-1, |register| unsafe {
                register(
                    table.context,
                    address,
                    span.len,
                    access,
                    &mut handle,
                    key.as_mut_ptr(),
                    &mut key_size,
                )
            })
        })?;
        let (table, key) = (Arc::clone(&self.table), key[..key_size.min(MOORAGE_MAX_KEY)].into());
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
        let mut has_ended = lock(&self.has_ended);
        if *has_ended {
            return Ok(());
        }
        let table = &self.table;
        call_back("deregister_memory", 0, || {
            // SAFETY: the user's own callback, with its context and the handle that it made.
            table.deregister_memory.map_or(-1, |end| unsafe { end(table.context, self.handle.0) })
        })
        .inspect(|()| *has_ended = true)
    }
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
        // SAFETY: the header says that callbacks may run on any thread, and the name is copied.
        let table = unsafe { Table::new(table.context, table.release, table) };
        Ok(moorage_domain(Arc::new(UserDomain { name: name.into(), table })))
    })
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
        let table = moorage_domain_callbacks {
            context: (&raw const calls).cast_mut().cast(),
            deregister_memory: Some(fail_once),
            // SAFETY: zeros are a table without callbacks.
            ..unsafe { std::mem::zeroed() }
        };
        // SAFETY: its one callback only counts.
        let table = unsafe { Table::new(table.context, None, table) };
        let (handle, has_ended) = (Context(std::ptr::null_mut()), Mutex::new(false));
        let registration = UserRegistration { table, handle, key: vec![7], has_ended };
        assert_eq!([(); 3].map(|()| registration.revoke().is_ok()), [false, true, true]);
        assert_eq!(registration.key(), [7]);
        drop(registration);
        assert_eq!(calls.into_inner(), 2);
    }
}
