//! One GPU's segments for PyTorch.
//!
//! PyTorch takes each segment for a whole `cudaMalloc`: it shares a tensor by the handle of the
//! segment's first byte, and counts on peer access covering it. So the pool passes each request
//! through to the driver, and a freed segment is reused whole or not at all.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use moorage::backend::cuda::Cuda;
use moorage::backend::gpu::Gpu;
use moorage::backend::hip::Hip;
use moorage::memory::Vendor;
use moorage::pool::{Growth, Stats};
use moorage::region::Domains;
use moorage::stream::{Fence, FenceSet};
use moorage::{Buffer, ByteSize, Device, Error, Kind, Pool, Result};

use crate::arguments::{lock, read_versioned};
use crate::buffer::abandoned_fence;
use crate::pool::{MOORAGE_GROWTH_PAGES, configure, moorage_pool_options};
use crate::status::{Outcome, invalid};

/// How long a free waits for its stream. `cudaFree` would wait for the whole GPU, without a limit.
const FREE_PATIENCE: Duration = Duration::from_secs(2);
/// PyTorch counts on this alignment, which a driver's own allocations of its sizes have.
const TORCH_ALIGNMENT: usize = 512;

pub(crate) struct TorchPool {
    device: Device,
    pool: Pool,
    by_pages: bool,
    /// Whether freed segments stay until a trim, so that they need not be registered again.
    keeps: bool,
    /// Those that it keeps. The pool counts them as live, so its rivals cannot have them.
    freed: Mutex<Vec<Freed>>,
    /// The allocations that `freed` served, and that the pool therefore never saw.
    reuses: AtomicU64,
}

/// A segment that PyTorch has given back, and the work that may still touch it.
struct Freed {
    buffer: Buffer,
    fences: FenceSet,
}

impl Freed {
    /// Whether its work is over. An error means that nobody will ever know.
    fn poll(&self) -> Result<bool> {
        self.fences.unfinished().try_fold(true, |all, fence| Ok(fence.poll()? && all))
    }

    /// Leaves it to the pool, which releases it or, after a failed fence, quarantines it.
    fn leave_to_pool(mut self) {
        self.fences.unfinished().for_each(|fence| self.buffer.hold_until(fence));
    }
}

pub(crate) fn open_gpu(number: i32) -> Result<Device> {
    Device::open(&format!("cuda:{number}"))
        .or_else(|cause| Device::open(&format!("hip:{number}")).or(Err(cause)))
}

/// PyTorch's kernels touch a peer's tensors once it has enabled peer access, which does not cover
/// mapped memory.
fn open_to_peers(pool: &Pool) -> Result<()> {
    let (count, open): (_, fn(u32) -> Result<Gpu>) = match pool.memory_type().vendor {
        Vendor::Hip => (Hip::count()?, Hip::open),
        _ => (Cuda::count()?, Cuda::open),
    };
    // PyTorch has no access to enable for a GPU that does not open, or that has no path here.
    (0..count).filter_map(|number| open(number).ok()).try_for_each(|peer| {
        match pool.grant_access(&peer) {
            Err(Error::Unsupported(_)) => Ok(()),
            outcome => outcome,
        }
    })
}

fn keeps_by_environment() -> Outcome<bool> {
    match std::env::var_os("MOORAGE_TORCH_KEEP").unwrap_or_default() {
        value if value.is_empty() || value == "0" => Ok(false),
        value if value == "1" => Ok(true),
        value => Err(invalid(format!("MOORAGE_TORCH_KEEP is {value:?}, and must be 0 or 1"))),
    }
}

impl TorchPool {
    /// `options` is null, or has the size that it states and valid pointers. Its domains replace
    /// `domains`.
    pub(crate) unsafe fn new(
        device: Device,
        domains: Domains,
        options: *const moorage_pool_options,
    ) -> Outcome<Self> {
        let (source, keeps) = (device.source(Kind::Device)?, keeps_by_environment()?);
        let granularity = source.granularity();
        // It may be called during a graph capture, where it must not wait for a stream.
        let builder = Pool::builder(source).patience(Duration::ZERO).thread_cache(ByteSize(0));
        // SAFETY: the caller's promise.
        let (builder, options) =
            unsafe { (configure(builder.domains(domains), options)?, read_versioned(options)?) };

        // Such an alignment takes padding, which would put the segment inside its allocation.
        let is_overaligned = options.alignment > granularity;
        let by_pages = options.growth == MOORAGE_GROWTH_PAGES
            || (is_overaligned && options.growth == 0 && options.domains.is_null());
        if is_overaligned && !by_pages {
            return Err(invalid(format!(
                "PyTorch needs each segment to start an allocation, and the driver aligns those \
                 to at most {}; ask for no more, or for MOORAGE_GROWTH_PAGES without a domain",
                ByteSize(granularity)
            )));
        }
        let pool = match by_pages {
            true => builder.growth(Growth::Pages).alignment(options.alignment.max(TORCH_ALIGNMENT)),
            false => builder.growth(Growth::PassThrough),
        };
        let (pool, freed, reuses) = (pool.build()?, Mutex::default(), AtomicU64::new(0));
        if by_pages {
            open_to_peers(&pool)?;
        }
        Ok(Self { device, pool, by_pages, keeps, freed, reuses })
    }

    /// A segment with no work on it, since PyTorch may use it on any stream.
    pub(crate) fn alloc(&self, size: usize) -> Result<Buffer> {
        if let Some(buffer) = self.reuse(size) {
            return Ok(buffer);
        }
        match self.pool.alloc(size) {
            Err(cause) if cause.is_exhaustion() && self.leave_finished_to_pool() => {
                self.pool.alloc(size)
            }
            outcome => outcome,
        }
    }

    fn reuse(&self, size: usize) -> Option<Buffer> {
        let mut freed = lock(&self.freed);
        let found = freed.iter().position(|it| it.buffer.len() == size && it.poll() == Ok(true))?;
        self.reuses.fetch_add(1, Ordering::Relaxed);
        Some(freed.remove(found).buffer)
    }

    /// Takes a segment back behind its tickets and the work that `stream` has so far.
    ///
    /// `stream` is a live stream of this GPU.
    pub(crate) unsafe fn free(
        &self,
        buffer: Buffer,
        tickets: FenceSet,
        stream: usize,
    ) -> Result<()> {
        let mut freed = Freed { buffer, fences: tickets };
        // SAFETY: the caller's promise.
        let work = match unsafe { self.fence(&mut freed.buffer, stream) } {
            Ok(Some(work)) => work,
            unfenced => {
                freed.fences.extend(unfenced.is_err().then(abandoned_fence));
                freed.leave_to_pool();
                return unfenced.map(drop);
            }
        };
        freed.fences.insert(work.clone());
        // A pool that grows by pages keeps it by itself, and can merge it with its neighbours.
        if self.keeps && !self.by_pages {
            lock(&self.freed).push(freed);
        } else {
            freed.leave_to_pool();
        }
        if self.keeps {
            return Ok(());
        }
        // PyTorch frees when it is short of memory, and asks the driver again at once.
        let waited = work.wait_timeout(FREE_PATIENCE);
        self.trim().and(waited).map(drop)
    }

    /// The fence of the stream's work. During a capture there is none, and the graph holds `buffer`.
    ///
    /// `stream` is a live stream of this GPU.
    unsafe fn fence(&self, buffer: &mut Buffer, stream: usize) -> Result<Option<Fence>> {
        let Some(gpu) = self.device.as_gpu() else { return Ok(None) };
        // SAFETY: the caller's promise.
        let stream = unsafe { gpu.foreign_stream(stream) }?;
        match buffer.use_on(&stream)?.finish() {
            Err(Error::Busy(_)) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Stops keeping the segments whose work is over, and says whether there were any.
    pub(crate) fn leave_finished_to_pool(&self) -> bool {
        // Under the lock, so that a second caller returns only once the pool has them.
        let mut freed = lock(&self.freed);
        freed.extract_if(.., |it| it.poll() != Ok(false)).map(Freed::leave_to_pool).count() > 0
    }

    pub(crate) fn trim(&self) -> Result<usize> {
        self.leave_finished_to_pool();
        self.pool.trim()
    }

    /// The pool's figures, with the freed segments counted as pending or free.
    pub(crate) fn stats(&self) -> Stats {
        let freed = lock(&self.freed);
        let mut stats = self.pool.stats();
        stats.allocations += self.reuses.load(Ordering::Relaxed);
        for segment in &*freed {
            let len = segment.buffer.len();
            stats.live = stats.live.saturating_sub(len);
            match segment.poll() {
                Ok(true) => stats.largest_gap = stats.largest_gap.max(len),
                Ok(false) => stats.pending += len,
                Err(_) => stats.quarantined += len,
            }
        }
        stats
    }
}
