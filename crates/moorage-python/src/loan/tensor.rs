//! Lending a tensor, whose buffer belongs to the shim in `moorage/torch/shim`.

use std::ffi::c_void;

use moorage::pool::RangeLending;
use moorage::{Access, Buffer, Descriptor, Fence};
use pyo3::prelude::*;

use crate::error::invalid;

/// Gets the place of a `moorage_buffer *`, which is laid out as a buffer.
type Visitor = unsafe extern "C" fn(buffer: *const Buffer, context: *mut c_void);
/// The shim's `moorage_shim_visit`. Under its lock, it calls the visitor if it has a buffer there.
type Visit = unsafe extern "C" fn(address: usize, visitor: Visitor, context: *mut c_void);

#[derive(FromPyObject)]
pub(crate) struct TensorRange {
    /// The address of a [`Visit`].
    visit: usize,
    address: usize,
    pub(super) nbytes: usize,
}

impl TensorRange {
    pub(super) fn add_to_loan(
        &self,
        lending: &mut RangeLending,
        access: Access,
    ) -> moorage::Result<(Descriptor, Fence)> {
        let mut added = None;
        self.with_buffer(&mut |buffer| {
            let offset = self.address - buffer.address().0;
            // SAFETY: the loan is handed out after the earlier work, and nobody makes slices of tensors.
            added = Some(unsafe { lending.add(buffer, offset, self.nbytes, access) });
        });
        let reason = "Moorage did not place it; make it inside `moorage.torch.use(pool)`, or lend the \
                      buffer that it is a view of";
        added.unwrap_or_else(|| Err(invalid("tensor", reason)))
    }

    fn with_buffer(&self, mut work: &mut dyn FnMut(&Buffer)) {
        unsafe extern "C" fn visitor(buffer: *const Buffer, context: *mut c_void) {
            // SAFETY: the context is the one from below, and the shim's lock keeps the buffer.
            unsafe { (*context.cast::<&mut dyn FnMut(&Buffer)>())(&*buffer) }
        }

        // SAFETY: `moorage.torch` gives the address of that function, in a library that stays loaded.
        unsafe {
            let visit: Visit =
                std::mem::transmute(std::ptr::with_exposed_provenance::<()>(self.visit));
            visit(self.address, visitor, (&raw mut work).cast());
        }
    }
}
