//! Opening one device, and asking what it can do.

use std::ffi::c_int;
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::api::{Api, Symbol, call};
use crate::backend::gpu::driver::{Facts, Handle, page_for, text_of};
use crate::error::{Error, Result};

#[derive(Debug)]
pub(super) struct Device {
    pub(super) api: &'static Api,
    ordinal: c_int,
    /// The primary context, which is never released.
    pub(super) context: Handle,
    /// Whether network cards can reach mapped memory that asks for it.
    rdma: bool,
}

impl Device {
    pub(super) fn open(api: &'static Api, ordinal: c_int) -> Result<(Self, Facts)> {
        let (mut raw, mut name, mut total_memory) = (0, [0u8; 256], 0);
        // SAFETY: each pointer is to a local of the size that the call fills.
        unsafe {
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
        if !has(Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) {
            api.life.check()?;
            let reason = "it has no unified addressing".to_owned();
            return Err(Error::Unavailable { name: format!("cuda:{ordinal}"), reason });
        }
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, cuDevicePrimaryCtxRetain(&raw mut context, raw)) }?;
        let rdma = has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        let device = Self { api, ordinal, context: Handle::of(context), rdma };
        let maps = has(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED);
        let facts = Facts {
            name: text_of(&name),
            total_memory,
            raw_device: raw,
            raw_context: Some(device.context.0),
            concurrent_managed: has(Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)
                && has(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS),
            driver_pool: has(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
                && api.has(&[Symbol::cuMemAllocAsync, Symbol::cuMemFreeAsync]),
            fine_grained: false,
            uncached: false,
            page: if maps { device.page() } else { None },
            prefers_pages: true,
            shares_files: has(
                Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            ),
            dma_buf: has(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
            user_objects: api.has(&[
                Symbol::cuUserObjectCreate,
                Symbol::cuUserObjectRelease,
                Symbol::cuGraphRetainUserObject,
            ]),
        };
        Ok((device, facts))
    }

    fn page(&self) -> Option<usize> {
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let (mut size, properties) = (0, self.physical(false));
        // SAFETY: both pointers are to locals.
        unsafe {
            call!(
                self.api,
                cuMemGetAllocationGranularity(&raw mut size, &raw const properties, least)
            )
        }
        .ok()?;
        page_for(size)
    }

    pub(super) fn location(&self) -> sys::CUmemLocation {
        let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        sys::CUmemLocation { type_, id: self.ordinal }
    }

    /// The properties of physical memory on this device.
    pub(super) fn physical(&self, exportable: bool) -> sys::CUmemAllocationProp {
        sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: match exportable {
                true => FILE,
                false => sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            },
            location: self.location(),
            win32HandleMetaData: ptr::null_mut(),
            allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: self.rdma.into(),
                usage: 0,
                reserved: [0; 4],
            },
        }
    }
}

pub(super) const FILE: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
