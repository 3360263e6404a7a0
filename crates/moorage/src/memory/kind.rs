//! What a piece of memory is, and who can reach it.

use std::fmt;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Ordinary pageable memory.
    Host,
    /// Host memory that stays resident, so that devices can copy it asynchronously.
    Pinned,
    /// A device's own memory, which the CPU cannot touch.
    Device,
    /// Memory that the CPU and a device both reach at one address.
    Managed,
}

/// The driver that owns memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// The operating system.
    System,
    /// The simulated device.
    Sim,
    /// NVIDIA's CUDA.
    Cuda,
    /// AMD's HIP.
    Hip,
    /// An OpenCL driver.
    OpenCl,
    /// A backend from outside this crate.
    Other,
}

/// A kind of memory on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MemoryType {
    /// Where it lives.
    pub kind: Kind,
    /// The driver that owns it.
    pub vendor: Vendor,
    /// The device's number within that driver.
    pub device: u32,
}

impl MemoryType {
    /// Ordinary pageable memory.
    pub const HOST: Self = Self::new(Kind::Host, Vendor::System, 0);

    /// Names a kind of memory on one device.
    pub const fn new(kind: Kind, vendor: Vendor, device: u32) -> Self {
        Self { kind, vendor, device }
    }

    /// Whether it lives in host memory, pageable or pinned.
    pub const fn is_host(self) -> bool {
        matches!(self.kind, Kind::Host | Kind::Pinned)
    }

    /// Whether the CPU may load from it and store to it.
    pub const fn is_cpu_accessible(self) -> bool {
        !self.is_gpu()
    }

    /// Whether it is a device's own memory. Managed memory is not.
    pub const fn is_gpu(self) -> bool {
        matches!(self.kind, Kind::Device)
    }

    /// Whether it is CUDA device memory.
    pub const fn is_cuda(self) -> bool {
        matches!((self.vendor, self.kind), (Vendor::Cuda, Kind::Device))
    }

    /// Whether it is CUDA managed memory.
    pub const fn is_cuda_managed(self) -> bool {
        matches!((self.vendor, self.kind), (Vendor::Cuda, Kind::Managed))
    }

    /// Whether it is ROCm device memory.
    pub const fn is_rocm(self) -> bool {
        matches!((self.vendor, self.kind), (Vendor::Hip, Kind::Device))
    }

    /// Whether it is ROCm managed memory.
    pub const fn is_rocm_managed(self) -> bool {
        matches!((self.vendor, self.kind), (Vendor::Hip, Kind::Managed))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::Pinned => "pinned",
            Self::Device => "device",
            Self::Managed => "managed",
        })
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::System => "host",
            Self::Sim => "sim",
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::OpenCl => "opencl",
            Self::Other => "other",
        })
    }
}

impl fmt::Display for MemoryType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.vendor {
            Vendor::System => self.kind.fmt(f),
            vendor => write!(f, "{vendor}:{} {}", self.device, self.kind),
        }
    }
}
