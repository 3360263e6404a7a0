//! The memory of a shareable source, and imports of it.
//!
//! As on a GPU, each allocation, page or piece is an object of its own, which is exported and mapped
//! whole. Here it is a file, so each keeps a descriptor open.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use super::calls::Call;
use super::device::Device;
use super::sharing::{FILE_NAME, map};
use super::source::DeviceRange;
use crate::backend::host::memfd;
use crate::error::{Error, Result, check_bounds};
use crate::memory::{Address, Export, ExportedPart, Mapped, Span};
use crate::sync::lock;

#[derive(Debug)]
struct Handle {
    span: Span,
    file: OwnedFd,
}

/// The objects of one shareable source, by address.
#[derive(Debug, Default)]
pub(super) struct Handles(Mutex<BTreeMap<Address, Arc<Handle>>>);

impl Handles {
    /// Backs an uncommitted span with objects of these lengths: all of it, or on failure none.
    pub(super) fn commit(
        &self,
        device: &Device,
        call: Call,
        span: Span,
        lens: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        let mut done = 0;
        let committed = lens.into_iter().try_for_each(|len| {
            let (span, file) = (span.part(done, len)?, memfd::create(FILE_NAME, len)?);
            let mapping = map(call, &file, len)?;
            lock(&device.memory).commit(call, span, Some(mapping))?;
            lock(&self.0).insert(span.address, Arc::new(Handle { span, file }));
            done += len;
            Ok(())
        });
        if committed.is_err() && done > 0 {
            let backed = span.part(0, done)?;
            self.close(device, backed);
            lock(&device.memory).decommit(backed);
        }
        committed
    }

    /// Unmaps and closes the objects in `span`, which is about to be decommitted or released.
    pub(super) fn close(&self, device: &Device, span: Span) {
        let end = span.address.offset(span.len);
        let first = || {
            let mut handles = lock(&self.0);
            let address = *handles.range(span.address..end).next()?.0;
            handles.remove(&address)
        };
        for handle in std::iter::from_fn(first) {
            lock(&device.memory).detach(handle.span);
        }
    }

    pub(super) fn export(&self, device: &Device, span: Span) -> Result<Vec<ExportedPart>> {
        device.enter(Call::Export, span.len)?;
        let (mut parts, mut done) = (Vec::new(), 0);
        while done < span.len {
            let at = span.address.offset(done);
            let below = lock(&self.0).range(..=at).next_back().map(|it| Arc::clone(it.1));
            let Some(handle) = below.filter(|it| at.0 - it.span.address.0 < it.span.len) else {
                let misuse = format!("{at} is released, uncommitted or another source's");
                return Err(device.violation(Call::Export.name(), misuse));
            };
            let offset = at.0 - handle.span.address.0;
            let len = (handle.span.len - offset).min(span.len - done);
            let file = Export::File(memfd::duplicate(handle.file.as_fd())?);
            parts.push(ExportedPart::new(file, handle.span.len, offset, len));
            done += len;
        }
        Ok(parts)
    }
}

/// Whole objects, side by side. Nothing stops a kernel from writing a read-only import.
#[derive(Debug)]
pub(super) struct Imported {
    range: DeviceRange,
    /// Where the first part starts in its object.
    offset: usize,
}

impl Imported {
    pub(super) fn new(device: &Arc<Device>, parts: &[ExportedPart]) -> Result<Self> {
        let len = parts.iter().map(|part| part.object_len).fold(0, usize::saturating_add);
        device.enter(Call::Attach, len)?;
        let foreign = || Error::invalid("export", "it is not of simulated device memory");
        let offset = parts.first().ok_or_else(foreign)?.offset;
        let range = DeviceRange::new(device, Call::Attach, len, device.settings.page_size)?;
        let (mut start, mut next) = (0, offset);
        for part in parts {
            check_bounds(part.offset, part.len, part.object_len)?;
            let file = match &part.object {
                Export::File(file) if start + part.offset == next => file,
                _ => return Err(foreign()),
            };
            memfd::check(file.as_fd(), part.object_len)?;
            let object = range.span.part(start, part.object_len)?;
            let mapping = map(Call::Attach, file, part.object_len)?;
            lock(&device.memory).attach(object, mapping);
            (start, next) = (start + part.object_len, next + part.len);
        }
        Ok(Self { range, offset })
    }
}

// SAFETY: the parts leave no gap, and their files cannot shrink. They are mapped until `range` is
// dropped.
unsafe impl Mapped for Imported {
    fn address(&self) -> Address {
        self.range.span.address.offset(self.offset)
    }
}
