//! The importer's side of a shareable pool: another process's pages or segment, mapped for one GPU.

use std::os::fd::AsFd;

use super::context::Context;
use super::driver::{Driver, IpcHandle, Rights, has_status, status};
use super::export::page_with_files;
use super::mappings::Mappings;
use crate::error::{Error, Result};
use crate::memory::{Address, Export, ExportedPart, Mapped};

/// # Safety
///
/// As for [`Source::import`](crate::memory::Source::import).
pub(super) unsafe fn import(
    context: &'static Context,
    parts: &[ExportedPart],
    writable: bool,
) -> Result<Box<dyn Mapped>> {
    check_adjacent(parts)?;
    // SAFETY: the caller's promise.
    unsafe {
        Ok(match parts {
            [ExportedPart { object: Export::Bytes(handle), offset, .. }] => {
                Box::new(ImportedSegment::open(context, handle, *offset)?)
            }
            _ => Box::new(ImportedPages::map(context, parts, writable)?),
        })
    }
}

fn bad_parts(reason: &str) -> Error {
    Error::invalid("export", reason)
}

/// Checks that there are parts, and that they leave no gap once their objects lie side by side.
fn check_adjacent(parts: &[ExportedPart]) -> Result<()> {
    let is_inside =
        |it: &ExportedPart| it.len > 0 && it.len <= it.object_len.saturating_sub(it.offset);
    if parts.is_empty() || !parts.iter().all(is_inside) {
        return Err(bad_parts("it has no part, or one that is empty or outside its object"));
    }
    if parts.windows(2).any(|it| it[0].offset + it[0].len < it[0].object_len || it[1].offset > 0) {
        return Err(bad_parts("its parts leave a gap"));
    }
    Ok(())
}

/// Whole pages, side by side in a range of their own.
#[derive(Debug)]
struct ImportedPages {
    mappings: Mappings,
    offset: usize,
}

impl ImportedPages {
    /// # Safety
    ///
    /// As for [`import`], and the parts have passed [`check_adjacent`].
    unsafe fn map(
        context: &'static Context,
        parts: &[ExportedPart],
        writable: bool,
    ) -> Result<Self> {
        let page = page_with_files(context)
            .map_err(|reason| context.lacks(&format!("way to import pages: {reason}")))?;
        let sizes = parts.iter().map(|part| part.object_len);
        if !sizes.clone().all(|size| size.is_multiple_of(page)) {
            return Err(bad_parts("one of its objects is not whole pages"));
        }
        let rights = if writable { Rights::ReadWrite } else { Rights::Read };
        let len = sizes.clone().fold(0, usize::saturating_add);
        let mappings = Mappings::reserve(context, len, page, rights)?;
        let mut objects = parts.iter().map(|part| &part.object);
        let import_next = |driver: &dyn Driver, _| match objects.next() {
            // SAFETY: the caller vouches for the file. It stays open until access is granted, which
            // is when HIP reads it.
            Some(Export::File(file)) => unsafe { driver.import_physical(file.as_fd()) },
            _ => Err(bad_parts("it has several parts, and one is not a file descriptor")),
        };
        // SAFETY: the range is new and has room for the objects, and each import is a new handle.
        unsafe { mappings.map(0, sizes, import_next) }?;
        Ok(Self { mappings, offset: parts[0].offset })
    }
}

// SAFETY: the objects lie side by side until `mappings` is dropped, and the parts leave no gap.
unsafe impl Mapped for ImportedPages {
    fn address(&self) -> Address {
        self.mappings.address(self.offset)
    }
}

/// A whole allocation. The drivers open it only for reading and writing.
#[derive(Debug)]
struct ImportedSegment {
    context: &'static Context,
    base: Address,
    offset: usize,
}

impl ImportedSegment {
    /// # Safety
    ///
    /// As for [`import`].
    unsafe fn open(context: &'static Context, handle: &[u8], offset: usize) -> Result<Self> {
        let handle =
            IpcHandle::try_from(handle).map_err(|_| bad_parts("it is not an IPC handle"))?;
        // SAFETY: the caller vouches for the handle.
        match context.call(|driver| unsafe { driver.open_ipc(handle) }) {
            Err(cause) if has_status(&cause, status::INVALID_CONTEXT) => Err(Error::Unsupported(
                format!("{context} cannot open the segment ({cause}); no process can open its own"),
            )),
            opened => Ok(Self { context, base: opened?, offset }),
        }
    }
}

// SAFETY: the part lies in the allocation, which is mapped until each of its opens has been closed.
unsafe impl Mapped for ImportedSegment {
    fn address(&self) -> Address {
        self.base.offset(self.offset)
    }
}

impl Drop for ImportedSegment {
    fn drop(&mut self) {
        // SAFETY: this undoes our own open, once.
        let _ = self.context.call(|driver| unsafe { driver.close_ipc(self.base) });
    }
}
