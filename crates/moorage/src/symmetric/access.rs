//! Reaching a rank's copy of an allocation. Nothing here is collective.
//!
//! Peers may write the heap at any time, so its bytes are only ever reached through raw pointers.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use bytemuck::Pod;

use super::handle::{Raw, Symmetric};
use super::heap::SymmetricHeap;
use super::segment::{Reach, Segment};
use crate::error::{Error, Result, check_bounds};
use crate::memory::{Address, Span};
use crate::region::{Access, Descriptor, Window};
use crate::stream::{Stream, zeroed_vec};
use crate::sync::racy_copy;

/// About one in this many calls makes progress, so that a rank which polls serves its peers.
const CALLS_PER_PROGRESS: u32 = 32;

/// Whether this call is one of those. The count is the thread's, so that threads share no cache
/// line. It steps by the golden ratio, so that heaps which a thread calls in turn each get their
/// share.
#[inline]
fn is_progress_due() -> bool {
    thread_local!(static PHASE: Cell<u32> = const { Cell::new(0) });
    PHASE.set(PHASE.get().wrapping_add(0x9E37_79B9));
    PHASE.get() <= u32::MAX / CALLS_PER_PROGRESS
}

/// One rank's copy of a live allocation, or of a part of one.
#[derive(Clone, Copy)]
pub(super) struct Remote<'a> {
    pub(super) part: Raw,
    pub(super) rank: usize,
    pub(super) segment: &'a Segment,
    pub(super) reach: &'a Reach,
}

impl<'a> Remote<'a> {
    /// How far into the rank's part of the segment it lies.
    #[inline]
    pub(super) fn offset(self) -> usize {
        self.segment.offset_of(self.part)
    }

    /// Its address, if the CPU does puts and gets to it.
    #[inline]
    pub(super) fn by_cpu(self) -> Option<Address> {
        self.reach.by_cpu.map(|base| base.offset(self.part.offset()))
    }

    #[inline]
    pub(super) fn window(self) -> Option<&'a dyn Window> {
        self.reach.window.as_deref()
    }

    /// Its first `len` bytes, where this process maps them.
    pub(super) fn mapped(self, len: usize) -> Option<Span> {
        let address = self.reach.mapped?.offset(self.offset());
        Some(Span { address, len, ..self.segment.span })
    }

    /// As [`mapped`](Self::mapped), for a copy that has no other way.
    fn span(self, len: usize) -> Result<Span> {
        let unreachable = || Error::Unsupported(format!("rank {} cannot be reached", self.rank));
        self.mapped(len).ok_or_else(unreachable)
    }

    /// What is left of it after `bytes`, which it has.
    pub(super) fn skip(self, bytes: usize) -> Self {
        let (place, bytes) = (self.part.place + bytes as u64, self.part.bytes - bytes);
        Self { part: Raw { place, bytes, ..self.part }, ..self }
    }
}

#[cold]
fn no_such_rank(rank: usize, ranks: usize) -> Error {
    Error::invalid("rank", format!("{rank} is not below {ranks}"))
}

impl SymmetricHeap {
    #[inline(always)]
    fn remote(&self, part: Raw, rank: usize) -> Result<Remote<'_>> {
        self.council.check()?;
        self.slot(part)?;
        let segment = self.segment(part.segment());
        let beyond = || no_such_rank(rank, segment.reach.len());
        Ok(Remote { part, rank, segment, reach: segment.reach.get(rank).ok_or_else(beyond)? })
    }

    /// Begins an operation on the first `len` bytes of `rank`'s copy of `part`.
    #[inline(always)]
    pub(super) fn begin(&self, part: Raw, len: usize, rank: usize) -> Result<Remote<'_>> {
        let remote = self.remote(part, rank)?;
        check_bounds(0, len, part.bytes)?;
        self.progress_now_and_then().map(|()| remote)
    }

    /// Where loads and stores reach `rank`'s copy, if they do: OpenSHMEM's `shmem_ptr`. In device
    /// memory they are a kernel's loads and stores. This rank's own copy always has an address.
    pub fn ptr<T>(&self, part: Symmetric<T>, rank: usize) -> Result<Option<*mut T>> {
        Ok(self.remote(part.raw, rank)?.mapped(0).map(|span| span.address.as_ptr()))
    }

    /// What a transport needs to reach `rank`'s copy. It has keys for the heap's own network and
    /// for the [exposed](super::SymmetricHeapBuilder::expose) domains, and gives the rights that
    /// all of them share.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the heap has neither a network nor an exposed domain, and for a handle or
    /// a rank that [`put`](Self::put) would refuse.
    pub fn descriptor<T>(&self, part: Symmetric<T>, rank: usize) -> Result<Descriptor> {
        let remote = self.remote(part.raw, rank)?;
        let whole = remote.reach.descriptor.as_ref();
        let whole = whole.ok_or_else(|| Descriptor::unexposed(Access::REMOTE_ALL))?;
        whole.part(remote.offset(), part.raw.bytes)
    }

    /// Starts writing `elements` to the start of `rank`'s copy of `target`. The slice is free again
    /// at once, and the write has arrived after [`flush`](Self::flush).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such rank, or the handle is of an empty allocation, was freed
    /// or resized, or is another heap's. [`Error::OutOfBounds`] if `target` is too short. These write
    /// nothing and leave the heap usable. A transfer that fails poisons it.
    #[inline]
    pub fn put<T: Pod>(&self, target: Symmetric<T>, elements: &[T], rank: usize) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        self.write(self.begin(target.raw, bytes.len(), rank)?, bytes)
    }

    /// `target` has room for `bytes`.
    #[inline]
    pub(super) fn write(&self, target: Remote<'_>, bytes: &[u8]) -> Result<()> {
        let Some(address) = target.by_cpu() else { return self.write_unmapped(target, bytes) };
        // SAFETY: the range is mapped, and no reference into it exists.
        unsafe { store(address, bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn write_unmapped(&self, target: Remote<'_>, bytes: &[u8]) -> Result<()> {
        match target.window() {
            _ if bytes.is_empty() => Ok(()),
            Some(window) if target.segment.has_prompt_windows => {
                // SAFETY: the window has finished with the slice when it returns.
                self.transfer(
                    unsafe { window.put(Span::host(bytes), target.offset()) },
                    target.rank,
                )
            }
            Some(window) => self.put_staged(window, target, bytes),
            None => {
                let span = target.span(bytes.len())?;
                // SAFETY: the segment stays until the stream is known to have finished.
                self.on_stream(|stream| unsafe { stream.upload(span, bytes) })
            }
        }
    }

    /// Fills `elements` from the start of `rank`'s copy of `source`. Blocks until they have arrived.
    pub fn get<T: Pod>(&self, source: Symmetric<T>, elements: &mut [T], rank: usize) -> Result<()> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(elements);
        self.read(self.begin(source.raw, bytes.len(), rank)?, bytes)
    }

    /// `source` has as many bytes.
    #[inline]
    pub(super) fn read(&self, source: Remote<'_>, bytes: &mut [u8]) -> Result<()> {
        let Some(address) = source.by_cpu() else { return self.read_unmapped(source, bytes) };
        // SAFETY: the range is mapped and initialised.
        unsafe { load(bytes.as_mut_ptr(), address, bytes.len()) };
        Ok(())
    }

    fn read_unmapped(&self, source: Remote<'_>, bytes: &mut [u8]) -> Result<()> {
        match source.window() {
            _ if bytes.is_empty() => Ok(()),
            Some(window) if source.segment.has_prompt_windows => {
                let local = Span::host(&raw mut *bytes);
                // SAFETY: the window has finished with the slice when it returns.
                self.transfer(unsafe { window.get(local, source.offset()) }, source.rank)
            }
            Some(window) => self.get_staged(window, source, bytes),
            None => {
                let span = source.span(bytes.len())?;
                // SAFETY: the segment stays until the stream is known to have finished.
                self.on_stream(|stream| unsafe { stream.download(span, bytes) })
            }
        }
    }

    /// All of `rank`'s copy of `source`.
    pub fn to_vec<T: Pod>(&self, source: Symmetric<T>, rank: usize) -> Result<Vec<T>> {
        let mut elements = zeroed_vec(source.len())?;
        self.get(source, &mut elements, rank).map(|()| elements)
    }

    /// Blocks until this rank's puts and gets have arrived: OpenSHMEM's `shmem_quiet`.
    ///
    /// # Errors
    ///
    /// The network's or the stream's if a transfer has failed or outlasts the heap's timeout. That
    /// poisons the heap, since the transfer may still land.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        self.complete_transfers()?;
        self.progress_now_and_then()
    }

    /// Has this rank's earlier puts arrive before its later puts and atomics: OpenSHMEM's
    /// `shmem_fence`.
    ///
    /// After puts to mapped host memory it only orders the CPU's stores. It blocks for those that a
    /// network or a stream still has, since a window has no weaker way to order them.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        fence(Ordering::Release);
        self.complete_transfers()
    }

    /// Lets the network serve peers, and the group's library work. Waits do this all the time, and
    /// puts, gets, atomics and flushes about every 32nd call. A rank that makes no call for long
    /// may hold up its peers, unless its network has a progress thread.
    #[inline(never)]
    pub fn progress(&self) -> Result<()> {
        self.council.group.progress();
        self.council.network.as_ref().map_or(Ok(()), |network| network.progress())
    }

    #[inline]
    fn progress_now_and_then(&self) -> Result<()> {
        if is_progress_due() { self.progress() } else { Ok(()) }
    }

    /// A transfer that failed may still land, on memory that would have a new owner by then.
    pub(super) fn transfer<T>(&self, outcome: Result<T>, rank: usize) -> Result<T> {
        outcome.map_err(|mut cause| {
            if let Error::Driver { detail, .. } = &mut cause {
                *detail = format!("{detail}, in a transfer with rank {rank}");
            }
            self.council.poisoned_by(cause)
        })
    }

    /// Enqueues work and waits for it. If the wait fails the heap is poisoned, and so never freed.
    pub(super) fn on_stream(&self, enqueue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let stream = self.options.stream.as_ref().ok_or(Error::NotCpuAccessible(self.memory))?;
        self.finish_on(stream, enqueue)
    }

    /// As [`on_stream`](Self::on_stream), on any stream.
    pub(super) fn finish_on(
        &self,
        stream: &Stream,
        enqueue: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        stream.check()?;
        stream.refuse_capture()?;
        let enqueued = enqueue(stream);
        stream.synchronize().map_err(|cause| self.council.poisoned_by(cause)).and(enqueued)
    }
}

/// Copies into the heap. An aligned word is one store, since a peer may be waiting on it.
///
/// # Safety
///
/// Both ranges are mapped, and no reference into `target` exists.
#[inline]
unsafe fn store(target: Address, source: *const u8, len: usize) {
    // SAFETY: the caller's promise, and each word is aligned.
    unsafe {
        match len {
            8 if target.0.is_multiple_of(8) => AtomicU64::from_ptr(target.as_ptr())
                .store(source.cast::<u64>().read_unaligned(), Ordering::Release),
            4 if target.0.is_multiple_of(4) => AtomicU32::from_ptr(target.as_ptr())
                .store(source.cast::<u32>().read_unaligned(), Ordering::Release),
            _ => racy_copy(target.as_ptr(), source, len),
        }
    }
}

/// Copies out of the heap. An aligned word is one load, since a peer may be writing it.
///
/// # Safety
///
/// As for [`store`].
#[inline]
unsafe fn load(target: *mut u8, source: Address, len: usize) {
    // SAFETY: the caller's promise, and each word is aligned.
    unsafe {
        match len {
            8 if source.0.is_multiple_of(8) => (target.cast::<u64>())
                .write_unaligned(AtomicU64::from_ptr(source.as_ptr()).load(Ordering::Acquire)),
            4 if source.0.is_multiple_of(4) => (target.cast::<u32>())
                .write_unaligned(AtomicU32::from_ptr(source.as_ptr()).load(Ordering::Acquire)),
            _ => racy_copy(target, source.as_ptr(), len),
        }
    }
}

/// Copies between two ranges that peers may both be writing, such as two parts of the heap.
///
/// # Safety
///
/// As for [`store`].
#[inline]
pub(super) unsafe fn copy_shared(target: Address, source: Address, len: usize) {
    let mut word = [0; 8];
    // SAFETY: the caller's promise, and the word is ours and has room.
    unsafe {
        if len <= word.len() {
            load(word.as_mut_ptr(), source, len);
            store(target, word.as_ptr(), len);
        } else {
            racy_copy(target.as_ptr(), source.as_ptr(), len);
        }
    }
}
