//! Making a range of the program's own memory symmetric.

use super::agreement::mix;
use super::allocation::LEAST_ALIGNMENT;
use super::handle::Symmetric;
use super::heap::SymmetricHeap;
use super::segment::Segment;
use crate::error::{Error, Result};
use crate::memory::Span;

impl SymmetricHeap {
    /// Makes bytes that each rank has already, such as its globals, symmetric until
    /// [`destroy`](Self::destroy). Collective. They keep their place and their contents.
    ///
    /// Ranks give one length, at any addresses. An atomic needs its word to be aligned on its target.
    /// A heap of host memory takes host memory, and one of device memory takes that over a network.
    ///
    /// A network registers the range. Without one peers cannot map it, so [`ptr`](Self::ptr) gives
    /// `None` for them, and each operation is a system call or two on the target's `/proc/PID/mem`.
    /// Atomics there are atomic with the heap's own, and not with the CPU's.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] for memory that this heap does not take. [`Error::Invalid`] if the span
    /// is empty, overlaps symmetric memory, or is host memory that is not all mapped and writable.
    /// [`Error::Peer`] if the lengths differ, or only some ranks fail.
    ///
    /// # Safety
    ///
    /// The span has the memory type that it states, and is initialised. It stays mapped and writable
    /// until `destroy` has succeeded. Until then peers may write it, so no reference to the bytes that
    /// they write may exist.
    pub unsafe fn make_symmetric(&mut self, span: Span) -> Result<Symmetric> {
        let checked = self.complete_transfers().and_then(|()| self.check_existing(span));
        // SAFETY: the caller's promise.
        let segment = unsafe {
            Segment::borrow(&mut self.council, &self.fabric, &self.options, checked.map(|()| span))
        }?;
        let lead = segment.lead as u64;
        let first_place = self.add_segment(segment);
        self.council.history = mix(mix(self.council.history, first_place), span.len as u64);
        Ok(Symmetric::new(self.list(first_place + lead, span.len, None, 1)))
    }

    fn check_existing(&self, span: Span) -> Result<()> {
        span.check_is_range()?;
        self.check_room_for_segment(span.len.saturating_add(LEAST_ALIGNMENT))?;
        let Span { address, len, memory } = span;
        let is_on_host = memory.is_host() && self.memory.is_cpu_accessible();
        if !(is_on_host || memory == self.memory && self.council.network.is_some()) {
            return Err(Error::Unsupported(format!(
                "this heap of {} memory cannot make {memory} memory symmetric: host memory needs a \
                 heap on the host, and device memory one of its own type on a network",
                self.memory
            )));
        }
        let refusal = |why| Err(Error::invalid("range", format!("{len} bytes at {address} {why}")));
        let meets =
            |it: Span| address < it.address.offset(it.len) && it.address < address.offset(len);
        if self.segments().any(|segment| meets(segment.span)) {
            return refusal("overlap memory that is symmetric already");
        }
        if is_on_host && span.is_mapped_with("rw") == Some(false) {
            return refusal("are not all mapped and writable");
        }
        Ok(())
    }
}
