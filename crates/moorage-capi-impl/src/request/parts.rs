//! Buffers that are parts of one block.
//!
//! C may keep an input and an output in one variable, so these take raw pointers.

use std::mem::MaybeUninit;

use moorage::Buffer;

use super::handles::{Listed, check_room, hand_out};
use crate::arguments::{offer, required};
use crate::buffer_handle::OwnedBuffer;
use crate::status::{Outcome, guard, invalid, moorage_status};

/// `buffer` is null, or points to null or a handle.
unsafe fn place_of<'a>(buffer: *mut OwnedBuffer) -> Outcome<&'a mut OwnedBuffer> {
    // SAFETY: the caller's promise.
    required(unsafe { buffer.as_mut() }, "buffer")
}

/// Splits `*buffer` into parts of `size` bytes, of which the last may be shorter, and sets it to null.
/// `parts` has room for `capacity`, and `count`, which may be null, gets how many there are.
///
/// A part is a buffer like any other. It waits for the work so far, and from now on only for its own.
/// The block goes back to its pool when all its parts are freed. Ask the parts anew for their keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_split(
    buffer: *mut OwnedBuffer,
    size: usize,
    parts: *mut OwnedBuffer,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        check_room(parts, capacity, "parts")?;
        // SAFETY: `buffer` is null, or points to null or a handle.
        let place = unsafe { place_of(buffer) }?;
        let whole = required(place.0.as_ref(), "*buffer")?.len();
        let needed = if size == 0 { 0 } else { whole.div_ceil(size).max(1) };
        if needed > capacity {
            return Err(invalid(format!(
                "it makes {needed} parts, and the capacity is {capacity}"
            )));
        }
        let made = place.take_writable()?.split(size).map_err(|refused| {
            *place = refused.value.into();
            refused.cause
        })?;
        offer(count, made.len());
        // SAFETY: they are `needed` in number, which is within the capacity.
        unsafe { hand_out(parts, made) };
        Ok(())
    })
}

/// As moorage_buffer_split, in two. `*buffer` becomes the part before `offset`, and `*rest` the other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_split_at(
    buffer: *mut OwnedBuffer,
    offset: usize,
    rest: *mut OwnedBuffer,
) -> moorage_status {
    guard(|| {
        check_room(rest, 1, "rest")?;
        if buffer == rest {
            return Err(invalid("buffer and rest are one variable, which cannot hold both parts"));
        }
        // SAFETY: `buffer` is null, or points to null or a handle.
        let place = unsafe { place_of(buffer) }?;
        let split = place.take_writable()?.split_at(offset);
        let (first, second) = split.map_err(|refused| {
            *place = refused.value.into();
            refused.cause
        })?;
        *place = first.into();
        // SAFETY: `rest` has room for a handle.
        unsafe { rest.write(second.into()) };
        Ok(())
    })
}

/// Makes neighbouring parts one buffer again, and sets each of `parts` to null. They must be in order,
/// with none missing between. It does not block: the buffer waits for the work on all of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_join(
    parts: *mut OwnedBuffer,
    count: usize,
    buffer: *mut OwnedBuffer,
) -> moorage_status {
    guard(|| {
        check_room(buffer, 1, "the output")?;
        // SAFETY: `parts` has `count` handles.
        let listed = unsafe { Listed::new(parts.cast(), count, "parts") }?;
        listed.check_writable(&Listed::none())?;
        // SAFETY: they differ. On success their handles are cleared, and otherwise they are forgotten.
        let whole = Buffer::join(unsafe { listed.into_owned() }).map_err(|refused| {
            refused.value.into_iter().for_each(std::mem::forget);
            refused.cause
        })?;
        // SAFETY: `parts` has `count` handles, and `buffer` has room for one.
        unsafe {
            (0..count).for_each(|at| parts.add(at).write(OwnedBuffer(None)));
            buffer.write(whole.into());
        }
        Ok(())
    })
}
