//! Arrays of buffers' handles, going in and coming out.

use std::mem::ManuallyDrop;

use moorage::Buffer;

use crate::arguments::array;
use crate::buffer_handle::OwnedBuffer;
use crate::status::{Failure, Outcome, invalid, moorage_status};

/// What a handle points to in C, for arrays of them. The header declares it by itself.
#[derive(Debug)]
pub struct moorage_buffer;

pub(super) fn handle_of(buffer: &Buffer) -> *const moorage_buffer {
    // SAFETY: a buffer is laid out as its handle.
    unsafe { std::mem::transmute_copy(buffer) }
}

/// Buffers whose handles stay the caller's.
#[derive(Debug)]
pub(super) struct Listed {
    buffers: Vec<ManuallyDrop<Buffer>>,
    /// The array's name, for errors.
    name: &'static str,
}

impl Listed {
    /// `handles` is null, or has `count` elements. Each is null or a handle that outlives the result.
    pub(super) unsafe fn new(
        handles: *const *const moorage_buffer,
        count: usize,
        name: &'static str,
    ) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let handles = unsafe { array(handles, count, name) }?;
        if let Some(at) = handles.iter().position(|handle| handle.is_null()) {
            return Err(invalid(format!("{name}[{at}] is null")));
        }
        // SAFETY: a buffer is laid out as its handle, and these copies are never dropped.
        let buffers = handles.iter().map(|handle| unsafe { std::mem::transmute_copy(handle) });
        Ok(Self { buffers: buffers.collect(), name })
    }

    pub(super) const fn none() -> Self {
        Self { buffers: Vec::new(), name: "" }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Buffer> {
        self.buffers.iter().map(|buffer| &**buffer)
    }

    /// The call has these buffers to itself, and [`check_writable`](Self::check_writable) has passed.
    pub(super) unsafe fn iter_mut(&mut self) -> impl Iterator<Item = &mut Buffer> {
        self.buffers.iter_mut().map(|buffer| &mut **buffer)
    }

    /// As [`iter_mut`](Self::iter_mut). The caller gives up the handles, or else forgets the result.
    pub(super) unsafe fn into_owned(self) -> Vec<Buffer> {
        self.buffers.into_iter().map(ManuallyDrop::into_inner).collect()
    }

    /// Checks what the borrow checker would, for a call that writes these buffers and reads `read`.
    pub(super) fn check_writable(&self, read: &Self) -> Outcome {
        self.check_exclusive(read)?;
        self.refuse_open(Buffer::has_open_use)?;
        read.refuse_open(Buffer::has_open_write)
    }

    fn refuse_open(&self, is_open: fn(&Buffer) -> bool) -> Outcome {
        let Some(at) = self.iter().position(is_open) else { return Ok(()) };
        let message = format!("{}[{at}] has a use that has not ended", self.name);
        Err(Failure(moorage_status::MOORAGE_BUSY, message))
    }

    fn handles(&self) -> impl Iterator<Item = usize> {
        self.iter().map(|buffer| handle_of(buffer).addr())
    }

    /// Checks that none of these buffers is listed twice, or is among `others`.
    fn check_exclusive(&self, others: &Self) -> Outcome {
        let name = self.name;
        let mut sorted: Vec<(usize, usize)> = self.handles().zip(0..).collect();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            let (first, second) = (pair[0].1, pair[1].1);
            return Err(invalid(format!(
                "{name}[{first}] and {name}[{second}] are the same buffer"
            )));
        }
        let find = |other| sorted.binary_search_by_key(&other, |&(handle, _)| handle).ok();
        match others.handles().find_map(find) {
            Some(found) => {
                let at = sorted[found].1;
                Err(invalid(format!("{name}[{at}] is also among the buffers that are only read")))
            }
            None => Ok(()),
        }
    }
}

/// Checks an output array before anything happens.
pub(super) fn check_room(handles: *mut OwnedBuffer, count: usize, name: &str) -> Outcome {
    if handles.is_null() && count != 0 { Err(invalid(format!("{name} is null"))) } else { Ok(()) }
}

/// `handles` has room for `buffers`.
pub(super) unsafe fn hand_out(handles: *mut OwnedBuffer, buffers: Vec<Buffer>) {
    for (at, buffer) in buffers.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { handles.add(at).write(buffer.into()) };
    }
}
