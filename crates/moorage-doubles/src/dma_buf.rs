//! Dma-bufs, each played by a file with a copy of its first bytes.
//!
//! CUDA exports the range that was asked for. ROCm exports the whole *object* around it: one
//! mapping, one large allocation, or a block into which it packs small ones.

use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::access::Sort;
use crate::allocate::DEVICE_PAGE;
use crate::control;
use crate::entry::{Out, entries};
use crate::mapping::Created;
use crate::settings::{SETTINGS, is_cuda, is_hip_5};
use crate::state::{SIM, State, host_page, state};
use crate::status::*;

const MOST_COPIED: usize = 16 << 20;
const THROUGH_PCIE: u64 = 1;
/// ROCr's status for an address that it did not allocate.
const INVALID_ALLOCATION: Status = 0x1003;

/// A file of `size` bytes, with `bytes` at `offset`.
pub(crate) fn file_with(size: usize, offset: usize, bytes: &[u8]) -> Outcome<File> {
    // SAFETY: the name is a C string.
    let number = unsafe { libc::memfd_create(c"dma-buf".as_ptr(), libc::MFD_CLOEXEC) };
    require(number >= 0, OUT_OF_MEMORY)?;
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(number) };
    let written = file.set_len(size as u64).and_then(|()| file.write_all_at(bytes, offset as u64));
    written.or(Err(OUT_OF_MEMORY)).map(|()| file)
}

impl State {
    /// A file that has the range at `offset`.
    fn export(&self, start: usize, len: usize, offset: usize) -> Outcome<File> {
        let mut bytes = vec![0; len.min(MOST_COPIED)];
        self.read(start, &mut bytes);
        file_with((offset + len).next_multiple_of(host_page()), offset, &bytes)
    }

    /// The physical memory of the mappings under a range. CUDA puts it in one dma-buf only if all of it
    /// has the same properties, which let network cards reach it.
    fn mapped_for_cards(&self, start: usize, len: usize) -> Outcome<Vec<Arc<Created>>> {
        let (first, _) = self.block(start).ok_or(INVALID_VALUE)?;
        let starts = self.blocks.range(first..start + len).map(|(&at, _)| at);
        let all: Vec<_> = starts.filter_map(|at| self.mapped_at(at).cloned()).collect();
        let fits =
            |it: &Arc<Created>| it.properties == all[0].properties && it.properties.rdma != 0;
        require(all.iter().all(fits), INVALID_VALUE).map(|()| all)
    }

    /// ROCr's export of the allocation that has a range's last page, with the range's offset in it.
    fn export_allocation(&self, start: usize, len: usize) -> Outcome<(i32, usize)> {
        let page = host_page();
        let end = start.checked_add(len).filter(|_| len != 0).ok_or(INVALID_VALUE)?;
        let (&base, block) = self.blocks.range(..end).next_back().ok_or(INVALID_ALLOCATION)?;
        let pages = base - base % page..(base + block.len).next_multiple_of(page);
        let is_inside = pages.start <= start && end <= pages.end;
        require(is_inside && matches!(block.sort, Sort::Device | Sort::Pool), INVALID_ALLOCATION)?;
        let neighbours = if block.len < DEVICE_PAGE { 3 * page } else { 0 };
        let file = self.export(base, block.len, neighbours + base % page)?;
        Ok((file.into_raw_fd(), neighbours + start - pages.start))
    }
}

entries! {
    fn cuMemGetHandleForAddressRange | hipMemGetHandleForAddressRange(
        out: Out<i32>,
        start: usize,
        len: usize,
        sort: u32,
        flags: u64,
    ) {
        require(!is_hip_5(), NOT_SUPPORTED)?;
        let mut state = state();
        state.current()?;
        let knows_pcie = is_cuda() && SETTINGS.version >= (12, 8);
        require(flags == 0 || (flags == THROUGH_PCIE && knows_pcie), INVALID_VALUE)?;
        require(sort == 1 && len != 0 && (start | len).is_multiple_of(host_page()), INVALID_VALUE)?;
        if is_cuda() {
            let parts = state.parts(start, len)?;
            let fit = parts.iter().all(|(it, ..)| matches!(it.sort, Sort::Device | Sort::Mapped));
            require(fit, INVALID_VALUE)?;
            // The flag leaves no other trace.
            if flags == THROUGH_PCIE {
                control::count("a dma-buf through PCIe")?;
            }
            let (file, memory) = (state.export(start, len, 0)?, state.mapped_for_cards(start, len)?);
            return out.set(state.hand_out(&file, memory)?);
        }
        // HIP drops ROCr's offset, and never lets go of the first mapping's memory.
        let (Some((base, block)), Some(created)) = (state.block(start), state.mapped_at(start))
        else {
            return out.set(state.export_allocation(start, len).or(Err(INVALID_VALUE))?.0);
        };
        let (file, created) = (state.export(base, block.len, 0)?, Arc::clone(created));
        state.add_handle(created);
        out.set(file.into_raw_fd())
    }

    fn hsa_amd_portable_export_dmabuf(start: usize, len: usize, out: Out<i32>, offset: Out<u64>) {
        require(!is_hip_5(), INVALID_ALLOCATION)?;
        let (file, within) = state().export_allocation(start, len)?;
        out.set(file).and(offset.set(within as u64))
    }

    fn hsa_amd_vmem_retain_alloc_handle(handle: Out<usize>, address: usize) {
        let mut state = state();
        // ROCr knows a mapping only by its first byte.
        require(state.blocks.contains_key(&address), INVALID_ALLOCATION)?;
        let created = Arc::clone(state.mapped_at(address).ok_or(INVALID_ALLOCATION)?);
        handle.set(state.add_handle(created))
    }

    fn hsa_amd_vmem_export_shareable_handle(out: Out<i32>, handle: usize, flags: u64) {
        let state = state();
        let created = state.physicals.get(&handle).filter(|_| flags == 0);
        let physical = &created.ok_or(INVALID_ALLOCATION)?.physical;
        let mut bytes = vec![0; physical.len.min(MOST_COPIED)];
        simulated(SIM.read(physical.bytes, &mut bytes))?;
        out.set(file_with(physical.len, 0, &bytes)?.into_raw_fd())
    }

    fn hsa_amd_vmem_handle_release(handle: usize) {
        require(state().physicals.remove(&handle).is_some(), INVALID_ALLOCATION)
    }
}
