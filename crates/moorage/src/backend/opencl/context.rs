//! The one context of each device.

use std::sync::Mutex;
use std::{fmt, ptr};

use super::api::*;
use super::catalog::{Catalog, Device};
use crate::error::{Error, Result};
use crate::memory::{Kind, MemoryType, Vendor};
use crate::sync::lock;

/// SVM is valid in one context only, and a [`MemoryType`] names a device. So a device has one
/// context, which is never released: no allocation, queue or event can outlive it.
pub(super) struct Context {
    pub(super) raw: RawContext,
    pub(super) number: u32,
    pub(super) device: &'static Device,
    catalog: &'static Catalog,
}

impl Context {
    pub(super) fn of_device(number: u32) -> Result<&'static Self> {
        static OPENED: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());

        let name = device_name(number);
        let catalog = Catalog::get(&name)?;
        let unavailable = |reason| Error::Unavailable { name: name.clone(), reason };
        let device = catalog.devices.get(number as usize).ok_or_else(|| {
            let last = catalog.devices.len() - 1;
            unavailable(format!("the last device with shared virtual memory is opencl:{last}"))
        })?;

        let mut opened = lock(&OPENED);
        if let Some(context) = opened.iter().find(|context| context.number == number) {
            return Ok(context);
        }
        let raw = create(&catalog.api, device).map_err(|cause| unavailable(cause.to_string()))?;
        let context = Box::leak(Box::new(Self { raw, number, device, catalog }));
        opened.push(context);
        Ok(context)
    }

    /// The driver's functions, which a forked child is refused.
    pub(super) fn api(&self) -> Result<&'static Api> {
        self.catalog.origin.check().map(|()| &self.catalog.api)
    }

    pub(super) fn name(&self) -> String {
        device_name(self.number)
    }

    pub(super) fn memory_type(&self, kind: Kind) -> MemoryType {
        MemoryType::new(kind, Vendor::OpenCl, self.number)
    }

    /// Whether such memory is SVM of this context.
    pub(super) fn owns(&self, memory: MemoryType) -> bool {
        memory == self.memory_type(memory.kind)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.device.name)
    }
}

fn device_name(number: u32) -> String {
    format!("{}:{number}", Vendor::OpenCl)
}

fn create(api: &Api, device: &Device) -> Result<RawContext> {
    let properties = [CL_CONTEXT_PLATFORM, device.platform.0 as isize, 0];
    let mut status = CL_SUCCESS;
    // SAFETY: the properties end in 0, and the list holds the one device of that platform.
    let raw = unsafe {
        (api.clCreateContext)(
            properties.as_ptr(),
            1,
            &device.id,
            None,
            ptr::null_mut(),
            &mut status,
        )
    };
    check("clCreateContext", status).map(|()| raw)
}
