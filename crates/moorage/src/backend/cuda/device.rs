//! Opening one device, and asking what it can do.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::atomic::AtomicBool;

use super::api::{Api, call};
use super::probe::are_segments_forced;
use super::sys;
use crate::backend::gpu::driver::{Facts, Handle, Rights, output, page_for, text_of};
use crate::error::{Error, Result};

#[derive(Debug)]
pub(super) struct Device {
    pub(super) api: &'static Api,
    pub(super) ordinal: c_int,
    pub(super) raw: c_int,
    /// The primary context, which is never released.
    pub(super) context: Handle,
    /// Whether network cards can reach mapped memory that asks for it.
    pub(super) rdma: bool,
    /// Whether it has fabric handles, and has not yet refused this process one.
    pub(super) fabric: AtomicBool,
}

impl Device {
    pub(super) fn open(api: &'static Api, ordinal: c_int) -> Result<(Self, Facts)> {
        let prefers_pages = !are_segments_forced()?;
        let (mut version, mut raw, mut name, mut total_memory) = (0, 0, [0u8; 256], 0);
        // SAFETY: each pointer is to a local of the size that the call fills.
        unsafe {
            call!(api, cuDriverGetVersion(&raw mut version))?;
            call!(api, cuDeviceGet(&raw mut raw, ordinal))?;
            call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, raw))?;
            call!(api, cuDeviceTotalMem_v2(&raw mut total_memory, raw))?;
        }
        // A driver refuses an attribute that is newer than itself.
        let has = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            let asked = unsafe { call!(api, cuDeviceGetAttribute(&raw mut value, attribute, raw)) };
            asked.is_ok() && value != 0
        };
        if !has(sys::UNIFIED_ADDRESSING) {
            api.life.check()?;
            let reason = "it has no unified addressing".to_owned();
            return Err(Error::Unavailable { name: format!("cuda:{ordinal}"), reason });
        }
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, cuDevicePrimaryCtxRetain(&raw mut context, raw)) }?;
        let (rdma, fabric) = (has(sys::MAPPED_RDMA), has(sys::HAS_FABRIC).into());
        let mut device = Self { api, ordinal, raw, context: Handle::of(context), rdma, fabric };
        let least = || device.page(sys::NO_HANDLE, sys::LEAST_GRANULARITY).ok();
        let claimed = has(sys::VIRTUAL_MEMORY).then(least).flatten();
        let failure = claimed.filter(|_| prefers_pages).and_then(|it| device.probe_pages(it).err());
        api.life.check()?;
        let why_pages_take_no_domain = match (rdma, device.rdma) {
            (true, false) => Some("a trial with a page that network cards may reach failed"),
            (false, _) if has(sys::RDMA) => Some("network cards reach only its plain allocations"),
            // Where cards reach none of its memory, transports stage pages as they do segments.
            _ => None,
        };
        let functions = &api.functions;
        let facts = Facts {
            name: text_of(&name),
            driver: format!("CUDA {}.{}", version / 1000, version / 10 % 100),
            total_memory,
            integrated: has(sys::INTEGRATED),
            raw_device: raw,
            raw_context: Some(device.context.0),
            concurrent_managed: has(sys::MANAGED) && has(sys::CONCURRENT_MANAGED),
            driver_pool: has(sys::POOLS)
                && functions.cuMemAllocAsync.is_some()
                && functions.cuMemFreeAsync.is_some(),
            fine_grained: false,
            uncached: false,
            page: claimed.filter(|_| failure.is_none()),
            why_no_pages: failure.map(|cause| format!("a trial with one page failed ({cause})")),
            why_pages_take_no_domain,
            mixes_mappings: true,
            prefers_pages,
            shares_files: has(sys::SHARES_FILES),
            dma_buf: has(sys::EXPORTS_DMA_BUF),
            dma_buf_through_pcie: version >= 12_080,
            user_objects: functions.cuUserObjectCreate.is_some()
                && functions.cuUserObjectRelease.is_some()
                && functions.cuGraphRetainUserObject.is_some(),
        };
        Ok((device, facts))
    }

    /// The page for memory with these handle types, by the least or the recommended granularity.
    pub(super) fn page(&self, handle_types: c_uint, which: c_uint) -> Result<usize> {
        let properties = self.physical(handle_types);
        // SAFETY: both pointers are to locals.
        let size = output(0, |out| unsafe {
            call!(self.api, cuMemGetAllocationGranularity(out, &raw const properties, which))
        })?;
        page_for(size).ok_or_else(|| {
            Error::Unsupported(format!("a granularity of {size} is no power of two"))
        })
    }

    /// What gives `gpu` these rights.
    pub(super) fn access(gpu: u32, rights: Rights) -> sys::AccessDescription {
        let flags = match rights {
            Rights::None => sys::NO_ACCESS,
            Rights::Read => sys::READ,
            Rights::ReadWrite => sys::READ_WRITE,
        };
        let location = sys::Location { sort: sys::LOCATION_DEVICE, id: gpu.cast_signed() };
        sys::AccessDescription { location, flags }
    }

    /// The properties of physical memory on this device.
    pub(super) fn physical(&self, handle_types: c_uint) -> sys::Properties {
        sys::Properties {
            sort: sys::ALLOCATION_PINNED,
            handle: handle_types,
            location: sys::Location { sort: sys::LOCATION_DEVICE, id: self.ordinal },
            rdma: self.rdma.into(),
            ..Default::default()
        }
    }
}
