//! The backends in order of priority, and the choice among them.

use std::sync::OnceLock;

use super::handle::Device;
#[cfg(feature = "opencl")]
use crate::backend::opencl::DeviceType;
use crate::backend::sim::Sim;
use crate::error::{Error, Result};

/// The backends that have numbered devices, with their priorities, from the highest down.
const DRIVERS: [(&str, u8); 3] = [("cuda", 80), ("hip", 70), ("opencl", 50)];
const HOST_PRIORITY: u8 = 10;
/// OpenCL on the CPU has the host's memory, behind a driver.
#[cfg(feature = "opencl")]
const OPENCL_CPU_PRIORITY: u8 = 5;

/// One device, or one backend that has none.
#[derive(Debug)]
#[non_exhaustive]
pub struct Probe {
    /// Such as `cuda:0`, or `cuda` for a backend without devices.
    pub name: String,
    /// [`Device::best`] takes the highest that works, and never one with 0.
    pub priority: u8,
    /// The device, or why it is absent.
    pub outcome: Result<Device>,
}

impl Device {
    /// Opens `host`, `sim`, `cuda:N`, `hip:N` or `opencl:N`. Without a number, N is 0.
    ///
    /// `sim` is one device for the whole process; for a private one, convert a [`Sim`].
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for any other name. [`Error::Unavailable`], with the reason, if the device,
    /// its driver or its Cargo feature is missing. Another device never takes its place.
    pub fn open(name: &str) -> Result<Self> {
        static SIM: OnceLock<Result<Sim>> = OnceLock::new();
        let tidy = name.trim().to_ascii_lowercase();
        let (backend, number) = tidy.split_once(':').unwrap_or((&tidy, "0"));
        match (backend, number.parse()) {
            ("host", Ok(0)) => Ok(Self::host()),
            ("sim", Ok(0)) => SIM.get_or_init(|| Sim::builder().build()).clone().map(Self::from),
            (_, Ok(number)) if DRIVERS.iter().any(|(known, _)| *known == backend) => {
                open_numbered(backend, number)
            }
            _ => {
                let reason = format!("{name:?} is none of host, sim, cuda:N, hip:N and opencl:N");
                Err(Error::invalid("device", reason))
            }
        }
    }

    /// The device that `MOORAGE_DEVICE` names, or else the first that works of CUDA, HIP, OpenCL
    /// and the host. OpenCL on the CPU ranks below the host. It loads drivers only until one works.
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open), if `MOORAGE_DEVICE` is set. Without that it cannot fail, since
    /// the host always works.
    pub fn best() -> Result<Self> {
        match std::env::var_os("MOORAGE_DEVICE").filter(|name| !name.is_empty()) {
            Some(name) => Self::open(&name.to_string_lossy()),
            None => {
                let mut above_host = probe_drivers().filter(|it| it.priority > HOST_PRIORITY);
                Ok(above_host.find_map(|it| it.outcome.ok()).unwrap_or_else(Self::host))
            }
        }
    }

    /// Opens every device, from the highest priority down, and says why each other is absent.
    pub fn survey() -> Vec<Probe> {
        let built_in = [("host", HOST_PRIORITY), ("sim", 0)].map(|(name, priority)| Probe {
            name: name.into(),
            priority,
            outcome: Self::open(name),
        });
        let mut all: Vec<_> = probe_drivers().chain(built_in).collect();
        all.sort_by_key(|probe| std::cmp::Reverse(probe.priority));
        all
    }
}

fn probe_drivers() -> impl Iterator<Item = Probe> {
    DRIVERS.into_iter().flat_map(|(backend, priority)| {
        let found = count(backend).unwrap_or(0);
        // With none found, opening the first tells why.
        (0..found.max(1)).map(move |number| {
            let name = if found == 0 { backend.into() } else { format!("{backend}:{number}") };
            let outcome = open_numbered(backend, number);
            let priority = match &outcome {
                #[cfg(feature = "opencl")]
                Ok(device)
                    if device.as_opencl().is_some_and(|it| it.device_type() == DeviceType::Cpu) =>
                {
                    OPENCL_CPU_PRIORITY
                }
                _ => priority,
            };
            Probe { name, priority, outcome }
        })
    })
}

fn count(backend: &str) -> Result<u32> {
    match backend {
        #[cfg(feature = "cuda")]
        "cuda" => crate::backend::cuda::Cuda::count(),
        #[cfg(feature = "hip")]
        "hip" => crate::backend::hip::Hip::count(),
        #[cfg(feature = "opencl")]
        "opencl" => crate::backend::opencl::OpenCl::count(),
        _ => Err(super::not_built(backend)),
    }
}

fn open_numbered(backend: &str, number: u32) -> Result<Device> {
    match (backend, format!("{backend}:{number}")) {
        #[cfg(feature = "cuda")]
        ("cuda", name) => Ok(Device::of_gpu(name, crate::backend::cuda::Cuda::open(number)?)),
        #[cfg(feature = "hip")]
        ("hip", name) => Ok(Device::of_gpu(name, crate::backend::hip::Hip::open(number)?)),
        #[cfg(feature = "opencl")]
        ("opencl", name) => {
            Ok(Device::of_opencl(name, crate::backend::opencl::OpenCl::open(number)?))
        }
        _ => Err(super::not_built(backend)),
    }
}
