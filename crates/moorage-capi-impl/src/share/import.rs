//! Another process's loan, mapped into this one.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;

use moorage::memory::Span;
use moorage::share::Import;

use crate::arguments::{bytes, bytes_mut, create, give, required, timeout};
use crate::buffer_handle::{BufferMut, BufferRef};
use crate::descriptor::moorage_descriptor;
use crate::device::moorage_source;
use crate::status::{Outcome, destroy, guard, moorage_status};
use crate::stream::fence::moorage_fence;
use crate::stream_handle::StreamRef;

/// The bytes of a loan from a shareable pool, mapped with no copy. The owner does not get its buffer
/// back while this lives. A forked child does not have the mapping, and may only destroy the handle.
#[derive(Debug)]
pub struct moorage_import(Import);

fn range_in(span: Span, offset: usize, size: usize) -> Outcome<Range<usize>> {
    Ok(span.part(offset, size).map(|_| offset..offset + size)?)
}

/// Maps the range of a loan's descriptor, or of a part of that, for the device of `source`, which
/// supplies the same kind of memory as the owner's. It is read-only unless the descriptor allows more.
/// It waits for the owner's pool to answer, for ever if `timeout_ms` is negative.
///
/// No copy between an import and the buffer that lent it may have the same bytes on both sides.
///
/// A loan that has ended is MOORAGE_INVALID, and an owner that is gone MOORAGE_UNAVAILABLE.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_import_open(
    descriptor: Option<&moorage_descriptor>,
    source: Option<&moorage_source>,
    timeout_ms: i64,
    imported: Option<&mut MaybeUninit<*mut moorage_import>>,
) -> moorage_status {
    create(imported, || {
        let (descriptor, source) =
            (required(descriptor, "descriptor")?, required(source, "source")?);
        // SAFETY: the comment above asks for a loan's descriptor, and those of the copies that nobody
        // else uses their bytes.
        let opened = unsafe { Import::open_timeout(&descriptor.0, &source.0, timeout(timeout_ms)) };
        Ok(moorage_import(opened?))
    })
}

/// Waits for the import's work on streams, unmaps it, and gives the owner up to a second to take note.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_import_destroy(imported: Option<Box<moorage_import>>) {
    destroy(imported);
}

/// Where it starts in this process. Give the fence of your own work there to
/// moorage_import_hold_until. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_import_address(imported: Option<&moorage_import>) -> *mut c_void {
    imported.map_or(std::ptr::null_mut(), |import| import.0.span().address.as_ptr())
}

/// How many bytes it has. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_import_size(imported: Option<&moorage_import>) -> usize {
    imported.map_or(0, |import| import.0.len())
}

/// Its MOORAGE_ACCESS rights. Null gives none.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_import_access(imported: Option<&moorage_import>) -> u32 {
    imported.map_or(0, |import| import.0.access().bits().into())
}

/// Whether the owner's process or pool has ended. Host memory stays mapped all the same.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_import_is_owner_gone(
    imported: Option<&moorage_import>,
    is_gone: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(is_gone, || Ok(required(imported, "import")?.0.is_owner_gone()))
}

/// Copies `size` bytes from `offset` to `data`, after the import's work that may write. Blocks until
/// then. `stream` may be null if the CPU can reach the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_import_download(
    imported: Option<&moorage_import>,
    offset: usize,
    data: *mut c_void,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        // SAFETY: `data` has `size` bytes.
        let (import, data) = (&required(imported, "import")?.0, unsafe { bytes_mut(data, size) }?);
        Ok(match stream.optional()? {
            Some(stream) => import.download(offset, data, stream),
            None => import.read(offset, data),
        }?)
    })
}

/// Copies `size` bytes of `data` to `offset`, after all the import's work. Blocks until then. `stream`
/// may be null if the CPU can reach the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_import_upload(
    imported: Option<&mut moorage_import>,
    offset: usize,
    data: *const c_void,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        // SAFETY: `data` has `size` bytes.
        let (import, data) = (&mut required(imported, "import")?.0, unsafe { bytes(data, size) }?);
        Ok(match stream.optional()? {
            Some(stream) => import.upload(offset, data, stream),
            None => import.write(offset, data),
        }?)
    })
}

/// Notes work that Moorage did not see and that ends with `fence`. Later copies, and
/// moorage_import_destroy, come after it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_import_hold_until(
    imported: Option<&mut moorage_import>,
    fence: Option<&moorage_fence>,
) -> moorage_status {
    guard(|| {
        required(imported, "import")?.0.hold_until(required(fence, "fence")?.0.clone());
        Ok(())
    })
}

/// Blocks until all its work has finished, after which other processes see what that wrote.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_import_wait(imported: Option<&mut moorage_import>) -> moorage_status {
    guard(|| Ok(required(imported, "import")?.0.wait()?))
}

/// As moorage_buffer_copy, from an import. Nobody else may write those bytes meanwhile, and a graph
/// cannot capture it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_copy_from_import(
    mut target: BufferMut,
    target_offset: usize,
    source: Option<&moorage_import>,
    source_offset: usize,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let (target, source) = (target.writable("target")?, &required(source, "source")?.0);
        let range = range_in(source.span(), source_offset, size)?;
        Ok(target.copy_from_import(target_offset, source, range, stream.required()?)?)
    })
}

/// As moorage_buffer_copy, to an import. Nobody else may use those bytes meanwhile, and a graph cannot
/// capture it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_copy_to_import(
    target: Option<&mut moorage_import>,
    target_offset: usize,
    source: BufferRef,
    source_offset: usize,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let (target, source) = (&mut required(target, "target")?.0, source.readable("source")?);
        let range = range_in(source.span(), source_offset, size)?;
        Ok(source.copy_to_import(range, target, target_offset, stream.required()?)?)
    })
}
