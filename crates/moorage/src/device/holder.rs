//! Telling whether a bare address is device memory, cheaply enough to ask on every put.
//!
//! Asking a GPU's driver would start it, and make a context. So that comes last, and only for an
//! address that the kernel refuses to read. No answer is cached, since an address that was the
//! host's can be unmapped and become a device's.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use rustix::param::page_size;

use super::handle::Device;
use crate::backend::sim;
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryType, Span, Vendor};

/// Each GPU backend, with how its library's file name starts.
const DRIVERS: [(&str, &str); 2] = [("cuda", "libcuda.so"), ("hip", "libamdhip64")];

impl Device {
    /// The device whose own memory lies at `address`, with that memory's type, or `None` if the CPU
    /// can reach the address. It knows CUDA, HIP and the process's `sim`, whoever allocated the bytes.
    ///
    /// For this thread's stack, the program's globals and the main `malloc` heap it takes a few
    /// comparisons. Otherwise it asks the dynamic linker, and makes a system call if a driver is loaded.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it has found that nothing can reach the address.
    #[inline]
    pub fn holding(address: Address) -> Result<Option<(Self, MemoryType)>> {
        if Self::is_plainly_host(address) { Ok(None) } else { search(address) }
    }

    /// The few comparisons with which [`holding`](Self::holding) begins. `false` proves nothing.
    #[inline(always)]
    #[doc(hidden)]
    pub fn is_plainly_host(address: Address) -> bool {
        Bounds::of_this_thread().contain(address)
    }
}

/// Where memory is the host's for certain.
#[derive(Clone, Copy)]
struct Bounds {
    /// The start of the executable, which the heap of `brk` follows.
    program: usize,
    stack_bottom: usize,
    stack_top: usize,
}

impl Bounds {
    #[inline]
    fn of_this_thread() -> Self {
        thread_local!(static BOUNDS: Cell<Option<Bounds>> = const { Cell::new(None) });
        BOUNDS.with(|bounds| bounds.get().unwrap_or_else(|| Self::find(bounds)))
    }

    #[cold]
    fn find(known: &Cell<Option<Self>>) -> Self {
        let (mut attributes, mut bottom, mut len) =
            (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
        // SAFETY: the attributes are read and destroyed only once they are filled.
        let headers = unsafe {
            if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut bottom, &mut len);
                libc::pthread_attr_destroy(attributes.as_mut_ptr());
            }
            libc::getauxval(libc::AT_PHDR) as usize
        };
        let program = if headers == 0 { usize::MAX } else { headers };
        let bounds = Self { program, stack_bottom: bottom.addr(), stack_top: bottom.addr() + len };
        known.set(Some(bounds));
        bounds
    }

    #[inline]
    fn contain(self, address: Address) -> bool {
        // Below this frame the main stack is not mapped yet, and something else may be.
        let frame = (&raw const address).addr();
        let is_on_stack =
            frame >= self.stack_bottom && (frame..self.stack_top).contains(&address.0);
        is_on_stack || (address.0 >= self.program && address.0 < end_of_heap())
    }
}

#[inline]
fn end_of_heap() -> usize {
    // SAFETY: an increment of 0 changes nothing.
    let end = unsafe { libc::sbrk(0) }.addr();
    if end == usize::MAX { 0 } else { end }
}

fn search(address: Address) -> Result<Option<(Device, MemoryType)>> {
    /// Before Linux 5.14 the kernel cannot say.
    static CAN_PROBE: LazyLock<bool> = LazyLock::new(|| is_readable(Address::of(&DRIVERS)));
    let (drivers, has_sim) = (loaded_drivers(), sim::has_been_used());
    if (drivers == 0 && !has_sim) || is_readable(address) {
        return Ok(None);
    }
    let loaded = DRIVERS.iter().enumerate().filter(|(bit, _)| drivers >> bit & 1 == 1);
    for backend in has_sim.then_some("sim").into_iter().chain(loaded.map(|(_, it)| it.0)) {
        // A driver that does not start has given out no memory.
        let Ok(first) = Device::open(backend) else { continue };
        let Some(inspector) = first.inspector() else { continue };
        match inspector.inspect(address)?.map(|found| found.span.memory) {
            None => {}
            Some(memory) if memory.is_cpu_accessible() => return Ok(None),
            Some(memory) if memory.vendor == Vendor::Sim => return Ok(Some((first, memory))),
            Some(memory) => {
                return Ok(Some((Device::open(&format!("{backend}:{}", memory.device))?, memory)));
            }
        }
    }
    // The probe also fails on bare page frames, such as a card's or XPMEM's.
    let byte = Span { address, len: 1, memory: MemoryType::HOST };
    if !*CAN_PROBE || byte.is_mapped_with("r") != Some(false) {
        return Ok(None);
    }
    Err(Error::invalid("address", format!("the CPU cannot read {address}, and no driver knows it")))
}

fn is_readable(address: Address) -> bool {
    let page = Address(address.0 & !(page_size() - 1));
    // SAFETY: this advice does what a load from the page would, but fails where that would fault.
    unsafe { libc::madvise(page.as_ptr(), 1, libc::MADV_POPULATE_READ) == 0 }
}

/// A bit for each of [`DRIVERS`] whose library the process has loaded.
fn loaded_drivers() -> u8 {
    /// The dynamic linker's count of loads, when all libraries were last looked at.
    static SEEN: AtomicU64 = AtomicU64::new(0);
    static LOADED: AtomicU8 = AtomicU8::new(0);

    unsafe extern "C" fn visit(
        library: *mut libc::dl_phdr_info,
        _: usize,
        loads: *mut c_void,
    ) -> c_int {
        // SAFETY: the linker passes a whole record, and the count that it was given below.
        let (library, loads) = unsafe { (&*library, &mut *loads.cast::<u64>()) };
        *loads = library.dlpi_adds;
        if *loads == SEEN.load(Ordering::Acquire) {
            return 1;
        }
        // SAFETY: a library's name is null or a C string.
        let path =
            (!library.dlpi_name.is_null()).then(|| unsafe { CStr::from_ptr(library.dlpi_name) });
        let file = path.and_then(|it| it.to_bytes().rsplit(|&byte| byte == b'/').next());
        let is_of =
            |(_, start): &(&str, &str)| file.is_some_and(|it| it.starts_with(start.as_bytes()));
        if let Some(bit) = DRIVERS.iter().position(is_of) {
            LOADED.fetch_or(1 << bit, Ordering::Relaxed);
        }
        0
    }

    let mut loads = 0_u64;
    // SAFETY: `visit` takes a pointer to a count, and does not unwind.
    if unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut loads).cast()) } == 0 {
        SEEN.store(loads, Ordering::Release);
    }
    LOADED.load(Ordering::Relaxed)
}
