//! Transports that are opened by name.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::Error;
use moorage::device::Transport;

use super::moorage_rma;
use crate::arguments::{create, required, text};
use crate::device::{moorage_device, moorage_source};
use crate::domain::moorage_domain;
use crate::status::{Outcome, destroy, moorage_status};

/// A domain on a context of its own, with what its backend has besides. It is for tools and tests.
#[derive(Debug)]
pub struct moorage_transport(Transport);

impl moorage_transport {
    fn has<T: Clone>(&self, part: &Option<T>, what: &str) -> Outcome<T> {
        let lacks = || Error::Unsupported(format!("{} has no {what}", self.0.domain.name()));
        Ok(part.clone().ok_or_else(lacks)?)
    }
}

/// Opens "sim", "shm", "uring", "ucx", "verbs", "cuda" or "hip", for the memory of `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_transport_open(
    name: *const c_char,
    device: Option<&moorage_device>,
    transport: Option<&mut MaybeUninit<*mut moorage_transport>>,
) -> moorage_status {
    create(transport, || {
        // SAFETY: `name` is null or a C string.
        let name = required(unsafe { text(name) }?, "name")?;
        Ok(moorage_transport(Transport::open(name, &required(device, "device")?.0)?))
    })
}

/// Its domain. Each call gives a new handle to the same one.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_transport_domain(
    transport: Option<&moorage_transport>,
    domain: Option<&mut MaybeUninit<*mut moorage_domain>>,
) -> moorage_status {
    create(domain, || Ok(moorage_domain(Arc::clone(&required(transport, "transport")?.0.domain))))
}

/// The memory that "shm" or "ucx" allocates itself. "shm" registers no other.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_transport_source(
    transport: Option<&moorage_transport>,
    source: Option<&mut MaybeUninit<*mut moorage_source>>,
) -> moorage_status {
    create(source, || {
        let transport = required(transport, "transport")?;
        transport.has(&transport.0.source, "memory of its own").map(moorage_source)
    })
}

/// A connection from this process to itself, through "sim", "shm" or "ucx". That of "shm" also reaches
/// the other processes of this user.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_transport_loopback(
    transport: Option<&moorage_transport>,
    rma: Option<&mut MaybeUninit<*mut moorage_rma>>,
) -> moorage_status {
    create(rma, || {
        let transport = required(transport, "transport")?;
        transport.has(&transport.0.loopback, "transfers").map(moorage_rma::from)
    })
}

/// Ends a transport's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_transport_destroy(transport: Option<Box<moorage_transport>>) {
    destroy(transport);
}
