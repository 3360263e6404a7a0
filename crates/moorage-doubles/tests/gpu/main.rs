//! The CUDA and HIP backends, loader included, against the doubles.

mod batches;
mod capture;
mod child;
mod context;
mod costs;
mod dma_bufs;
mod domain;
mod events;
mod exports;
mod fences;
mod forks;
mod graph_pools;
mod graphs;
mod growth;
mod kept;
mod loading;
mod memory;
mod nccl;
mod pages;
mod peer_access;
mod peer_copies;
mod pointers;
mod pools;
mod quirks;
mod registered_pages;
mod rig;
mod rules;
mod runtime_support;
mod shared_pools;
mod sharing;
mod sleep;
mod streams;
mod transfers;
mod uploads;
mod waking;
mod with_cudarc;
mod with_cudarc_guards;

const MIB: usize = 1 << 20;
/// The step in which device memory is mapped.
const PAGE: usize = 2 * MIB;

#[track_caller]
fn assert_says<T>(result: moorage::Result<T>, words: &str) {
    let text = result.map(drop).expect_err(words).to_string();
    assert!(text.contains(words), "{text}");
}
