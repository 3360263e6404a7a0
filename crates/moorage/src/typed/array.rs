//! A typed buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::view::{View, ViewMut};
use crate::error::{Error, Rejected, Result, byte_count, resolve_range};
use crate::pool::{Buffer, Pool, ReadGuard, Request, UseGuard};
use crate::stream::{Fence, Stream};

/// Elements of `T` in any pool's memory. It moves and is never copied, and drops as a [`Buffer`].
///
/// ```
/// use moorage::{Device, Kind, Pool, typed::Array};
///
/// let gpu = Device::open("sim")?;
/// let (pool, stream) = (Pool::builder(gpu.source(Kind::Device)?).build()?, gpu.stream()?);
/// let mut array = Array::<u32>::zeroed(&pool, 4, &stream)?;
/// array.view_mut(1..3)?.upload(&[7, 8], &stream)?;
/// assert_eq!(array.to_vec(&stream)?, [0, 7, 8, 0]);
/// # Ok::<(), moorage::Error>(())
/// ```
///
/// No pointer of its own outlives a move:
///
/// ```compile_fail,E0382
/// fn moved(array: moorage::typed::Array<u32>) {
///     drop(array);
///     array.as_ptr();
/// }
/// ```
pub struct Array<T> {
    buffer: Buffer,
    element: PhantomData<T>,
}

impl<T: Pod> Array<T> {
    /// `len` elements, which `stream` zeroes.
    ///
    /// # Errors
    ///
    /// [`Error::Overflow`] if the elements would not fit in the address space, and [`Error::Invalid`]
    /// if `T` has no size. Otherwise those of [`Pool::alloc`] and [`Buffer::fill`].
    pub fn zeroed(pool: &Pool, len: usize, stream: &Stream) -> Result<Self> {
        let mut array = Self::unspecified(pool, len, |request| request.on(stream))?;
        array.buffer.fill(0, stream)?;
        Ok(array)
    }

    /// A copy of `elements`. Blocks until they have arrived.
    pub fn from_slice(pool: &Pool, elements: &[T], stream: &Stream) -> Result<Self> {
        let mut array = Self::unspecified(pool, elements.len(), |it| it.on(stream).lasting())?;
        array.upload(elements, stream)?;
        Ok(array)
    }

    /// The bytes of `buffer` as elements: the inverse of [`into_buffer`](Self::into_buffer).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the buffer is aligned for `T` and has a whole number of them.
    pub fn from_buffer(buffer: Buffer) -> Result<Self, Rejected<Buffer>> {
        match Self::check_fits(&buffer) {
            Ok(()) => Ok(Self { buffer, element: PhantomData }),
            Err(cause) => Err(Rejected { value: buffer, cause }),
        }
    }

    fn check_fits(buffer: &Buffer) -> Result<()> {
        let (size, alignment) = (element_size::<T>()?, align_of::<T>());
        let (len, address) = (buffer.len(), buffer.address());
        let reason = if !len.is_multiple_of(size) {
            format!("its {len} bytes are no whole number of elements of {size}")
        } else if !address.0.is_multiple_of(alignment) {
            format!("it starts at {address}, and an element is aligned to {alignment}")
        } else {
            return Ok(());
        };
        Err(Error::invalid("buffer", reason))
    }

    fn unspecified<'a>(
        pool: &Pool,
        len: usize,
        options: impl FnOnce(Request<'a>) -> Request<'a>,
    ) -> Result<Self> {
        let request = Request::new(byte_count(len, element_size::<T>()?)?).aligned(align_of::<T>());
        let buffer = pool.alloc_with(options(request))?;
        Ok(Self { buffer, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.buffer.len() / size_of::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The address of the first element, until the next resize. Kernels that get it must be
    /// launched under [`use_on`](Self::use_on) or [`read_on`](Self::read_on).
    pub fn as_ptr(&self) -> *const T {
        self.buffer.address().as_ptr()
    }

    /// As [`as_ptr`](Self::as_ptr), for kernels that write.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.buffer.address().as_ptr()
    }

    /// As [`Buffer::use_on`].
    pub fn use_on<'a>(&'a mut self, stream: &'a Stream) -> Result<UseGuard<'a>> {
        self.buffer.use_on(stream)
    }

    /// As [`Buffer::read_on`].
    pub fn read_on<'a>(&'a self, stream: &'a Stream) -> Result<ReadGuard<'a>> {
        self.buffer.read_on(stream)
    }

    /// As [`Buffer::as_slice`]: an error if the CPU cannot reach the memory.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.buffer.as_slice().map(bytemuck::cast_slice)
    }

    /// As [`Buffer::as_mut_slice`].
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.buffer.as_mut_slice().map(bytemuck::cast_slice_mut)
    }

    /// As [`Buffer::try_as_slice`].
    pub fn try_as_slice(&self) -> Result<&[T]> {
        self.buffer.try_as_slice().map(bytemuck::cast_slice)
    }

    /// As [`Buffer::try_as_mut_slice`].
    pub fn try_as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.buffer.try_as_mut_slice().map(bytemuck::cast_slice_mut)
    }

    /// As [`Buffer::wait`].
    pub fn wait(&mut self) -> Result<()> {
        self.buffer.wait()
    }

    /// As [`Buffer::hold_until`].
    pub fn hold_until(&mut self, fence: Fence) {
        self.buffer.hold_until(fence);
    }

    /// Some of the elements, to read. A range outside the array is an error.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        Ok(View::new(&self.buffer, resolve_range(range, self.len())?))
    }

    /// Some of the elements, to write. A range outside the array is an error.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        let range = resolve_range(range, self.len())?;
        Ok(ViewMut::new(&mut self.buffer, range))
    }

    /// Replaces all elements with as many others. Blocks until they have arrived.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the lengths differ, and nothing is copied. Otherwise those of
    /// [`Buffer::upload`].
    pub fn upload(&mut self, elements: &[T], stream: &Stream) -> Result<()> {
        self.view_mut(..)?.upload(elements, stream)
    }

    /// Copies all elements to a slice of the same length. Blocks until they have arrived.
    pub fn download(&self, elements: &mut [T], stream: &Stream) -> Result<()> {
        self.view(..)?.download(elements, stream)
    }

    /// A copy of all elements. Blocks until they have arrived.
    ///
    /// # Errors
    ///
    /// [`Error::Exhausted`] if the host has no room for the vector. Otherwise those of
    /// [`Buffer::download`].
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        self.view(..)?.to_vec(stream)
    }

    /// Moves to a new buffer of `len` elements, asynchronously. It keeps those that fit and zeroes
    /// the new ones.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] unless its buffer came from a [`Pool`], and otherwise those of
    /// [`Pool::alloc`]. The array is then as it was.
    pub fn resize(&mut self, len: usize, stream: &Stream) -> Result<()> {
        if len != self.len() {
            let bytes = byte_count(len, size_of::<T>())?;
            let mut moved = self.buffer.alloc_beside(bytes, align_of::<T>(), stream)?;
            let kept = moved.len().min(self.buffer.len());
            moved.copy_range_from(0, &self.buffer, 0..kept, stream)?;
            moved.fill_range(kept..moved.len(), 0, stream)?;
            self.buffer = moved;
        }
        Ok(())
    }

    /// Its bytes.
    pub fn as_buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Its bytes, as for lending.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

fn element_size<T>() -> Result<usize> {
    match size_of::<T>() {
        0 => Err(Error::invalid("element type", "it has no size")),
        size => Ok(size),
    }
}

impl<T> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Array").field(&std::any::type_name::<T>()).field(&self.buffer).finish()
    }
}
