//! What the kernel says of the machine's memory.

use std::mem::MaybeUninit;

use moorage::backend::host::limits;

use crate::arguments::{give, write_versioned};
use crate::status::{guard, invalid, moorage_status};

/// The system's limits on memory. Sizes are in bytes, and SIZE_MAX is no limit.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_host_limits {
    /// sizeof(moorage_host_limits).
    pub struct_size: usize,
    /// The size of a page.
    pub page_size: usize,
    /// The machine's memory, without swap.
    pub physical_memory: usize,
    /// The tightest limit among this process's control groups.
    pub cgroup_memory: usize,
    /// The soft RLIMIT_MEMLOCK.
    pub locked_memory: usize,
    /// The sizes of transparent huge page that are on. Each is a power of two, and this is their sum.
    pub transparent_page_sizes: usize,
    /// The sizes in which huge pages can be reserved, likewise.
    pub huge_page_sizes: usize,
    /// The usual one of those, or 0.
    pub huge_page_size: usize,
    /// How many reserved huge pages of the usual size are free.
    pub free_huge_pages: usize,
    /// How many mappings a process may have.
    pub max_map_count: usize,
}

/// Reads the present limits into `out`, whose struct_size you set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_host_read_limits(out: *mut moorage_host_limits) -> moorage_status {
    guard(|| {
        let limits = limits();
        let read = moorage_host_limits {
            struct_size: 0,
            page_size: limits.page_size,
            physical_memory: limits.physical_memory,
            cgroup_memory: limits.cgroup_memory.unwrap_or(usize::MAX),
            locked_memory: limits.locked_memory.unwrap_or(usize::MAX),
            transparent_page_sizes: limits.transparent_page_sizes.iter().sum(),
            huge_page_sizes: limits.huge_page_sizes.iter().sum(),
            huge_page_size: limits.huge_page_size.unwrap_or(0),
            free_huge_pages: limits.free_huge_pages,
            max_map_count: limits.max_map_count.unwrap_or(usize::MAX),
        };
        // SAFETY: `out` is null or has the size that it states.
        unsafe { write_versioned(out, &read) }
    })
}

/// Counts the NUMA nodes that have memory, and writes the numbers of up to `capacity` of them. With a
/// capacity of 0, `nodes` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_host_numa_nodes(
    nodes: *mut u32,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(count, || {
        if nodes.is_null() && capacity > 0 {
            return Err(invalid("nodes is null"));
        }
        let all = limits().numa_nodes;
        for (index, &node) in all.iter().take(capacity).enumerate() {
            // SAFETY: `nodes` has room for `capacity` numbers.
            unsafe { nodes.add(index).write(node) };
        }
        Ok(all.len())
    })
}
