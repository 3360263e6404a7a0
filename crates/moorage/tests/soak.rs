//! Mixed load, with threads, pools, streams and heaps coming and going, must leave the process flat.
//!
//! It runs for three seconds, or `MOORAGE_SOAK_SECONDS`.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use moorage::backend::host::Host;
use moorage::backend::shm::{LocalGroup, Shm};
use moorage::backend::sim::{Sim, SimDomain};
use moorage::memory::Span;
use moorage::pool::BlockPool;
use moorage::region::{Domains, RegistrationCache};
use moorage::symmetric::SymmetricHeap;
use moorage::{Access, Buffer, ByteSize, Kind, Pool, Result};

struct Load {
    sim: Sim,
    card: SimDomain,
    host: Pool,
    registered: Pool,
    blocks: BlockPool,
    cache: RegistrationCache,
}

#[derive(Debug)]
struct Usage {
    resident_kib: usize,
    descriptors: usize,
    mappings: usize,
    registrations: usize,
}

impl Load {
    fn new() -> Result<Self> {
        let sim = Sim::new();
        let card = sim.domain();
        // SAFETY: there is no peer.
        let domains = unsafe { Domains::new().expose(card.domain(), Access::REMOTE_WRITE) };
        Ok(Self {
            host: Pool::builder(Host::source(Kind::Host)?).build()?,
            registered: Pool::builder(sim.source(Kind::Device)?)
                .domains(domains.clone())
                .build()?,
            blocks: BlockPool::builder(sim.source(Kind::Pinned)?, 8192)
                .quota(16)
                .domains(domains.clone())
                .build()?,
            cache: RegistrationCache::builder(domains).max_entries(16).build()?,
            sim,
            card,
        })
    }

    /// One short-lived thread's work. What it returns outlives the thread and its pool.
    fn work(&self, group: LocalGroup) -> Result<Buffer> {
        let (stream, own) = (self.sim.stream()?, Pool::builder(Host::source(Kind::Host)?).build()?);
        let mut heap =
            SymmetricHeap::on_shared(Arc::new(group), Shm::sharing()).size(ByteSize(1)).build()?;
        for _ in 0..40 {
            let len = fastrand::usize(1..2 << fastrand::u32(8..19));
            let (mut staged, mut device) =
                (self.host.alloc(len)?, self.registered.alloc_on(len, &stream)?);
            staged.as_mut_slice()?.fill(1);
            self.blocks.stage_upload(&mut device, 0, staged.as_slice()?, &stream)?;
            let (loan, ticket) = device.lend(Access::REMOTE_WRITE).map_err(|it| it.cause)?;
            drop(loan);
            // SAFETY: there is no peer, and the memory stays mapped until the cache is cleared.
            unsafe {
                ticket.complete();
                drop(self.cache.get(Span::host(staged.as_slice()?))?);
            }
            let word = heap.calloc::<u64>(1)?;
            heap.fetch_add(word, 1, 0)?;
            heap.free(word)?;
        }
        heap.destroy()?;
        own.alloc(3 << 20)
    }

    fn run_for(&self, duration: Duration) -> Result<Usage> {
        let start = Instant::now();
        while start.elapsed() < duration {
            let groups = LocalGroup::threads(3)?;
            thread::scope(|scope| {
                let threads: Vec<_> =
                    groups.into_iter().map(|it| scope.spawn(|| self.work(it))).collect();
                threads.into_iter().try_for_each(|thread| thread.join().unwrap().map(drop))
            })?;
        }
        self.usage()
    }

    fn usage(&self) -> Result<Usage> {
        self.sim.finish_all();
        self.cache.clear();
        self.host.trim().and(self.registered.trim()).and(self.blocks.trim())?;
        moorage::collect();
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let resident =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        Ok(Usage {
            resident_kib: resident.unwrap().parse().unwrap(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            mappings: fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
            registrations: self.card.live_keys(),
        })
    }
}

#[test]
fn the_process_stays_flat() -> Result<()> {
    let seconds = std::env::var("MOORAGE_SOAK_SECONDS").map_or(3, |it| it.parse().unwrap());
    let (load, tenth) = (Load::new()?, Duration::from_secs(seconds) / 10);
    let warm = load.run_for(tenth)?;
    for _ in 1..10 {
        let now = load.run_for(tenth)?;
        println!("{now:?} after {} allocations", load.host.stats().allocations);
        // The C library may add an arena or a cached stack for a thread.
        let flat = now.resident_kib < warm.resident_kib + 4096 && now.mappings < warm.mappings + 12;
        assert!(flat && now.descriptors == warm.descriptors && now.registrations == 0, "{warm:?}");
    }
    assert_eq!(load.sim.violations(), [""; 0]);
    Ok(())
}
