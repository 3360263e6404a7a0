//! A pool's sleep and wake with its contents kept, against the bare calls on one range of memory.

mod bare_cuda;
mod bare_host;

use anyhow::{Result, ensure};
use moorage::backend::{cuda::Cuda, host::Host};
use moorage::pool::Contents;
use moorage::{Kind, Pool, Stream};

use self::bare_cuda::BareCuda;
use self::bare_host::BareHost;
use crate::rounds::{Outcome, interleave, missing, time};
use crate::workload::UNIT;

const TOTAL: usize = 1 << 30;
const SMALLEST: usize = 4 << 10;
const LARGEST: usize = 64 << 20;

/// One range of memory with a backup area, and no pool.
trait Bare {
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Copies it all out, gives its memory back, gets new memory at the same address, and copies back.
    fn sleep_and_wake(&mut self) -> Result<()>;
}

/// Neither side pins its backup, since few users may lock that much, and the CPU gains nothing by it.
pub(crate) fn on_host() -> Result<Outcome> {
    let pool = Pool::builder(Host::source(Kind::Host)?).suspendable().build()?;
    let store = Pool::builder(Host::source(Kind::Host)?).build()?;
    let times = compare(&pool, &store, &Host::stream(), &mut BareHost::new(TOTAL)?, TOTAL)?;
    Ok(Outcome::new("memcpy and mmap", times))
}

pub(crate) fn on_gpu() -> Result<Outcome> {
    let gpu = Cuda::open(0).map_err(missing)?;
    let source = gpu.source(Kind::Device)?;
    // Both sides must fit on a small GPU too.
    let total = source.capacity().map_or(TOTAL, |all| TOTAL.min(all.next_power_of_two() / 4));
    let pool = Pool::builder(source).suspendable().build().map_err(missing)?;
    let store = Pool::builder(gpu.source(Kind::Pinned)?).build()?;
    let times = compare(&pool, &store, &gpu.stream()?, &mut BareCuda::new(total)?, total)?;
    let peer = format!("cuMemcpy and cuMemMap on {}", gpu.name());
    Ok(Outcome::new(peer, times).with("mib", (total >> 20) as f64))
}

/// Both sides hold the same `total` bytes. The round that warms up also warms their backups.
fn compare(
    pool: &Pool,
    store: &Pool,
    stream: &Stream,
    bare: &mut dyn Bare,
    total: usize,
) -> Result<[f64; 2]> {
    let lens = mixed_lens(total);
    let mut noise = vec![0; LARGEST + lens.len()];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    // Each buffer starts at another place in the noise, so one that gets another's bytes is caught.
    let (mut parts, mut offset) = (Vec::new(), 0);
    for (nth, len) in lens.into_iter().enumerate() {
        let (mut buffer, bytes) = (pool.alloc(len)?, &noise[nth..][..len]);
        buffer.upload(0, bytes, stream)?;
        bare.write(offset, bytes)?;
        parts.push((buffer, offset, bytes));
        offset += len;
    }

    let ours = || {
        // SAFETY: no slice of the pool is alive, and none is made until it has woken.
        let released = unsafe { pool.suspend_unchecked(Contents::Keep { store, stream }) }?;
        ensure!(released >= total, "the pool gave back only {released} of its {total} bytes");
        Ok(pool.resume()?)
    };
    let times = interleave([&mut || time(1, ours), &mut || time(1, || bare.sleep_and_wake())])?;

    let mut found = vec![0; LARGEST];
    for (buffer, offset, bytes) in parts {
        let found = &mut found[..bytes.len()];
        buffer.download(0, found, stream)?;
        ensure!(found == bytes, "the pool lost the contents of {buffer:?}");
        found.fill(0);
        bare.read(offset, found)?;
        ensure!(found == bytes, "the peer lost its contents at offset {offset}");
    }
    Ok(times)
}

/// Log-uniform lengths that add up to `total`.
fn mixed_lens(total: usize) -> Vec<usize> {
    let (mut random, mut left) = (fastrand::Rng::with_seed(0), total);
    let next = || {
        let len = SMALLEST as f64 * ((LARGEST / SMALLEST) as f64).powf(random.f64());
        let len = (len as usize).next_multiple_of(UNIT as usize).min(left);
        left -= len;
        (len > 0).then_some(len)
    };
    std::iter::from_fn(next).collect()
}
