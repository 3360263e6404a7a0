//! What we use of NIXL's C API, `libnixl_capi.so`.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::NAME;
use crate::backend::ffi::{self, bindings::bindings};
use crate::error::{Error, Result};

pub(super) type Status = c_int;
/// An agent, a list or any other of NIXL's opaque objects.
pub(super) type Handle = *mut c_void;

bindings! {
    /// NIXL's functions.
    table Api;
    constants {
        const NIXL_CAPI_SUCCESS: Status = 0;
        const NIXL_CAPI_IN_PROG: Status = 1;
        const NIXL_CAPI_ERROR_INVALID_PARAM: Status = -1;
        const NIXL_CAPI_ERROR_BACKEND: Status = -2;
        const NIXL_CAPI_ERROR_NOT_FOUND: Status = -6;
        const NIXL_CAPI_MEM_DRAM: c_uint = 0;
        const NIXL_CAPI_MEM_VRAM: c_uint = 1;
        const NIXL_CAPI_XFER_OP_READ: c_uint = 0;
        const NIXL_CAPI_XFER_OP_WRITE: c_uint = 1;
        const NIXL_CAPI_THREAD_SYNC_STRICT: c_uint = 1;
    }
    structs {
        struct AgentConfig == "nixl_capi_agent_config_t" {
            enable_prog_thread: bool,
            enable_listen_thread: bool,
            listen_port: c_int,
            thread_sync: c_uint,
            num_workers: c_uint,
            pthr_delay_us: u64,
            lthr_delay_us: u64,
            capture_telemetry: bool,
        }
    }
    required {
        fn nixl_capi_create_configured_agent(
            name: *const c_char, config: *const AgentConfig, agent: *mut Handle,
        ) -> Status;
        fn nixl_capi_destroy_agent(agent: Handle) -> Status;
        fn nixl_capi_get_plugin_params(
            agent: Handle, plugin: *const c_char, memories: *mut Handle, params: *mut Handle,
        ) -> Status;
        fn nixl_capi_destroy_mem_list(memories: Handle) -> Status;
        fn nixl_capi_destroy_params(params: Handle) -> Status;
        fn nixl_capi_create_backend(
            agent: Handle, plugin: *const c_char, params: Handle, backend: *mut Handle,
        ) -> Status;
        fn nixl_capi_destroy_backend(backend: Handle) -> Status;

        fn nixl_capi_create_reg_dlist(kind: c_uint, list: *mut Handle) -> Status;
        fn nixl_capi_reg_dlist_add_desc(
            list: Handle, start: usize, len: usize, device: u64, extra: *const c_void,
            extra_len: usize,
        ) -> Status;
        fn nixl_capi_destroy_reg_dlist(list: Handle) -> Status;
        fn nixl_capi_register_mem(agent: Handle, list: Handle, options: Handle) -> Status;
        fn nixl_capi_deregister_mem(agent: Handle, list: Handle, options: Handle) -> Status;

        fn nixl_capi_get_local_partial_md(
            agent: Handle, list: Handle, data: *mut *mut c_void, len: *mut usize, options: Handle,
        ) -> Status;
        fn nixl_capi_load_remote_md(
            agent: Handle, data: *const c_void, len: usize, name: *mut *mut c_char,
        ) -> Status;
        fn nixl_capi_check_remote_md(agent: Handle, name: *const c_char, list: Handle) -> Status;
        fn nixl_capi_invalidate_remote_md(agent: Handle, name: *const c_char) -> Status;

        fn nixl_capi_create_xfer_dlist(kind: c_uint, list: *mut Handle) -> Status;
        fn nixl_capi_xfer_dlist_add_desc(
            list: Handle, start: usize, len: usize, device: u64,
        ) -> Status;
        fn nixl_capi_destroy_xfer_dlist(list: Handle) -> Status;
        fn nixl_capi_create_xfer_req(
            agent: Handle, operation: c_uint, local: Handle, remote: Handle, name: *const c_char,
            request: *mut Handle, options: Handle,
        ) -> Status;
        fn nixl_capi_post_xfer_req(agent: Handle, request: Handle, options: Handle) -> Status;
        fn nixl_capi_get_xfer_status(agent: Handle, request: Handle) -> Status;
        fn nixl_capi_release_xfer_req(agent: Handle, request: Handle) -> Status;
        fn nixl_capi_destroy_xfer_req(request: Handle) -> Status;
    }
    optional {}
}

impl Api {
    /// Loads the library on the first call. The outcome holds for the life of the process.
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::find).as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Self> {
        let chosen = std::env::var_os("MOORAGE_NIXL_LIBRARY").filter(|file| !file.is_empty());
        let files = [chosen.unwrap_or("libnixl_capi.so".into())];
        // SAFETY: the name means NIXL, whose header a test holds these signatures against.
        unsafe { Self::load(NAME, ffi::open(NAME, &files)?) }
    }
}

/// Calls one of NIXL's functions, and makes an error of a status below zero.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::nixl::api::check(stringify!($function), ($api.$function)($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(call: &'static str, status: Status) -> Result<Status> {
    let detail = match status {
        NIXL_CAPI_SUCCESS.. => return Ok(status),
        NIXL_CAPI_ERROR_INVALID_PARAM => "NIXL refuses an argument",
        NIXL_CAPI_ERROR_NOT_FOUND => "the agent has no such plugin, backend, memory or peer",
        // The C API gives this one status for nine of NIXL's own.
        NIXL_CAPI_ERROR_BACKEND => "NIXL's backend refused, and its log on standard error says why",
        _ => "NIXL's log on standard error says why",
    };
    Err(Error::Driver { call, code: status.into(), detail: detail.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NIXL's header and a C compiler"]
    fn declarations_match_the_header() {
        let folder = std::env::var("MOORAGE_TEST_NIXL_HEADERS").unwrap();
        Api::declarations().check(&["wrapper.h"], &[&format!("-I{folder}")]);
    }
}
