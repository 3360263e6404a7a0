//! Trying one page, since some devices claim virtual memory management that does not work.

use std::env;

use super::api::call;
use super::device::Device;
use crate::backend::gpu::driver::{
    HandleTypes, MemoryCalls, RELAXED, Rights, has_status, output, status,
};
use crate::error::{Error, Result};

const GROWTH: &str = "MOORAGE_CUDA_GROWTH";

/// Whether the environment asks for segments, and so for no trial.
pub(super) fn are_segments_forced() -> Result<bool> {
    match env::var_os(GROWTH).filter(|value| !value.is_empty()) {
        Some(value) if value == "segments" => Ok(true),
        Some(value) if value != "pages" => {
            Err(Error::invalid(GROWTH, format_args!("{value:?} is neither pages nor segments")))
        }
        _ => Ok(false),
    }
}

impl Device {
    /// Checks that pages work. If they do only where no network card may reach them, it has later
    /// ones made so.
    pub(super) fn probe_pages(&mut self, page: usize) -> Result<()> {
        let api = self.api;
        // SAFETY: the context is live, and the pointers are to locals. Both changes are undone.
        unsafe {
            call!(api, cuCtxPushCurrent_v2(self.context.as_ptr()))?;
            let exchange =
                |mode| output(mode, |it| call!(api, cuThreadExchangeStreamCaptureMode(it)));
            let outcome = exchange(RELAXED).and_then(|mode| {
                let mut outcome = self.try_one_page(page);
                if outcome.is_err() && std::mem::take(&mut self.rdma) {
                    outcome = self.try_one_page(page);
                }
                let _ = exchange(mode);
                outcome
            });
            let _ = output(std::ptr::null_mut(), |out| call!(api, cuCtxPopCurrent_v2(out)));
            outcome
        }
    }

    fn try_one_page(&self, page: usize) -> Result<()> {
        let start = self.reserve_addresses(page, page)?;
        // SAFETY: the addresses and the memory are new, and each is given back once, unused.
        unsafe {
            let outcome = match self.create_physical(page, HandleTypes::None) {
                // A GPU that is full now says nothing about its pages.
                Err(cause) if has_status(&cause, status::OUT_OF_MEMORY) => Ok(()),
                created => created.and_then(|physical| {
                    let opened = self.map(start, page, physical).and_then(|()| {
                        let own = [self.ordinal.cast_unsigned()];
                        let opened = self.set_access(start, page, &own, Rights::ReadWrite);
                        opened.and(self.unmap(start, page))
                    });
                    opened.and(self.release_physical(physical))
                }),
            };
            outcome.and(self.free_addresses(start, page))
        }
    }
}
