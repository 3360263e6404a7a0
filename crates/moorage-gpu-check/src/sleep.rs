//! A pool that sleeps and wakes under a captured graph.

use std::time::Instant;

use anyhow::{Result, bail};
use moorage::pool::Contents;
use moorage::{ByteSize, Error, Kind, Pool};

use crate::MIB;
use crate::machine::{Machine, Skipped, expect, expect_pattern, pattern};

const MOST: usize = 1 << 30;

/// Sleeps once with the contents kept and once without, and launches the graph after each.
pub(crate) fn sleep_and_wake(machine: &Machine) -> Result<String> {
    let (gpu, driver) = (&machine.gpu, &machine.driver);
    let pool = match Pool::builder(gpu.source(Kind::Device)?).suspendable().build() {
        Err(Error::Unsupported(why)) => bail!(Skipped(why)),
        built => built?,
    };
    let (store, stream, free) = (machine.pool(Kind::Pinned)?, gpu.stream()?, driver.free_memory()?);
    let total = MOST.min(free / 16);
    let mut weights = Vec::new();
    for (len, seed) in [total / 2, 4096, total / 4, 3 * MIB + 256, total / 4].into_iter().zip(0..) {
        let mut buffer = pool.alloc(len)?;
        buffer.upload(0, &pattern(len, seed), &stream)?;
        weights.push((buffer, seed));
    }
    let (mut input, mut output) = (pool.alloc(4 * MIB)?, pool.alloc(4 * MIB)?);
    let scope = stream.capture_scope()?;
    let graph = driver.capture(&stream, || {
        let mut temporary = pool.alloc_on(input.len(), &stream)?;
        temporary.copy_from(&input, &stream)?;
        Ok(output.copy_from(&temporary, &stream)?)
    })?;
    drop(scope);

    let reserved = pool.reserved();
    let sleep = |contents| -> Result<String> {
        let start = Instant::now();
        pool.suspend(contents)?;
        let sleeping = start.elapsed();
        machine.expect_given_back(free, reserved)?;
        let start = Instant::now();
        pool.resume()?;
        Ok(format!("sleeps in {sleeping:.1?} and wakes in {:.1?}", start.elapsed()))
    };
    let mut replay = |value| {
        input.fill(value, &stream)?;
        graph.launch(&stream)?;
        expect(&output, value, &stream)
    };
    replay(1)?;
    let kept = sleep(Contents::Keep { store: &store, stream: &stream })?;
    weights.iter().try_for_each(|(buffer, seed)| expect_pattern(buffer, *seed, &stream))?;
    replay(2)?;
    let discarded = sleep(Contents::Discard)?;
    replay(3)?;
    Ok(format!("{} {kept} with its contents; without them it {discarded}", ByteSize(reserved)))
}
