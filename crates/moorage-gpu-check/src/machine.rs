//! The GPU under test, and what every check needs of it.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use moorage::backend::cuda::Cuda;
use moorage::backend::gpu::Gpu;
use moorage::backend::hip::Hip;
use moorage::memory::Inspected;
use moorage::pool::Growth;
use moorage::{Buffer, ByteSize, Device, Kind, Pool, Stream};

use crate::driver::Driver;

/// Why this machine cannot run a check.
#[derive(Debug)]
pub(crate) struct Skipped(pub(crate) String);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skipped {}

/// The ways in which a program has a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sort {
    Owned,
    Foreign,
    Kept,
}

impl Sort {
    pub(crate) const ALL: [Self; 3] = [Self::Owned, Self::Foreign, Self::Kept];
}

pub(crate) struct Machine {
    pub(crate) gpu: Gpu,
    pub(crate) driver: Driver,
}

impl Machine {
    pub(crate) fn open() -> Result<Self> {
        let device = Device::best()?;
        let gpu = device.as_gpu().with_context(|| format!("{} is no GPU", device.name()))?;
        Ok(Self { gpu: gpu.clone(), driver: Driver::of(gpu)? })
    }

    /// The next GPU of the same driver.
    pub(crate) fn peer(&self) -> Result<Gpu> {
        let is_cuda = self.driver.is_cuda();
        let count = if is_cuda { Cuda::count() } else { Hip::count() }?;
        if count < 2 {
            bail!(Skipped("there is no second GPU".into()));
        }
        let next = (self.gpu.ordinal() + 1) % count;
        Ok(if is_cuda { Cuda::open(next) } else { Hip::open(next) }?)
    }

    pub(crate) fn pool(&self, kind: Kind) -> Result<Pool> {
        Ok(Pool::builder(self.gpu.source(kind)?).build()?)
    }

    /// The driver's allocations or mappings in which a buffer lies.
    pub(crate) fn mappings_under(&self, buffer: &Buffer) -> Result<Vec<Inspected>> {
        let (inspector, span, mut mappings) = (self.gpu.inspector(), buffer.span(), Vec::new());
        let mut at = span.address;
        while at < span.address.offset(span.len) {
            let found = inspector.inspect(at)?.context("the driver does not know a buffer")?;
            at = found.span.address.offset(found.span.len);
            mappings.push(found);
        }
        Ok(mappings)
    }

    /// Fails unless about as much is free as was before `taken` bytes were taken and given back.
    pub(crate) fn expect_given_back(&self, free: usize, taken: usize) -> Result<()> {
        // Other programs may have taken a little meanwhile.
        let missing = ByteSize(free.saturating_sub(self.driver.free_memory()?));
        ensure!(missing.0 < taken / 4, "the driver did not get {missing} back");
        Ok(())
    }

    /// A new stream. Unless Moorage owns it, the driver's stream outlives the handle.
    pub(crate) fn stream(&self, sort: Sort) -> Result<Stream> {
        // SAFETY: only a check that has dropped the handle destroys the stream. Graphs are launched
        // on the stream that captured them.
        Ok(unsafe {
            match sort {
                Sort::Owned => self.gpu.stream(),
                Sort::Foreign => self.gpu.foreign_stream(self.driver.create_stream()?),
                Sort::Kept => self.gpu.kept_stream(self.driver.create_stream()?),
            }
        }?)
    }
}

/// The ways in which the GPU's device memory can grow.
pub(crate) fn growths(gpu: &Gpu) -> Result<Vec<Growth>> {
    let pages = gpu.source(Kind::Device)?.page_size().map(|_| Growth::Pages);
    Ok([Growth::Segments].into_iter().chain(pages).collect())
}

pub(crate) fn device_pool(gpu: &Gpu, growth: Growth) -> Result<Pool> {
    Ok(Pool::builder(gpu.source(Kind::Device)?).growth(growth).build()?)
}

/// Fails unless every byte of `buffer` is `value`.
pub(crate) fn expect(buffer: &Buffer, value: u8, stream: &Stream) -> Result<()> {
    let mut bytes = vec![!value; buffer.len()];
    buffer.download(0, &mut bytes, stream)?;
    if bytes != vec![value; buffer.len()] {
        let wrong = bytes.iter().position(|&byte| byte != value).unwrap_or(0);
        bail!("byte {wrong} of {} is {}, and not {value}", bytes.len(), bytes[wrong]);
    }
    Ok(())
}

/// Bytes that differ with the seed, and with a shift by a page.
pub(crate) fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let cycle: Vec<u8> = (0..251u8).map(|it| it.wrapping_add(seed)).collect();
    let mut bytes = cycle.repeat(len / cycle.len() + 1);
    bytes.truncate(len);
    bytes
}

/// Fails unless `buffer` holds the [`pattern`] of `seed`.
pub(crate) fn expect_pattern(buffer: &Buffer, seed: u8, stream: &Stream) -> Result<()> {
    let mut bytes = vec![0; buffer.len()];
    buffer.download(0, &mut bytes, stream)?;
    ensure!(bytes == pattern(bytes.len(), seed), "{buffer:?} does not hold what was written");
    Ok(())
}
