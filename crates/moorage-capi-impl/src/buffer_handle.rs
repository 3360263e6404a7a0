//! How a buffer crosses into C. A `Buffer` is one pointer, so that pointer is the handle, and an
//! allocation needs no box. The header calls all three types here `moorage_buffer *`.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::NonNull;

use moorage::Buffer;

use crate::arguments::required;
use crate::status::Outcome;

/// A buffer that changes hands, or null.
#[derive(Debug)]
#[repr(transparent)]
pub struct OwnedBuffer(pub(crate) Option<Buffer>);

/// A buffer that a call shares with others, or null.
#[derive(Debug)]
#[repr(transparent)]
pub struct BufferRef<'a>(Option<NonNull<c_void>>, PhantomData<&'a Buffer>);

/// A buffer that a call has to itself, or null.
#[derive(Debug)]
#[repr(transparent)]
pub struct BufferMut<'a>(Option<NonNull<c_void>>, PhantomData<&'a mut Buffer>);

impl From<Buffer> for OwnedBuffer {
    #[inline(always)]
    fn from(buffer: Buffer) -> Self {
        Self(Some(buffer))
    }
}

impl<'a> From<&'a Buffer> for BufferRef<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        // SAFETY: a buffer is laid out as a pointer.
        Self(unsafe { std::mem::transmute_copy(buffer) }, PhantomData)
    }
}

impl<'a> From<&'a mut Buffer> for BufferMut<'a> {
    fn from(buffer: &'a mut Buffer) -> Self {
        Self(BufferRef::from(&*buffer).0, PhantomData)
    }
}

impl BufferRef<'_> {
    #[inline(always)]
    pub(crate) fn optional(&self) -> Option<&Buffer> {
        // SAFETY: a buffer is laid out as a pointer, and this one is a live buffer's.
        self.0.as_ref().map(|pointer| unsafe { &*std::ptr::from_ref(pointer).cast() })
    }

    pub(crate) fn required(&self, name: &str) -> Outcome<&Buffer> {
        required(self.optional(), name)
    }
}

impl BufferMut<'_> {
    /// The caller's handle stays as it is, so the result must not be assigned to or swapped.
    pub(crate) fn required(&mut self, name: &str) -> Outcome<&mut Buffer> {
        // SAFETY: a buffer is laid out as a pointer, and this one is of a buffer that no other call has.
        Ok(unsafe { &mut *std::ptr::from_mut(required(self.0.as_mut(), name)?).cast() })
    }

    /// Whether both are one buffer, which Rust must not borrow twice.
    pub(crate) fn is(&self, other: &BufferRef) -> bool {
        self.0.is_some() && self.0 == other.0
    }
}
