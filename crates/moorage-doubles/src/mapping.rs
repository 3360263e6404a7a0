//! Virtual memory management: ranges, physical memory, and sharing it by file descriptor.

use std::any::Any;
use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use moorage::memory::{Chunk, Export, Reservation};
use moorage::{Address, Kind};

use crate::Double;
use crate::access::Sort;
use crate::allocate::DEVICE_PAGE;
use crate::device::{Charge, gpu_numbered, has_fabric, has_mapped_rdma};
use crate::dma_buf::file_with;
use crate::entry::{Out, entries};
use crate::peers::can_reach;
use crate::settings::{Quirk, SETTINGS, is_cuda, is_hip_5, rocm};
use crate::state::{SIM, State, host_page, state};
use crate::status::*;
use crate::stream::{synchronize, synchronize_device};

const FILE_HANDLE: u32 = 1;
const FABRIC_HANDLE: u32 = 8;
const READ: u32 = 1;
const UNKNOWN: Status = 999;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
struct Location {
    sort: u32,
    id: i32,
}

impl Location {
    fn gpu(&self) -> Outcome<usize> {
        require(self.sort == 1, INVALID_VALUE).and(gpu_numbered(self.id))
    }
}

/// The start of `CUmemAllocationProp` and of `hipMemAllocationProp`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Properties {
    sort: u32,
    handle: u32,
    location: Location,
    _windows: usize,
    _compression: u8,
    /// Whether network cards may reach the memory.
    pub(crate) rdma: u8,
}

impl Properties {
    fn gpu(&self) -> Outcome<usize> {
        require(!is_hip_5(), NOT_SUPPORTED)?;
        require(
            self.sort == 1 && self.handle & !(FILE_HANDLE | FABRIC_HANDLE) == 0,
            INVALID_VALUE,
        )?;
        require(self.handle & FABRIC_HANDLE == 0 || has_fabric(), INVALID_VALUE)?;
        require(self.handle & FILE_HANDLE == 0 || !Quirk::NoFiles.is_on(), NOT_SUPPORTED)?;
        require(self.rdma == 0 || has_mapped_rdma(), INVALID_VALUE)?;
        self.location.gpu()
    }
}

#[repr(C)]
pub(crate) struct AccessDescription {
    location: Location,
    flags: u32,
}

impl AccessDescription {
    /// What `access`, with a bit for each GPU, becomes for memory of `owner`.
    pub(crate) fn apply(&self, owner: usize, access: u8) -> Outcome<u8> {
        let gpu = self.location.gpu()?;
        require(gpu == owner || can_reach(gpu, owner), INVALID_DEVICE)?;
        match self.flags {
            0 => Ok(access & !(1 << gpu)),
            // Reading, or writing too.
            READ | 3 => Ok(access | 1 << gpu),
            _ => Err(NOT_SUPPORTED),
        }
    }
}

/// Reserved addresses. The simulated device never backs them: a mapping's bytes are elsewhere.
pub(crate) struct Range {
    pub(crate) len: usize,
    _addresses: Box<dyn Reservation>,
}

/// Memory of the simulated device.
pub(crate) struct Physical {
    pub(crate) bytes: Address,
    pub(crate) len: usize,
    /// Only if it can be exported.
    pub(crate) file: Option<OwnedFd>,
    _memory: Box<dyn Any + Send + Sync>,
}

impl Physical {
    fn private(len: usize) -> Outcome<Self> {
        let chunk = simulated(Chunk::new(simulated(SIM.source(Kind::Device))?, len, 1))?;
        Ok(Self { bytes: chunk.span().address, len, file: None, _memory: Box::new(chunk) })
    }

    pub(crate) fn shared(len: usize) -> Outcome<Self> {
        let part = simulated(SIM.sharing().create(len, 0, 1))?;
        let Export::File(file) = simulated(part.export())? else { return Err(NOT_SUPPORTED) };
        Ok(Self { bytes: part.address(), len, file: Some(file), _memory: Box::new(part) })
    }

    pub(crate) fn import(file: File) -> Outcome<Self> {
        let len = file.metadata().or(Err(INVALID_VALUE))?.len() as usize;
        let mut parts = SIM.sharing().create(len, 0, 2).or(Err(INVALID_VALUE))?;
        // SAFETY: the simulated device checks that the file is a part of that size.
        let bytes = unsafe { parts.attach(1, Export::File(file.into())) }.or(Err(INVALID_VALUE))?;
        Ok(Self { bytes, len, file: None, _memory: Box::new(parts) })
    }
}

/// Physical memory with a handle, and the GPU that it lies on.
pub(crate) struct Created {
    pub(crate) physical: Physical,
    gpu: usize,
    pub(crate) properties: Properties,
    _charge: Option<Charge>,
}

fn granularity() -> usize {
    if is_cuda() { DEVICE_PAGE } else { host_page() }
}

fn check_granular(number: usize) -> Outcome {
    require(number != 0 && number.is_multiple_of(granularity()), INVALID_VALUE)
}

/// HIP maps and unmaps on the null stream, which waits for the blocking streams.
fn await_null_stream() {
    if !is_cuda() {
        let _ = synchronize(0);
    }
}

/// CUDA's header calls unmapping and setting access synchronous.
fn await_device(address: usize) -> Outcome {
    let gpu = state().block(address).map(|(_, block)| block.gpu);
    gpu.filter(|_| Quirk::BlockingFree.is_on()).map_or(Ok(()), synchronize_device)
}

/// How many handles to physical memory are live.
#[unsafe(no_mangle)]
extern "C" fn moorage_double_handles() -> usize {
    state().physicals.len()
}

impl State {
    /// The physical memory of the mapping around an address.
    pub(crate) fn mapped_at(&self, address: usize) -> Option<&Arc<Created>> {
        self.block(address)?.1.owners.first()?.downcast_ref()
    }

    /// Maps a file at the start of a mapping, as ROCm 7.2 does. The memory is kept until something else
    /// is mapped there.
    fn leave_cpu_mapping(&mut self, start: usize) -> Outcome {
        let memory = Arc::clone(self.mapped_at(start).ok_or(INVALID_VALUE)?);
        let file = self.hand_out(&file_with(0, 0, &[])?, vec![memory])?;
        let (at, flags) = (Address(start).as_ptr(), libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: the address is in a range that is never backed, and the descriptor is ours.
        unsafe {
            let mapped = libc::mmap(at, host_page(), libc::PROT_NONE, flags, file, 0);
            libc::close(file);
            require(mapped == at, OUT_OF_MEMORY)
        }
    }

    /// ROCm 7 takes a length for whole mappings only if the range's first ones add up to it.
    fn check_against_first_mappings(&self, start: usize, len: usize) -> Outcome {
        let (base, room) = self.range(start).ok_or(INVALID_VALUE)?;
        let mut sums = self.blocks.range(base..base + room).scan(0, |sum, (_, block)| {
            *sum += block.len;
            Some(*sum)
        });
        require(sums.find(|&sum| sum >= len) == Some(len), INVALID_VALUE)
    }

    /// The reserved range around an address, as its start and length.
    pub(crate) fn range(&self, address: usize) -> Option<(usize, usize)> {
        let (&start, range) = self.ranges.range(..=address).next_back()?;
        (address - start < range.len).then_some((start, range.len))
    }

    /// The starts of the mappings that make up a run exactly.
    fn whole_mappings(&self, start: usize, len: usize) -> Outcome<Vec<usize>> {
        let parts = self.parts(start, len)?;
        let whole = parts.iter().all(|(it, _, count)| it.sort == Sort::Mapped && *count == it.len);
        require(whole && len != 0, INVALID_VALUE)?;
        Ok(self.blocks.range(start..start + len).map(|(&at, _)| at).collect())
    }

    pub(crate) fn add_handle(&mut self, created: Arc<Created>) -> usize {
        let handle = self.handle();
        self.physicals.insert(handle, created);
        handle
    }
}

entries! {
    fn cuMemGetAllocationGranularity | hipMemGetAllocationGranularity(
        size: Out<usize>,
        properties: Option<&Properties>,
        which: u32,
    ) {
        properties.ok_or(INVALID_VALUE)?.gpu()?;
        require(which <= 1, INVALID_VALUE)?;
        size.set(granularity() * if which == 1 && Quirk::Coarse.is_on() { 4 } else { 1 })
    }

    fn cuMemAddressReserve | hipMemAddressReserve(
        out: Out<usize>,
        len: usize,
        alignment: usize,
        _hint: usize,
        flags: u64,
    ) {
        require(!Quirk::NoAddresses.is_on(), NOT_SUPPORTED)?;
        check_granular(len)?;
        require(flags == 0 && (alignment == 0 || alignment.is_power_of_two()), INVALID_VALUE)?;
        let page = alignment.max(granularity());
        // HIP does not always honour the alignment, so its double never does.
        let skew = if is_cuda() { 0 } else { host_page() };
        let size = len.saturating_add(skew).checked_next_multiple_of(page).ok_or(OUT_OF_MEMORY)?;
        let addresses = simulated(simulated(SIM.source(Kind::Device))?.reserve(size, page))?;
        let start = addresses.address().0 + skew;
        state().ranges.insert(start, Range { len, _addresses: addresses });
        out.set(start)
    }

    fn cuMemAddressFree | hipMemAddressFree(start: usize, len: usize) {
        let mut state = state();
        require(state.range(start) == Some((start, len)), INVALID_VALUE)?;
        require(!state.meets_block(start, len), INVALID_VALUE)?;
        state.ranges.remove(&start);
        Ok(())
    }

    fn cuMemCreate | hipMemCreate(
        handle: Out<usize>,
        len: usize,
        properties: Option<&Properties>,
        flags: u64,
    ) {
        let properties = *properties.filter(|_| flags == 0).ok_or(INVALID_VALUE)?;
        let gpu = properties.gpu()?;
        check_granular(len)?;
        require(properties.handle & FABRIC_HANDLE == 0 || !Quirk::NoImex.is_on(), NOT_PERMITTED)?;
        state().forget_closed_files();
        let charge = Charge::new(gpu, len)?;
        let physical = match properties.handle & FILE_HANDLE {
            FILE_HANDLE => Physical::shared(len)?,
            _ => Physical::private(len)?,
        };
        let created = Created { physical, gpu, properties, _charge: Some(charge) };
        handle.set(state().add_handle(Arc::new(created)))
    }

    fn cuMemRetainAllocationHandle(handle: Out<usize>, address: usize) {
        let mut state = state();
        let created = Arc::clone(state.mapped_at(address).ok_or(INVALID_VALUE)?);
        handle.set(state.add_handle(created))
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<Properties>, handle: usize) {
        properties.set(state().physicals.get(&handle).ok_or(INVALID_VALUE)?.properties)
    }

    fn cuMemRelease | hipMemRelease(handle: usize) {
        let mut state = state();
        let created = state.physicals.remove(&handle).ok_or(INVALID_VALUE)?;
        let is_here = |&at: &usize| state.mapped_at(at).is_some_and(|it| Arc::ptr_eq(it, &created));
        if SETTINGS.double == Double::Hip6
            && Arc::strong_count(&created) > 1
            && state.blocks.keys().any(is_here)
        {
            crash("mapped memory was released, which older HIP frees at once");
        }
        Ok(())
    }

    fn cuMemMap | hipMemMap(start: usize, len: usize, offset: usize, handle: usize, flags: u64) {
        await_null_stream();
        let mut state = state();
        check_granular(start).and(check_granular(len))?;
        let created = Arc::clone(state.physicals.get(&handle).ok_or(INVALID_VALUE)?);
        let (base, room) = state.range(start).ok_or(INVALID_VALUE)?;
        require(offset == 0 && flags == 0 && len == created.physical.len, INVALID_VALUE)?;
        require(len <= base + room - start && !state.meets_block(start, len), INVALID_VALUE)?;
        // Before 6.2, ROCm tries to map the whole range, and hides that this fails.
        if rocm().is_some_and(|it| it < (6, 2)) && len < room {
            return Ok(());
        }
        state.add_block(Sort::Mapped, created.gpu, (start, len), created.physical.bytes, created);
        Ok(())
    }

    fn cuMemUnmap | hipMemUnmap(start: usize, len: usize) {
        await_null_stream();
        await_device(start)?;
        let mut state = state();
        for at in state.whole_mappings(start, len)? {
            if rocm() == Some((7, 2)) {
                state.leave_cpu_mapping(at)?;
            }
            state.blocks.remove(&at);
        }
        Ok(())
    }

    fn cuMemSetAccess | hipMemSetAccess(
        start: usize,
        len: usize,
        list: *const AccessDescription,
        count: usize,
    ) {
        require(!list.is_null() && count != 0, INVALID_VALUE)?;
        await_device(start)?;
        let mut state = state();
        let mappings = state.whole_mappings(start, len)?;
        if SETTINGS.double == Double::Hip7 {
            state.check_against_first_mappings(start, len)?;
        }
        // SAFETY: the caller's list is that long.
        let list = unsafe { std::slice::from_raw_parts(list, count) };
        for at in mappings {
            let wants_rdma = state.mapped_at(at).is_some_and(|it| it.properties.rdma != 0);
            require(!(wants_rdma && Quirk::BrokenRdma.is_on()), UNKNOWN)?;
            let block = state.blocks.get_mut(&at).ok_or(INVALID_VALUE)?;
            for description in list {
                block.access = description.apply(block.gpu, block.access)?;
                let gpu = 1 << description.location.gpu()?;
                block.read_only &= !gpu;
                block.read_only |= if description.flags == READ { gpu } else { 0 };
            }
        }
        Ok(())
    }

    fn cuMemExportToShareableHandle | hipMemExportToShareableHandle(
        out: Out<i32>,
        handle: usize,
        sort: u32,
        flags: u64,
    ) {
        require(sort == FILE_HANDLE && flags == 0, INVALID_VALUE)?;
        require(!Quirk::BrokenFiles.is_on(), UNKNOWN)?;
        let mut state = state();
        let created = Arc::clone(state.physicals.get(&handle).ok_or(INVALID_VALUE)?);
        let file = created.physical.file.as_ref().ok_or(INVALID_VALUE)?;
        out.set(state.hand_out(file, vec![Arc::clone(&created)])?)
    }

    fn cuMemImportFromShareableHandle | hipMemImportFromShareableHandle(
        handle: Out<usize>,
        file: usize,
        sort: u32,
    ) {
        require(sort == FILE_HANDLE && !is_hip_5(), NOT_SUPPORTED)?;
        let number = match SETTINGS.double {
            // SAFETY: before ROCm 7.1, the caller passes a pointer to the descriptor.
            Double::Hip6 => unsafe { Address(file).as_ptr::<i32>().read() },
            _ => i32::try_from(file).or(Err(INVALID_VALUE))?,
        };
        require(number >= 0, INVALID_VALUE)?;
        // SAFETY: the caller's descriptor is open.
        let file = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned();
        let physical = Physical::import(file.or(Err(INVALID_VALUE))?.into())?;
        let mut state = state();
        let (gpu, properties) = (state.current()?, Properties::default());
        handle.set(state.add_handle(Arc::new(Created { physical, gpu, properties, _charge: None })))
    }
}
