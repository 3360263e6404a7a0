//! Shared virtual memory as a [`Source`].

use super::api::*;
use super::context::Context;
use crate::error::{Error, Result, check_alignment};
use crate::memory::{Address, Allocation, Kind, MemoryType, Source};
use crate::size::ByteSize;

/// OpenCL does not say how a driver rounds sizes, so take the smallest page.
const GRANULARITY: usize = 4096;

#[derive(Debug)]
pub(super) struct Svm {
    context: &'static Context,
    memory: MemoryType,
    flags: u64,
}

impl Svm {
    pub(super) fn new(context: &'static Context, kind: Kind) -> Result<Self> {
        let grain = match kind {
            Kind::Device => 0,
            Kind::Managed | Kind::Pinned if context.device.has_fine_grain => {
                CL_MEM_SVM_FINE_GRAIN_BUFFER
            }
            Kind::Managed | Kind::Pinned => {
                return Err(Error::Unsupported(format!(
                    "{context:?} has no fine-grained shared virtual memory, so no {kind} memory; \
                     nothing stands in for it, but its streams copy to and from host memory"
                )));
            }
            Kind::Host => {
                return Err(Error::Unsupported(format!(
                    "{context:?} supplies device, managed and pinned memory, not host memory"
                )));
            }
        };
        Ok(Self { context, memory: context.memory_type(kind), flags: CL_MEM_READ_WRITE | grain })
    }

    /// Gets `size` bytes and `padding` more, at the driver's own alignment.
    fn get(&self, api: &Api, size: usize, padding: usize) -> Result<Address> {
        let (context, largest) = (self.context, self.context.device.largest_allocation);
        let Some(total) = size.checked_add(padding).filter(|&total| total <= largest) else {
            let padding = match padding {
                0 => String::new(),
                _ => format!(", with {padding} more bytes to align it,"),
            };
            let detail = format!(
                "that{padding} exceeds the largest allocation of {context:?}, \
                 which is {} ({largest} bytes)",
                ByteSize(largest)
            );
            // As exhaustion, it makes a pool try again with a smaller segment.
            return Err(Error::Exhausted { call: "clSVMAlloc", requested: size, detail });
        };
        // SAFETY: the context is never released, and its device supports these flags.
        let base = unsafe { (api.clSVMAlloc)(context.raw, self.flags, total, 0) };
        if base.is_null() {
            // The driver gives no status, but every other cause has been ruled out.
            let detail = format!("{} memory has run out, and no setting raises it", self.memory);
            return Err(Error::Exhausted { call: "clSVMAlloc", requested: total, detail });
        }
        Ok(Address::of(base))
    }

    /// # Safety
    ///
    /// `base` came from [`get`](Self::get), and nothing uses it any more.
    unsafe fn free(&self, api: &Api, base: Address) {
        // SAFETY: the caller's promise; the context is the one that allocated it.
        unsafe { (api.clSVMFree)(self.context.raw, base.as_ptr()) }
    }
}

// SAFETY: each allocation lies inside its own `clSVMAlloc` of a context that is never released.
// Only fine-grained SVM, which the CPU may use unmapped, has a kind that the CPU can reach, and
// it is zeroed here.
unsafe impl Source for Svm {
    fn memory_type(&self) -> MemoryType {
        self.memory
    }

    fn granularity(&self) -> usize {
        GRANULARITY
    }

    fn capacity(&self) -> Option<usize> {
        Some(self.context.device.total_memory)
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        check_alignment(alignment)?;
        if size == 0 {
            return Err(Error::invalid("size", "an allocation cannot be empty"));
        }
        let api = self.context.api()?;
        // Drivers may refuse to promise more than 128 bytes of alignment, yet give whole pages.
        // Padding at once would then waste a page, so look first at what comes.
        let mut base = self.get(api, size, 0)?;
        if !base.0.is_multiple_of(alignment) {
            // SAFETY: it was just allocated, and nobody else has seen it.
            unsafe { self.free(api, base) };
            base = self.get(api, size, alignment)?;
        }
        let address = Address(base.0.next_multiple_of(alignment));
        if self.memory.is_cpu_accessible() {
            // SAFETY: these bytes are fine-grained SVM inside the new allocation.
            unsafe { address.as_ptr::<u8>().write_bytes(0, size) };
        }
        Ok(Allocation::new(address, size, base.0))
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the token is the base that `allocate` got, and the caller has finished with it.
        self.context.api().map(|api| unsafe { self.free(api, Address(allocation.token)) })
    }
}
