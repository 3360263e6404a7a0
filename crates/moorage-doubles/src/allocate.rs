//! The driver's allocators, and pinning the application's own memory.

use moorage::memory::Chunk;
use moorage::{Address, Kind};

use crate::access::Sort;
use crate::device::{Charge, gpu_numbered};
use crate::entry::{Out, entries};
use crate::settings::{Quirk, SETTINGS, is_cuda, is_hip_5};
use crate::state::{SIM, State, host_page, state};
use crate::status::*;
use crate::stream::synchronize_device;

pub(crate) const DEVICE_PAGE: usize = 2 << 20;
const LEAST_ALIGNMENT: usize = 256;
const WRITE_COMBINED: u32 = 4;
const FIRST_POOL: usize = 0xB000_0000;

impl State {
    fn allocate(&mut self, sort: Sort, gpu: usize, size: usize) -> Outcome<usize> {
        if size == 0 {
            return require(!is_cuda(), INVALID_VALUE).map(|()| 0);
        }
        let (kind, alignment, skew) = match sort {
            Sort::Pinned => (Kind::Pinned, host_page(), 0),
            Sort::Managed => (Kind::Managed, host_page(), 0),
            Sort::Device if size >= DEVICE_PAGE && !SETTINGS.misalign => {
                (Kind::Device, DEVICE_PAGE, 0)
            }
            _ => (Kind::Device, host_page(), LEAST_ALIGNMENT),
        };
        self.forget_closed_files();
        let charge = Charge::new(gpu, if kind == Kind::Device { size } else { 0 })?;
        let source = simulated(SIM.source(kind))?;
        let chunk = simulated(Chunk::new(source, size.saturating_add(skew), alignment))?;
        let start = chunk.span().address.offset(skew);
        Ok(self.add_block(sort, gpu, (start.0, size), start, (chunk, charge)))
    }

    /// Has GPUs see the pinned block at `start` at another address.
    fn add_alias(&mut self, start: usize) -> Outcome {
        let Some(block) = self.blocks.get(&start) else { return Ok(()) };
        let (gpu, len) = (block.gpu, block.len);
        let addresses = simulated(Chunk::new(simulated(SIM.source(Kind::Device))?, len, 1))?;
        let alias = addresses.span().address.0;
        self.add_block(Sort::Alias, gpu, (alias, len), Address(start), addresses);
        self.blocks.entry(start).and_modify(|block| block.alias = Some(alias));
        Ok(())
    }
}

/// The GPU whose stream-ordered pool this is.
pub(crate) fn gpu_of_pool(pool: usize) -> Outcome<usize> {
    Some(pool.wrapping_sub(FIRST_POOL)).filter(|&gpu| gpu < SETTINGS.gpus).ok_or(INVALID_VALUE)
}

fn allocate(sort: Sort, size: usize) -> Outcome<usize> {
    let mut state = state();
    let gpu = state.current()?;
    state.refuse_during_capture()?;
    state.allocate(sort, gpu, size)
}

/// HIP waits for the GPU's streams first. CUDA may, so its double does only as a quirk.
fn free(start: usize, sorts: &[Sort]) -> Outcome {
    let owner = {
        let mut state = state();
        state.current()?;
        state.refuse_during_capture()?;
        if start == 0 {
            return Ok(());
        }
        state.blocks.get(&start).ok_or(INVALID_VALUE)?.gpu
    };
    if !is_cuda() || Quirk::BlockingFree.is_on() {
        synchronize_device(owner)?;
    }
    state().remove_block(start, sorts)
}

entries! {
    fn cuMemAlloc_v2 | hipMalloc(start: Out<usize>, size: usize) {
        start.set(allocate(Sort::Device, size)?)
    }

    fn hipExtMallocWithFlags(start: Out<usize>, size: usize, flags: u32) {
        // Default, fine-grained and uncached.
        require(flags <= 1 || (flags == 3 && !is_hip_5()), INVALID_VALUE)?;
        start.set(allocate(Sort::Device, size)?)
    }

    fn cuMemAllocManaged | hipMallocManaged(start: Out<usize>, size: usize, flags: u32) {
        require(matches!(flags, 1 | 2), INVALID_VALUE)?;
        start.set(allocate(Sort::Managed, size)?)
    }

    fn cuMemFree_v2 | hipFree(start: usize) {
        free(start, &[Sort::Device, Sort::Managed, Sort::Pool])
    }

    fn cuMemHostAlloc | hipHostMalloc(start: Out<usize>, size: usize, flags: u32) {
        // Portable, mapped and write-combined.
        require(flags <= 7, INVALID_VALUE)?;
        let host = allocate(Sort::Pinned, size)?;
        if flags & WRITE_COMBINED != 0 && is_cuda() {
            state().add_alias(host)?;
        }
        start.set(host)
    }

    fn cuMemAllocHost_v2(start: Out<usize>, size: usize) {
        start.set(allocate(Sort::Pinned, size)?)
    }

    fn cuMemFreeHost | hipHostFree(start: usize) {
        free(start, &[Sort::Pinned])
    }

    fn cuMemAllocAsync | hipMallocAsync(start: Out<usize>, size: usize, stream: usize) {
        let mut state = state();
        let line = state.line(stream)?;
        require(line.capture.is_none(), NOT_SUPPORTED)?;
        let gpu = line.gpu;
        start.set(if size == 0 { 0 } else { state.allocate(Sort::Pool, gpu, size)? })
    }

    fn cuMemFreeAsync | hipFreeAsync(start: usize, stream: usize) {
        let mut locked = state();
        require(locked.line(stream)?.capture.is_none(), INVALID_VALUE)?;
        if start == 0 {
            return Ok(());
        }
        let block = locked.blocks.get_mut(&start);
        let block = block.filter(|block| matches!(block.sort, Sort::Pool | Sort::Device));
        block.ok_or(INVALID_VALUE)?.sort = Sort::Freeing;
        locked.enqueue(stream, move || drop(state().blocks.remove(&start)))
    }

    fn cuDeviceGetDefaultMemPool | cuDeviceGetMemPool | hipDeviceGetMemPool(pool: Out<usize>, device: i32) {
        pool.set(FIRST_POOL + gpu_numbered(device)?)
    }

    fn cuMemPoolSetAttribute(pool: usize, attribute: u32, value: Option<&u64>) {
        // The release threshold, which is only a hint. This pool keeps nothing.
        gpu_of_pool(pool)?;
        require(attribute == 4 && value.is_some(), INVALID_VALUE)
    }

    fn cuMemHostRegister_v2 | hipHostRegister(start: usize, len: usize, flags: u32) {
        let mut state = state();
        let gpu = state.current()?;
        state.refuse_during_capture()?;
        require(start != 0 && len != 0 && flags <= 3, INVALID_VALUE)?;
        // Some versions of HIP accept this, and then lose track of one registration.
        if !is_cuda() && state.blocks.contains_key(&start) {
            crash(format!("{start:#x} was registered twice"));
        }
        require(!state.meets_block(start, len), ALREADY_REGISTERED)?;
        state.add_block(Sort::Registered, gpu, (start, len), Address(start), ());
        state.add_alias(start)
    }

    fn cuMemHostUnregister | hipHostUnregister(start: usize) {
        free(start, &[Sort::Registered])
            .map_err(|status| if status == INVALID_VALUE { NOT_REGISTERED } else { status })
    }

    fn cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(
        seen: Out<usize>,
        host: usize,
        flags: u32,
    ) {
        let state = state();
        state.current()?;
        let pinned = state.block(host).filter(|(_, block)| block.sort.is_host() && flags == 0);
        let (start, block) = pinned.ok_or(INVALID_VALUE)?;
        seen.set(block.alias.unwrap_or(start) + (host - start))
    }
}
