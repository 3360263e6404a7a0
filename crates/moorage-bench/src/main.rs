//! Times Moorage and a peer in interleaved rounds.

mod backlog;
mod blocks;
mod c_api;
mod cache;
mod gpu;
mod heap;
mod kv;
mod patterns;
mod pools;
mod ranges;
mod rounds;
mod sleep;
mod streams;
mod ucx;
mod uring;
mod workload;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use serde::Serialize;

use crate::patterns::against_fastest;
use crate::rounds::{Missing, Outcome};
use crate::workload::Traces;

type Benchmark = fn(&Traces) -> Result<Outcome>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("range-traces", ranges::on_traces),
    ("range-churn-100", |_| ranges::churn(100)),
    ("range-churn-10k", |_| ranges::churn(10_000)),
    ("range-churn-1m", |_| ranges::churn(1_000_000)),
    ("range-aligned", |_| ranges::aligned()),
    ("pool-hit-1t", |_| pools::hit(1)),
    ("pool-hit-2t", |_| pools::hit(2)),
    ("pool-pair", |_| against_fastest(patterns::Pair)),
    ("pool-churn-small-1t", |_| against_fastest(patterns::SMALL.on(1))),
    ("pool-churn-small-2t", |_| against_fastest(patterns::SMALL.on(2))),
    ("pool-churn-medium-1t", |_| against_fastest(patterns::MEDIUM.on(1))),
    ("pool-churn-medium-2t", |_| against_fastest(patterns::MEDIUM.on(2))),
    ("pool-churn-large-2t", |_| patterns::large_churn_on_two_threads()),
    ("pool-burst", |_| against_fastest(patterns::Burst)),
    ("pool-handoff", |_| against_fastest(patterns::Handoff)),
    ("pool-traces", pools::on_traces),
    ("stream-hit", |_| pools::stream_hit()),
    ("stream-traces", streams::owned),
    ("stream-traces-kept", streams::kept),
    ("backlog-pending", |_| backlog::compare(backlog::pending)),
    ("backlog-streams", |_| backlog::compare(backlog::streams)),
    ("backlog-events", |_| backlog::compare(backlog::events)),
    ("backlog-tickets", |_| backlog::compare(backlog::tickets)),
    ("backlog-quarantine", |_| backlog::compare(backlog::quarantine)),
    ("backlog-waiters", |_| backlog::compare(backlog::waiters)),
    ("backlog-holes", |_| backlog::compare(backlog::holes)),
    ("backlog-cache", |_| backlog::compare(backlog::cache_entries)),
    ("backlog-pools", |_| backlog::compare(backlog::closed_pools)),
    ("shadow-lookup", |_| pools::shadow_lookup()),
    ("block-pool-1t", |_| blocks::one_thread()),
    ("block-pool-2t", |_| blocks::two_threads()),
    ("block-pool-handoff", |_| blocks::handoff()),
    ("c-alloc", |_| c_api::against_jemalloc("alloc")),
    ("c-block", |_| c_api::against_jemalloc("block")),
    ("c-malloc-1t", |_| c_api::against_jemalloc("malloc")),
    ("c-malloc-stream", |_| c_api::against_jemalloc("malloc-stream")),
    ("c-malloc-2t", |_| c_api::on_two_threads("malloc")),
    ("c-malloc-churn-2t", |_| c_api::on_two_threads("malloc-churn")),
    ("cache-hit-1k", |_| cache::hit(1000, 1)),
    ("cache-hit-100k", |_| cache::hit(100_000, 1)),
    ("cache-hit-2t", |_| cache::hit(1000, 2)),
    ("kv-lend", |_| kv::lend()),
    ("kv-transfer", |_| kv::transfer()),
    ("registered-read", |_| uring::registered_read()),
    ("suspend-resume", |_| sleep::on_host()),
    ("heap-alloc", |_| heap::against_openshmem("alloc")),
    ("heap-put", |_| heap::against_openshmem("put")),
    ("heap-bandwidth", |_| heap::bandwidth()),
    ("heap-scale", |_| heap::scale()),
    ("gpu-alloc", |_| gpu::against(gpu::Call::Alloc)),
    ("gpu-alloc-async", |_| gpu::against(gpu::Call::AllocAsync)),
    ("gpu-host-alloc", |_| gpu::against(gpu::Call::HostAlloc)),
    ("gpu-suspend-resume", |_| sleep::on_gpu()),
];

/// Times Moorage and a peer in interleaved rounds.
#[derive(Parser)]
#[command(name = "moorage-bench", version)]
struct Cli {
    /// Run only the benchmarks whose names start with this
    prefix: Option<String>,
    /// A folder of traces, searched in depth [default: the example trace]
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Be one rank of a heap benchmark
    #[arg(long, hide = true)]
    rank_of: Option<String>,
    /// Be one process of kv-transfer
    #[arg(long, hide = true, num_args = 2, value_names = ["ROLE", "PEER"])]
    kv_role: Vec<String>,
}

#[derive(Default, Serialize)]
struct Report {
    results: Vec<Named>,
    skipped: Vec<Skipped>,
}

#[derive(Serialize)]
struct Named {
    name: &'static str,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
struct Skipped {
    name: &'static str,
    reason: String,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let fail = |status: u8, cause: anyhow::Error| {
        eprintln!("moorage-bench: {cause:#}");
        ExitCode::from(status)
    };
    if let Some(job) = &cli.rank_of {
        return heap::rank(job).map_or_else(|cause| fail(1, cause), |()| ExitCode::SUCCESS);
    }
    if let [role, peer] = &cli.kv_role[..] {
        return kv::play(role, peer.as_ref()).map_or_else(|it| fail(1, it), |()| ExitCode::SUCCESS);
    }
    let prefix = cli.prefix.as_deref().unwrap_or_default();
    let chosen: Vec<_> = BENCHMARKS.iter().filter(|(name, _)| name.starts_with(prefix)).collect();
    if chosen.is_empty() {
        return fail(2, anyhow::anyhow!("no benchmark's name starts with {prefix:?}"));
    }
    match Traces::load(cli.traces.as_deref()) {
        Ok(traces) => {
            run(&chosen, &traces, cli.json).map_or_else(|it| fail(1, it), |()| ExitCode::SUCCESS)
        }
        Err(cause) => fail(2, cause),
    }
}

fn run(chosen: &[&(&'static str, Benchmark)], traces: &Traces, json: bool) -> Result<()> {
    if cfg!(debug_assertions) {
        eprintln!("moorage-bench: this is a debug build, so its times mean little");
    }
    let (mut report, mut out) = (Report::default(), std::io::stdout());
    for &&(name, benchmark) in chosen {
        match benchmark(traces) {
            Ok(outcome) if json => report.results.push(Named { name, outcome }),
            Ok(outcome) => writeln!(out, "{name:<22}{outcome}")?,
            Err(cause) if cause.is::<Missing>() => {
                eprintln!("{name:<22}skipped: {cause}");
                report.skipped.push(Skipped { name, reason: cause.to_string() });
            }
            Err(cause) => return Err(cause.context(name)),
        }
    }
    if json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    }
    Ok(())
}
