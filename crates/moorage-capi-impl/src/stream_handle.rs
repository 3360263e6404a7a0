//! How a stream crosses into C.
//!
//! C turns any `void *` into a `moorage_stream *`, and programs keep the driver's streams in those. So
//! a handle is checked before it is followed. Handles lie in one table, which makes that a comparison.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use moorage::Stream;

use crate::arguments::{lock, required};
use crate::status::{Failure, Outcome, invalid};

const TABLE_LEN: usize = 1024;

/// What a handle points at, as far as C knows.
#[derive(Debug)]
pub struct moorage_stream;

/// An argument that should be a stream or null. The header calls it `const moorage_stream *`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct StreamRef<'a>(*const moorage_stream, PhantomData<&'a Stream>);

#[repr(C, align(32))]
struct Slot {
    stream: UnsafeCell<Option<Stream>>,
    /// Set from before `stream` is filled until after it is emptied.
    is_taken: AtomicBool,
}

const _: () = assert!(size_of::<Slot>().is_power_of_two(), "`place_of` divides by rotating");

// SAFETY: a slot is written only as its handle is made or destroyed, when no other call has it.
unsafe impl Sync for Slot {}

/// It has no lock, which a forked child could inherit held.
static TABLE: [Slot; TABLE_LEN] =
    [const { Slot { stream: UnsafeCell::new(None), is_taken: AtomicBool::new(false) } }; TABLE_LEN];

/// Slots are taken in turn, so that a destroyed handle stays invalid for as long as can be.
static TURN: AtomicUsize = AtomicUsize::new(0);

/// The streams that found the table full, by their handles.
static OVERFLOW: Mutex<BTreeMap<usize, Box<Stream>>> = Mutex::new(BTreeMap::new());

/// The index of a slot of the table, and for any other address one beyond its end.
#[inline(always)]
fn place_of(handle: *const moorage_stream) -> usize {
    handle.addr().wrapping_sub(TABLE.as_ptr().addr()).rotate_right(size_of::<Slot>().ilog2())
}

/// Makes a handle, which lasts until [`take_stream`].
pub(crate) fn stream_handle(stream: Stream) -> *mut moorage_stream {
    let mut in_turn = (0..TABLE_LEN).map(|_| &TABLE[TURN.fetch_add(1, Relaxed) % TABLE_LEN]);
    if let Some(slot) = in_turn.find(|slot| !slot.is_taken.swap(true, Acquire)) {
        // SAFETY: this thread has just taken the slot, which has no handle yet.
        unsafe { slot.stream.get().write(Some(stream)) };
        return std::ptr::from_ref(slot).cast_mut().cast();
    }
    let stream = Box::new(stream);
    let handle = &raw const *stream;
    lock(&OVERFLOW).insert(handle.addr(), stream);
    handle.cast_mut().cast()
}

/// Ends a handle, if it is one.
///
/// No other call has it.
pub(crate) unsafe fn take_stream(handle: *mut moorage_stream) -> Option<Stream> {
    match TABLE.get(place_of(handle)) {
        Some(slot) => {
            // SAFETY: the caller's promise.
            let stream = unsafe { (*slot.stream.get()).take() }?;
            slot.is_taken.store(false, Release);
            Some(stream)
        }
        None if handle.is_null() => None,
        None => lock(&OVERFLOW).remove(&handle.addr()).map(|stream| *stream),
    }
}

impl<'a> StreamRef<'a> {
    pub(crate) const NULL: Self = Self(std::ptr::null(), PhantomData);

    #[cfg(test)]
    pub(crate) fn leaked(stream: &Stream) -> Self {
        Self(stream_handle(stream.clone()), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// The stream, where that takes no lock to tell.
    #[inline(always)]
    pub(crate) fn in_table(self) -> Option<&'a Stream> {
        // SAFETY: C destroys no handle while a call has it.
        unsafe { (*TABLE.get(place_of(self.0))?.stream.get()).as_ref() }
    }

    #[inline(always)]
    pub(crate) fn optional(self) -> Outcome<Option<&'a Stream>> {
        if self.is_null() {
            return Ok(None);
        }
        self.in_table().map_or_else(|| self.in_overflow(), Ok).map(Some)
    }

    #[cold]
    fn in_overflow(self) -> Outcome<&'a Stream> {
        let overflow = lock(&OVERFLOW);
        let stream = &raw const **overflow.get(&self.0.addr()).ok_or_else(|| self.refusal())?;
        // SAFETY: the box stays until its handle is destroyed, which is not while a call has it.
        Ok(unsafe { &*stream })
    }

    pub(crate) fn required(self) -> Outcome<&'a Stream> {
        required(self.optional()?, "stream")
    }

    fn refusal(self) -> Failure {
        invalid(format!(
            "{:p} is no moorage_stream, or has been destroyed; a driver's stream needs \
             moorage_stream_wrap",
            self.0
        ))
    }
}

#[cfg(test)]
mod tests {
    use moorage::backend::sim::Sim;

    use super::*;

    #[test]
    fn only_live_handles_are_followed_however_many_there_are() -> moorage::Result<()> {
        let stream = Sim::new().stream()?;
        // A forked child may find the lock held, and must not need it.
        let held = lock(&OVERFLOW);
        for (handle, is_one) in
            [(stream_handle(stream.clone()), true), (std::ptr::null_mut(), false)]
        {
            // SAFETY: no call has it.
            assert_eq!(unsafe { take_stream(handle) }.is_some(), is_one);
        }
        drop(held);

        let is_live = |handle: *mut _| StreamRef(handle, PhantomData).required().is_ok();
        let handles: Vec<_> = (0..TABLE_LEN + 2).map(|_| stream_handle(stream.clone())).collect();
        assert!(handles.iter().all(|&it| is_live(it) && !is_live(it.wrapping_byte_add(8))));
        // SAFETY: no call has them.
        assert!(handles.iter().all(|&handle| unsafe { take_stream(handle) }.is_some()));
        assert!(!is_live(handles[TABLE_LEN + 1]) && !is_live(std::ptr::without_provenance_mut(2)));
        Ok(())
    }
}
