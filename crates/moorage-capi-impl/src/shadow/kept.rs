//! Finds the writes that C makes through twin pointers which it kept past an upload.

use std::collections::HashMap;

use moorage::typed::ShadowPool;
use moorage::{Address, Stream};

use crate::buffer::leaves_work_unfenced;
use crate::status::{Failure, Outcome, moorage_status};

/// What each twin that C may still write held at its last upload.
///
/// No download writes these twins, or those that are marked as changed: a download takes a twin out of
/// both sets, and the edit that marks it again waits.
#[derive(Debug, Default)]
pub(super) struct KeptTwins(HashMap<Address, Vec<u8>>);

/// The twin is kept or marked.
unsafe fn bytes_of(objects: &ShadowPool, address: Address) -> Outcome<&[u8]> {
    // SAFETY: no download writes such a twin, and C writes none during a call on its pool.
    Ok(unsafe { &*objects.twin_ptr(address)? })
}

/// Even a download that fails may write twins, which must not pass for the caller's changes.
fn may_have_begun(download: &moorage::Result<()>) -> bool {
    download.as_ref().err().is_none_or(leaves_work_unfenced)
}

impl KeptTwins {
    pub(super) fn forget(&mut self, address: Address) {
        self.0.remove(&address);
    }

    pub(super) fn upload(
        &mut self,
        objects: &mut ShadowPool,
        address: Address,
        stream: &Stream,
    ) -> Outcome {
        let shadow = objects.find(address)?;
        self.mark_if_written(objects, address)?;
        if objects.is_changed(address) {
            self.remember(objects, address)?;
        }
        Ok(objects.upload(shadow, stream)?)
    }

    pub(super) fn upload_changed(&mut self, objects: &mut ShadowPool, stream: &Stream) -> Outcome {
        self.0.keys().try_for_each(|&address| self.mark_if_written(objects, address))?;
        objects.changed().try_for_each(|address| self.remember(objects, address))?;
        Ok(objects.upload_changed(stream).map(drop)?)
    }

    pub(super) fn download(
        &mut self,
        objects: &mut ShadowPool,
        address: Address,
        stream: &Stream,
    ) -> Outcome {
        let download = objects.download(objects.find(address)?, stream);
        if may_have_begun(&download) {
            self.forget(address);
        }
        Ok(download?)
    }

    pub(super) fn download_all(&mut self, objects: &mut ShadowPool, stream: &Stream) -> Outcome {
        let download = objects.download_all(stream);
        if may_have_begun(&download) {
            self.0.clear();
        }
        Ok(download?)
    }

    fn mark_if_written(&self, objects: &mut ShadowPool, address: Address) -> Outcome {
        let Some(uploaded) = self.0.get(&address) else { return Ok(()) };
        // SAFETY: the twin is kept.
        if uploaded != unsafe { bytes_of(objects, address) }? {
            objects.mark_changed(address)?;
        }
        Ok(())
    }

    /// The twin is marked, so it goes up again if the upload that follows fails.
    fn remember(&mut self, objects: &ShadowPool, address: Address) -> Outcome {
        // SAFETY: the twin is marked.
        let twin = unsafe { bytes_of(objects, address) }?;
        let mut copy = self.0.remove(&address).unwrap_or_default();
        copy.clear();
        copy.try_reserve_exact(twin.len()).map_err(|cause| {
            let message =
                format!("no memory for a copy of a twin of {} bytes: {cause}", twin.len());
            Failure(moorage_status::MOORAGE_OUT_OF_MEMORY, message)
        })?;
        copy.extend_from_slice(twin);
        self.0.insert(address, copy);
        Ok(())
    }
}
