//! Growing by more than the GPU has, and by most of what it has.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use moorage::pool::Growth;
use moorage::{ByteSize, Error};

use crate::MIB;
use crate::machine::{Machine, device_pool, growths};

const MOST: usize = 60 << 30;
const BUFFERS: usize = 60;
/// The least that a mapping should hold on average, which for 60 GiB makes 3,072.
const LEAST_MAPPING: usize = 20 * MIB;

/// A request above the GPU's memory fails, and takes nothing from other users on its way.
pub(crate) fn oversized(machine: &Machine) -> Result<String> {
    let (gpu, driver, mut times) = (&machine.gpu, &machine.driver, Vec::new());
    for growth in growths(gpu)? {
        let (pool, free) = (device_pool(gpu, growth)?, driver.free_memory()?);
        let request = || {
            let start = Instant::now();
            (pool.alloc(gpu.total_memory() + 64 * MIB).map(drop), start.elapsed())
        };
        let (outcome, time) = thread::scope(|scope| {
            let request = scope.spawn(request);
            while !request.is_finished() {
                ensure!(driver.free_memory()? > free / 2, "{growth:?}: it filled the GPU first");
            }
            Ok(request.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        let is_refused = outcome.as_ref().is_err_and(Error::is_exhaustion);
        ensure!(is_refused && pool.reserved() == 0, "{growth:?}: it gave {outcome:?}");
        times.push(format!("{growth:?} {time:.1?}"));
    }
    Ok(format!("it is refused in: {}", times.join(", ")))
}

/// Grows by 60 GiB, or by three quarters of what is free, and gives it back.
pub(crate) fn grow_and_trim(machine: &Machine) -> Result<String> {
    let (gpu, driver, mut lines) = (&machine.gpu, &machine.driver, Vec::new());
    for growth in growths(gpu)? {
        let (pool, stream, free) =
            (device_pool(gpu, growth)?, gpu.stream()?, driver.free_memory()?);
        let total = MOST.min(free / 4 * 3);
        let len = (total / BUFFERS).max(total.min(256 * MIB)) / MIB * MIB;
        let start = Instant::now();
        let mut buffers =
            (0..total / len).map(|_| pool.alloc(len)).collect::<Result<Vec<_>, _>>()?;
        let (growing, grown, mut ids) = (start.elapsed(), pool.reserved(), Vec::new());
        for buffer in &mut buffers {
            buffer.fill_range(len - 1..len, 1, &stream)?;
            ids.extend(machine.mappings_under(buffer)?.iter().map(|it| it.id));
        }
        stream.synchronize()?;
        ids.dedup();
        let start = Instant::now();
        drop(buffers);
        pool.trim()?;
        let (trimming, size, count) = (start.elapsed(), ByteSize(grown), ids.len());
        let line = format!(
            "{growth:?}: {size} in {count} pieces, grown in {growing:.1?} and trimmed in {trimming:.1?}"
        );
        // On HIP the pages of a range all have one size.
        let may_be_small = growth == Growth::Pages && !driver.is_cuda();
        ensure!(may_be_small || count <= grown / LEAST_MAPPING, "too many pieces; {line}");
        machine.expect_given_back(free, grown).with_context(|| line.clone())?;
        lines.push(line);
    }
    Ok(lines.join("; "))
}
