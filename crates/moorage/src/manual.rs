//! Runs the Rust examples of the README and the manual as documentation tests.

#[doc = include_str!("../../../README.md")]
mod readme {}

#[doc = include_str!("../../../docs/architecture.md")]
mod architecture {}

#[doc = include_str!("../../../docs/backends.md")]
mod backends {}

#[doc = include_str!("../../../docs/block-pools.md")]
mod block_pools {}

#[doc = include_str!("../../../docs/clusters.md")]
mod clusters {}

#[doc = include_str!("../../../docs/elastic-pools.md")]
mod elastic_pools {}

#[doc = include_str!("../../../docs/fences.md")]
mod fences {}

#[doc = include_str!("../../../docs/gpu-memory.md")]
mod gpu_memory {}

#[doc = include_str!("../../../docs/gpu-streams.md")]
mod gpu_streams {}

#[doc = include_str!("../../../docs/graphs.md")]
mod graphs {}

#[doc = include_str!("../../../docs/pools.md")]
mod pools {}

#[doc = include_str!("../../../docs/registration.md")]
mod registration {}

#[doc = include_str!("../../../docs/requests.md")]
mod requests {}

#[doc = include_str!("../../../docs/symmetric-heap.md")]
mod symmetric_heap {}

#[doc = include_str!("../../../docs/typed-memory.md")]
mod typed_memory {}
