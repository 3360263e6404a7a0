//! Reaching a rank's copy of an allocation. Nothing here is collective.
//!
//! Peers may write the heap at any time, so its bytes are only ever reached through raw pointers.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Duration;

use bytemuck::Pod;

use super::handle::{Raw, Symmetric};
use super::heap::SymmetricHeap;
use super::segment::Reach;
use crate::error::{Error, Result, check_bounds};
use crate::memory::{Address, Span};
use crate::region::{Access, Descriptor, Window};
use crate::stream::{Stream, zeroed_vec};
use crate::sync::Deadline;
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

enum Route<'a> {
    Cpu(*mut u8),
    Window(&'a dyn Window),
    Stream(Span),
}

impl SymmetricHeap {
    #[inline]
    fn reach(&self, part: Raw, rank: usize) -> Result<&Reach> {
        self.council.check()?;
        self.slot(part)?;
        let ranks = &self.segments[part.segment()].reach;
        ranks
            .get(rank)
            .ok_or_else(|| Error::invalid("rank", format!("{rank} is not below {}", ranks.len())))
    }

    /// The way to the first `len` bytes of `part`.
    #[inline]
    fn route(&self, part: Raw, len: usize, rank: usize) -> Result<Route<'_>> {
        let reach = self.reach(part, rank)?;
        check_bounds(0, len, part.bytes)?;
        self.progress_now_and_then()?;
        match (reach.mapped.map(|base| base.offset(part.offset())), &reach.window) {
            (Some(address), _) if self.memory.is_cpu_accessible() => {
                Ok(Route::Cpu(address.as_ptr()))
            }
            (_, Some(window)) => Ok(Route::Window(&**window)),
            (Some(address), None) => Ok(Route::Stream(Span { address, len, memory: self.memory })),
            (None, None) => Err(Error::Unsupported(format!("rank {rank} cannot be reached"))),
        }
    }

    /// Where loads and stores reach `rank`'s copy, if they do: OpenSHMEM's `shmem_ptr`. In device
    /// memory they are a kernel's loads and stores. This rank's own copy always has an address.
    pub fn ptr<T>(&self, part: Symmetric<T>, rank: usize) -> Result<Option<*mut T>> {
        let mapped = self.reach(part.raw, rank)?.mapped;
        Ok(mapped.map(|base| base.offset(part.raw.offset()).as_ptr()))
    }

    /// What a transport needs to reach `rank`'s copy. It has keys for the heap's own network and
    /// for the [exposed](super::SymmetricHeapBuilder::expose) domains, and gives the rights that
    /// all of them share.
    pub fn descriptor<T>(&self, part: Symmetric<T>, rank: usize) -> Result<Descriptor> {
        let whole = self.reach(part.raw, rank)?.descriptor.as_ref();
        let whole = whole.ok_or_else(|| Descriptor::unexposed(Access::REMOTE_ALL))?;
        whole.part(part.raw.offset(), part.raw.bytes)
    }

    /// Starts writing `elements` to the start of `rank`'s copy of `target`. The slice is free again
    /// at once, and the write has arrived after [`flush`](Self::flush).
    #[inline]
    pub fn put<T: Pod>(&self, target: Symmetric<T>, elements: &[T], rank: usize) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        match self.route(target.raw, bytes.len(), rank)? {
            Route::Cpu(address) => {
                match (bytes.try_into(), word_at(address)) {
                    // SAFETY: the word is aligned and mapped. A peer may be waiting on it.
                    (Ok(word), Some(at)) => unsafe { AtomicU64::from_ptr(at) }
                        .store(u64::from_ne_bytes(word), Ordering::Release),
                    // SAFETY: the range is mapped, and no reference into it exists.
                    _ => unsafe { racy_copy(address, bytes.as_ptr(), bytes.len()) },
                }
                Ok(())
            }
            _ if bytes.is_empty() => Ok(()),
            Route::Window(window) => self.put_staged(window, target.raw, bytes, rank),
            // SAFETY: the segment stays until the stream is known to have finished.
            Route::Stream(span) => self.on_stream(|stream| unsafe { stream.upload(span, bytes) }),
        }
    }

    /// Fills `elements` from the start of `rank`'s copy of `source`. Blocks until they have arrived.
    pub fn get<T: Pod>(&self, source: Symmetric<T>, elements: &mut [T], rank: usize) -> Result<()> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(elements);
        match self.route(source.raw, bytes.len(), rank)? {
            Route::Cpu(address) => match word_at(address).filter(|_| bytes.len() == 8) {
                // SAFETY: the word is aligned and mapped. A peer may be writing it.
                Some(at) => bytes.copy_from_slice(
                    &unsafe { AtomicU64::from_ptr(at) }.load(Ordering::Acquire).to_ne_bytes(),
                ),
                // SAFETY: the range is mapped and initialised, and any bytes make a `T`.
                None => unsafe { racy_copy(bytes.as_mut_ptr(), address, bytes.len()) },
            },
            _ if bytes.is_empty() => {}
            Route::Window(window) => self.get_staged(window, source.raw, bytes, rank)?,
            Route::Stream(span) => {
                // SAFETY: the segment stays until the stream is known to have finished.
                self.on_stream(|stream| unsafe { stream.download(span, bytes) })?
            }
        }
        Ok(())
    }

    /// All of `rank`'s copy of `source`.
    pub fn to_vec<T: Pod>(&self, source: Symmetric<T>, rank: usize) -> Result<Vec<T>> {
        let mut elements = zeroed_vec(source.len())?;
        self.get(source, &mut elements, rank).map(|()| elements)
    }

    /// Adds to the first word of `rank`'s copy, atomically, and returns what it held.
    pub fn fetch_add(&self, word: Symmetric<u64>, value: u64, rank: usize) -> Result<u64> {
        self.atomic(
            word,
            rank,
            |word| word.fetch_add(value, Ordering::SeqCst),
            // SAFETY: the heap lets peers use atomics.
            |window, offset| unsafe { window.fetch_add(offset, value, self.council.timeout) },
        )
    }

    /// Replaces the first word of `rank`'s copy if it holds `expected`, atomically, and returns
    /// what it held.
    pub fn compare_swap(
        &self,
        word: Symmetric<u64>,
        expected: u64,
        new: u64,
        rank: usize,
    ) -> Result<u64> {
        let order = Ordering::SeqCst;
        self.atomic(
            word,
            rank,
            |word| word.compare_exchange(expected, new, order, order).unwrap_or_else(|held| held),
            // SAFETY: the heap lets peers use atomics.
            |window, offset| unsafe {
                window.compare_swap(offset, expected, new, self.council.timeout)
            },
        )
    }

    /// A card's atomics need not be atomic with the CPU's, so a network does all of them.
    fn atomic(
        &self,
        word: Symmetric<u64>,
        rank: usize,
        by_cpu: impl FnOnce(&AtomicU64) -> u64,
        by_network: impl FnOnce(&dyn Window, usize) -> Result<u64>,
    ) -> Result<u64> {
        match (self.route(word.raw, 8, rank)?, &self.reach(word.raw, rank)?.window) {
            (_, Some(window)) => match by_network(&**window, word.offset()) {
                // Nothing was started, so the heap is whole.
                refused @ Err(Error::Unsupported(_)) => refused,
                outcome => self.transfer(outcome, rank),
            },
            (Route::Cpu(address), _) => {
                let misaligned = || Error::invalid("word", "its mapping is not aligned to 8 bytes");
                let at = word_at(address).ok_or_else(misaligned)?;
                // SAFETY: the word is aligned and mapped.
                Ok(by_cpu(unsafe { AtomicU64::from_ptr(at) }))
            }
            _ => Err(Error::NotCpuAccessible(self.memory)),
        }
    }

    /// Waits until the first word of this rank's copy satisfies `condition`, and returns it.
    /// Running out of time here does not poison the heap.
    pub fn wait_until(
        &self,
        word: Symmetric<u64>,
        timeout: Duration,
        condition: impl Fn(u64) -> bool,
    ) -> Result<u64> {
        let (mut value, rank) = ([0], self.rank());
        let satisfied = Deadline::after(timeout).poll(|| {
            self.progress()?;
            self.get(word, &mut value, rank).map(|()| condition(value[0]))
        })?;
        if satisfied {
            Ok(value[0])
        } else {
            Err(Error::Timeout { what: "a word of the heap", after: timeout })
        }
    }

    /// Blocks until this rank's puts have arrived: OpenSHMEM's `shmem_quiet`.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        self.complete_transfers()?;
        self.progress_now_and_then()
    }

    #[inline]
    pub(super) fn complete_transfers(&self) -> Result<()> {
        self.council.check()?;
        if self.council.network.is_some() { self.land_puts() } else { Ok(()) }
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
        stream.check()?;
        stream.refuse_capture()?;
        let enqueued = enqueue(stream);
        stream.synchronize().map_err(|cause| self.council.poisoned_by(cause)).and(enqueued)
    }
}

#[inline]
fn word_at(address: *mut u8) -> Option<*mut u64> {
    Address::of(address).0.is_multiple_of(8).then_some(address.cast())
}
