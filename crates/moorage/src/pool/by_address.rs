//! Owning buffers for callers who keep only their addresses, as `free` has them do.
//!
//! Each thread puts buffers on a shelf of its own, and looks there first. So threads that free what
//! they allocated share no cache line. A buffer never moves to another shelf, so a search of the shelves,
//! one at a time, cannot miss it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Buffer;
use crate::memory::Address;
use crate::sync::spin::SpinLock;
use crate::sync::thread_index;

/// Threads beyond this many share shelves.
const SHELVES: usize = 64;
const SLOTS: usize = 256;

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
    shelves: [OnceLock<Box<Shelf>>; SHELVES],
}

#[repr(align(128))]
struct Shelf {
    buffers: SpinLock<Buffers>,
    /// The shelf on which this one's thread last found a buffer. The next is most often there too.
    supplier: AtomicUsize,
}

struct Buffers {
    /// The latest buffer for each value of [`slot_of`].
    slots: [Option<Buffer>; SLOTS],
    /// Those that a later one has displaced.
    displaced: BTreeMap<Address, Buffer>,
}

/// Multiplying by the golden ratio spreads addresses of any stride.
#[inline(always)]
fn slot_of(address: Address) -> usize {
    address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOTS.ilog2())
}

impl Buffers {
    #[inline(always)]
    fn remove_from_slot(&mut self, address: Address) -> Option<Buffer> {
        self.slots[slot_of(address)].take_if(|buffer| buffer.address() == address)
    }

    fn remove(&mut self, address: Address) -> Option<Buffer> {
        self.remove_from_slot(address).or_else(|| self.displaced.remove(&address))
    }

    fn around(&mut self, address: Address) -> Option<&mut Buffer> {
        let below = self.displaced.range_mut(..=address).next_back().map(|(_, buffer)| buffer);
        let (before, from) = self.slots.split_at_mut(slot_of(address));
        let mut all = below.into_iter().chain(from.iter_mut().chain(before).flatten());
        all.find(|buffer| address.0.wrapping_sub(buffer.address().0) < buffer.len())
    }
}

impl ByAddress {
    /// Keeps a buffer that is not empty. Constant time while a thread has few, and else logarithmic.
    #[inline(always)]
    pub fn insert(&self, buffer: Buffer) {
        if let Some(mut buffers) = self.own().and_then(|shelf| shelf.buffers.try_lock())
            && let slot @ None = &mut buffers.slots[slot_of(buffer.address())]
        {
            // It was `None`. Forgetting that keeps a destructor out of this path.
            return std::mem::forget(slot.replace(buffer));
        }
        self.insert_slowly(buffer);
    }

    #[inline(never)]
    fn insert_slowly(&self, buffer: Buffer) {
        // In a forked child the lock may be held for good, and nothing may reuse the bytes.
        let Ok(mut buffers) = self.own_or_new().buffers.lock() else {
            return std::mem::forget(buffer);
        };
        if let Some(earlier) = buffers.slots[slot_of(buffer.address())].replace(buffer) {
            buffers.displaced.insert(earlier.address(), earlier);
        }
    }

    /// Takes the buffer that starts at `address`. One that another thread put in, or none, costs a look
    /// at up to 64 threads' buffers.
    pub fn remove(&self, address: Address) -> Option<Buffer> {
        self.search(|buffers| buffers.remove(address))
    }

    /// As [`remove`](Self::remove), but it looks only at the buffers that this thread put in lately. It
    /// takes constant time, and never waits.
    #[inline(always)]
    pub fn remove_recent(&self, address: Address) -> Option<Buffer> {
        self.own()?.buffers.try_lock()?.remove_from_slot(address)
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
            let other = self.shelves[place].get().filter(|shelf| !std::ptr::eq(&***shelf, own))?;
            look_on(other).inspect(|_| own.supplier.store(place, Relaxed))
        })
    }

    #[inline(always)]
    fn own(&self) -> Option<&Shelf> {
        self.shelves.get(thread_index::current())?.get().map(|shelf| &**shelf)
    }

    fn own_or_new(&self) -> &Shelf {
        self.shelves[thread_index::claim() % SHELVES].get_or_init(|| {
            let buffers = Buffers { slots: [const { None }; SLOTS], displaced: BTreeMap::new() };
            Box::new(Shelf { buffers: SpinLock::new(buffers), supplier: AtomicUsize::new(0) })
        })
    }
}

impl Default for ByAddress {
    fn default() -> Self {
        Self { shelves: [const { OnceLock::new() }; SHELVES] }
    }
}

impl fmt::Debug for ByAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ByAddress").finish_non_exhaustive()
    }
}
