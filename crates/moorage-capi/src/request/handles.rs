//! Arrays of buffers' handles, going in and coming out.

use std::mem::ManuallyDrop;

use moorage::Buffer;

use crate::arguments::array;
use crate::buffer_handle::OwnedBuffer;
use crate::status::{Outcome, invalid};

/// What a handle points to in C, for arrays of them. The header declares it by itself.
#[derive(Debug)]
pub struct moorage_buffer;

pub(super) fn handle_of(buffer: &Buffer) -> *const moorage_buffer {
    // SAFETY: a buffer is laid out as its handle.
    unsafe { std::mem::transmute_copy(buffer) }
}

/// Buffers whose handles stay the caller's.
#[derive(Debug)]
pub(super) struct Listed(Vec<ManuallyDrop<Buffer>>);

impl Listed {
    /// `handles` is null, or has `count` elements. Each is null or a handle that outlives the result.
    pub(super) unsafe fn new(
        handles: *const *const moorage_buffer,
        count: usize,
        name: &str,
    ) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let handles = unsafe { array(handles, count, name) }?;
        if let Some(at) = handles.iter().position(|handle| handle.is_null()) {
            return Err(invalid(format!("{name}[{at}] is null")));
        }
        // SAFETY: a buffer is laid out as its handle, and these copies are never dropped.
        Ok(Self(handles.iter().map(|handle| unsafe { std::mem::transmute_copy(handle) }).collect()))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Buffer> {
        self.0.iter().map(|buffer| &**buffer)
    }

    /// The call has these buffers to itself, and [`check_exclusive`](Self::check_exclusive) has passed.
    pub(super) unsafe fn iter_mut(&mut self) -> impl Iterator<Item = &mut Buffer> {
        self.0.iter_mut().map(|buffer| &mut **buffer)
    }

    /// As [`iter_mut`](Self::iter_mut). The caller gives up the handles, or else forgets the result.
    pub(super) unsafe fn into_owned(self) -> Vec<Buffer> {
        self.0.into_iter().map(ManuallyDrop::into_inner).collect()
    }

    pub(super) const fn none() -> Self {
        Self(Vec::new())
    }

    fn handles(&self) -> impl Iterator<Item = usize> {
        self.iter().map(|buffer| handle_of(buffer).addr())
    }

    /// Checks that none of these buffers is listed twice, or is among `others`.
    pub(super) fn check_exclusive(&self, name: &str, others: &Self) -> Outcome {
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
