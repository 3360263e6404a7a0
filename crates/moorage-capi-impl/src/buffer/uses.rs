//! Uses: the time in which a stream is given work on a buffer.

use std::mem::MaybeUninit;

use moorage::pool::{ReadGuard, UseGuard};
use moorage::stream::OpenUse;
use moorage::{Buffer, Error, Fence, Stream, Ticket};

use crate::arguments::{give, required};
use crate::buffer_handle::{BufferMut, BufferRef, OwnedBuffer};
use crate::by_address::{fences_of_device, hold_for_device};
use crate::status::{Outcome, guard, invalid, moorage_status};
use crate::stream::fence::{moorage_fence, offer_fence};
use crate::stream_handle::StreamRef;

/// A use in progress, which you keep and Moorage fills. It owns nothing: end it before you free its
/// buffer or destroy its stream's handle. Do not change its fields. A call on a use that may write needs
/// that buffer to itself.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_use {
    /// Null once the use has ended.
    pub buffer: BufferRef<'static>,
    /// The stream that has it.
    pub stream: StreamRef<'static>,
    /// How it began.
    pub start: u64,
    /// Whether it may write.
    pub writes: bool,
    /// Room for later fields. Only the library that fills a use reads it, so this is left unset.
    pub spare: MaybeUninit<[u64; 2]>,
}

enum Guard<'a> {
    Write(UseGuard<'a>),
    Read(ReadGuard<'a>),
}

/// It stands in for the borrow checker. To Rust an open use is a forgotten guard, which on a wrapped
/// stream would cost the caller the buffer.
const OPEN_USE: Error = Error::Busy("a use that has not ended");

impl BufferMut<'_> {
    /// The buffer, unless any use of it is open.
    #[inline]
    pub(crate) fn writable(&mut self, name: &str) -> Outcome<&mut Buffer> {
        let buffer = self.required(name)?;
        if buffer.has_open_use() { Err(OPEN_USE.into()) } else { Ok(buffer) }
    }
}

impl BufferRef<'_> {
    /// The buffer, unless a use that may write is open.
    #[inline]
    pub(crate) fn readable(&self, name: &str) -> Outcome<&Buffer> {
        let buffer = self.required(name)?;
        if buffer.has_open_write() { Err(OPEN_USE.into()) } else { Ok(buffer) }
    }
}

impl OwnedBuffer {
    /// Takes the buffer from its caller, unless any use of it is open.
    pub(crate) fn take_writable(&mut self) -> Outcome<Buffer> {
        if self.0.as_ref().is_some_and(Buffer::has_open_use) {
            return Err(OPEN_USE.into());
        }
        required(self.0.take(), "*buffer")
    }
}

impl moorage_use {
    fn stream(&self) -> Outcome<&'static Stream> {
        self.buffer.optional().ok_or_else(|| invalid("the use has ended, or never began"))?;
        let stream = self.stream.required()?;
        if stream.is_for_this_thread() { Ok(stream) } else { Err(Error::WrongThread.into()) }
    }

    /// Gives `work` the use's guard.
    ///
    /// The struct is as Moorage filled it, and its buffer is live.
    unsafe fn with_guard<T>(
        &self,
        stream: &Stream,
        work: impl FnOnce(Guard) -> moorage::Result<T>,
    ) -> Outcome<T> {
        let open = OpenUse::from_bits(self.start);
        if !self.writes {
            // SAFETY: the caller's promise. The read is left open only until its next guard.
            let reading = unsafe { self.buffer.required("buffer")?.continue_read(stream, open) }?;
            return Ok(work(Guard::Read(reading))?);
        }
        // SAFETY: the caller's promise, and a use that writes has its buffer to itself. Both types are
        // laid out as the handle.
        let mut buffer: BufferMut = unsafe { std::mem::transmute_copy(&self.buffer) };
        let buffer = buffer.required("buffer")?;
        // SAFETY: the word is from this buffer's guard on this stream.
        let cause = match unsafe { buffer.continue_use(stream, open) } {
            Ok(using) => return Ok(work(Guard::Write(using))?),
            Err(cause) => cause,
        };
        buffer.hold_until(abandoned_fence());
        Err(cause.into())
    }

    /// As [`with_guard`](Self::with_guard), for `work` that ends the use.
    unsafe fn end<T>(&mut self, work: impl FnOnce(Guard) -> moorage::Result<T>) -> Outcome<T> {
        // SAFETY: the caller's promise.
        let ended = unsafe { self.with_guard(self.stream()?, work) };
        // SAFETY: zeros are the null handle.
        self.buffer = unsafe { std::mem::zeroed() };
        ended
    }
}

/// Whether a use that failed to end for this `cause` may have kernels with no fence after them. The
/// other causes would have kept it from beginning.
pub(crate) fn leaves_work_unfenced(cause: &Error) -> bool {
    !matches!(cause, Error::WrongDevice { .. } | Error::WrongThread | Error::Suspended)
}

/// A fence that quarantines what it holds.
pub(crate) fn abandoned_fence() -> Fence {
    Ticket::new().1
}

/// Orders `stream` after all earlier work on the buffer, and lets it read and write. Launch kernels,
/// and then end the use. Until then, make no call that reaches its bytes, waits for them or takes the
/// buffer, as lending does. Each returns MOORAGE_BUSY, unless the stream is the host's, which keeps no record.
///
/// On a wrapped stream or in a capture scope, a use that is never ended quarantines its buffer.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_use_on(
    mut buffer: BufferMut,
    stream: StreamRef<'static>,
    use_: Option<&mut MaybeUninit<moorage_use>>,
) -> moorage_status {
    give(use_, || {
        let start = buffer.writable("buffer")?.use_on(stream.required()?)?.leave_open().to_bits();
        // SAFETY: both types are laid out as the handle, which the caller keeps until the use has ended.
        let buffer = unsafe { std::mem::transmute::<BufferMut, BufferRef<'static>>(buffer) };
        Ok(moorage_use { buffer, stream, start, writes: true, spare: MaybeUninit::uninit() })
    })
}

/// As moorage_buffer_use_on, for a stream that only reads. It waits for no other reader, and until it
/// ends the buffer may go to any call that takes it as const.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_read_on(
    buffer: BufferRef<'static>,
    stream: StreamRef<'static>,
    use_: Option<&mut MaybeUninit<moorage_use>>,
) -> moorage_status {
    give(use_, || {
        let start = buffer.readable("buffer")?.read_on(stream.required()?)?.leave_open().to_bits();
        Ok(moorage_use { buffer, stream, start, writes: false, spare: MaybeUninit::uninit() })
    })
}

/// Ends a use, and fences the work that its stream has so far. On an owned or a kept stream that
/// usually records no event, and whoever waits for the buffer then waits for later work too. If the
/// stream has failed, the buffer is quarantined, and the next call on either reports that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_use_end(use_: Option<&mut moorage_use>) -> moorage_status {
    // SAFETY: the struct is as Moorage filled it, and its buffer is live.
    guard(|| unsafe { required(use_, "the use")?.end(|_| Ok(())) })
}

/// Ends a use with an event, so that nothing which waits for the buffer waits for later work. `fence`
/// may be null. Captured work has no fence, which is MOORAGE_BUSY. The use has ended after that too,
/// as it has after a failure of the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_use_finish(
    use_: Option<&mut moorage_use>,
    fence: Option<&mut MaybeUninit<*mut moorage_fence>>,
) -> moorage_status {
    let finish = |using: Guard| match using {
        Guard::Write(writing) => writing.finish(),
        Guard::Read(reading) => reading.finish(),
    };
    // SAFETY: the struct is as Moorage filled it, and its buffer is live.
    guard(|| unsafe { required(use_, "the use")?.end(finish) }.map(|it| offer_fence(fence, it)))
}

/// Holds the buffer for the graph that the stream is capturing, if any. Call it during a capture that
/// lies wholly inside the use, since no driver tells of a capture that is over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_use_note_capture(
    use_: Option<&mut moorage_use>,
) -> moorage_status {
    guard(|| {
        let use_ = required(use_, "the use")?;
        let note = |using: Guard| match using {
            Guard::Write(writing) => Ok((writing.note_capture(), writing.leave_open())),
            Guard::Read(reading) => Ok((reading.note_capture(), reading.leave_open())),
        };
        // SAFETY: the struct is as Moorage filled it, and its buffer is live.
        let (noted, open) = unsafe { use_.with_guard(use_.stream()?, note) }?;
        use_.start = open.to_bits();
        Ok(noted?)
    })
}

/// Orders `stream` after all earlier work on the buffer. Call it before you launch kernels. The
/// buffer's pool cannot sleep until moorage_buffer_end_use, or until the buffer is freed.
///
/// This pair needs no moorage_use, but does not see a capture that lies wholly between its calls.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_begin_use(
    mut buffer: BufferMut,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        // No guard stays open, since callers may leave out the end, or begin again before it.
        let buffer = buffer.writable("buffer")?;
        drop(buffer.use_on(stream.required()?)?);
        Ok(buffer.keep_awake(true)?)
    })
}

/// Fences the work that `stream` has so far. Call it after you launch kernels, and before any other
/// call on the buffer. If the stream has failed, the buffer is quarantined.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_end_use(
    mut buffer: BufferMut,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let buffer = buffer.writable("buffer")?;
        let fenced = buffer.use_on(stream.required()?).map(drop);
        match &fenced {
            Ok(()) => buffer.keep_awake(false)?,
            Err(cause) if leaves_work_unfenced(cause) => buffer.hold_until(abandoned_fence()),
            Err(_) => {}
        }
        Ok(fenced?)
    })
}

/// Notes work that Moorage did not see, and that ends with `fence`. Later uses of the buffer, and the
/// reuse of its bytes, come after it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_hold_until(
    mut buffer: BufferMut,
    fence: Option<&moorage_fence>,
) -> moorage_status {
    guard(|| {
        buffer.required("buffer")?.hold_until(required(fence, "fence")?.0.clone());
        Ok(())
    })
}

/// Notes that the work which `stream` has so far may touch the buffer, as a stream-ordered free does. It
/// is a use with nothing in it, except that it waits for no ticket.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_hold_for_stream(
    mut buffer: BufferMut,
    stream: StreamRef,
) -> moorage_status {
    guard(|| Ok(buffer.writable("buffer")?.hold_for_stream(stream.required()?)?))
}

/// Frees a buffer as safely as cudaFree and hipFree, or quarantines it if that fails.
/// moorage_pool_release_after_device says which streams count, and the cost. A graph's temporary can
/// then serve the later graphs of its pool, which it cannot after moorage_buffer_hold_for_device.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_free_after_device(buffer: OwnedBuffer) -> moorage_status {
    guard(|| {
        let Some(buffer) = buffer.0 else { return Ok(()) };
        let fences = fences_of_device(&buffer);
        buffer.drop_after(fences.clone().unwrap_or_else(|_| vec![abandoned_fence()]));
        Ok(fences.map(drop)?)
    })
}

/// Notes the work that every stream has so far as work on the buffer. A moorage_buffer_free after it is as
/// safe as cudaFree and hipFree. moorage_pool_release_after_device says which streams count, and the cost.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_hold_for_device(mut buffer: BufferMut) -> moorage_status {
    guard(|| hold_for_device(buffer.required("buffer")?))
}

#[cfg(test)]
mod tests {
    use moorage::backend::sim::Sim;
    use moorage::{Kind, Pool};

    use super::*;

    #[test]
    fn a_use_that_cannot_be_ended_quarantines_its_buffer() -> moorage::Result<()> {
        let sim = Sim::new();
        let pool = Pool::builder(sim.source(Kind::Device)?).build()?;
        let stream = sim.foreign_stream()?;
        let mut buffer = pool.alloc(4096)?;
        let address = buffer.address();
        let began = moorage_buffer_begin_use((&mut buffer).into(), StreamRef::leaked(&stream));
        assert_eq!(began, moorage_status::MOORAGE_OK);
        stream.synchronize()?;
        sim.enqueue(&stream, || ())?;

        sim.fail_nth(0);
        let ended = moorage_buffer_end_use((&mut buffer).into(), StreamRef::leaked(&stream));
        assert_eq!(ended, moorage_status::MOORAGE_DRIVER);
        drop(buffer);
        assert_ne!(pool.alloc(4096)?.address(), address);
        assert_eq!(pool.stats().quarantined, 4096);
        Ok(())
    }
}
