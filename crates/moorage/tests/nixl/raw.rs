//! NIXL's C API, as a program that has its own agent and requests calls it.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use moorage::backend::nixl::Nixl;
use moorage::memory::Span;

pub(crate) type Handle = *mut c_void;

pub(crate) fn library() -> &'static libloading::Library {
    let file = std::env::var_os("MOORAGE_NIXL_LIBRARY").unwrap_or("libnixl_capi.so".into());
    // SAFETY: the name means NIXL, which stays loaded.
    Box::leak(Box::new(unsafe { libloading::Library::new(file) }.unwrap()))
}

/// Calls `nixl_capi_NAME` and gives its status. The arguments must have the types of its parameters.
macro_rules! capi {
    (@infer $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {{
        let name = concat!("nixl_capi_", stringify!($name));
        let function = $crate::raw::library()
            .get::<unsafe extern "C" fn($(capi!(@infer $argument)),*) -> i32>(name);
        function.unwrap()($($argument),*)
    }};
}
pub(crate) use capi;

/// An agent with the UCX backend, made as NIXL's examples do.
pub(crate) fn create_agent(name: &CStr) -> Handle {
    let [mut agent, mut memories, mut params, mut backend]: [Handle; 4] = [null_mut(); 4];
    let plugin = c"UCX".as_ptr();
    // SAFETY: the calls follow NIXL's header.
    unsafe {
        assert_eq!(capi!(create_agent(name.as_ptr(), &raw mut agent)), 0);
        assert_eq!(capi!(get_plugin_params(agent, plugin, &raw mut memories, &raw mut params)), 0);
        assert_eq!(capi!(create_backend(agent, plugin, params, &raw mut backend)), 0);
    }
    agent
}

/// A list of one range of host memory. It is never freed.
fn list_of(span: Span) -> Handle {
    let mut list: Handle = null_mut();
    // SAFETY: the calls follow NIXL's header.
    unsafe {
        assert_eq!(capi!(create_xfer_dlist(0_u32, &raw mut list)), 0);
        assert_eq!(capi!(xfer_dlist_add_desc(list, span.address.0, span.len, 0_u64)), 0);
    }
    list
}

/// Whether the agent has a key for that memory of `peer`.
pub(crate) fn has_key(nixl: &Nixl, peer: &CStr, span: Span) -> bool {
    let (agent, [none, mut found]): (_, [Handle; 2]) = (nixl.as_raw().unwrap(), [null_mut(); 2]);
    // SAFETY: the calls follow NIXL's header.
    unsafe {
        capi!(prep_xfer_dlist(agent, peer.as_ptr(), list_of(span), &raw mut found, none)) == 0
            && capi!(release_xfer_dlist_handle(agent, found)) == 0
    }
}

/// Gives `nixl` all the metadata of `peer`, as programs do without Moorage.
pub(crate) fn load_all_of(nixl: &Nixl, peer: &Nixl) {
    let ([mut data, mut name], mut len): ([Handle; 2], usize) = ([null_mut(); 2], 0);
    // SAFETY: the calls follow NIXL's header.
    unsafe {
        assert_eq!(capi!(get_local_md(peer.as_raw().unwrap(), &raw mut data, &raw mut len)), 0);
        assert_eq!(capi!(load_remote_md(nixl.as_raw().unwrap(), data, len, &raw mut name)), 0);
    }
}

/// Reads `remote` into `local` with a request of our own.
///
/// # Safety
///
/// Both spans allow it.
pub(crate) unsafe fn read(nixl: &Nixl, peer: &CStr, local: Span, remote: Span) {
    let (agent, local, remote) = (nixl.as_raw().unwrap(), list_of(local), list_of(remote));
    let (peer, [none, mut request]): (_, [Handle; 2]) = (peer.as_ptr(), [null_mut(); 2]);
    // SAFETY: the calls follow NIXL's header, and the caller vouches for the spans.
    unsafe {
        let made =
            capi!(create_xfer_req(agent, 0_u32, local, remote, peer, &raw mut request, none));
        assert_eq!(made, 0);
        let mut status = capi!(post_xfer_req(agent, request, none));
        while status == 1 {
            status = capi!(get_xfer_status(agent, request));
        }
        assert_eq!((status, capi!(release_xfer_req(agent, request))), (0, 0));
    }
}
