//! Registration domains, and the rights that they give.

pub mod callbacks;
pub mod handles;
pub mod set;

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use moorage::Access;
use moorage::backend::ucx::Ucx;
use moorage::backend::uring::Uring;
use moorage::device::Transport;
use moorage::region::Domain;

pub(crate) use self::handles::native_handle;
pub(crate) use self::set::moorage_domains;
use crate::arguments::{create, required, text};
use crate::device::moorage_device;
use crate::region::memory::moorage_memory_type;
use crate::status::{Outcome, destroy, invalid, moorage_status};

/// No remote rights.
pub const MOORAGE_ACCESS_LOCAL: u32 = 0;
/// Peers may read. Combine rights with |.
pub const MOORAGE_ACCESS_READ: u32 = 1;
/// Peers may write.
pub const MOORAGE_ACCESS_WRITE: u32 = 2;
/// Peers may use atomics.
pub const MOORAGE_ACCESS_ATOMIC: u32 = 4;

/// Something with which memory is registered.
#[derive(Debug)]
pub struct moorage_domain(pub(crate) Arc<dyn Domain>);

pub(crate) fn access_of(bits: u32) -> Outcome<Access> {
    let access = u8::try_from(bits).ok().and_then(Access::from_bits);
    access.ok_or_else(|| invalid(format!("{bits} is no combination of MOORAGE_ACCESS rights")))
}

/// Opens "sim", "uring", "ucx", "verbs", "cuda" or "hip", on a context of its own. No call gives
/// that context, so to make transfers with the keys, use one of the functions below instead, or
/// moorage_ucx_open, moorage_nixl_open or moorage_transport_open.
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
            Err(moorage::Error::Unavailable { name: "verbs".into(), reason }.into())
        }
    })
}

/// Whether it can register memory of that type. Null gives false.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domain_supports(
    domain: Option<&moorage_domain>,
    memory: moorage_memory_type,
) -> bool {
    domain.is_some_and(|domain| memory.checked().is_ok_and(|memory| domain.0.supports(memory)))
}

/// The most bytes in one registration. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domain_max_registration(domain: Option<&moorage_domain>) -> usize {
    domain.map_or(0, |domain| domain.0.max_registration())
}

/// Ends a domain's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domain_destroy(domain: Option<Box<moorage_domain>>) {
    destroy(domain);
}
