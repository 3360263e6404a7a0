//! Opening one device, and asking what it and its runtime's version can do.

use std::ffi::c_int;

use super::api::{Api, call};
use super::rocr::Rocr;
use super::sys;
use crate::backend::gpu::driver::{Facts, HandleTypes, Rights, output, page_for, text_of};
use crate::error::Result;

#[derive(Debug)]
pub(super) struct Device {
    pub(super) api: &'static Api,
    pub(super) ordinal: c_int,
}

impl Device {
    pub(super) fn open(api: &'static Api, ordinal: c_int) -> Result<(Self, Facts)> {
        let device = Self { api, ordinal };
        let (mut name, mut total_memory) = ([0u8; 256], 0);
        // SAFETY: each pointer is to a local of the size that the call fills.
        unsafe {
            call!(api, hipDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, ordinal))?;
            call!(api, hipDeviceTotalMem(&raw mut total_memory, ordinal))?;
        }
        let functions = &api.functions;
        // 6.1 maps a whole range whatever is asked for, and 6.2 cannot fill across mappings.
        let is_too_old = api.version < (6, 3);
        let maps = !is_too_old && device.has(sys::VIRTUAL_MEMORY);
        let facts = Facts {
            name: text_of(&name),
            driver: format!("ROCm {}.{}", api.version.0, api.version.1),
            total_memory,
            integrated: device.has(sys::INTEGRATED),
            raw_device: ordinal,
            raw_context: None,
            concurrent_managed: device.has(sys::CONCURRENT_MANAGED),
            driver_pool: functions.hipMallocAsync.is_some()
                && functions.hipFreeAsync.is_some()
                && device.has(sys::POOLS),
            fine_grained: true,
            uncached: api.version >= (6, 0),
            page: if maps { device.page() } else { None },
            why_no_pages: is_too_old.then(|| "that needs ROCm 6.3".into()),
            why_pages_take_no_domain: Some(
                "a dma-buf covers only one page there, and a buffer may lie in several",
            ),
            // ROCm 7 checks the length of a run against the sizes of the range's first mappings.
            mixes_mappings: false,
            prefers_pages: false,
            shares_files: api.version >= (6, 3),
            dma_buf: api.version >= (6, 0) && Rocr::of_hip().is_some(),
            dma_buf_through_pcie: false,
            // Before 6.3, nothing promises that an object outlives a launch that is under way.
            user_objects: api.version >= (6, 3),
        };
        Ok((device, facts))
    }

    /// A runtime refuses an attribute that is newer than itself.
    fn has(&self, attribute: u32) -> bool {
        // SAFETY: the pointer is to a local.
        output(0, |out| unsafe {
            call!(self.api, hipDeviceGetAttribute(out, attribute, self.ordinal))
        })
        .is_ok_and(|value| value != 0)
    }

    fn page(&self) -> Option<usize> {
        let (properties, least) = (self.physical(HandleTypes::None), sys::LEAST_GRANULARITY);
        // SAFETY: both pointers are to locals.
        let size = output(0, |out| unsafe {
            call!(self.api, hipMemGetAllocationGranularity(out, &raw const properties, least))
        });
        page_for(size.ok()?)
    }

    /// ROCm 6 renumbered the memory types and the flag for opening an IPC handle.
    pub(super) fn is_rocm_5(&self) -> bool {
        self.api.version.0 == 5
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
    pub(super) fn physical(&self, types: HandleTypes) -> sys::Properties {
        sys::Properties {
            sort: sys::ALLOCATION_PINNED,
            handle: if types == HandleTypes::None { sys::NO_HANDLE } else { sys::FILE },
            location: sys::Location { sort: sys::LOCATION_DEVICE, id: self.ordinal },
            ..Default::default()
        }
    }
}
