//! The settings of a source of host memory, and how they apply to a mapping.

use std::sync::Arc;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags};

use super::cgroup::Groups;
use super::huge_pages::HugePages;
use super::limits::{self, Limits, limits};
use super::mapping::Mapping;
use super::source::SystemMemory;
use crate::error::{Error, Result};
use crate::memory::{Address, Source};
use crate::os::refusal;
use crate::size::ByteSize;

/// Below this, asking the kernel what is available costs too much beside backing the pages.
const LARGE_REQUEST: usize = 4 << 20;

/// Builds a [`Source`] of host memory.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HostSourceBuilder {
    pub(super) pinned: bool,
    pub(super) huge_pages: Option<HugePages>,
    huge_page_size: Option<usize>,
    numa_node: Option<u32>,
    prefault: bool,
    /// The control group's setting that limits its reserved huge pages, which `build` looks for.
    huge_page_limit: Option<String>,
}

impl HostSourceBuilder {
    /// Ordinary memory, backed when first touched.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the memory resident with `mlock`, within `RLIMIT_MEMLOCK`.
    ///
    /// A GPU's driver does not know such memory as pinned: take that from the GPU's own source.
    pub fn pinned(self) -> Self {
        Self { pinned: true, ..self }
    }

    /// Backs the memory with huge pages.
    pub fn huge_pages(self, huge_pages: HugePages) -> Self {
        Self { huge_pages: Some(huge_pages), ..self }
    }

    /// The size of the [huge pages](Self::huge_pages), among those that [`limits`] lists.
    ///
    /// The default is the system's usual size, which is 512 MiB where a page is 64 KiB.
    pub fn huge_page_size(self, size: ByteSize) -> Self {
        Self { huge_page_size: Some(size.0), ..self }
    }

    /// Takes all pages from one NUMA node. In a container, that may need `CAP_SYS_NICE`.
    pub fn numa_node(self, node: u32) -> Self {
        Self { numa_node: Some(node), ..self }
    }

    /// Backs pages when they are allocated or committed, so that the first touch does not fault.
    pub fn prefault(self) -> Self {
        Self { prefault: true, ..self }
    }

    /// Makes the source. Reads `/proc`.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the huge pages are turned off or none is free, or the process may not
    /// use the NUMA node. [`Error::Invalid`] for a node that has no memory, and for a huge page size
    /// without [`huge_pages`](Self::huge_pages).
    pub fn build(mut self) -> Result<Arc<dyn Source>> {
        let limits = limits();
        self.numa_node.map_or(Ok(()), |node| check_node(node, &limits))?;
        let page = match (self.huge_pages, self.huge_page_size) {
            (Some(kind), wanted) => kind.size(wanted, &limits)?,
            (None, None) => limits.page_size,
            (None, Some(_)) => {
                return Err(Error::invalid("huge page size", "it needs `huge_pages` too"));
            }
        };
        if self.huge_pages == Some(HugePages::Reserved) {
            self.huge_page_limit = Groups::of("hugetlb").huge_page_setting(page);
        }
        Ok(Arc::new(SystemMemory::new(self, page, &limits)))
    }

    /// Says which pages are to back a mapping that nothing has touched.
    pub(super) fn place(&self, mapping: &Mapping) -> Result<()> {
        if self.huge_pages == Some(HugePages::Transparent) {
            // SAFETY: this advice leaves the contents as they are.
            unsafe {
                mm::madvise(mapping.address().as_ptr(), mapping.len(), Advice::LinuxHugepage)
            }
            .map_err(|errno| refusal("madvise", mapping.len(), errno))?;
        }
        self.numa_node.map_or(Ok(()), |node| bind(mapping, node))
    }

    /// Backs a range now, if the settings ask for that.
    ///
    /// # Safety
    ///
    /// The range is whole writable pages that nothing else uses.
    pub(super) unsafe fn back(&self, address: Address, len: usize) -> Result<()> {
        let reserved = self.huge_pages == Some(HugePages::Reserved);
        // The kernel promises huge pages from all nodes together, and whatever the control group's
        // limit. A touch that then finds none raises SIGBUS.
        let may_run_out = reserved && (self.numa_node.is_some() || self.huge_page_limit.is_some());
        if !(self.pinned || self.prefault || may_run_out) {
            return Ok(());
        }
        if len >= LARGE_REQUEST && !reserved {
            limits::check_available(len, self.pinned)?;
        }
        // SAFETY: the caller's promise.
        let backed =
            unsafe { if self.pinned { pin(address, len) } else { populate(address, len) } };
        backed.map_err(|cause| match (cause, &self.huge_page_limit) {
            (Error::Exhausted { call, requested, .. }, Some(setting)) => {
                let detail = format!("the control group limits huge pages; raise its {setting}");
                Error::Exhausted { call, requested, detail }
            }
            (cause, _) => cause,
        })
    }
}

/// Binds a page, since a container may forbid that, or keep the process from the node.
fn check_node(node: u32, limits: &Limits) -> Result<()> {
    if !limits.numa_nodes.contains(&node) {
        let nodes = &limits.numa_nodes;
        let reason = format!("{node} is not among the nodes that have memory, {nodes:?}");
        return Err(Error::invalid("NUMA node", reason));
    }
    let page = limits.page_size;
    bind(&Mapping::private(page, page, page, MapFlags::empty())?, node)
}

fn bind(mapping: &Mapping, node: u32) -> Result<()> {
    let node = node as usize;
    let mut mask = vec![0u64; node / 64 + 1];
    mask[node / 64] = 1 << (node % 64);
    // The kernel reads one bit fewer than it is told.
    let bits = mask.len() * 64 + 1;
    let (address, mode) = (mapping.address().0, libc::MPOL_BIND as usize);
    // SAFETY: the kernel only reads the mask, within its length, and changes no contents.
    let status = unsafe {
        libc::syscall(libc::SYS_mbind, address, mapping.len(), mode, mask.as_ptr(), bits, 0usize)
    };
    if status == 0 {
        return Ok(());
    }
    let cause = std::io::Error::last_os_error();
    let reason = match cause.raw_os_error() {
        Some(libc::EPERM | libc::ENOSYS) => {
            "this process may not call mbind; a container's seccomp profile usually allows that \
             only with CAP_SYS_NICE, which `--cap-add SYS_NICE` gives"
        }
        Some(libc::EINVAL) => "mbind refused the node; add it to the control group's cpuset.mems",
        _ => return Err(Error::os("mbind", cause)),
    };
    Err(Error::Unavailable { name: format!("memory on NUMA node {node}"), reason: reason.into() })
}

/// # Safety
///
/// The range is mapped.
pub(super) unsafe fn pin(address: Address, len: usize) -> Result<()> {
    // SAFETY: the range is mapped, and locking leaves its contents as they are.
    unsafe { mm::mlock(address.as_ptr(), len) }.map_err(|errno| {
        match (errno, limits::locked_memory_limit()) {
            // A limit of 0 gives EPERM. A lack of memory gives EAGAIN, not ENOMEM.
            (Errno::NOMEM | Errno::PERM, Some(limit)) => {
                Error::LockedMemoryLimit { requested: len, limit }
            }
            _ => refusal("mlock", len, errno),
        }
    })
}

/// # Safety
///
/// As for [`HostSourceBuilder::back`].
pub(super) unsafe fn populate(address: Address, len: usize) -> Result<()> {
    // SAFETY: this advice leaves the contents as they are.
    match unsafe { mm::madvise(address.as_ptr(), len, Advice::LinuxPopulateWrite) } {
        // Linux knows the advice from 5.14 on.
        Err(Errno::INVAL) => {
            for offset in (0..len).step_by(rustix::param::page_size()) {
                // SAFETY: the byte is writable, and nothing else uses it.
                unsafe { address.offset(offset).as_ptr::<u8>().write_volatile(0) };
            }
            Ok(())
        }
        // A touch would have raised SIGBUS, as when the chosen node has no huge page.
        Err(Errno::FAULT) => Err(refusal("madvise", len, Errno::NOMEM)),
        result => result.map_err(|errno| refusal("madvise", len, errno)),
    }
}
