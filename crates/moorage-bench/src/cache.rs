//! Hits in the registration cache, against UCX's. Neither side watches for unmapping.

use std::hint::black_box;

use anyhow::{Result, ensure};
use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::memory::{Chunk, Span};
use moorage::region::{Domains, RegistrationCache};
use moorage::{Address, ByteSize, Kind};

use crate::rounds::{Outcome, interleave, time_threads};
use crate::ucx::UcxPeer;

const REGION: usize = 64 << 10;
/// A page apart, so that no cache merges two regions.
const STRIDE: usize = REGION + 4096;
const LOOKUPS: usize = 500_000;

pub(crate) fn hit(regions: usize, threads: usize) -> Result<Outcome> {
    let ucx = UcxPeer::build()?;
    let memory = Chunk::new(Host::source(Kind::Host)?, regions * STRIDE, 4096)?;
    let all: Vec<_> =
        (0..regions).map(|region| memory.span().address.0 + region * STRIDE).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let picks = |_| (0..LOOKUPS).map(|_| all[random.usize(..regions)]).collect();
    let picks: Vec<Vec<_>> = (0..threads).map(picks).collect();

    let domains =
        Domains::new().require(Sim::builder().build()?.domain_builder().build()?.domain());
    let cache = RegistrationCache::builder(domains)
        .max_entries(regions)
        .max_bytes(ByteSize(usize::MAX))
        .build()?;
    let ours = |addresses: &[usize]| {
        for &address in addresses {
            // SAFETY: the span is in `memory`, which outlives the cache.
            let held = unsafe {
                cache.get(Span { address: Address(address), len: REGION, ..memory.span() })
            }?;
            black_box(held.region());
        }
        Ok(())
    };
    let theirs = ucx.cache()?;
    ours(&all).and_then(|()| theirs.look_up(&all, REGION))?;
    let times = interleave([
        &mut || time_threads(threads, LOOKUPS, |thread| ours(&picks[thread])),
        &mut || time_threads(threads, LOOKUPS, |thread| theirs.look_up(&picks[thread], REGION)),
    ])?;
    ensure!([cache.stats().misses, theirs.misses()?] == [regions as u64; 2], "a look-up missed");
    Ok(Outcome::new(format!("{} ucs_rcache", ucx.name), times))
}
