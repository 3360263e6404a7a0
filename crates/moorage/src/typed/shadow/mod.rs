//! Device objects, each with a twin on the host.

mod guard;
mod handle;
mod slabs;

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasherDefault, Hasher};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;

pub use self::guard::ShadowGuard;
pub use self::handle::Shadow;
use self::slabs::Slabs;
use crate::error::{Error, Result, check_alignment};
use crate::memory::Address;
use crate::pool::Pool;
use crate::stream::{Entered, Stream};

/// Objects in device memory, each with a twin of the same layout on the host. The CPU edits the
/// twins and uploads them; kernels follow device addresses from one object to the next.
///
/// Objects up to 8 KiB are packed into slabs of 64 KiB, and work is ordered slab by slab. So
/// writing a twin waits for the transfers of its slab: edit many, and then upload them at once.
/// Allocating waits for them only after a free in that slab while they ran, and with
/// [`fence_all_twins`](Self::fence_all_twins) never.
///
/// ```
/// use moorage::{Device, Kind, Pool, typed::ShadowPool};
///
/// let gpu = Device::open("sim")?;
/// let pool = |kind| Pool::builder(gpu.source(kind)?).build();
/// let (mut objects, stream) = (ShadowPool::new(pool(Kind::Device)?, pool(Kind::Pinned)?)?, gpu.stream()?);
/// let (head, next) = (objects.alloc::<u64>(&stream)?, objects.alloc::<u64>(&stream)?);
/// *objects.get_mut(head)? = next.address().0 as u64;
/// objects.upload_changed(&stream)?;
/// assert_eq!(objects.twin(next.address())?, [0; 8]);
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Debug)]
pub struct ShadowPool {
    slabs: Slabs,
    objects: HashMap<Address, Object, BuildHasherDefault<AddressHasher>>,
    /// The objects whose twins were borrowed for writing since their last transfer.
    changed: BTreeSet<Address>,
    /// Set while it keeps the pools of both halves awake with no guard.
    awake: [Option<Entered>; 2],
}

#[derive(Clone, Copy, Debug)]
struct Object {
    serial: u64,
    len: usize,
    slab: u32,
    offset: u16,
}

/// One multiplication. The keys are the pool's own addresses, so nobody can choose collisions.
#[derive(Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        let product = u128::from(self.0 ^ word as u64) * 0x9E37_79B9_7F4A_7C15;
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

impl Object {
    fn range(&self) -> Range<usize> {
        self.offset.into()..usize::from(self.offset) + self.len
    }
}

impl ShadowPool {
    /// Takes objects from `device` and twins from `host`. If that is pinned, transfers are
    /// asynchronous, and your own copy of a twin reads it only when the copy runs.
    ///
    /// # Errors
    ///
    /// [`Error::NotCpuAccessible`] if the CPU cannot reach the memory of `host`.
    pub fn new(device: Pool, host: Pool) -> Result<Self> {
        if !host.memory_type().is_cpu_accessible() {
            return Err(Error::NotCpuAccessible(host.memory_type()));
        }
        let (objects, changed) = Default::default();
        Ok(Self { slabs: Slabs::new(device, host), objects, changed, awake: [None, None] })
    }

    /// Keeps every freed twin out of use until the work that [`free`](Self::free)'s stream has is
    /// over, with or without [`use_on`](Self::use_on). Allocations take other slots meanwhile.
    #[must_use]
    pub fn fence_all_twins(mut self) -> Self {
        self.slabs.always_guarded = true;
        self.slabs.iter_mut().for_each(|slab| slab.guarded = true);
        self
    }

    /// A `T` with both halves zeroed, the device's by `stream`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the object would have no bytes. Otherwise those of [`Pool::alloc`], from
    /// either pool, and of [`Buffer::fill`](crate::Buffer::fill). No object is made then.
    pub fn alloc<T: Pod>(&mut self, stream: &Stream) -> Result<Shadow<T>> {
        self.add(size_of::<T>(), align_of::<T>(), stream)
    }

    /// As [`alloc`](Self::alloc), for `len` bytes at a multiple of the power of two `alignment`.
    pub fn alloc_bytes(
        &mut self,
        len: usize,
        alignment: usize,
        stream: &Stream,
    ) -> Result<Shadow<[u8]>> {
        self.add(len, alignment, stream)
    }

    fn add<T: ?Sized>(&mut self, len: usize, alignment: usize, on: &Stream) -> Result<Shadow<T>> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        check_alignment(alignment)?;
        if len == 0 {
            return Err(Error::invalid("size", "a shadow object cannot be empty"));
        }
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        let object = loop {
            let (slab, offset) = self.slabs.alloc(len, alignment, on)?;
            let object = Object { serial, len, slab, offset };
            let Err(cause) = self.zero(object, on) else { break object };
            self.slabs.free(slab, offset);
            if !self.slabs.close_if_spoiled(slab) {
                return Err(cause);
            }
        };
        let address = self.slabs[object.slab].device.address().offset(object.offset.into());
        self.objects.insert(address, object);
        Ok(Shadow { address, serial, object: PhantomData })
    }

    fn zero(&mut self, object: Object, stream: &Stream) -> Result<()> {
        let slab = &mut self.slabs[object.slab];
        slab.zero_new_twin(object.range())?;
        slab.device.fill_range(object.range(), 0, stream)
    }

    /// Frees an object. Its memory is reused only after the work that `stream` has so far. So is
    /// its twin, which that work may read if it was enqueued under [`use_on`](Self::use_on).
    ///
    /// # Errors
    ///
    /// [`Error::UnknownAddress`] if the object was freed already, or is another pool's. After an error
    /// of [`Buffer::use_on`](crate::Buffer::use_on) it is still allocated, and can be freed again.
    pub fn free<T: ?Sized>(&mut self, shadow: Shadow<T>, stream: &Stream) -> Result<()> {
        let object = self.object(shadow)?;
        drop(self.slabs[object.slab].device.use_on(stream)?);
        self.objects.remove(&shadow.address);
        self.changed.remove(&shadow.address);
        self.slabs.free(object.slab, object.offset);
        Ok(())
    }

    /// The handle of the object that starts at a device address. Constant time.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownAddress`] unless a live object starts exactly there. An address inside one is
    /// not enough.
    #[inline]
    pub fn find(&self, address: Address) -> Result<Shadow<[u8]>> {
        Ok(Shadow { address, serial: self.object_at(address)?.serial, object: PhantomData })
    }

    /// As [`find`](Self::find), for an object that has the size and the alignment of a `T`.
    pub fn find_as<T: Pod>(&self, address: Address) -> Result<Shadow<T>> {
        let object = self.object_at(address)?;
        let twin = self.slabs[object.slab].host.address().0 + usize::from(object.offset);
        if object.len != size_of::<T>() || !(twin | address.0).is_multiple_of(align_of::<T>()) {
            let (len, name) = (object.len, std::any::type_name::<T>());
            return Err(Error::invalid("type", format!("{len} bytes at {address} are no {name}")));
        }
        Ok(Shadow { address, serial: object.serial, object: PhantomData })
    }

    /// The twin of the object that starts at a device address. Constant time, but it waits for
    /// downloads.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownAddress`] unless a live object starts there. Otherwise those of
    /// [`Buffer::as_slice`](crate::Buffer::as_slice), for the twin's slab.
    #[inline]
    pub fn twin(&self, address: Address) -> Result<&[u8]> {
        self.bytes(self.object_at(address)?)
    }

    /// As [`twin`](Self::twin), for writing. It waits for transfers, and marks the object changed.
    pub fn twin_mut(&mut self, address: Address) -> Result<&mut [u8]> {
        let object = self.object_at(address)?;
        let twins = self.slabs[object.slab].twins_mut()?;
        self.changed.insert(address);
        Ok(&mut twins[object.range()])
    }

    /// Where an object's twin is until the object is freed. It neither waits nor marks the object,
    /// so whoever uses the pointer must stay clear of the object's transfers and borrows.
    pub fn twin_ptr(&self, address: Address) -> Result<*mut [u8]> {
        let object = self.object_at(address)?;
        self.slabs[object.slab].twin_ptr(object.range())
    }

    /// Has the next [`upload_changed`](Self::upload_changed) include an object. It does not wait.
    #[doc(hidden)]
    pub fn mark_changed(&mut self, address: Address) -> Result<()> {
        self.object_at(address)?;
        self.changed.insert(address);
        Ok(())
    }

    /// The addresses of the objects that are marked as changed, in rising order.
    pub fn changed(&self) -> impl Iterator<Item = Address> {
        self.changed.iter().copied()
    }

    /// Whether an object is marked as changed.
    #[doc(hidden)]
    pub fn is_changed(&self, address: Address) -> bool {
        self.changed.contains(&address)
    }

    /// An object's twin, as [`twin`](Self::twin) gives it.
    pub fn get<T: Pod>(&self, shadow: Shadow<T>) -> Result<&T> {
        self.bytes(self.object(shadow)?).map(bytemuck::from_bytes)
    }

    /// An object's twin, as [`twin_mut`](Self::twin_mut) gives it.
    pub fn get_mut<T: Pod>(&mut self, shadow: Shadow<T>) -> Result<&mut T> {
        self.object(shadow)?;
        self.twin_mut(shadow.address).map(bytemuck::from_bytes_mut)
    }

    /// Copies a twin to the device, asynchronously.
    pub fn upload<T: ?Sized>(&mut self, shadow: Shadow<T>, stream: &Stream) -> Result<()> {
        let object = self.object(shadow)?;
        self.upload_range(object.slab, object.range(), stream)?;
        self.changed.remove(&shadow.address);
        Ok(())
    }

    /// Uploads every changed object, neighbours in one copy, and says how many there were. It
    /// leaves the others as the device has them.
    ///
    /// # Errors
    ///
    /// Those of [`Buffer::copy_from`](crate::Buffer::copy_from). Some objects may be on their way by
    /// then, but all stay marked as changed, so another call uploads them all.
    pub fn upload_changed(&mut self, stream: &Stream) -> Result<usize> {
        let changed: Vec<_> = self.changed.iter().map(|address| self.objects[address]).collect();
        let touch = |low: &Object, high: &Object| {
            low.slab == high.slab
                && usize::from(high.offset - low.offset) == self.slabs[low.slab].stride
        };
        for run in changed.chunk_by(touch).collect::<Vec<_>>() {
            let range = run[0].range().start..run[run.len() - 1].range().end;
            self.upload_range(run[0].slab, range, stream)?;
        }
        self.changed.clear();
        Ok(changed.len())
    }

    fn upload_range(&mut self, slab: u32, range: Range<usize>, stream: &Stream) -> Result<()> {
        let slab = &mut self.slabs[slab];
        slab.device.copy_range_from(range.start, &slab.host, range, stream)
    }

    /// Copies an object over its twin, asynchronously.
    pub fn download<T: ?Sized>(&mut self, shadow: Shadow<T>, stream: &Stream) -> Result<()> {
        let object = self.object(shadow)?;
        let slab = &mut self.slabs[object.slab];
        slab.downloading = true;
        slab.host.copy_range_from(object.offset.into(), &slab.device, object.range(), stream)?;
        self.changed.remove(&shadow.address);
        Ok(())
    }

    /// Copies every object over its twin, one slab at a time, asynchronously. Changes that were
    /// not uploaded are lost.
    pub fn download_all(&mut self, stream: &Stream) -> Result<()> {
        self.slabs.download(stream)?;
        self.changed.clear();
        Ok(())
    }

    /// The number of objects.
    pub fn len(&self) -> usize {
        self.objects.len()
    }

    /// Whether it has no objects.
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    #[inline]
    fn object_at(&self, address: Address) -> Result<Object> {
        match self.objects.get(&address) {
            Some(object) => Ok(*object),
            None => Err(Error::UnknownAddress(address)),
        }
    }

    fn object<T: ?Sized>(&self, shadow: Shadow<T>) -> Result<Object> {
        let object = self.object_at(shadow.address)?;
        if object.serial == shadow.serial {
            Ok(object)
        } else {
            Err(Error::UnknownAddress(shadow.address))
        }
    }

    #[inline]
    fn bytes(&self, object: Object) -> Result<&[u8]> {
        let slab = &self.slabs[object.slab];
        if slab.downloading || self.slabs.host_can_sleep {
            return Ok(&slab.host.as_slice()?[object.range()]);
        }
        let start = slab.host.address().as_ptr::<u8>().wrapping_add(object.offset.into());
        // SAFETY: the object lies in the slab's host half, which the CPU can reach. Only downloads
        // write it. None is under way or in a graph, and a new one needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(start, object.len) })
    }
}
