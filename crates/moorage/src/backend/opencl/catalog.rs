//! Finding the devices that have shared virtual memory, once in a process.

use std::ptr;
use std::sync::OnceLock;

use super::api::*;
use crate::error::{Error, Result};
use crate::process::Origin;

/// What sort of hardware an OpenCL device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceType {
    /// A graphics processor.
    Gpu,
    /// The host's own processor.
    Cpu,
    /// Anything else, such as an FPGA.
    Other,
}

/// The loader, and the usable devices behind it.
#[derive(Debug)]
pub(super) struct Catalog {
    pub(super) api: Api,
    pub(super) origin: Origin,
    /// Never empty. A device's number is its index.
    pub(super) devices: Vec<Device>,
}

/// What the driver says of one device.
#[derive(Debug)]
pub(super) struct Device {
    pub(super) platform: Platform,
    pub(super) id: DeviceId,
    pub(super) name: String,
    pub(super) device_type: DeviceType,
    pub(super) total_memory: usize,
    pub(super) largest_allocation: usize,
    pub(super) has_fine_grain: bool,
}

impl Catalog {
    /// The process's catalog. If there is none, the error says that `wanted` is unavailable.
    pub(super) fn get(wanted: &str) -> Result<&'static Self> {
        static CATALOG: OnceLock<Result<Catalog, String>> = OnceLock::new();
        match CATALOG.get_or_init(Self::discover) {
            Ok(catalog) => catalog.origin.check().map(|()| catalog),
            Err(reason) => Err(Error::Unavailable { name: wanted.into(), reason: reason.clone() }),
        }
    }

    fn discover() -> Result<Self, String> {
        let api = Api::open().map_err(reason)?;
        let platforms = platforms(&api).map_err(reason)?;
        if platforms.is_empty() {
            return Err(format!(
                "{LIBRARY} finds no platform; a driver registers one in /etc/OpenCL/vendors"
            ));
        }
        // One broken driver must not hide the devices of the others.
        let (mut devices, mut refusals) = (Vec::new(), Vec::new());
        for (index, platform) in platforms.into_iter().enumerate() {
            match device_ids(&api, platform) {
                Ok(ids) if ids.is_empty() => refusals.push(format!("platform {index} is empty")),
                Ok(ids) => {
                    for id in ids {
                        match Device::describe(&api, platform, id) {
                            Ok(device) => devices.push(device),
                            Err(cause) => refusals.push(reason(cause)),
                        }
                    }
                }
                Err(cause) => refusals.push(format!("platform {index}: {cause}")),
            }
        }
        if devices.is_empty() {
            return Err(format!("no device has shared virtual memory: {}", refusals.join("; ")));
        }
        Ok(Self { api, origin: Origin::here(), devices })
    }
}

fn reason(cause: Error) -> String {
    match cause {
        Error::Unavailable { reason, .. } | Error::Unsupported(reason) => reason,
        other => other.to_string(),
    }
}

impl Device {
    fn describe(api: &Api, platform: Platform, id: DeviceId) -> Result<Self> {
        let text = |name| {
            let bytes = property(api, id, name)?;
            Ok::<_, Error>(String::from_utf8_lossy(&bytes).trim_matches(['\0', ' ']).to_owned())
        };
        let number = |name| match property(api, id, name)?.try_into() {
            Ok(bytes) => Ok(u64::from_ne_bytes(bytes)),
            Err(_) => Err(Error::Unsupported(format!("property {name:#x} is not of 64 bits"))),
        };

        let name = text(CL_DEVICE_NAME)?;
        // The loader would jump through an empty slot if an older driver were asked for SVM.
        let version = text(CL_DEVICE_VERSION)?;
        if version.starts_with("OpenCL 1.") {
            return Err(Error::Unsupported(format!("{name} has {version}, and 2.0 is needed")));
        }
        let svm = number(CL_DEVICE_SVM_CAPABILITIES)?;
        if svm & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER == 0 {
            return Err(Error::Unsupported(format!("{name} reports none")));
        }
        let device_type = match number(CL_DEVICE_TYPE)? {
            bits if bits & CL_DEVICE_TYPE_GPU != 0 => DeviceType::Gpu,
            bits if bits & CL_DEVICE_TYPE_CPU != 0 => DeviceType::Cpu,
            _ => DeviceType::Other,
        };
        Ok(Self {
            platform,
            id,
            name,
            device_type,
            total_memory: number(CL_DEVICE_GLOBAL_MEM_SIZE)? as usize,
            largest_allocation: number(CL_DEVICE_MAX_MEM_ALLOC_SIZE)? as usize,
            has_fine_grain: svm & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0,
        })
    }
}

fn platforms(api: &Api) -> Result<Vec<Platform>> {
    handles("clGetPlatformIDs", CL_PLATFORM_NOT_FOUND_KHR, |room, list, count| {
        // SAFETY: `handles` gives a list with that much room, and a place for the count.
        unsafe { (api.clGetPlatformIDs)(room, list, count) }
    })
}

fn device_ids(api: &Api, platform: Platform) -> Result<Vec<DeviceId>> {
    handles("clGetDeviceIDs", CL_DEVICE_NOT_FOUND, |room, list, count| {
        // SAFETY: as in `platforms`, and the platform came from this loader.
        unsafe { (api.clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, room, list, count) }
    })
}

/// Asks `list` for a count and then for the handles. The status `none` means that there are none.
fn handles<T: Default + Clone>(
    call: &'static str,
    none: Status,
    list: impl Fn(u32, *mut T, *mut u32) -> Status,
) -> Result<Vec<T>> {
    let mut count = 0;
    let status = list(0, ptr::null_mut(), &mut count);
    if status == none || (status == CL_SUCCESS && count == 0) {
        return Ok(Vec::new());
    }
    check(call, status)?;
    let mut found = vec![T::default(); count as usize];
    check(call, list(count, found.as_mut_ptr(), &mut count))?;
    found.truncate(count as usize);
    Ok(found)
}

fn property(api: &Api, device: DeviceId, name: u32) -> Result<Vec<u8>> {
    let mut len = 0;
    // SAFETY: the device came from this loader, and the call writes only `len`.
    let status = unsafe { (api.clGetDeviceInfo)(device, name, 0, ptr::null_mut(), &mut len) };
    check("clGetDeviceInfo", status)?;
    let mut bytes = vec![0u8; len];
    let value = bytes.as_mut_ptr().cast();
    // SAFETY: as above, and `value` has room for `len` bytes.
    let status = unsafe { (api.clGetDeviceInfo)(device, name, len, value, ptr::null_mut()) };
    check("clGetDeviceInfo", status).map(|()| bytes)
}
