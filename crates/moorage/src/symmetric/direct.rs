//! Puts and gets that do not block, and that take the local bytes where they lie.
//!
//! The CPU copies at once between host memory and a mapped peer. Otherwise the network or a stream
//! gets the local span, and has it until the next flush.

use super::access::{Remote, copy_shared};
use super::handle::Symmetric;
use super::heap::SymmetricHeap;
use super::staging::SLAB;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::pool::Batch;
use crate::region::{Access, Direction};
use crate::stream::{FenceSet, Stream, zeroed_vec};
use crate::sync::{Deadline, lock};

impl SymmetricHeap {
    /// Starts writing all of this rank's copy of `source` to the start of `rank`'s copy of `target`:
    /// OpenSHMEM's `shmem_put_nbi`. The source is read where it lies, at any time until a
    /// [`flush`](Self::flush).
    pub fn start_put<T>(
        &self,
        target: Symmetric<T>,
        source: Symmetric<T>,
        rank: usize,
    ) -> Result<()> {
        // SAFETY: the heap's own bytes stay until `destroy` has flushed, and may change at any time.
        unsafe { self.start_put_span(target, self.local_span(source)?, rank) }
    }

    /// Starts filling all of this rank's copy of `target` from the start of `rank`'s copy of
    /// `source`: OpenSHMEM's `shmem_get_nbi`. The bytes have arrived after a [`flush`](Self::flush).
    pub fn start_get<T>(
        &self,
        source: Symmetric<T>,
        target: Symmetric<T>,
        rank: usize,
    ) -> Result<()> {
        // SAFETY: as in `start_put`.
        unsafe { self.start_get_span(source, self.local_span(target)?, rank) }
    }

    /// As [`start_put`](Self::start_put), of the buffers of a batch one after another. It first blocks
    /// until the batch is [`ready`](Batch::ready), and flushes if a loan stands in its way.
    ///
    /// The buffers are on loan until a [`flush`](Self::flush), so whatever conflicts with that waits
    /// for one. A card copies nothing if their pool is registered with the network's domain.
    pub fn start_put_batch<T>(
        &self,
        target: Symmetric<T>,
        source: Batch<'_>,
        rank: usize,
    ) -> Result<()> {
        self.start_batch(Direction::Put, target, source, rank)
    }

    /// As [`start_put_batch`](Self::start_put_batch), into buffers that the batch may write.
    pub fn start_get_batch<T>(
        &self,
        source: Symmetric<T>,
        target: Batch<'_>,
        rank: usize,
    ) -> Result<()> {
        if let Some(at) = target.first_read() {
            let reason = format!("it only reads buffer {at}, which a get would write");
            return Err(Error::invalid("batch", reason));
        }
        self.start_batch(Direction::Get, source, target, rank)
    }

    /// As [`start_put`](Self::start_put), from any memory, such as a [`Region`](crate::region::Region).
    ///
    /// Device memory needs a network that reaches it, or else a [stream](Self::copy_with). Where the
    /// peer is not mapped either, it goes through the host and this call blocks.
    ///
    /// # Safety
    ///
    /// The span has the memory type that it states, and the work that wrote it has finished. It stays
    /// mapped and unwritten until a flush succeeds, even if this call fails.
    #[inline]
    pub unsafe fn start_put_span<T>(
        &self,
        target: Symmetric<T>,
        source: Span,
        rank: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(Direction::Put, self.begin(target.raw, source.len, rank)?, source) }
    }

    /// As [`start_get`](Self::start_get), into any memory.
    ///
    /// # Safety
    ///
    /// As for [`start_put_span`](Self::start_put_span), and nothing reads the span meanwhile either.
    #[inline]
    pub unsafe fn start_get_span<T>(
        &self,
        source: Symmetric<T>,
        target: Span,
        rank: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(Direction::Get, self.begin(source.raw, target.len, rank)?, target) }
    }

    /// Lets puts and gets copy the memory of that stream's device, as the builder's
    /// [`stream`](super::SymmetricHeapBuilder::stream) does for one. Local.
    pub fn copy_with(&self, stream: &Stream) {
        lock(&self.shared.streams).push(stream.clone());
    }

    fn local_span<T>(&self, part: Symmetric<T>) -> Result<Span> {
        self.council.check()?;
        self.slot(part.raw).map(|_| self.own_span(part.raw))
    }

    fn start_batch<T>(
        &self,
        direction: Direction,
        part: Symmetric<T>,
        mut batch: Batch<'_>,
        rank: usize,
    ) -> Result<()> {
        let spans = batch.spans();
        let len = spans.iter().map(|span| span.len).fold(0, usize::saturating_add);
        let remote = self.begin(part.raw, len, rank)?;
        self.await_ready(&mut batch)?;
        let (_, ticket) = batch.lend(Access::LOCAL)?;
        let outcome = spans.into_iter().try_fold(remote, |rest, local| {
            // SAFETY: the buffers are idle, and held until a flush has completed the ticket.
            unsafe { self.start(direction, rest, local) }.map(|()| rest.skip(local.len))
        });
        self.shared.in_flight.add()?.tickets.push(ticket);
        outcome.map(drop)
    }

    /// As the batch's own wait, but it serves peers.
    fn await_ready(&self, batch: &mut Batch<'_>) -> Result<()> {
        let mut earlier = FenceSet::default();
        batch.add_earlier_work_to(&mut earlier, None)?;
        if earlier.unfinished_ticket().is_some() {
            // The loan may be this heap's own, which only a flush ends.
            self.complete_transfers()?;
        }
        earlier.unfinished().try_for_each(|it| self.serve_until(&it, Deadline::NEVER).map(drop))
    }

    /// # Safety
    ///
    /// As for [`start_put_span`](Self::start_put_span) or `start_get_span`, and `remote` has as many
    /// bytes as `local`.
    #[inline]
    unsafe fn start(&self, direction: Direction, remote: Remote<'_>, local: Span) -> Result<()> {
        let Some(address) = remote.by_cpu().filter(|_| local.memory.is_cpu_accessible()) else {
            // SAFETY: the caller's promise.
            return unsafe { self.hand_over(direction, remote, local) };
        };
        let (target, source) = ends(direction, address, local.address);
        // SAFETY: both ranges are mapped, and no reference into either exists.
        unsafe { copy_shared(target, source, local.len) };
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start).
    unsafe fn hand_over(
        &self,
        direction: Direction,
        remote: Remote<'_>,
        local: Span,
    ) -> Result<()> {
        if local.len == 0 {
            return Ok(());
        }
        local.check_is_range()?;
        let network = self.council.network.as_ref();
        let suits_window = local.memory.is_cpu_accessible()
            || network.is_some_and(|it| it.domain().supports(local.memory));
        // SAFETY: the caller keeps `local` until a flush, and segments stay longer. The heap lets
        // peers read and write.
        unsafe {
            match (remote.window().filter(|_| suits_window), remote.mapped(local.len)) {
                (Some(window), _) => {
                    let outcome = match direction {
                        Direction::Put => window.put(local, remote.offset()),
                        Direction::Get => window.get(local, remote.offset()),
                    };
                    if remote.segment.has_prompt_windows {
                        return self.transfer(outcome, remote.rank);
                    }
                    self.shared.in_flight.add()?.add_window_of(remote);
                    outcome
                }
                (None, Some(mapped)) => self.start_copy(ends(direction, mapped, local)),
                (None, None) => self.relay(direction, remote, local),
            }
        }
    }

    /// # Safety
    ///
    /// The spans have one length, and stay until a flush succeeds.
    unsafe fn start_copy(&self, (target, source): (Span, Span)) -> Result<()> {
        match target.address.0.abs_diff(source.address.0) {
            0 => return Ok(()),
            apart if apart < target.len => {
                return Err(Error::invalid("copy", "its ends overlap, which a stream cannot do"));
            }
            _ => {}
        }
        let stream = self.stream_for([target.memory, source.memory])?;
        stream.check()?;
        stream.refuse_capture()?;
        // SAFETY: the caller's promise, and the stream copies both spans, which lie apart.
        unsafe { stream.live_queue()?.copy(target, source) }?;
        // Without a fence nothing would tell when the copy is over.
        let fence = stream.fence().map_err(|cause| self.council.poisoned_by(cause))?;
        self.shared.in_flight.add()?.fences.insert(fence);
        Ok(())
    }

    /// Moves device memory through the host, for a window that cannot reach it.
    ///
    /// # Safety
    ///
    /// As for [`start`](Self::start).
    unsafe fn relay(&self, direction: Direction, remote: Remote<'_>, local: Span) -> Result<()> {
        let stream = self.stream_for([local.memory, MemoryType::HOST])?;
        let mut room = zeroed_vec(local.len.min(SLAB))?;
        for offset in (0..local.len).step_by(SLAB) {
            let piece = local.part(offset, SLAB.min(local.len - offset))?;
            let (remote, bytes) = (remote.skip(offset), &mut room[..piece.len]);
            if direction == Direction::Put {
                // SAFETY: the caller vouches for the piece.
                self.finish_on(&stream, |it| unsafe { it.download(piece, bytes) })?;
                self.write(remote, bytes)?;
            } else {
                self.read(remote, bytes)?;
                // SAFETY: as above.
                self.finish_on(&stream, |it| unsafe { it.upload(piece, bytes) })?;
            }
        }
        Ok(())
    }

    fn stream_for(&self, ends: [MemoryType; 2]) -> Result<Stream> {
        let copies = |stream: &&Stream| ends.iter().all(|&end| stream.queue().copies(end));
        let added = || lock(&self.shared.streams).iter().find(copies).cloned();
        self.options.stream.iter().find(copies).cloned().or_else(added).ok_or_else(|| {
            let [one, other] = ends;
            Error::Unsupported(format!(
                "the heap has no stream that copies both {one} and {other} memory; give it one"
            ))
        })
    }
}

/// The target and the source of a transfer.
#[inline]
fn ends<T>(direction: Direction, remote: T, local: T) -> (T, T) {
    match direction {
        Direction::Put => (remote, local),
        Direction::Get => (local, remote),
    }
}
