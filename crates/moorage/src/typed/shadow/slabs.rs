//! Pairs of a device buffer and a host buffer, cut into equal slots for shadow objects.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Index, IndexMut, Range};

use crate::error::{Error, Result, round_up};
use crate::pool::{Buffer, Pool, Request};
use crate::stream::{FenceSet, Stream};

const SLAB: usize = 64 << 10;
/// The slabs whose cooling slots one allocation polls, before it adds another.
const SLABS_POLLED: usize = 8;
/// A larger object has a slab to itself.
const LARGEST_PACKED: usize = SLAB / 8;

#[derive(Debug)]
pub(super) struct Slab {
    pub(super) device: Buffer,
    pub(super) host: Buffer,
    pub(super) stride: usize,
    /// Whether a stream may still be writing `host`.
    pub(super) downloading: bool,
    /// Whether the caller has had work on it that Moorage did not see, and which may read a twin.
    pub(super) guarded: bool,
    /// Whether a transfer may still touch the twin of a vacant slot.
    vacated_in_transfer: bool,
    vacant: Vec<u16>,
    /// Unused slots whose twins some work may still touch, with its fences, oldest first.
    cooling: VecDeque<(Vec<u16>, FenceSet)>,
    /// The slots that have an object.
    occupied: usize,
}

impl Slab {
    /// Where some bytes of the host half are, unless that sleeps. It waits for no transfer.
    pub(super) fn twin_ptr(&self, range: Range<usize>) -> Result<*mut [u8]> {
        match self.host.try_as_slice() {
            Ok(_) | Err(Error::Busy(_)) => {
                let start = self.host.address().offset(range.start).as_ptr();
                Ok(std::ptr::slice_from_raw_parts_mut(start, range.len()))
            }
            Err(cause) => Err(cause),
        }
    }

    /// The host half, once all its transfers have finished.
    pub(super) fn twins_mut(&mut self) -> Result<&mut [u8]> {
        // Each launch of a graph repeats the downloads that it has captured.
        let downloads_again = self.downloading && self.host.is_in_graph();
        let bytes = self.host.as_mut_slice()?;
        (self.downloading, self.vacated_in_transfer) = (downloads_again, false);
        Ok(bytes)
    }

    /// Zeroes the twin of a slot that was vacant, without waiting for its neighbours' transfers.
    pub(super) fn zero_new_twin(&mut self, range: Range<usize>) -> Result<()> {
        if self.vacated_in_transfer || self.host.has_failed() {
            self.twins_mut()?;
        }
        let twin = self.twin_ptr(range)?;
        // SAFETY: the bytes are the slab's, and `&mut self` shows that nothing borrows them. Work that
        // may touch an unused slot either keeps it cooling, or was waited for above.
        unsafe { (*twin).fill(0) };
        Ok(())
    }

    /// Copies the device half over the host half. That writes unused slots too, so they cool.
    fn download(&mut self, stream: &Stream) -> Result<()> {
        self.downloading = true;
        // After an error the copy may still have been enqueued.
        let copied = self.host.copy_from(&self.device, stream);
        let (mut slots, mut fences) = (std::mem::take(&mut self.vacant), self.host.fences());
        for (cooling, earlier) in self.cooling.drain(..) {
            slots.extend(cooling);
            fences.extend(earlier.unfinished());
        }
        if !slots.is_empty() {
            self.cooling.push_back((slots, fences));
        }
        copied
    }

    /// Makes the slots vacant whose work has finished. It polls, and does not block.
    fn reclaim_cooled(&mut self) {
        let is_over = |fences: &FenceSet| fences.unfinished().all(|fence| fence.poll() == Ok(true));
        while self.cooling.front().is_some_and(|(_, fences)| is_over(fences)) {
            self.vacant.extend(self.cooling.pop_front().into_iter().flat_map(|(slots, _)| slots));
        }
    }
}

impl Drop for Slab {
    /// A guard fences the device half, so the host half takes those fences back to its pool.
    fn drop(&mut self) {
        if self.guarded {
            self.device.fences().unfinished().for_each(|fence| self.host.hold_reuse_until(fence));
        }
    }
}

#[derive(Debug)]
pub(super) struct Slabs {
    /// An index stays valid for as long as its slab has an object. Dropped before the pools, so
    /// that they can release the slabs if these are their last handles.
    slabs: Vec<Option<Slab>>,
    pub(super) device: Pool,
    pub(super) host: Pool,
    /// Known here, so that reading a twin need not look into the pool.
    pub(super) host_can_sleep: bool,
    /// Whether each new slab counts as guarded.
    pub(super) always_guarded: bool,
    unused_indices: Vec<u32>,
    /// The stride and index of each slab that has a vacant slot.
    open: BTreeSet<(usize, u32)>,
    /// The same for each slab that has a cooling slot.
    cooling: BTreeSet<(usize, u32)>,
    /// The slab of each stride that was polled last. They take turns, since some may never cool.
    polled_last: BTreeMap<usize, u32>,
}

/// Small objects get one of four sizes in each octave, which stays a multiple of `alignment`.
fn stride_of(len: usize, alignment: usize) -> Result<usize> {
    let stride = round_up(len, alignment.max(8))?;
    if stride > LARGEST_PACKED { Ok(stride) } else { round_up(stride, 1 << (stride.ilog2() - 2)) }
}

impl Slabs {
    pub(super) fn new(device: Pool, host: Pool) -> Self {
        let (slabs, unused_indices, open, cooling, polled_last) = Default::default();
        let host_can_sleep = host.can_sleep();
        Self {
            device,
            host,
            host_can_sleep,
            always_guarded: false,
            slabs,
            unused_indices,
            open,
            cooling,
            polled_last,
        }
    }

    /// A slab's index and an offset in it, for `len` bytes, which is not 0.
    pub(super) fn alloc(
        &mut self,
        len: usize,
        alignment: usize,
        on: &Stream,
    ) -> Result<(u32, u16)> {
        let stride = stride_of(len, alignment)?;
        let index = match self.open_slab(stride) {
            Some(index) => index,
            None => self.add(stride, alignment, on)?,
        };
        let offset = self[index].vacant.pop().unwrap_or_default();
        self[index].occupied += 1;
        if self[index].vacant.is_empty() {
            self.open.remove(&(stride, index));
        }
        Ok((index, offset))
    }

    /// A slab with a vacant slot. Cooling slots are looked at only when there is none.
    fn open_slab(&mut self, stride: usize) -> Option<u32> {
        let of_stride = (stride, 0)..=(stride, u32::MAX);
        if self.open.range(of_stride.clone()).next().is_none() {
            self.poll_cooling(stride);
        }
        self.open.range(of_stride).next().map(|&(_, index)| index)
    }

    fn poll_cooling(&mut self, stride: usize) {
        let turn = (stride, self.polled_last.get(&stride).map_or(0, |last| last + 1));
        let (later, earlier) = (turn..=(stride, u32::MAX), (stride, 0)..turn);
        let in_turn = self.cooling.range(later).chain(self.cooling.range(earlier));
        for key in in_turn.take(SLABS_POLLED).copied().collect::<Vec<_>>() {
            self[key.1].reclaim_cooled();
            self.relist(key);
            self.polled_last.insert(stride, key.1);
        }
    }

    fn relist(&mut self, key: (usize, u32)) {
        let slab = self.slabs[key.1 as usize].as_ref();
        let lists = [
            (&mut self.open, slab.is_some_and(|slab| !slab.vacant.is_empty())),
            (&mut self.cooling, slab.is_some_and(|slab| !slab.cooling.is_empty())),
        ];
        for (list, belongs) in lists {
            if belongs {
                list.insert(key)
            } else {
                list.remove(&key)
            };
        }
    }

    /// Lists the slab only once both halves exist, so a failure leaves no trace.
    fn add(&mut self, stride: usize, alignment: usize, stream: &Stream) -> Result<u32> {
        let (slots, alignment) = match stride {
            ..=LARGEST_PACKED => (SLAB / stride, 1 << stride.trailing_zeros()),
            _ => (1, alignment),
        };
        let request = Request::new(slots * stride).aligned(alignment);
        let device = self.device.alloc_with(request.on(stream).lasting())?;
        let host = self.host.alloc_with(request)?;
        let vacant = (0..slots).rev().map(|slot| (slot * stride) as u16).collect();
        let index = self.unused_indices.pop().unwrap_or_else(|| {
            self.slabs.push(None);
            self.slabs.len() as u32 - 1
        });
        self.slabs[index as usize] = Some(Slab {
            device,
            host,
            stride,
            downloading: false,
            guarded: self.always_guarded,
            vacated_in_transfer: false,
            vacant,
            cooling: VecDeque::new(),
            occupied: 0,
        });
        self.open.insert((stride, index));
        Ok(index)
    }

    /// Frees a slot. An empty slab goes back to the pools, with its fences.
    pub(super) fn free(&mut self, index: u32, offset: u16) {
        let slab = &mut self[index];
        let mut fences = if slab.guarded { slab.device.fences() } else { FenceSet::default() };
        if fences.next_unfinished().is_some() {
            slab.cooling.push_back((vec![offset], fences));
        } else {
            // Each transfer fences the device half too, so a guarded slab has none by now.
            slab.vacated_in_transfer |=
                !slab.guarded && slab.host.fences().next_unfinished().is_some();
            slab.vacant.push(offset);
        }
        slab.occupied -= 1;
        let stride = slab.stride;
        if slab.occupied == 0 {
            self.slabs[index as usize] = None;
            self.unused_indices.push(index);
        }
        self.relist((stride, index));
    }

    /// Copies the device half of each slab over its host half.
    pub(super) fn download(&mut self, stream: &Stream) -> Result<()> {
        for index in 0..self.slabs.len() as u32 {
            let Some(slab) = &mut self.slabs[index as usize] else { continue };
            let (copied, stride) = (slab.download(stream), slab.stride);
            self.relist((stride, index));
            copied?;
        }
        Ok(())
    }

    /// Stops filling a slab if a failed stream has made it unusable, and says whether it did.
    pub(super) fn close_if_spoiled(&mut self, index: u32) -> bool {
        self.slabs[index as usize].as_ref().is_some_and(|slab| {
            (slab.device.has_failed() || slab.host.has_failed())
                && self.open.remove(&(slab.stride, index))
        })
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Slab> {
        self.slabs.iter_mut().flatten()
    }
}

impl Index<u32> for Slabs {
    type Output = Slab;

    #[inline]
    fn index(&self, index: u32) -> &Slab {
        self.slabs[index as usize].as_ref().expect("a slab outlives its objects")
    }
}

impl IndexMut<u32> for Slabs {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut Slab {
        self.slabs[index as usize].as_mut().expect("a slab outlives its objects")
    }
}
