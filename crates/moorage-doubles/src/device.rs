//! The GPUs, and how much of their memory is in use.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::allocate::DEVICE_PAGE;
use crate::entry::{Out, entries};
use crate::settings::{MOST_GPUS, Quirk, SETTINGS, is_cuda, is_hip_5};
use crate::state::state;
use crate::status::*;

static USED: [AtomicUsize; MOST_GPUS] = [const { AtomicUsize::new(0) }; MOST_GPUS];

/// Device memory that counts as used until this is dropped.
pub(crate) struct Charge {
    gpu: usize,
    bytes: usize,
}

impl Charge {
    pub(crate) fn new(gpu: usize, bytes: usize) -> Outcome<Self> {
        let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= SETTINGS.memory);
        USED[gpu].fetch_update(Relaxed, Relaxed, add).or(Err(OUT_OF_MEMORY))?;
        Ok(Self { gpu, bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        USED[self.gpu].fetch_sub(self.bytes, Relaxed);
    }
}

pub(crate) fn gpu_numbered(device: i32) -> Outcome<usize> {
    usize::try_from(device).ok().filter(|&gpu| gpu < SETTINGS.gpus).ok_or(INVALID_DEVICE)
}

pub(crate) fn has_mapped_rdma() -> bool {
    !Quirk::NoRdma.is_on() && !Quirk::NoMappedRdma.is_on()
}

pub(crate) fn has_fabric() -> bool {
    is_cuda() && SETTINGS.version >= (12, 3) && !Quirk::NoFabric.is_on()
}

entries! {
    fn cuInit | hipInit(flags: u32) {
        require(flags == 0, INVALID_VALUE)
    }

    fn cuDriverGetVersion | hipRuntimeGetVersion(version: Out<i32>) {
        let (major, minor) = SETTINGS.version;
        version.set(match is_cuda() {
            true => major * 1000 + minor * 10,
            false => major * 10_000_000 + minor * 100_000 + 25_424,
        })
    }

    fn cuDeviceGetCount | hipGetDeviceCount(count: Out<i32>) {
        count.set(SETTINGS.gpus as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        device.set(gpu_numbered(ordinal)? as i32)
    }

    fn cuDeviceGetName | hipDeviceGetName(name: *mut u8, room: i32, device: i32) {
        let text = format!("{} test double {}\0", SETTINGS.double.name(), gpu_numbered(device)?);
        require(!name.is_null() && room >= text.len() as i32, INVALID_VALUE)?;
        // SAFETY: the caller's buffer has room for it.
        unsafe { name.copy_from(text.as_ptr(), text.len()) };
        Ok(())
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        let mut bytes = *b"moorage double 0";
        bytes[15] += gpu_numbered(device)? as u8;
        uuid.set(bytes)
    }

    fn cuDeviceTotalMem_v2 | hipDeviceTotalMem(bytes: Out<usize>, device: i32) {
        gpu_numbered(device)?;
        bytes.set(SETTINGS.memory)
    }

    fn cuMemGetInfo_v2 | hipMemGetInfo(free: Out<usize>, total: Out<usize>) {
        state().forget_closed_files();
        let left = SETTINGS.memory - USED[state().current()?].load(Relaxed);
        let overstated = if Quirk::OverstatesFree.is_on() { DEVICE_PAGE } else { 0 };
        // The system's page cache counts as used there, though it would make way.
        free.offer(if Quirk::Integrated.is_on() { left / 8 } else { left + overstated });
        total.offer(SETTINGS.memory);
        Ok(())
    }

    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) {
        gpu_numbered(device)?;
        value.set(match attribute {
            // Threads in a block: in all, and along x, y and z.
            1..=3 => 1024,
            4 => 64,
            // Blocks in a grid, along x, y and z.
            5 => i32::MAX,
            6 | 7 => 65_535,
            // Shared memory: of a block, of one that asks for more, and of a multiprocessor.
            8 => 48 << 10,
            97 => 227 << 10,
            81 => 228 << 10,
            // Threads in a warp.
            10 => 32,
            // Registers of a block and of a multiprocessor.
            12 | 82 => 65_536,
            // Multiprocessors, and the threads and blocks of each.
            16 => 8,
            39 => 2048,
            106 => 32,
            // The clocks of cores and of memory in kHz, the bus in bits, and the L2 cache in bytes.
            13 | 36 => 1_000_000,
            37 => 1024,
            38 => 4 << 20,
            18 => Quirk::Integrated.is_on().into(),
            // Compute capability, major and minor.
            75 => 9,
            76 => 0,
            // Unified addressing, managed memory and concurrent access to it, mapping and pools.
            41 | 83 | 89 | 102 | 115 => 1,
            103 => (!Quirk::NoFiles.is_on()).into(),
            110 => has_mapped_rdma().into(),
            // RDMA and dma-buf.
            116 | 124 => (!Quirk::NoRdma.is_on()).into(),
            128 if SETTINGS.version >= (12, 3) => has_fabric().into(),
            _ => return Err(INVALID_VALUE),
        })
    }

    fn hipDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) {
        gpu_numbered(device)?;
        value.set(match attribute {
            // Concurrent access to managed memory, and pools.
            9 | 88 => 1,
            16 => Quirk::Integrated.is_on().into(),
            // Mapping.
            89 => (!is_hip_5()).into(),
            _ => return Err(INVALID_VALUE),
        })
    }
}
