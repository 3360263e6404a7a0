//! The owner's side of a shareable pool: pages go by file descriptor, and segments by IPC handle.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::context::Context;
use super::driver::HandleTypes;
use super::mappings::Mappings;
use super::pages::Pages;
use crate::error::{Error, Result};
use crate::memory::{Address, Export, ExportedPart, Kind, Reservation, Span};
use crate::sync::lock;

/// What a shareable source has beyond a plain one.
#[derive(Debug)]
pub(super) struct Exports {
    context: &'static Context,
    /// The least page that can be exported, or why none can.
    page: Result<usize, String>,
    types: HandleTypes,
    /// The source's reservations, by their starts. Some may have ended.
    ranges: Mutex<BTreeMap<Address, Weak<Mappings>>>,
}

impl Exports {
    fn new(context: &'static Context, page: Result<usize, String>, types: HandleTypes) -> Self {
        Self { context, page, types, ranges: Mutex::default() }
    }

    /// With pages if the device can export them, and otherwise with segments alone.
    pub(super) fn by_file(context: &'static Context) -> Self {
        let mut page = page_with_files(context);
        // Where pages are the default, a pool must know in advance whether to fall back to segments.
        if context.facts.prefers_pages {
            page = page.and_then(|page| try_one_page(context, page, HandleTypes::File));
        }
        Self::new(context, page, HandleTypes::File)
    }

    /// With pages like those of `ncclMemAlloc`.
    pub(super) fn for_nccl(context: &'static Context) -> Result<Self> {
        let types = HandleTypes::FileAndFabric;
        let recommended = context.call(|driver| driver.page_for_nccl())?;
        let page = page_with_files(context)
            .and_then(|least| try_one_page(context, least.max(recommended), types))
            .map_err(|reason| context.lacks(&format!("pages for NCCL: {reason}")))?;
        Ok(Self::new(context, Ok(page), types))
    }

    /// For another source, whose pages are like this one's.
    pub(super) fn with_same_pages(&self) -> Self {
        Self::new(self.context, self.page.clone(), self.types)
    }

    pub(super) fn page(&self) -> Option<usize> {
        self.page.as_ref().ok().copied()
    }

    pub(super) fn is_for_nccl(&self) -> bool {
        self.types == HandleTypes::FileAndFabric
    }

    pub(super) fn why_no_pages(&self) -> Option<&str> {
        self.page.as_ref().err().map(String::as_str)
    }

    pub(super) fn reserve(&self, size: usize, page: usize) -> Result<Pages> {
        let pages = Pages::reserve(self.context, size, page, self.types)?;
        let mut ranges = lock(&self.ranges);
        ranges.retain(|_, range| range.strong_count() > 0);
        ranges.insert(pages.address(), Arc::downgrade(&pages.mappings));
        Ok(pages)
    }

    /// # Safety
    ///
    /// As for [`Source::export`](crate::memory::Source::export).
    pub(super) unsafe fn export(&self, span: Span) -> Result<Vec<ExportedPart>> {
        let below =
            lock(&self.ranges).range(..=span.address).next_back().and_then(|it| it.1.upgrade());
        if let Some(range) = below.filter(|range| range.contains(span.address)) {
            return range.export(span);
        }
        self.context.call(|driver| {
            // A handle names the driver's whole allocation, which starts before a padded segment.
            let found = driver.locate(span.address)?.filter(|it| it.start <= span.address);
            let found = found.ok_or(Error::UnknownAddress(span.address))?;
            // SAFETY: the caller keeps the allocation.
            let handle = Export::Bytes(unsafe { driver.export_ipc(found.start) }?.into());
            Ok(vec![ExportedPart::new(handle, found.len, span.address.0 - found.start.0, span.len)])
        })
    }
}

/// The device's page, if it claims to export and import pages, or else why not.
pub(super) fn page_with_files(context: &Context) -> Result<usize, String> {
    let facts = &context.facts;
    match (facts.page, &facts.why_no_pages) {
        (Some(page), _) if facts.shares_files => Ok(page),
        (Some(_), _) => Err("the device shares no pages by file descriptor".into()),
        (None, Some(reason)) => Err(reason.clone()),
        (None, None) => Err("the device has no virtual memory management".into()),
    }
}

/// Maps and exports one page, since a device may claim what does not work. Returns `page` if it does.
fn try_one_page(
    context: &'static Context,
    page: usize,
    types: HandleTypes,
) -> Result<usize, String> {
    let outcome = Pages::reserve(context, page, page, types).and_then(|pages| {
        // SAFETY: the page is the whole of a new range.
        unsafe { pages.commit(0, page) }?;
        let memory = context.memory(Kind::Device);
        pages.mappings.export(Span { address: pages.address(), len: page, memory })
    });
    match outcome {
        // A GPU that is full now says nothing about its pages.
        Err(cause) if !cause.is_exhaustion() => {
            Err(format!("a trial with one exported page failed ({cause})"))
        }
        _ => Ok(page),
    }
}
