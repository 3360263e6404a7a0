//! A heap's options.

use std::sync::Arc;

use moorage::backend::gpu::Share;
use moorage::backend::shm::Shm;
use moorage::backend::ucx::Ucx;
use moorage::symmetric::{SymmetricHeap, SymmetricHeapBuilder};
use moorage::{Access, ByteSize, Device};

use crate::arguments::{timeout, unless_zero};
use crate::device::moorage_device;
use crate::domain::{access_of, moorage_domain};
use crate::group::moorage_group;
use crate::status::{Outcome, invalid};
use crate::stream_handle::StreamRef;
use crate::transfer::ucx::moorage_ucx;

/// Ranks on one machine map each other's memory.
pub const MOORAGE_TRANSPORT_SHM: u64 = 0;
/// Ranks reach each other's host memory through UCX.
pub const MOORAGE_TRANSPORT_UCX: u64 = 1;

/// Collectives do not compare their arguments. Ranks that differ then reach the wrong bytes, and get
/// an error only at the next collective.
pub const MOORAGE_HEAP_UNCHECKED: u64 = 1;
/// You promise that the CPU can reach the local side of every put and get, so they do not look.
pub const MOORAGE_HEAP_HOST_DATA: u64 = 2;

/// A heap's options.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_heap_options {
    /// sizeof(moorage_heap_options).
    pub struct_size: usize,
    /// A MOORAGE_TRANSPORT.
    pub transport: u64,
    /// A GPU, for a heap in its memory. The default is the host.
    pub device: *const moorage_device,
    /// The bytes on each rank. The default is SHMEM_SYMMETRIC_SIZE, or 64 MiB.
    pub size: usize,
    /// The total up to which it adds segments when it is full. The default is none.
    pub grow_to: usize,
    /// How long to wait for other ranks. The default is a minute, and negative is for ever.
    pub timeout_ms: i64,
    /// Your own transport, to register each segment with for moorage_heap_descriptor.
    pub domain: *const moorage_domain,
    /// The MOORAGE_ACCESS rights that `domain` gives. The default is all.
    pub domain_access: u64,
    /// MOORAGE_HEAP flags, combined with |.
    pub flags: u64,
    /// The worker that carries the heap, whatever `transport` says: one on your own context, one with
    /// a progress thread, or one whose domain has your buffers. The default is a new one.
    pub ucx: *const moorage_ucx,
    /// The stream on which it fills and copies that device's memory, and so after the stream's earlier
    /// work. A wrapped stream must outlive the heap. The default is a new one.
    pub stream: StreamRef<'static>,
}

impl moorage_heap_options {
    pub(super) fn has_only_host_data(&self) -> bool {
        self.flags & MOORAGE_HEAP_HOST_DATA != 0
    }

    /// Its pointers are null or live.
    pub(super) unsafe fn builder(&self, group: &moorage_group) -> Outcome<SymmetricHeapBuilder> {
        let Self { flags, domain_access, .. } = *self;
        if flags & !(MOORAGE_HEAP_UNCHECKED | MOORAGE_HEAP_HOST_DATA) != 0 {
            return Err(invalid(format!("{flags} is no combination of MOORAGE_HEAP flags")));
        }
        // SAFETY: the caller's promise.
        let (device, domain, ucx) =
            unsafe { (self.device.as_ref(), self.domain.as_ref(), self.ucx.as_ref()) };
        let access = match domain_access {
            0 => Access::REMOTE_ALL,
            _ if domain.is_none() => return Err(invalid("domain_access needs a domain")),
            bits => access_of(bits.try_into().unwrap_or(u32::MAX))?,
        };
        let device = device.map_or_else(Device::host, |device| device.0.clone());
        let stream = self.stream.optional()?.cloned().map_or_else(|| device.stream(), Ok)?;
        let mut builder = builder_on(group, self.transport, ucx, &device)?
            .stream(&stream)
            .grow_to(ByteSize(self.grow_to));
        builder = unless_zero(builder, self.size, |it, size| it.size(ByteSize(size)));
        if self.timeout_ms != 0 {
            builder = builder.timeout(timeout(self.timeout_ms));
        }
        if flags & MOORAGE_HEAP_UNCHECKED != 0 {
            builder = builder.unchecked();
        }
        // SAFETY: the user's transport finishes with the heap before it is destroyed.
        Ok(domain
            .into_iter()
            .fold(builder, |it, by| unsafe { it.expose_for(Arc::clone(&by.0), access) }))
    }
}

fn builder_on(
    group: &moorage_group,
    transport: u64,
    ucx: Option<&moorage_ucx>,
    device: &Device,
) -> Outcome<SymmetricHeapBuilder> {
    let (files, ranks) = (group.passes_files, Arc::clone(&group.group));
    let transport = if ucx.is_some() { transport.max(MOORAGE_TRANSPORT_UCX) } else { transport };
    let sharing = match (transport, device.name(), device.as_gpu(), device.as_sim()) {
        (MOORAGE_TRANSPORT_UCX, "host", ..) => {
            let ucx = ucx.map_or_else(Ucx::open, |it| Ok(it.0.clone()))?;
            return Ok(SymmetricHeap::on_network(ranks, Arc::new(ucx)));
        }
        (MOORAGE_TRANSPORT_SHM, "host", ..) if files => Shm::sharing(),
        (MOORAGE_TRANSPORT_SHM, "host", ..) => Shm::sharing_by_key(),
        (MOORAGE_TRANSPORT_SHM, _, Some(gpu), _) if files => {
            gpu.sharing(Share::File).or_else(|_| gpu.sharing(Share::Handle))?
        }
        (MOORAGE_TRANSPORT_SHM, _, Some(gpu), _) => gpu.sharing(Share::Handle)?,
        (MOORAGE_TRANSPORT_SHM, _, _, Some(sim)) => sim.sharing(),
        (_, name, ..) => {
            return Err(invalid(format!("transport {transport} cannot carry a heap on {name}")));
        }
    };
    Ok(SymmetricHeap::on_shared(ranks, sharing))
}
