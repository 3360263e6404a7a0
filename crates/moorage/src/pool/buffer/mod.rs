//! A block of a pool, with its owner's access to the bytes.

pub(super) mod beside;
pub(super) mod copy;
pub(super) mod guards;
pub(super) mod loan;

use std::fmt;
use std::mem::ManuallyDrop;

use crate::error::{Error, Refusal, Result};
use crate::memory::{Address, MemoryType, Span};
use crate::pool::engine::lease::Record;
use crate::pool::engine::recycle;
use crate::region::{DomainId, Domains, Registration};
use crate::stream::{Fence, State};

/// Bytes from a pool, together with the work that may still touch them.
///
/// Drop it at any time, on any thread: that never blocks and never calls a driver, and the bytes
/// are not reused before that work has finished.
pub struct Buffer {
    pub(in crate::pool) record: ManuallyDrop<Box<Record>>,
}

/// What to do about work that has not finished.
#[derive(Clone, Copy)]
pub(in crate::pool) enum Unfinished {
    Await,
    Refuse,
}

impl Unfinished {
    fn settle(self, fences: Vec<Fence>) -> Result<()> {
        fences.iter().try_for_each(|fence| match self {
            Self::Await => fence.wait(),
            Self::Refuse if fence.poll()? => Ok(()),
            Self::Refuse => Err(Error::Busy("unfinished work on the buffer")),
        })
    }
}

impl Buffer {
    #[inline(always)]
    pub(in crate::pool) fn new(record: Box<Record>) -> Self {
        Self { record: ManuallyDrop::new(record) }
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.record.len
    }

    /// Whether it has no bytes. Its address is then aligned, but points at nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where it starts. To hand the address to a kernel, see [`use_on`](Self::use_on).
    #[inline]
    pub fn address(&self) -> Address {
        self.record.address
    }

    /// Where it lives.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.record.home.memory
    }

    /// Its address, length and memory type.
    #[inline]
    pub fn span(&self) -> Span {
        Span { address: self.address(), len: self.len(), memory: self.memory_type() }
    }

    /// Its bytes, once all work that may write them has finished. Blocks until then.
    pub fn as_slice(&self) -> Result<&[u8]> {
        self.bytes(Unfinished::Await)
    }

    /// As [`as_slice`](Self::as_slice), but gives [`Error::Busy`] rather than block.
    pub fn try_as_slice(&self) -> Result<&[u8]> {
        self.bytes(Unfinished::Refuse)
    }

    /// Its bytes, once all work on them has finished. Blocks until then.
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        self.bytes_mut(Unfinished::Await)
    }

    /// As [`as_mut_slice`](Self::as_mut_slice), but gives [`Error::Busy`] rather than block.
    pub fn try_as_mut_slice(&mut self) -> Result<&mut [u8]> {
        self.bytes_mut(Unfinished::Refuse)
    }

    fn bytes(&self, unfinished: Unfinished) -> Result<&[u8]> {
        self.check_cpu_access()?;
        unfinished.settle(self.record.uses.unfinished(false))?;
        // SAFETY: the CPU can reach the bytes, and its source initialised them. No writer is left,
        // and a new one needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.address().as_ptr(), self.len()) })
    }

    fn bytes_mut(&mut self, unfinished: Unfinished) -> Result<&mut [u8]> {
        self.check_cpu_access()?;
        self.settle(unfinished)?;
        // SAFETY: the CPU can reach the bytes, and its source initialised them. No work is left,
        // and new work needs `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address().as_ptr(), self.len()) })
    }

    fn check_cpu_access(&self) -> Result<()> {
        let memory = self.memory_type();
        if memory.is_cpu_accessible() { Ok(()) } else { Err(Error::NotCpuAccessible(memory)) }
    }

    #[inline]
    pub(in crate::pool) fn settle(&mut self, unfinished: Unfinished) -> Result<()> {
        let uses = &mut self.record.uses;
        if uses.is_simple() && uses.last().is_none_or(|last| last.has_passed()) {
            return Ok(());
        }
        uses.tidy();
        unfinished.settle(uses.unfinished(true))
    }

    /// Whether it is behind a fence that will never pass.
    pub(crate) fn has_failed(&self) -> bool {
        self.record.uses.unfinished(true).iter().any(|fence| fence.state() == State::Failed)
    }

    /// Blocks until all work on it has finished.
    pub fn wait(&mut self) -> Result<()> {
        self.settle(Unfinished::Await)
    }

    /// Notes work that Moorage did not see and that ends with `fence`. Later uses, and reuse, come
    /// after it.
    pub fn hold_until(&mut self, fence: Fence) {
        self.record.uses.tidy();
        self.record.uses.add(fence);
    }

    /// Its segment's handle of a backend's type, which has the transport's own keys.
    pub fn handle<R: Registration>(&self) -> Option<&R> {
        self.record.region.as_ref()?.handle()
    }

    /// Its segment's handle in one of the pool's domains. Constant time.
    #[inline]
    pub fn registration(&self, id: DomainId) -> Option<&dyn Registration> {
        self.record.region.as_ref()?.registration(id)
    }

    /// Its pool's domains, unless the pool has none or the buffer is empty.
    pub fn domains(&self) -> Option<&Domains> {
        self.record.region.as_ref().map(|region| region.domains())
    }

    /// The preferred domains that would not register its segment, each with its cause.
    pub fn refusals(&self) -> &[Refusal] {
        self.record.region.as_ref().map_or(&[], |region| region.refusals())
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the destructor, so the field is not read again.
        recycle(unsafe { ManuallyDrop::take(&mut self.record) });
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Buffer").field(&self.span()).finish()
    }
}
