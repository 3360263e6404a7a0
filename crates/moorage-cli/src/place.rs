//! The flags that choose a device and domains.

use anyhow::Result;
use moorage::device::Transport;
use moorage::{Device, Error};

use crate::output::bad_input;

#[derive(clap::Args)]
pub(crate) struct Place {
    /// host, sim, cuda:N, hip:N or opencl:N [default: MOORAGE_DEVICE, or the best real one]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// Domains to register with: sim, uring, ucx, verbs, shm, cuda or hip
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    domains: Vec<String>,
}

/// A name that means nothing is bad usage, and a missing device a failed job.
fn classify(cause: Error) -> anyhow::Error {
    if matches!(cause, Error::Invalid { .. }) { bad_input(cause) } else { cause.into() }
}

pub(crate) fn open_device(name: Option<&str>) -> Result<Device> {
    name.map_or_else(Device::best, Device::open).map_err(classify)
}

impl Place {
    pub(crate) fn device(&self) -> Result<Device> {
        open_device(self.device.as_deref())
    }

    /// Whether neither a flag nor the environment has chosen a device or a domain.
    pub(crate) fn is_default(&self) -> bool {
        let in_environment = std::env::var_os("MOORAGE_DEVICE").is_some_and(|it| !it.is_empty());
        self.device.is_none() && self.domains.is_empty() && !in_environment
    }

    pub(crate) fn transports(&self, device: &Device) -> Result<Vec<Transport>> {
        let mut names: Vec<_> =
            self.domains.iter().map(|it| it.trim().to_ascii_lowercase()).collect();
        names.sort();
        names.dedup();
        names.iter().map(|name| Transport::open(name, device).map_err(classify)).collect()
    }
}
