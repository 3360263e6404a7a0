//! The device, the domains and the options with which a replay makes its pools.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use moorage::backend::sim::Sim;
use moorage::memory::Source;
use moorage::pool::{Growth, PoolBuilder};
use moorage::region::Domain;
use moorage::{ByteSize, Device, Kind, Pool};

use super::Args;
use super::player::{Played, Player};
use crate::output::bad_input;
use crate::trace::Trace;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Memory {
    Host,
    Pinned,
    Device,
    Managed,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum GrowthFlag {
    Pages,
    Segments,
    PassThrough,
}

pub(super) struct Setup {
    pub(super) device: Device,
    pub(super) source: Arc<dyn Source>,
    pub(super) domains: Vec<Arc<dyn Domain>>,
    /// `None` leaves it to the pool.
    pub(super) growth: Option<Growth>,
    verify: bool,
}

/// It has only addresses, and so no capacity.
pub(super) fn simulated_gpu() -> Result<Device> {
    Ok(Sim::builder().address_only().build()?.into())
}

/// A pool for a [`Player`], which records nothing.
pub(super) fn builder(
    source: Arc<dyn Source>,
    growth: Option<Growth>,
    limit: Option<ByteSize>,
) -> PoolBuilder {
    let builder = Pool::builder(source).patience(Duration::ZERO).no_trace();
    let builder = growth.into_iter().fold(builder, PoolBuilder::growth);
    limit.into_iter().fold(builder, PoolBuilder::limit)
}

impl Setup {
    pub(super) fn new(args: &Args, mut device: Device) -> Result<Self> {
        if device.as_sim().is_some() && !args.verify {
            device = simulated_gpu()?;
        }
        let kind = args.memory.map_or(device.native_kind(), |memory| match memory {
            Memory::Host => Kind::Host,
            Memory::Pinned => Kind::Pinned,
            Memory::Device => Kind::Device,
            Memory::Managed => Kind::Managed,
        });
        let growth = args.growth.map(|growth| match growth {
            GrowthFlag::Pages => Growth::Pages,
            GrowthFlag::Segments => Growth::Segments,
            GrowthFlag::PassThrough => Growth::PassThrough,
        });
        let transports = args.place.transports(&device)?;
        let exclusive = transports.iter().find(|it| it.is_exclusive);
        let source = exclusive.and_then(|it| it.source.clone());
        if let (Some(transport), Some(Growth::Pages)) = (exclusive, growth)
            && source.as_ref().is_some_and(|it| it.page_size().is_none())
        {
            return Err(bad_input(format!(
                "the domain {} registers only its own memory, which cannot grow by pages; use \
                 --growth segments",
                transport.domain.name()
            )));
        }
        let source = source.filter(|source| source.memory_type().kind == kind);
        let source = source.map_or_else(|| device.source(kind), Ok)?;
        let domains = transports.into_iter().map(|it| it.domain).collect();
        Ok(Self { device, source, domains, growth, verify: args.verify })
    }

    /// Plays the trace on a new pool, which is gone afterwards.
    pub(super) fn play(
        &self,
        trace: &Trace,
        limit: Option<ByteSize>,
        recording: Option<&Path>,
        keep_history: bool,
    ) -> Result<Played> {
        let builder = builder(Arc::clone(&self.source), self.growth, limit);
        let builder = self.domains.iter().cloned().fold(builder, PoolBuilder::require);
        let pool = recording.into_iter().fold(builder, PoolBuilder::trace).build()?;
        let mut player = Player::new(trace, &self.device, &pool, &self.domains)?;
        (player.verify, player.keep_history) = (self.verify, keep_history);
        let played = player.play()?;
        pool.flush_trace()?;
        Ok(played)
    }
}
