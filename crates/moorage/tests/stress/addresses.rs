//! Pools take addresses as they need them, and leave the program the rest.

use std::process::Command;
use std::{env, fs};

use moorage::backend::host::Host;
use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, Growth, Request};
use moorage::{ByteSize, Kind, Limit, Pool, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::process::alone;
use crate::support::*;

const TIB: usize = 1 << 40;

/// The addresses that the process has mapped.
fn mapped() -> usize {
    let figures = fs::read_to_string("/proc/self/statm").unwrap();
    figures.split(' ').next().unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

/// Lets the process map only `more`, as `ulimit -v` does. Call it only when [`alone`].
pub(crate) fn limit_addresses(more: usize) {
    let current = Some((mapped() + more) as u64);
    setrlimit(Resource::As, Rlimit { current, ..getrlimit(Resource::As) }).unwrap();
}

fn default_pool() -> Pool {
    Pool::builder(Host::source(Kind::Host).unwrap()).build().unwrap()
}

#[test]
fn thousands_of_host_pools_take_no_range_until_they_are_used_and_then_a_small_one() {
    alone(|| {
        let before = mapped();
        let pools: Vec<_> = (0..4000).map(|_| default_pool()).collect();
        assert!(mapped() - before < pools.len() * 64 * KIB, "{}", mapped() - before);
        let buffers: Vec<_> = pools.iter().map(|pool| pool.alloc(64).unwrap()).collect();
        assert!(mapped() - before < 5 * TIB, "{}", mapped() - before);
        drop((buffers, pools));
        assert!(mapped() < before + GIB);
    });
}

#[test]
fn dozens_of_pools_on_each_of_eight_large_gpus_leave_the_program_most_addresses() {
    const CAPACITY: usize = 192 * GIB;
    alone(|| {
        let before = mapped();
        let gpus = [(); 8].map(|()| Sim::builder().capacity(ByteSize(CAPACITY)).build().unwrap());
        let pools = gpus.iter().flat_map(|gpu| (0..48).map(|_| on_device(gpu, Growth::Pages)));
        let pools: Vec<_> = pools.map(|builder| builder.build().unwrap()).collect();
        let _buffers: Vec<_> = pools.iter().map(|pool| pool.alloc(64 * MIB).unwrap()).collect();
        for pool in pools.iter().step_by(48) {
            pool.alloc(CAPACITY - 48 * 64 * MIB).unwrap();
        }
        // A process has 128 TiB, and the simulated device maps each of its addresses twice.
        assert!((mapped() - before) / 2 < 16 * TIB, "{}", mapped() - before);
    });
}

#[test]
fn a_pool_that_outgrows_its_range_takes_few_more_and_gives_them_back() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    let pool = on_device(&sim, Growth::Pages).build()?;
    let buffers = (0..2000).map(|_| pool.alloc(500 * MIB)).collect::<Result<Vec<_>>>()?;
    assert_disjoint(&buffers);
    assert!((2..=6).contains(&sim.calls().of(Call::Reserve)), "{:?}", sim.calls());
    drop(buffers);
    assert_eq!((pool.trim()?, sim.allocations()), (2000 * 500 * MIB, 1));
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_range_that_small_buffers_have_cut_up_is_not_out_of_memory() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    let pool = on_device(&sim, Growth::Pages).limit(ByteSize(GIB)).build()?;
    // Each pin needs 256 MiB of addresses, and no run between two of them holds the large buffer.
    let mut pins = Vec::new();
    for _ in 0..100 {
        pins.push(pool.alloc_with(Request::new(2 * MIB).aligned(256 * MIB))?);
        pool.alloc(GIB - pins.len() * 2 * MIB)?;
    }
    assert_disjoint(&pins);
    assert!(sim.calls().of(Call::Reserve) > 1 && pool.stats().peak_reserved <= GIB);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_driver_that_refuses_a_large_range_is_asked_for_a_smaller_one() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    let pool = on_device(&sim, Growth::Pages).build()?;
    let refusal = sim.fail_nth_of(Call::Reserve, 0).exhausted();
    assert!(pool.alloc(100 * GIB)?.len() == 100 * GIB && refusal.fired());
    Ok(())
}

/// Small and large buffers from several pools with no setting changed.
#[test]
fn default_pools_serve_and_give_back() -> Result<()> {
    let pools = [(); 4].map(|()| default_pool());
    let blocks = BlockPool::builder(Host::source(Kind::Host)?, 4 * KIB).build()?;
    let mut buffers = vec![blocks.acquire()?];
    for pool in &pools {
        buffers.extend([pool.alloc(100)?, pool.alloc(3 * MIB)?]);
    }
    buffers.push(pools[3].alloc(300 * MIB)?);
    assert_disjoint(&buffers);
    for buffer in &mut buffers {
        *buffer.as_mut_slice()?.last_mut().unwrap() = 1;
    }
    drop(buffers);
    assert!(pools.iter().all(|pool| pool.trim().is_ok() && pool.reserved() == 0));
    Ok(())
}

#[test]
fn default_pools_work_under_a_limit_on_addresses() {
    alone(|| {
        limit_addresses(GIB);
        default_pools_serve_and_give_back().unwrap();
    });
}

#[test]
fn under_a_limit_on_addresses_a_pool_can_have_most_of_them_and_then_names_the_limit() {
    alone(|| {
        limit_addresses(GIB);
        let (pool, mut held) = (default_pool(), Vec::with_capacity(1024));
        let refusal = (0..1024).try_for_each(|_| pool.alloc(4 * MIB).map(|it| held.push(it)));
        let had = held.len() * 4 * MIB;
        drop(held);
        assert_fails(refusal.clone(), "ulimit -v");
        assert_eq!(out_of_memory(refusal).met, Limit::Driver);
        assert!(had > 3 * GIB / 4, "{had}");
        // The idle ranges are each too small, and must go to make room for a larger one.
        pool.alloc(3 * GIB / 4).unwrap();
        pool.trim().unwrap();
        assert!(std::hint::black_box(Vec::<u8>::new()).try_reserve_exact(3 * GIB / 4).is_ok());
    });
}

#[test]
#[ignore = "needs valgrind"]
fn default_pools_work_under_valgrind() {
    let mut command = Command::new("valgrind");
    // Optimised code may branch on the unused bytes of a `None`, which valgrind would report.
    command
        .args(["--quiet", "--error-exitcode=1", "--undef-value-errors=no"])
        .arg(env::current_exe().unwrap());
    let output = command.args(["addresses::default_pools_serve_and_give_back", "--exact"]).output();
    let output = output.unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}
