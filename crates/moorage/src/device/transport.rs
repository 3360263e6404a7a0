//! Registration domains by name, each on a context of its own.

use std::sync::Arc;

use super::handle::Device;
use crate::backend::shm::Shm;
use crate::backend::sim::Sim;
use crate::error::{Error, Result};
use crate::memory::Source;
use crate::region::{Domain, Rma};

/// A domain that was opened by name, for tools and tests.
///
/// A program that moves data opens the backend itself, on its own ring, context or card.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transport {
    /// What memory is registered with.
    pub domain: Arc<dyn Domain>,
    /// The memory that the backend allocates itself, if any.
    pub source: Option<Arc<dyn Source>>,
    /// Whether it registers only the memory of `source`.
    pub is_exclusive: bool,
    /// A connection from this process to itself, if the backend makes transfers.
    pub loopback: Option<Arc<dyn Rma>>,
}

impl Transport {
    /// The names that [`open`](Self::open) takes.
    pub const NAMES: &[&str] = &["sim", "uring", "ucx", "verbs", "shm", "cuda", "hip"];

    /// Opens a domain for `device`'s memory.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a name that is not in [`NAMES`](Self::NAMES). [`Error::Unavailable`],
    /// with the reason, if its library, its hardware or its Cargo feature is missing.
    pub fn open(name: &str, device: &Device) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "sim" => {
                let sim = device.as_sim().cloned().map_or_else(|| Sim::builder().build(), Ok)?;
                let card = sim.domain_builder().build()?;
                Ok(Self { loopback: Some(card.rma()), ..Self::new(card.domain()) })
            }
            "shm" => {
                let (source, loopback) = (Some(Shm::source()), Some(Shm::rma()));
                Ok(Self { source, is_exclusive: true, loopback, ..Self::new(Shm::domain()) })
            }
            #[cfg(feature = "uring")]
            "uring" => Ok(Self::new(crate::backend::uring::Uring::open()?.domain())),
            #[cfg(feature = "ucx")]
            "ucx" => {
                let ucx = crate::backend::ucx::Ucx::open()?;
                // SAFETY: the address is this worker's own.
                let loopback = Some(unsafe { ucx.connect(&ucx.address()) }?);
                Ok(Self { source: Some(ucx.source()), loopback, ..Self::new(ucx.domain()) })
            }
            #[cfg(feature = "verbs")]
            "verbs" => {
                let card = crate::backend::verbs::Verbs::open()?;
                let card =
                    device.inspector().into_iter().fold(card, |it, by| it.with_inspector(by));
                Ok(Self::new(card.domain()))
            }
            #[cfg(any(feature = "cuda", feature = "hip"))]
            vendor @ ("cuda" | "hip") => {
                let own = device.name().starts_with(vendor).then(|| Ok(device.clone()));
                let device = own.unwrap_or_else(|| Device::open(vendor))?;
                device.as_gpu().map(|gpu| Self::new(gpu.domain())).ok_or(super::not_built(vendor))
            }
            known if Self::NAMES.contains(&known) => Err(super::not_built(known)),
            _ => {
                let reason = format!("{name:?} is none of {}", Self::NAMES.join(", "));
                Err(Error::invalid("domain", reason))
            }
        }
    }

    /// A domain that registers any memory it supports, and makes no transfers.
    pub fn new(domain: Arc<dyn Domain>) -> Self {
        Self { domain, source: None, is_exclusive: false, loopback: None }
    }
}
