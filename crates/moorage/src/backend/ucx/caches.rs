//! Making UCX's registration caches let go of memory that Moorage deregisters.
//!
//! A cache learns of unmapped memory through hooks in libc, which the host's sources bypass. Unless
//! it is told, it keeps the old pages pinned, and gives them to the next mapping at that address.

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::OnceLock;

use rustix::param::page_size;

use super::api::*;
use crate::memory::Address;

/// Tells every cache in the process to drop its entries for these bytes.
pub(super) fn invalidate(api: &Api, start: Address, len: usize) {
    if let Some(ucm_vm_munmap) = api.ucm_vm_munmap {
        // SAFETY: it touches no memory, and a cache keeps an entry until its last user is done.
        unsafe { ucm_vm_munmap(start.as_ptr(), len) };
    }
}

/// Has a context's cache end the entries that were invalidated. Newer releases put that off until
/// the next look-up, so this makes one. If it fails, the entries end at a later one.
///
/// # Safety
///
/// The context is live, and the caller has it to itself.
pub(super) unsafe fn sweep(api: &Api, context: *mut Context) {
    let Some(page) = spare_page() else { return };
    let params = MapParams {
        field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        address: page.as_ptr(),
        length: page_size(),
        memory_type: UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    };
    let mut handle = ptr::null_mut();
    // SAFETY: the caller vouches for the context. The page is never freed, and nobody gets a key.
    unsafe {
        if (api.ucp_mem_map)(context, &params, &mut handle) == UCS_OK {
            (api.ucp_mem_unmap)(context, handle);
        }
    }
}

/// A page that holds nothing and is never freed, since a cache keeps it registered.
fn spare_page() -> Option<Address> {
    static PAGE: OnceLock<Option<Address>> = OnceLock::new();
    *PAGE.get_or_init(|| {
        let layout = Layout::from_size_align(page_size(), page_size()).ok()?;
        // SAFETY: the layout is not empty.
        let page = unsafe { alloc::alloc_zeroed(layout) };
        (!page.is_null()).then(|| Address::of(page))
    })
}
