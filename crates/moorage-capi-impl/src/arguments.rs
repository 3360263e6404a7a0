//! Checking what C passes in, and filling what it gets back.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::buffer::adoption::Release;
use crate::status::{Failure, Outcome, guard, invalid, moorage_status};

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| invalid(format!("{name} is null")))
}

/// Runs the body of a function with one output, which is checked before anything happens.
#[inline(always)]
pub(crate) fn give<T>(
    out: Option<&mut MaybeUninit<T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> moorage_status {
    guard(
        #[inline(always)]
        || {
            let out = required(out, "the output")?;
            out.write(body()?);
            Ok(())
        },
    )
}

/// As [`give`], for a new handle.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> moorage_status {
    give(out, || body().map(handle))
}

pub(crate) fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Fills an output that may be null.
pub(crate) fn offer<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    out.map(|out| out.write(value));
}

/// `pointer` is null or a C string that outlives the result.
pub(crate) unsafe fn text<'a>(pointer: *const c_char) -> Outcome<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| invalid("a string is not UTF-8"))
}

#[inline]
fn checked(pointer: *const c_void, len: usize) -> Outcome<*mut [u8]> {
    match len {
        0 => Ok(std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0)),
        _ if pointer.is_null() || len > isize::MAX as usize => {
            Err(invalid(format!("{len} bytes at {pointer:p} are no array")))
        }
        _ => Ok(std::ptr::slice_from_raw_parts_mut(pointer.cast_mut().cast(), len)),
    }
}

/// `pointer` is null, or has `len` bytes that nothing writes while the result lives.
pub(crate) unsafe fn bytes<'a>(pointer: *const c_void, len: usize) -> Outcome<&'a [u8]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { &*checked(pointer, len)? })
}

/// `pointer` is null, or has `len` bytes that nothing else uses while the result lives.
pub(crate) unsafe fn bytes_mut<'a>(pointer: *mut c_void, len: usize) -> Outcome<&'a mut [u8]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { &mut *checked(pointer, len)? })
}

/// The size that a versioned struct states in its first field, to which `pointer` must point.
unsafe fn stated_size<T>(pointer: *const T) -> Outcome<usize> {
    // SAFETY: the caller's promise.
    let size = *required(unsafe { pointer.cast::<usize>().as_ref() }, "a struct")?;
    let plausible =
        (size_of::<usize>()..=4096).contains(&size) && size.is_multiple_of(size_of::<usize>());
    if plausible {
        Ok(size)
    } else {
        Err(invalid(format!("struct_size is {size}; set it to the struct's sizeof")))
    }
}

pub(crate) fn unknown_field() -> Failure {
    invalid("a struct sets a field that this release of Moorage does not know")
}

/// Reads a struct of any release. Fields that it lacks are zero, and so are all if it is null.
///
/// `T` starts with its size and is valid when zero. `pointer` is null, or has that many bytes.
pub(crate) unsafe fn read_versioned<T>(pointer: *const T) -> Outcome<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise.
    unsafe {
        if !pointer.is_null() {
            let size = stated_size(pointer)?;
            let known = size.min(size_of::<T>());
            if bytes(pointer.byte_add(known).cast(), size - known)?.iter().any(|&byte| byte != 0) {
                return Err(unknown_field());
            }
            value.as_mut_ptr().cast::<u8>().copy_from(pointer.cast(), known);
        }
        Ok(value.assume_init())
    }
}

/// Fills as much of a struct as its release has, and zeroes what this one does not know.
///
/// `T` starts with its size. `pointer` is null, or has that many bytes.
pub(crate) unsafe fn write_versioned<T>(pointer: *mut T, value: &T) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        let size = stated_size(pointer)?;
        pointer.cast::<u8>().write_bytes(0, size);
        pointer.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        pointer.cast::<usize>().write(size);
    }
    Ok(())
}

/// Negative means for ever.
pub(crate) fn timeout(milliseconds: i64) -> Duration {
    milliseconds.try_into().map_or(Duration::MAX, Duration::from_millis)
}

/// Applies an option unless it is zero, which stands for its default.
pub(crate) fn unless_zero<B>(builder: B, value: usize, apply: impl FnOnce(B, usize) -> B) -> B {
    if value == 0 { builder } else { apply(builder, value) }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A pointer that only a user's callbacks look behind.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context(pub(crate) *mut c_void);

// SAFETY: the header says that callbacks may run on any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// A method, so that closures capture the wrapper and not its field.
    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}

/// A user's table of callbacks. Its context is released once nothing can call them any more.
#[derive(Debug)]
pub(crate) struct Callbacks<T> {
    table: T,
    _context: Release,
}

// SAFETY: the promise of `new`.
unsafe impl<T> Send for Callbacks<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Callbacks<T> {}

impl<T> Callbacks<T> {
    /// The callbacks may run on any thread, and no other pointer in `table` is followed again.
    pub(crate) unsafe fn new(
        context: *mut c_void,
        release: Option<unsafe extern "C" fn(*mut c_void)>,
        table: T,
    ) -> Arc<Self> {
        let context = Release::of(context);
        context.clone().arm(release);
        Arc::new(Self { table, _context: context })
    }
}

impl<T> Deref for Callbacks<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.table
    }
}

/// `pointer` is null, or has `count` elements that nothing writes while the result lives.
pub(crate) unsafe fn array<'a, T>(pointer: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if pointer.is_null() || std::alloc::Layout::array::<T>(count).is_err() {
        return Err(invalid(format!("{name} at {pointer:p} is no array of {count}")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}
