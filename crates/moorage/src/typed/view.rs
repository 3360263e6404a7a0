//! Bounds-checked parts of an array.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::error::{Error, Result};
use crate::pool::{Buffer, ReadGuard, UseGuard};
use crate::stream::{Stream, zeroed_vec};

/// Some elements of an [`Array`](super::Array), to read.
#[derive(Clone, Debug)]
pub struct View<'a, T> {
    buffer: &'a Buffer,
    bytes: Range<usize>,
    element: PhantomData<T>,
}

/// Some elements of an [`Array`](super::Array), to write.
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    buffer: &'a mut Buffer,
    bytes: Range<usize>,
    element: PhantomData<T>,
}

fn bytes_of<T>(elements: Range<usize>) -> Range<usize> {
    elements.start * size_of::<T>()..elements.end * size_of::<T>()
}

fn check_same_len(ours: usize, theirs: usize) -> Result<()> {
    if ours == theirs {
        return Ok(());
    }
    Err(Error::invalid("length", format!("{theirs} elements do not match the array's {ours}")))
}

impl<'a, T: Pod> View<'a, T> {
    pub(super) fn new(buffer: &'a Buffer, elements: Range<usize>) -> Self {
        Self { buffer, bytes: bytes_of::<T>(elements), element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / size_of::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// As [`Buffer::read_on`], with the address of its first element.
    pub fn read_on(&self, stream: &'a Stream) -> Result<ReadGuard<'a>> {
        self.buffer.read_on(stream)?.narrow(self.bytes.clone())
    }

    /// As [`Buffer::as_slice`]: its elements, once all work that may write the array has finished.
    pub fn as_slice(&self) -> Result<&'a [T]> {
        Ok(bytemuck::cast_slice(&self.buffer.as_slice()?[self.bytes.clone()]))
    }

    /// Copies its elements to a slice of the same length. Blocks until they have arrived.
    pub fn download(&self, elements: &mut [T], stream: &Stream) -> Result<()> {
        check_same_len(self.len(), elements.len())?;
        self.buffer.download(self.bytes.start, bytemuck::cast_slice_mut(elements), stream)
    }

    /// A copy of its elements. Blocks until they have arrived.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut elements = zeroed_vec(self.len())?;
        self.download(&mut elements, stream).map(|()| elements)
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    pub(super) fn new(buffer: &'a mut Buffer, elements: Range<usize>) -> Self {
        Self { buffer, bytes: bytes_of::<T>(elements), element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / size_of::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// As [`Buffer::use_on`], with the address of its first element.
    pub fn use_on<'b>(&'b mut self, stream: &'b Stream) -> Result<UseGuard<'b>> {
        self.buffer.use_on(stream)?.narrow(self.bytes.clone())
    }

    /// As [`Buffer::as_mut_slice`]: its elements, once all work on the array has finished.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        Ok(bytemuck::cast_slice_mut(&mut self.buffer.as_mut_slice()?[self.bytes.clone()]))
    }

    /// Replaces its elements with as many others. Blocks until they have arrived.
    pub fn upload(&mut self, elements: &[T], stream: &Stream) -> Result<()> {
        check_same_len(self.len(), elements.len())?;
        self.buffer.upload(self.bytes.start, bytemuck::cast_slice(elements), stream)
    }

    /// Copies as many elements from another array, asynchronously.
    pub fn copy_from(&mut self, source: &View<T>, stream: &Stream) -> Result<()> {
        check_same_len(self.len(), source.len())?;
        self.buffer.copy_range_from(self.bytes.start, source.buffer, source.bytes.clone(), stream)
    }

    /// Zeroes its elements, asynchronously.
    pub fn zero(&mut self, stream: &Stream) -> Result<()> {
        self.buffer.fill_range(self.bytes.clone(), 0, stream)
    }
}
