//! Fills and copies, each by the driver call that suits its memory.

use std::ffi::c_void;

use super::current::gpu_of;
use super::driver::{Capturing, Driver, has_status, status};
use super::handle::{NULL_STREAM, StreamHandle};
use crate::error::{Error, Result};
use crate::memory::{Address, Kind, MemoryType, Span, Vendor};

/// CUDA states no limit, but another driver's batched copy has crashed beyond this many.
const MOST_COPIES_IN_A_CALL: usize = 8192;

impl StreamHandle {
    fn is_capturing(self, driver: &dyn Driver) -> Result<bool> {
        // SAFETY: the stream is valid.
        Ok(unsafe { driver.capturing(self.handle) }? != Capturing::No)
    }

    /// Whether `memory` is the device memory of another GPU of this driver.
    pub(super) fn is_peer(self, memory: MemoryType) -> bool {
        (memory.kind, memory.vendor) == (Kind::Device, self.context.vendor)
            && memory.device != self.context.ordinal
    }

    /// # Safety
    ///
    /// As for [`Queue::fill`](crate::stream::Queue::fill).
    pub(super) unsafe fn fill(self, target: Span, value: u8) -> Result<()> {
        // SAFETY: the stream is valid, and the caller vouches for the span. Being reachable, it
        // is this driver's memory or else the CPU's.
        let fill_at = |driver: &dyn Driver, address| unsafe {
            driver.fill(self.handle, address, target.len, value)
        };
        match Some(target.memory.kind).filter(|_| target.memory.vendor == self.context.vendor) {
            Some(Kind::Device) => self.context.while_current(|it| fill_at(it, target.address)),
            Some(Kind::Managed) => self.context.call(|it| fill_at(it, target.address)),
            // Write-combined and registered memory can have another address on the device.
            Some(Kind::Pinned) => {
                self.context.call(|it| fill_at(it, it.device_address(target.address)?))
            }
            // SAFETY: the caller's promise, and the memory is the CPU's.
            _ => self.context.call(|it| unsafe { self.fill_with_cpu(it, target, value) }),
        }
    }

    /// Fills memory that the driver does not know, in stream order.
    ///
    /// # Safety
    ///
    /// As for [`fill`](Self::fill), and the CPU can reach the span.
    unsafe fn fill_with_cpu(self, driver: &dyn Driver, target: Span, value: u8) -> Result<()> {
        if self.is_capturing(driver)? {
            let what = format!("a graph cannot capture a fill of {} memory", target.memory);
            return Err(Error::Unsupported(what));
        }
        // SAFETY: the stream is valid. Once it is idle, the span is ours to write.
        unsafe {
            driver.synchronize_stream(self.handle)?;
            target.address.as_ptr::<u8>().write_bytes(value, target.len);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Queue::copy`](crate::stream::Queue::copy).
    pub(super) unsafe fn copy(self, target: Span, source: Span) -> Result<()> {
        let (to, from, len) = (target.address, source.address, target.len);
        let ends = [target.memory, source.memory];
        let is_on_devices = ends.iter().all(|end| end.kind == Kind::Device);
        let is_on_host = ends.iter().all(|end| matches!(end.kind, Kind::Host | Kind::Pinned));
        let peer = ends.into_iter().find(|&end| self.is_peer(end));
        let gpus = match peer {
            Some(_) if is_on_devices => gpu_of(target.memory)?.zip(gpu_of(source.memory)?),
            _ => None,
        };
        // SAFETY: the stream is valid, and the caller vouches for the spans.
        let copy = |driver: &dyn Driver| unsafe {
            match &gpus {
                // Neither driver can capture a peer copy. CUDA refuses, and HIP runs it at once.
                Some((writer, reader)) if !self.is_capturing(driver)? => {
                    let (to, from) = ((to, &writer.0.facts), (from, &reader.0.facts));
                    driver.copy_between_gpus(self.handle, to, from, len)
                }
                // CUDA's own copy would block until the stream is idle.
                _ if is_on_host
                    && self.context.vendor == Vendor::Cuda
                    && !self.is_capturing(driver)? =>
                {
                    self.copy_with_cpu(driver, HostCopy { to, from, len })
                }
                _ => driver.copy(self.handle, to, from, len).map_err(|error| match peer {
                    Some(peer) if has_status(&error, status::INVALID_VALUE) => {
                        self.without_rights(peer, &error)
                    }
                    _ => error,
                }),
            }
        };
        match is_on_devices && peer.is_none() {
            true => self.context.while_current(copy),
            false => self.context.call(copy),
        }
    }

    /// # Safety
    ///
    /// As for [`Queue::copy_batch`](crate::stream::Queue::copy_batch).
    pub(super) unsafe fn copy_batch(self, pairs: &[(Span, Span)]) -> Result<()> {
        let (direct, others): (Vec<_>, Vec<_>) =
            pairs.iter().partition(|(to, from)| self.copies_directly([to.memory, from.memory]));
        if !direct.is_empty() {
            self.context.while_current(|driver| {
                // SAFETY: the caller's promise.
                let copy = |pairs| unsafe { self.copy_directly(driver, pairs) };
                direct.chunks(MOST_COPIES_IN_A_CALL).try_for_each(copy)
            })?;
        }
        // SAFETY: the caller's promise.
        others.into_iter().try_for_each(|(target, source)| unsafe { self.copy(target, source) })
    }

    /// Whether a copy stays within this GPU, or goes between it and pinned memory. Such a copy never
    /// blocks, and needs no peer access.
    fn copies_directly(self, ends: [MemoryType; 2]) -> bool {
        let device = self.context.memory(Kind::Device);
        let is_pinned = |end: MemoryType| (end.kind, end.vendor) == (Kind::Pinned, device.vendor);
        ends.contains(&device) && ends.into_iter().all(|end| end == device || is_pinned(end))
    }

    /// # Safety
    ///
    /// As for [`copy_batch`](Self::copy_batch), and the stream copies each pair directly.
    unsafe fn copy_directly(self, driver: &dyn Driver, pairs: &[(Span, Span)]) -> Result<()> {
        // The batched call refuses the legacy stream.
        if pairs.len() > 1 && self.handle.0 != NULL_STREAM {
            // SAFETY: the stream is valid, and the caller vouches for the spans.
            match unsafe { driver.copy_batch(self.handle, pairs) } {
                // No target is a source, so it does no harm if some copies are made twice.
                Err(error) if is_refusal_of_batch(&error) => {}
                outcome => return outcome,
            }
        }
        // SAFETY: as above.
        let copy = |(to, from): &(Span, Span)| unsafe {
            driver.copy(self.handle, to.address, from.address, to.len)
        };
        pairs.iter().try_for_each(copy)
    }

    fn without_rights(self, peer: MemoryType, cause: &Error) -> Error {
        let gpu = self.context;
        Error::Unsupported(format!(
            "in a graph, or to or from the host, {gpu} copies the pages of {peer} memory only with \
             peer access; have their pool grant it, or grow that pool by segments ({cause})"
        ))
    }

    /// Has one of the driver's threads make the copy, in stream order.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy). The CPU can reach both ends, and the stream is not capturing.
    unsafe fn copy_with_cpu(self, driver: &dyn Driver, copy: HostCopy) -> Result<()> {
        unsafe extern "C" fn run(copy: *mut c_void) {
            // SAFETY: outside a graph the driver passes the box below once. Both ends stay valid
            // until the stream has passed this call, and do not overlap.
            unsafe {
                let HostCopy { to, from, len } = *Box::from_raw(copy.cast());
                to.as_ptr::<u8>().copy_from_nonoverlapping(from.as_ptr(), len);
            }
        }

        let copy = Box::into_raw(Box::new(copy));
        // SAFETY: the stream is valid, and `run` makes no driver call. If the driver refuses it, the
        // box is still ours.
        unsafe {
            (driver.call_on_host(self.handle, run, Address::of(copy)))
                .inspect_err(|_| drop(Box::from_raw(copy)))
        }
    }
}

/// Whether single copies may work where a batched one gave `error`.
fn is_refusal_of_batch(error: &Error) -> bool {
    let refusals = [status::INVALID_VALUE, status::OUT_OF_MEMORY, status::CAPTURE_UNSUPPORTED];
    matches!(error, Error::Unsupported(_)) || refusals.iter().any(|&it| has_status(error, it))
}

struct HostCopy {
    to: Address,
    from: Address,
    len: usize,
}
