//! The functions of Moorage's C API. The rules that hold for all of them are at the top of `moorage.h`.
//!
//! libmoorage and the Python extension each export them. They are no interface for other Rust programs.

#![expect(non_camel_case_types, reason = "these are the names in C")]
#![expect(clippy::missing_safety_doc, reason = "the comments go to C, where every call is unsafe")]

pub mod alloc;
pub mod block_pool;
pub mod buffer;
pub mod buffer_handle;
pub mod by_address;
pub mod default_pool;
pub mod descriptor;
pub mod device;
pub mod domain;
pub mod graph;
pub mod group;
pub mod heap;
pub mod loan;
pub mod pool;
pub mod range;
pub mod region;
pub mod request;
pub mod shadow;
pub mod share;
pub mod status;
pub mod stream;
pub mod stream_handle;
pub mod torch;
pub mod transfer;

mod arguments;
mod this_thread;
mod torch_pool;

/// The header lets any thread use a handle, and several at once. C has no compiler to check that.
const _: fn() = || {
    fn for_any_thread<T: Send + Sync>() {}
    for_any_thread::<(block_pool::moorage_block_pool, pool::moorage_pool, pool::moorage_budget)>();
    for_any_thread::<(moorage::Buffer, loan::moorage_loan, loan::moorage_ticket)>();
    for_any_thread::<(device::moorage_device, device::moorage_source, moorage::Stream)>();
    for_any_thread::<(domain::moorage_domain, domain::moorage_domains, region::moorage_region)>();
    for_any_thread::<(group::moorage_group, heap::moorage_heap, range::moorage_range)>();
    for_any_thread::<(stream::fence::moorage_fence, device::source::moorage_chunk)>();
    for_any_thread::<(graph::moorage_capture_scope, graph::moorage_graph_pool)>();
    for_any_thread::<(descriptor::moorage_descriptor, shadow::moorage_shadow_pool)>();
};
