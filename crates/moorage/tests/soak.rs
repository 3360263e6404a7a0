//! Mixed load, with threads, pools, streams, heaps, peers and imports coming and going, and a pool that
//! shrinks and sleeps, must leave the process flat.
//!
//! It runs for three seconds, or `MOORAGE_SOAK_SECONDS`.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use moorage::backend::host::Host;
use moorage::backend::shm::{LocalGroup, Shm};
use moorage::backend::sim::{Sim, SimDomain};
use moorage::memory::Span;
use moorage::pool::{BlockPool, Contents};
use moorage::region::{Domains, RegistrationCache};
use moorage::share::Import;
use moorage::symmetric::SymmetricHeap;
use moorage::{Access, Batch, Buffer, ByteSize, Frozen, Kind, Peer, Pool, Result, Stream};

const PAGE: usize = 64 << 10;

struct Load {
    sim: Sim,
    card: SimDomain,
    host: Pool,
    registered: Pool,
    /// Registered and shareable pages, with a domain of its own.
    elastic: Pool,
    elastic_card: SimDomain,
    /// Every request reads it, so whatever one leaves on it would pile up.
    prefix: Frozen,
    /// Where that keeps its contents while it sleeps.
    store: Pool,
    blocks: BlockPool,
    cache: RegistrationCache,
}

#[derive(Debug)]
struct Usage {
    resident_kib: usize,
    descriptors: usize,
    mappings: usize,
    registrations: usize,
    /// Those of the elastic pool, which is never empty.
    elastic_keys: usize,
}

impl Load {
    fn new() -> Result<Self> {
        let sim = Sim::builder().page_size(ByteSize(PAGE)).build()?;
        let (card, elastic_card) = (sim.domain(), sim.domain_builder().build()?);
        let elastic = Pool::builder(sim.source(Kind::Device)?).step(ByteSize(PAGE)).suspendable();
        // SAFETY: there is no peer, and importers read only what is on loan.
        let elastic =
            unsafe { elastic.expose(elastic_card.domain(), Access::REMOTE_ALL).shareable() };
        let elastic = elastic.build()?;
        // SAFETY: there is no peer.
        let domains = unsafe { Domains::new().expose(card.domain(), Access::REMOTE_WRITE) };
        Ok(Self {
            host: Pool::builder(Host::source(Kind::Host)?).build()?,
            registered: Pool::builder(sim.source(Kind::Device)?)
                .domains(domains.clone())
                .build()?,
            prefix: elastic.alloc(PAGE)?.freeze(),
            elastic,
            store: Pool::builder(sim.source(Kind::Pinned)?).build()?,
            blocks: BlockPool::builder(sim.source(Kind::Pinned)?, 8192)
                .quota(16)
                .domains(domains.clone())
                .build()?,
            cache: RegistrationCache::builder(domains).max_entries(16).build()?,
            sim,
            card,
            elastic_card,
        })
    }

    /// A request whose task is cancelled, so that its ticket is left with `peer`.
    fn serve(&self, peer: &Peer, stream: &Stream) -> Result<()> {
        let prefix = [self.prefix.clone()];
        let mut layers = self.elastic.alloc_on(2 * 8192, stream)?.split(8192)?;
        let mut offloaded = self.blocks.acquire_batch(layers.len())?;
        drop(Batch::new().read(&prefix).write(&mut layers).use_on(stream)?);
        Buffer::copy_batch(&mut offloaded, &layers, stream)?;
        let (_, ticket) = Batch::new().read(&prefix).read(&layers).lend(Access::REMOTE_READ)?;
        peer.owes(&ticket)?;
        drop(Buffer::join(layers)?);
        Ok(())
    }

    /// Maps a loan as another process would. That takes a socket, a file and a mapping.
    fn import(&self, pool: &Pool, stream: &Stream) -> Result<()> {
        let (mut buffer, byte, mut found) = (pool.alloc(PAGE)?, fastrand::u8(..), [0]);
        buffer.fill(byte, stream)?;
        let (loan, ticket) = buffer.lend(Access::REMOTE_READ)?;
        // SAFETY: a pool made the descriptor, and the import only reads.
        let import = unsafe { Import::open(loan.descriptor(), &self.sim.source(Kind::Device)?) }?;
        // SAFETY: nobody else was told of the loan, which lasts while it is mapped.
        unsafe { ticket.complete() };
        import.download(PAGE - 1, &mut found, stream)?;
        assert!(found == [byte] && !loan.poll()?);
        drop(import);
        loan.wait().map(drop)
    }

    /// One short-lived thread's work. What it returns outlives the thread and its pool.
    fn work(&self, group: LocalGroup) -> Result<Buffer> {
        let (stream, own) = (self.sim.stream()?, Pool::builder(Host::source(Kind::Host)?).build()?);
        let mut heap =
            SymmetricHeap::on_shared(Arc::new(group), Shm::sharing()).size(ByteSize(1)).build()?;
        let peer = Peer::new();
        for _ in 0..40 {
            self.serve(&peer, &stream)?;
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
            let mut paged = self.elastic.alloc_on(len, &stream)?;
            paged.fill(1, &stream)?;
            paged.describe(Access::REMOTE_WRITE)?;
            if fastrand::u8(..16) == 0 {
                self.elastic.trim()?;
            }
            let word = heap.calloc::<u64>(1)?;
            heap.fetch_add(word, 1, 0)?;
            heap.free(word)?;
        }
        // SAFETY: nobody was told of the loans.
        assert_eq!(unsafe { peer.recall() }, 40);
        heap.destroy()?;
        // SAFETY: importers read only what is on loan.
        let exporter = unsafe { Pool::builder(self.sim.source(Kind::Device)?).shareable() };
        // The thread and the socket of this one come and go too.
        self.import(&exporter.step(ByteSize(PAGE)).build()?, &stream)?;
        self.import(&self.elastic, &stream)?;
        own.alloc(3 << 20)
    }

    /// `lasting` keeps its bytes, and gives out its keys anew after each sleep.
    fn sleep_and_wake(&self, lasting: &mut Buffer) -> Result<()> {
        let (stream, byte, mut found) = (self.sim.stream()?, fastrand::u8(..), [0]);
        lasting.fill(byte, &stream)?;
        let old = lasting.describe(Access::REMOTE_WRITE)?;
        self.elastic.suspend(Contents::Keep { store: &self.store, stream: &stream })?;
        assert_eq!((self.elastic.reserved(), self.elastic_card.live_keys()), (0, 0));
        self.elastic.resume()?;
        lasting.download(lasting.len() - 1, &mut found, &stream)?;
        assert!(found == [byte] && !self.elastic.is_current(&old));
        Ok(())
    }

    fn run_for(&self, duration: Duration, lasting: &mut Buffer) -> Result<Usage> {
        let start = Instant::now();
        while start.elapsed() < duration {
            let groups = LocalGroup::threads(3)?;
            thread::scope(|scope| {
                let threads: Vec<_> =
                    groups.into_iter().map(|it| scope.spawn(|| self.work(it))).collect();
                threads.into_iter().try_for_each(|thread| thread.join().unwrap().map(drop))
            })?;
            self.sleep_and_wake(lasting)?;
        }
        self.usage()
    }

    fn usage(&self) -> Result<Usage> {
        self.sim.finish_all();
        self.cache.clear();
        self.host.trim().and(self.registered.trim()).and(self.blocks.trim())?;
        self.elastic.trim().and(self.store.trim())?;
        moorage::collect();
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let resident =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        Ok(Usage {
            resident_kib: resident.unwrap().parse().unwrap(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            mappings: fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
            registrations: self.card.live_keys(),
            elastic_keys: self.elastic_card.live_keys(),
        })
    }
}

#[test]
fn the_process_stays_flat() -> Result<()> {
    let seconds = std::env::var("MOORAGE_SOAK_SECONDS").map_or(3, |it| it.parse().unwrap());
    let (load, tenth) = (Load::new()?, Duration::from_secs(seconds) / 10);
    let mut lasting = load.elastic.alloc(4 * PAGE)?;
    let warm = load.run_for(tenth, &mut lasting)?;
    for _ in 1..10 {
        let now = load.run_for(tenth, &mut lasting)?;
        println!("{now:?} after {} allocations", load.host.stats().allocations);
        // The C library may add an arena or a cached stack for a thread.
        let flat = now.resident_kib < warm.resident_kib + 4096 && now.mappings < warm.mappings + 12;
        assert!(flat && now.descriptors == warm.descriptors && now.registrations == 0, "{warm:?}");
        // What is left of its neighbours' keys may overlap those of the lasting buffers.
        let kept = lasting.len() + load.prefix.len();
        assert!(now.elastic_keys <= kept / PAGE && load.elastic.reserved() == kept);
    }
    assert_eq!(load.sim.violations(), [""; 0]);
    Ok(())
}
