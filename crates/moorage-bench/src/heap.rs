//! The symmetric heap against Open MPI's OpenSHMEM and `memcpy`, and at 256 ranks.

use std::hint::black_box;
use std::process::Command;
use std::sync::{Arc, Barrier};

use anyhow::{Context, Result, anyhow, bail, ensure};
use moorage::ByteSize;
use moorage::backend::shm::{LocalGroup, Shm};
use moorage::symmetric::{Group, SymmetricHeap};

use crate::rounds::{Outcome, interleave, missing, time};
use crate::ucx::compile;

const STEPS: usize = 50_000;
const MEBIBYTE: usize = 1 << 20;

fn heap_of(group: LocalGroup, size: ByteSize) -> Result<SymmetricHeap> {
    Ok(SymmetricHeap::on_shared(Arc::new(group), Shm::sharing()).size(size).build()?)
}

/// Both sides run under the same launcher, as two processes that print their time.
pub(crate) fn against_openshmem(step: &str) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let (ours, theirs) = (std::env::current_exe()?, folder.path().join("peer"));
    compile("oshcc", include_str!("../peers/openshmem.c"), &theirs, &[])?;
    let times = interleave([
        &mut || two_ranks(oshrun().arg(&ours).args(["--rank-of", step])),
        &mut || two_ranks(oshrun().arg(&theirs).args([step, &STEPS.to_string()])),
    ])?;
    Ok(Outcome::new("Open MPI's OpenSHMEM", times))
}

fn oshrun() -> Command {
    let mut command = Command::new("oshrun");
    let flags = "--allow-run-as-root --oversubscribe --host localhost:2 -n 2 --bind-to hwthread \
        --mca oob_tcp_if_include lo --mca btl self,vader --mca pml ob1 --mca memory ^patcher";
    command.args(flags.split(' ')).env("UCX_TLS", "self,sm");
    command
}

fn two_ranks(command: &mut Command) -> Result<f64> {
    let output =
        command.output().map_err(|cause| missing(format!("cannot run oshrun: {cause}")))?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let figure = printed.lines().find_map(|line| line.strip_prefix("ns ")?.parse().ok());
    figure.with_context(|| {
        format!("the ranks printed no time: {}", String::from_utf8_lossy(&output.stderr))
    })
}

/// Does what `peers/openshmem.c` does.
pub(crate) fn rank(step: &str) -> Result<()> {
    let mut heap = heap_of(LocalGroup::from_env()?, ByteSize::mib(2))?;
    let (word, next) = (heap.malloc::<u64>(1)?, (heap.rank() + 1) % heap.ranks());
    let mut elapsed = 0.0;
    for _pass in 0..2 {
        heap.barrier()?;
        let mut steps = 0..STEPS as u64;
        elapsed = time(STEPS, || match step {
            "alloc" => {
                Ok(steps.try_for_each(|_| heap.malloc::<u8>(4096).and_then(|it| heap.free(it)))?)
            }
            "put" => Ok(steps.try_for_each(|it| {
                heap.put(black_box(word), &[it], next).and_then(|()| heap.flush())
            })?),
            _ => bail!("{step:?} is no step"),
        })?;
    }
    if heap.rank() == 0 {
        println!("ns {elapsed}");
    }
    Ok(heap.destroy()?)
}

fn on_threads<T: Send>(ranks: usize, rank: impl Fn(LocalGroup) -> Result<T> + Sync) -> Result<T> {
    let groups = LocalGroup::threads(ranks)?;
    std::thread::scope(|scope| {
        let threads: Vec<_> = groups.into_iter().map(|group| scope.spawn(|| rank(group))).collect();
        let ended =
            threads.into_iter().map(|it| it.join().map_err(|_| anyhow!("a rank panicked"))?);
        Ok(ended.collect::<Result<Vec<_>>>()?.swap_remove(0))
    })
}

/// Rank 0 writes through its mapping of rank 1's memory.
pub(crate) fn bandwidth() -> Result<Outcome> {
    const COPIES: usize = 300;
    let times = on_threads(2, |group| {
        let mut heap = heap_of(group, ByteSize::mib(2))?;
        let inbox = heap.align::<u8>(4096, MEBIBYTE)?;
        let (source, mut target) = (vec![7; MEBIBYTE], vec![0; MEBIBYTE]);
        let put = |_| heap.put(inbox, black_box(&source), 1).and_then(|()| heap.flush());
        let mut copy = |_| black_box(&mut target).copy_from_slice(black_box(&source));
        let times = match heap.rank() {
            0 => interleave([
                &mut || time(COPIES, || Ok((0..COPIES).try_for_each(put)?)),
                &mut || time(COPIES, || Ok(_ = (0..COPIES).map(&mut copy).count())),
            ])?,
            _ => [0.0; 2],
        };
        heap.destroy()?;
        Ok(times)
    })?;
    Ok(Outcome::new("memcpy", times))
}

/// Malloc and free on 256 ranks, against the two bare barriers that they need at least.
pub(crate) fn scale() -> Result<Outcome> {
    const RANKS: usize = 256;
    const KEPT: usize = 1000;
    const PAIRS: usize = 20;
    let (all, before) = (Barrier::new(RANKS), resident_kib()?);
    let settled_kib = || {
        all.wait();
        let resident = resident_kib();
        all.wait();
        resident
    };
    on_threads(RANKS, |group| {
        let (group, mut built) = (Arc::new(group), None);
        let builder =
            SymmetricHeap::on_shared(group.clone(), Shm::sharing()).size(ByteSize::mib(2));
        let build_ns = time(1, || {
            built = Some(builder.build()?);
            Ok(())
        })?;
        let (mut heap, empty) = (built.context("no heap")?, settled_kib()?);
        ensure!(heap.alloc_many(&[(64, 16); KEPT])?.len() == KEPT, "an allocation is missing");
        let (full, patience) = (settled_kib()?, LocalGroup::JOIN_TIMEOUT.into());
        let times = interleave([
            &mut || {
                time(PAIRS, || {
                    Ok((0..PAIRS)
                        .try_for_each(|_| heap.malloc::<u8>(64).and_then(|it| heap.free(it)))?)
                })
            },
            &mut || time(PAIRS, || Ok((0..2 * PAIRS).try_for_each(|_| group.barrier(patience))?)),
        ])?;
        heap.destroy()?;
        Ok(Outcome::new("two bare barriers", times)
            .with("build_ms", build_ns / 1e6)
            .with("kib_per_rank", (empty - before) / RANKS as f64)
            .with("bytes_per_allocation", (full - empty) * 1024.0 / (RANKS * KEPT) as f64))
    })
}

/// Private memory only, since shared pages would count once for each mapping.
fn resident_kib() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let figure =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
    Ok(figure.context("the kernel gives no resident size")?.parse()?)
}
