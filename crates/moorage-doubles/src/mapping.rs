//! Virtual memory management: ranges, physical memory, and sharing it by file descriptor.

use std::any::Any;
use std::fs::File;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use moorage::memory::{Chunk, Export, Reservation};
use moorage::{Address, Kind};

use crate::Double;
use crate::access::Sort;
use crate::allocate::DEVICE_PAGE;
use crate::device::{Charge, gpu_numbered};
use crate::entry::{Out, entries};
use crate::settings::{SETTINGS, is_cuda, is_hip_5};
use crate::state::{SIM, State, host_page, state};
use crate::status::*;

const FILE_HANDLE: u32 = 1;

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
#[repr(C)]
struct Properties {
    sort: u32,
    handle: u32,
    location: Location,
}

impl Properties {
    fn gpu(&self) -> Outcome<usize> {
        require(!is_hip_5(), NOT_SUPPORTED)?;
        require(self.sort == 1 && self.handle <= FILE_HANDLE, INVALID_VALUE)?;
        self.location.gpu()
    }
}

#[repr(C)]
struct AccessDescription {
    location: Location,
    flags: u32,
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
    physical: Physical,
    gpu: usize,
    _charge: Option<Charge>,
}

fn granularity() -> usize {
    if is_cuda() { DEVICE_PAGE } else { host_page() }
}

fn check_granular(number: usize) -> Outcome {
    require(number != 0 && number.is_multiple_of(granularity()), INVALID_VALUE)
}

impl State {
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

    fn add_physical(&mut self, physical: Physical, gpu: usize, charge: Option<Charge>) -> usize {
        let handle = self.handle();
        self.physicals.insert(handle, Arc::new(Created { physical, gpu, _charge: charge }));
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
        size.set(granularity())
    }

    fn cuMemAddressReserve | hipMemAddressReserve(
        out: Out<usize>,
        len: usize,
        alignment: usize,
        _hint: usize,
        flags: u64,
    ) {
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
        let properties = properties.filter(|_| flags == 0).ok_or(INVALID_VALUE)?;
        let gpu = properties.gpu()?;
        check_granular(len)?;
        let charge = Charge::new(gpu, len)?;
        let physical = match properties.handle {
            FILE_HANDLE => Physical::shared(len)?,
            _ => Physical::private(len)?,
        };
        handle.set(state().add_physical(physical, gpu, Some(charge)))
    }

    fn cuMemRelease | hipMemRelease(handle: usize) {
        let created = state().physicals.remove(&handle).ok_or(INVALID_VALUE)?;
        if SETTINGS.double == Double::Hip6 && Arc::strong_count(&created) > 1 {
            crash("mapped memory was released, which older HIP frees at once");
        }
        Ok(())
    }

    fn cuMemMap | hipMemMap(start: usize, len: usize, offset: usize, handle: usize, flags: u64) {
        let mut state = state();
        check_granular(start).and(check_granular(len))?;
        let created = Arc::clone(state.physicals.get(&handle).ok_or(INVALID_VALUE)?);
        let (base, room) = state.range(start).ok_or(INVALID_VALUE)?;
        require(offset == 0 && flags == 0 && len == created.physical.len, INVALID_VALUE)?;
        require(len <= base + room - start && !state.meets_block(start, len), INVALID_VALUE)?;
        state.add_block(Sort::Mapped, created.gpu, (start, len), created.physical.bytes, created);
        Ok(())
    }

    fn cuMemUnmap | hipMemUnmap(start: usize, len: usize) {
        let mut state = state();
        let mappings = state.whole_mappings(start, len)?;
        mappings.into_iter().try_for_each(|at| state.remove_block(at, &[Sort::Mapped]))
    }

    fn cuMemSetAccess | hipMemSetAccess(
        start: usize,
        len: usize,
        list: *const AccessDescription,
        count: usize,
    ) {
        require(!list.is_null() && count != 0, INVALID_VALUE)?;
        let mut state = state();
        let mappings = state.whole_mappings(start, len)?;
        // SAFETY: the caller's list is that long.
        for description in unsafe { std::slice::from_raw_parts(list, count) } {
            // Reading and writing.
            require(description.flags == 3, NOT_SUPPORTED)?;
            let bit = 1 << description.location.gpu()?;
            for &at in &mappings {
                state.blocks.entry(at).and_modify(|block| block.access |= bit);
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
        let state = state();
        let file = state.physicals.get(&handle).and_then(|it| it.physical.file.as_ref());
        out.set(file.ok_or(INVALID_VALUE)?.try_clone().or(Err(OUT_OF_MEMORY))?.into_raw_fd())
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
        let gpu = state.current()?;
        handle.set(state.add_physical(physical, gpu, None))
    }
}
