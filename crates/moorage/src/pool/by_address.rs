//! Owning buffers for callers who keep only their addresses, as `free` has them do.
//!
//! Each thread puts buffers on a shelf of its own, and looks there first. So threads that free what
//! they allocated share no cache line. A buffer never moves to another shelf, so a search of the shelves,
//! one at a time, cannot miss it.

use std::collections::BTreeMap;
use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::Buffer;
use crate::memory::Address;
use crate::sync::spin::{SpinGuard, SpinLock};
use crate::sync::thread_index::{self, OwnIndex};

/// Threads beyond this many share shelves.
const SHELVES: usize = 64;
const SLOTS: usize = 1024;

/// Buffers, found by their addresses. Any thread may take what another has put in.
///
/// ```
/// use moorage::{Kind, Pool, backend::host::Host, pool::ByAddress};
///
/// let (pool, owned) = (Pool::builder(Host::source(Kind::Host)?).build()?, ByAddress::default());
/// let buffer = pool.alloc(4096)?;
/// let address = buffer.address();
/// owned.insert(buffer);
/// assert!(owned.remove(address).is_some() && owned.remove(address).is_none());
/// # Ok::<(), moorage::Error>(())
/// ```
pub struct ByAddress {
    /// By thread index. Each is null, or a box that lives as long as this does.
    shelves: [AtomicPtr<Shelf>; SHELVES],
}

/// `AtomicPtr` would let any type cross threads.
const _: () = {
    const fn for_any_thread<T: Send + Sync>() {}
    for_any_thread::<Shelf>();
};

#[repr(align(128))]
struct Shelf {
    buffers: SpinLock<Buffers>,
    /// The shelf on which this one's thread last found a buffer. The next is most often there too.
    supplier: AtomicUsize,
}

struct Buffers {
    /// The latest buffer for each value of [`slot_of`].
    slots: [Option<Buffer>; SLOTS],
    /// Whether a slot has been filled since they were last emptied.
    uses_slots: bool,
    /// The other buffers.
    ordered: BTreeMap<Address, Buffer>,
}

/// Multiplying by the golden ratio spreads addresses of any stride.
#[inline(always)]
fn slot_of(address: Address) -> usize {
    ((address.0 as u32).wrapping_mul(0x9e37_79b9) >> (u32::BITS - SLOTS.ilog2())) as usize
}

impl Buffers {
    #[inline(always)]
    fn remove_from_slot(&mut self, address: Address) -> Option<Buffer> {
        let slot = &mut self.slots[slot_of(address)];
        if slot.as_ref()?.address() == address { slot.take() } else { None }
    }

    fn remove(&mut self, address: Address) -> Option<Buffer> {
        self.remove_from_slot(address).or_else(|| self.ordered.remove(&address))
    }

    fn around(&mut self, address: Address) -> Option<&mut Buffer> {
        let slot = slot_of(address);
        if self.slots[slot].as_ref().is_some_and(|buffer| buffer.address() == address) {
            return self.slots[slot].as_mut();
        }
        // Only order finds a buffer by an inner address. Moving them makes the next search short.
        if std::mem::take(&mut self.uses_slots) {
            let slotted = self.slots.iter_mut().filter_map(Option::take);
            self.ordered.extend(slotted.map(|buffer| (buffer.address(), buffer)));
        }
        let (start, below) = self.ordered.range_mut(..=address).next_back()?;
        (address.0 - start.0 < below.len()).then_some(below)
    }
}

impl ByAddress {
    /// Keeps a buffer. Constant time while a thread has few, and else logarithmic. An empty one is
    /// dropped, since its address may be another's.
    #[inline]
    pub fn insert(&self, buffer: Buffer) {
        if buffer.is_empty() {
            return;
        }
        // In a forked child the lock may be held for good, and nothing may reuse the bytes.
        let Ok(mut buffers) = self.own_or_new().buffers.lock() else {
            return std::mem::forget(buffer);
        };
        buffers.uses_slots = true;
        if let Some(earlier) = buffers.slots[slot_of(buffer.address())].replace(buffer) {
            buffers.ordered.insert(earlier.address(), earlier);
        }
    }

    /// Takes the buffer that starts at `address`. One that another thread put in, or none, costs a look
    /// at up to 64 threads' buffers.
    pub fn remove(&self, address: Address) -> Option<Buffer> {
        self.search(|buffers| buffers.remove(address))
    }

    /// Gives `buffer` back unless it can go to its slot on this thread's shelf at once.
    #[inline(always)]
    pub(super) fn insert_in_free_slot(&self, thread: OwnIndex, buffer: Buffer) -> Option<Buffer> {
        if let Some(mut buffers) = self.try_lock_own(thread)
            && let slot @ None = &mut buffers.slots[slot_of(buffer.address())]
        {
            // It was `None`. Forgetting that keeps a destructor out of this path.
            std::mem::forget(slot.replace(buffer));
            buffers.uses_slots = true;
            return None;
        }
        Some(buffer)
    }

    #[inline(always)]
    pub(super) fn remove_from_slot(&self, thread: OwnIndex, address: Address) -> Option<Buffer> {
        self.try_lock_own(thread)?.remove_from_slot(address)
    }

    /// Runs `work` on the buffer in which `address` lies, if there is one. Other calls may wait meanwhile,
    /// so `work` must not block, or call this table.
    pub fn with_buffer_around<R>(
        &self,
        address: Address,
        work: impl FnOnce(&mut Buffer) -> R,
    ) -> Option<R> {
        let mut work = Some(work);
        self.search(|buffers| buffers.around(address).and_then(|it| Some(work.take()?(it))))
    }

    fn search<R>(&self, mut look: impl FnMut(&mut Buffers) -> Option<R>) -> Option<R> {
        let own = self.own_or_new();
        let mut look_on = |shelf: &Shelf| look(&mut *shelf.buffers.lock().ok()?);
        if let Some(found) = look_on(own) {
            return Some(found);
        }
        let first = own.supplier.load(Relaxed);
        (first..SHELVES).chain(0..first).find_map(|place| {
            let other = self.shelf(place).filter(|&shelf| !std::ptr::eq(shelf, own))?;
            look_on(other).inspect(|_| own.supplier.store(place, Relaxed))
        })
    }

    #[inline(always)]
    fn try_lock_own(&self, thread: OwnIndex) -> Option<SpinGuard<'_, Buffers>> {
        self.shelf(thread.current())?.buffers.try_lock()
    }

    #[inline(always)]
    fn shelf(&self, thread: usize) -> Option<&Shelf> {
        // SAFETY: the pointer is null, or a box that lives as long as `self`.
        unsafe { self.shelves[thread % SHELVES].load(Acquire).as_ref() }
    }

    #[inline]
    fn own_or_new(&self) -> &Shelf {
        let thread = thread_index::claim();
        self.shelf(thread).unwrap_or_else(|| self.make_own(thread))
    }

    #[cold]
    fn make_own(&self, thread: usize) -> &Shelf {
        let buffers =
            Buffers { slots: [const { None }; SLOTS], uses_slots: false, ordered: BTreeMap::new() };
        let shelf = Shelf { buffers: SpinLock::new(buffers), supplier: AtomicUsize::new(0) };
        let ours = Box::into_raw(Box::new(shelf));
        // SAFETY: whichever box is in place lives as long as `self`, and nobody has seen one that is not.
        unsafe {
            match self.shelves[thread % SHELVES].compare_exchange(null_mut(), ours, AcqRel, Acquire)
            {
                Ok(_) => &*ours,
                Err(theirs) => {
                    drop(Box::from_raw(ours));
                    &*theirs
                }
            }
        }
    }
}

impl Default for ByAddress {
    fn default() -> Self {
        Self { shelves: [const { AtomicPtr::new(null_mut()) }; SHELVES] }
    }
}

impl Drop for ByAddress {
    fn drop(&mut self) {
        for shelf in self.shelves.iter_mut().map(|it| *it.get_mut()).filter(|it| !it.is_null()) {
            // SAFETY: it is a box that `make_own` made.
            drop(unsafe { Box::from_raw(shelf) });
        }
    }
}

impl fmt::Debug for ByAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ByAddress").finish_non_exhaustive()
    }
}
