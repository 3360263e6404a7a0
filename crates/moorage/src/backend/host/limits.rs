//! What the kernel says of the machine and of this process.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use crate::error::Error;
use crate::size::ByteSize;

const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage";

/// The system's limits on memory. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The size of a page.
    pub page_size: usize,
    /// The machine's memory, without swap.
    pub physical_memory: usize,
    /// The tightest memory limit among this process's control groups (version 2), if any.
    pub cgroup_memory: Option<usize>,
    /// The soft `RLIMIT_MEMLOCK`, or `None` if unlimited. It does not bind a privileged process.
    pub locked_memory: Option<usize>,
    /// `always`, `madvise` or `never`, or `None` if the kernel has no transparent huge pages.
    pub transparent_huge_pages: Option<String>,
    /// The size of a reserved huge page, or `None` if the kernel has none.
    pub huge_page_size: Option<usize>,
    /// How many reserved huge pages are neither in use nor promised to a mapping.
    pub free_huge_pages: usize,
    /// The NUMA nodes that have memory. Empty if the kernel does not say.
    pub numa_nodes: Vec<u32>,
    /// `vm.max_map_count`: how many mappings a process may have, if the kernel says.
    pub max_map_count: Option<usize>,
}

/// Reads the present limits from `/proc` and `/sys`.
pub fn limits() -> Limits {
    let meminfo = read("/proc/meminfo");
    let pages = |name| field(&meminfo, name).unwrap_or(0);
    Limits {
        page_size: rustix::param::page_size(),
        physical_memory: memory_and_swap().0,
        cgroup_memory: cgroup_limit("memory.max"),
        locked_memory: locked_memory_limit(),
        transparent_huge_pages: chosen(&read(Path::new(TRANSPARENT).join("enabled"))),
        huge_page_size: field(&meminfo, "Hugepagesize"),
        free_huge_pages: pages("HugePages_Free").saturating_sub(pages("HugePages_Rsvd")),
        numa_nodes: node_list(&read("/sys/devices/system/node/has_memory")),
        max_map_count: number("/proc/sys/vm/max_map_count"),
    }
}

pub(super) fn memory_and_swap() -> (usize, usize) {
    let info = rustix::system::sysinfo();
    let bytes = |units| (units as usize).saturating_mul(info.mem_unit as usize);
    (bytes(info.totalram), bytes(info.totalswap))
}

/// The most that this process could ever have backed at once.
pub(crate) fn backable_memory() -> usize {
    let (memory, swap) = memory_and_swap();
    let within = |total: usize, file| cgroup_limit(file).map_or(total, |limit| limit.min(total));
    within(memory, "memory.max").saturating_add(within(swap, "memory.swap.max"))
}

/// The refusal of memory past [`backable_memory`]. The kernel would promise it, and kill a process
/// when the promise falls due.
pub(crate) fn unbackable(call: &'static str, requested: usize, held: usize, most: usize) -> Error {
    let (held, most) = (ByteSize(held), ByteSize(most));
    let detail = format!(
        "{held} is in use of the {most} that memory and swap can back; add swap, or raise the \
         control group's memory.max"
    );
    Error::Exhausted { call, requested, detail }
}

/// The kernel's estimate of what it could back now, counting swap.
pub(super) fn available_memory() -> Option<usize> {
    let meminfo = read("/proc/meminfo");
    field(&meminfo, "MemAvailable")?.checked_add(field(&meminfo, "SwapFree")?)
}

pub(super) fn locked_memory_limit() -> Option<usize> {
    getrlimit(Resource::Memlock).current.map(|bytes| bytes as usize)
}

pub(super) fn transparent_page_size() -> Option<usize> {
    number(Path::new(TRANSPARENT).join("hpage_pmd_size"))
}

fn cgroup_limit(file: &str) -> Option<usize> {
    let groups = read("/proc/self/cgroup");
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let root = Path::new("/sys/fs/cgroup");
    Path::new(group).ancestors().filter_map(|group| number(root.join(group).join(file))).min()
}

/// Empty if it cannot be read: containers hide many of these files.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn number(path: impl AsRef<Path>) -> Option<usize> {
    read(path).trim().parse().ok()
}

/// The value on a line such as `MemFree:  12 kB`.
fn field(text: &str, name: &str) -> Option<usize> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?.trim();
    match value.strip_suffix(" kB") {
        Some(kib) => kib.parse::<usize>().ok()?.checked_mul(1024),
        None => value.parse().ok(),
    }
}

/// The bracketed word of `always [madvise] never`.
fn chosen(text: &str) -> Option<String> {
    Some(text.split_once('[')?.1.split_once(']')?.0.to_owned())
}

/// The numbers in a list such as `0-2,5`.
fn node_list(text: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_formats_parse() {
        let meminfo = "MemFree:   12 kB\nHugePages_Free:   3\n";
        assert_eq!(field(meminfo, "MemFree"), Some(12 << 10));
        assert_eq!(field(meminfo, "HugePages_Free"), Some(3));
        assert_eq!(field(meminfo, "Mem"), None);
        assert_eq!(chosen("always [madvise] never\n").as_deref(), Some("madvise"));
        assert_eq!(node_list("0-2,5\n"), [0, 1, 2, 5]);
        assert!(node_list("").is_empty());
    }
}
