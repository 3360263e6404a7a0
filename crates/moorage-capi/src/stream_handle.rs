//! How a stream crosses into C.
//!
//! C turns any `void *` into a `moorage_stream *`, and programs keep the driver's streams in those. So
//! a handle is checked before it is followed. Handles lie in one table, which makes that a comparison.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Mutex;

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

/// Its size is a power of two, for [`place_of`].
#[repr(align(32))]
struct Slot(UnsafeCell<Option<Stream>>);

// SAFETY: a slot is written only as its handle is made or destroyed, when no other call has it.
unsafe impl Sync for Slot {}

static TABLE: [Slot; TABLE_LEN] = [const { Slot(UnsafeCell::new(None)) }; TABLE_LEN];

/// Its lock is held to write the table.
static HANDLES: Mutex<Handles> = Mutex::new(Handles { made: 0, overflow: BTreeMap::new() });

struct Handles {
    /// Slots are taken in turn, so that a destroyed handle stays invalid for as long as can be.
    made: usize,
    /// The streams that found the table full, by their handles.
    overflow: BTreeMap<usize, Box<Stream>>,
}

/// The index of a slot of the table, and for any other address one beyond its end.
#[inline(always)]
fn place_of(handle: *const moorage_stream) -> usize {
    handle.addr().wrapping_sub(TABLE.as_ptr().addr()).rotate_right(size_of::<Slot>().ilog2())
}

/// Makes a handle, which lasts until [`take_stream`].
pub(crate) fn stream_handle(stream: Stream) -> *mut moorage_stream {
    let mut handles = lock(&HANDLES);
    for _ in 0..TABLE_LEN {
        let slot = &TABLE[handles.made % TABLE_LEN];
        handles.made += 1;
        // SAFETY: the lock keeps other writers out, and an empty slot has no handle.
        unsafe {
            if (*slot.0.get()).is_none() {
                slot.0.get().write(Some(stream));
                return std::ptr::from_ref(slot).cast_mut().cast();
            }
        }
    }
    let stream = Box::new(stream);
    let handle = &raw const *stream;
    handles.overflow.insert(handle.addr(), stream);
    handle.cast_mut().cast()
}

/// Ends a handle, if it is one.
///
/// No other call has it.
pub(crate) unsafe fn take_stream(handle: *mut moorage_stream) -> Option<Stream> {
    let mut handles = lock(&HANDLES);
    match TABLE.get(place_of(handle)) {
        // SAFETY: the caller's promise, and the lock.
        Some(slot) => unsafe { (*slot.0.get()).take() },
        None => handles.overflow.remove(&handle.addr()).map(|stream| *stream),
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
        unsafe { (*TABLE.get(place_of(self.0))?.0.get()).as_ref() }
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
        let handles = lock(&HANDLES);
        let stream =
            &raw const **handles.overflow.get(&self.0.addr()).ok_or_else(|| self.refusal())?;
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
        let is_live = |handle: *mut _| StreamRef(handle, PhantomData).required().is_ok();
        let handles: Vec<_> = (0..TABLE_LEN + 2).map(|_| stream_handle(stream.clone())).collect();
        assert!(handles.iter().all(|&it| is_live(it) && !is_live(it.wrapping_byte_add(8))));
        // SAFETY: no call has them.
        assert!(handles.iter().all(|&handle| unsafe { take_stream(handle) }.is_some()));
        assert!(!is_live(handles[TABLE_LEN + 1]) && !is_live(std::ptr::without_provenance_mut(2)));
        Ok(())
    }
}
