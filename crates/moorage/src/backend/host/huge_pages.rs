//! The kinds and sizes of huge page that the kernel offers.

use std::fs;
use std::path::{Path, PathBuf};

use super::files::{chosen, number};
use super::limits::Limits;
use crate::error::{Error, Result};
use crate::size::ByteSize;

const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage";
const RESERVED: &str = "/sys/kernel/mm/hugepages";

/// Which huge pages back a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Those that the kernel finds when it can; it falls back on small pages when it cannot.
    Transparent,
    /// Those set aside with `vm.nr_hugepages`. Running out of them is an error.
    Reserved,
}

impl HugePages {
    /// The size that was asked for, or else the system's usual one, if such pages can be had.
    pub(super) fn size(self, wanted: Option<usize>, limits: &Limits) -> Result<usize> {
        let (kind, sizes) = match self {
            Self::Transparent => ("transparent", &limits.transparent_page_sizes),
            Self::Reserved => ("reserved", &limits.huge_page_sizes),
        };
        let absent = |reason| {
            let of_size = wanted.map_or(String::new(), |size| format!(" of {}", ByteSize(size)));
            Error::Unavailable { name: format!("memory in {kind} huge pages{of_size}"), reason }
        };
        let offered = || {
            let names: Vec<_> = sizes.iter().map(|&size| ByteSize(size).to_string()).collect();
            if names.is_empty() { "none".into() } else { names.join(", ") }
        };
        match (self, wanted) {
            (Self::Transparent, None) => sizes
                .last()
                .copied()
                .ok_or_else(|| absent(format!("they are off in {TRANSPARENT}"))),
            (Self::Transparent, Some(size)) if sizes.contains(&size) => Ok(size),
            (Self::Transparent, Some(size)) => Err(absent(format!(
                "the sizes that are on are {}; from Linux 6.8 on, others can be turned on in {}",
                offered(),
                folder(TRANSPARENT, size).join("enabled").display()
            ))),
            (Self::Reserved, None) => (limits.huge_page_size)
                .filter(|_| limits.free_huge_pages > 0)
                .ok_or_else(|| absent("none is free; raise vm.nr_hugepages".into())),
            (Self::Reserved, Some(size)) if !sizes.contains(&size) => {
                Err(absent(format!("the kernel's sizes are {}", offered())))
            }
            (Self::Reserved, Some(size)) if free_reserved(size) > 0 => Ok(size),
            (Self::Reserved, Some(size)) => {
                Err(absent(format!("none is free; raise {}", reserved_setting(size, limits))))
            }
        }
    }
}

/// `always`, `madvise` or `never`.
pub(super) fn transparent_mode() -> Option<String> {
    chosen(Path::new(TRANSPARENT).join("enabled"))
}

/// The size of the largest transparent page, whether or not it is on.
pub(super) fn largest_transparent() -> Option<usize> {
    number(Path::new(TRANSPARENT).join("hpage_pmd_size"))
}

/// The sizes that the kernel gives to a mapping that asks, from the smallest up.
pub(super) fn transparent_sizes() -> Vec<usize> {
    let is_on_by_default = transparent_mode().is_some_and(|mode| mode != "never");
    let mut sizes = sizes_in(TRANSPARENT);
    if sizes.is_empty() {
        // Before Linux 6.8 there is one size, and it has no setting of its own.
        return largest_transparent().filter(|_| is_on_by_default).into_iter().collect();
    }
    sizes.retain(|&size| match chosen(folder(TRANSPARENT, size).join("enabled")).as_deref() {
        Some("inherit") => is_on_by_default,
        mode => matches!(mode, Some("always" | "madvise")),
    });
    sizes
}

/// Fails unless the kernel gives transparent pages of `size` to shared memory, which has settings
/// of its own.
pub(super) fn check_transparent_are_shared(size: usize) -> Result<()> {
    let own = folder(TRANSPARENT, size).join("shmem_enabled");
    let inherits = chosen(&own).map_or(largest_transparent() == Some(size), |it| it == "inherit");
    let setting = if inherits { Path::new(TRANSPARENT).join("shmem_enabled") } else { own };
    if chosen(&setting).is_some_and(|mode| mode != "never" && mode != "deny") {
        return Ok(());
    }
    Err(Error::Unavailable {
        name: "shareable memory in transparent huge pages".into(),
        reason: format!("they are off for shared memory; write `advise` to {}", setting.display()),
    })
}

pub(super) fn reserved_sizes() -> Vec<usize> {
    sizes_in(RESERVED)
}

/// How many reserved pages of one size are neither in use nor promised to a mapping.
pub(super) fn free_reserved(size: usize) -> usize {
    let count = |name| number(folder(RESERVED, size).join(name)).unwrap_or(0);
    count("free_hugepages").saturating_sub(count("resv_hugepages"))
}

/// What sets aside more pages of one size.
pub(super) fn reserved_setting(size: usize, limits: &Limits) -> String {
    if limits.huge_page_size == Some(size) {
        return "vm.nr_hugepages".into();
    }
    folder(RESERVED, size).join("nr_hugepages").display().to_string()
}

fn folder(parent: &str, size: usize) -> PathBuf {
    Path::new(parent).join(format!("hugepages-{}kB", size >> 10))
}

/// The sizes that have a [`folder`], from the smallest up.
fn sizes_in(parent: &str) -> Vec<usize> {
    let size = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let kib: usize = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        kib.checked_mul(1024)
    };
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let mut sizes: Vec<_> = entries.filter_map(size).collect();
    sizes.sort_unstable();
    sizes
}
