//! The part of UCX's C interface that this backend uses.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::{NAME, signals};
use crate::backend::ffi::{self, bindings::bindings};
use crate::error::{Error, Result};

/// `ucs_status_t`, a packed enum.
pub(super) type Status = i8;
/// Null for success, a small negative [`Status`], or a request in progress.
pub(super) type StatusPointer = *mut c_void;

bindings! {
    /// The functions of `libucp`, and of the libraries that it loads.
    table Api;
    constants {
        const UCS_OK: Status = 0;
        const UCS_INPROGRESS: Status = 1;
        const UCS_ERR_IO_ERROR: Status = -3;
        const UCS_ERR_NO_MEMORY: Status = -4;
        const UCS_ERR_INVALID_PARAM: Status = -5;
        const UCS_ERR_NO_PROGRESS: Status = -10;
        const UCS_ERR_CANCELED: Status = -16;
        const UCS_ERR_EXCEEDS_LIMIT: Status = -21;
        const UCS_ERR_CONNECTION_RESET: Status = -25;
        const UCS_ERR_LAST: Status = -100;

        const UCS_MEMORY_TYPE_HOST: c_uint = 0;
        const UCS_MEMORY_TYPE_CUDA: c_uint = 1;
        const UCS_MEMORY_TYPE_CUDA_MANAGED: c_uint = 2;
        const UCS_MEMORY_TYPE_ROCM: c_uint = 3;
        const UCS_MEMORY_TYPE_ROCM_MANAGED: c_uint = 4;
        const UCS_THREAD_MODE_SERIALIZED: c_uint = 1;

        const UCP_PARAM_FIELD_FEATURES: u64 = 1;
        const UCP_PARAM_FIELD_REQUEST_INIT: u64 = 1 << 2;
        const UCP_FEATURE_RMA: u64 = 1 << 1;
        const UCP_FEATURE_AMO32: u64 = 1 << 2;
        const UCP_FEATURE_AMO64: u64 = 1 << 3;
        const UCP_FEATURE_WAKEUP: u64 = 1 << 4;
        const UCP_ATTR_FIELD_REQUEST_SIZE: u64 = 1;
        const UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
        const UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;

        const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
        const UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
        const UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
        const UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
        const UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;

        const UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
        const UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
        const UCP_MEM_MAP_PARAM_FIELD_FLAGS: u64 = 1 << 2;
        const UCP_MEM_MAP_PARAM_FIELD_PROT: u64 = 1 << 3;
        const UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
        const UCP_MEM_MAP_ALLOCATE: c_uint = 1 << 1;
        const UCP_MEM_MAP_PROT_LOCAL_READ: c_uint = 1;
        const UCP_MEM_MAP_PROT_LOCAL_WRITE: c_uint = 1 << 1;
        const UCP_MEM_MAP_PROT_REMOTE_READ: c_uint = 1 << 8;
        const UCP_MEM_MAP_PROT_REMOTE_WRITE: c_uint = 1 << 9;
        const UCP_MEM_ATTR_FIELD_ADDRESS: u64 = 1;

        const UCP_OP_ATTR_FIELD_DATATYPE: u32 = 1 << 3;
        const UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
        const UCP_OP_ATTR_FIELD_REPLY_BUFFER: u32 = 1 << 5;
        const UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
        const UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
        const UCP_ATOMIC_OP_ADD: c_uint = 0;
        const UCP_ATOMIC_OP_SWAP: c_uint = 1;
        const UCP_ATOMIC_OP_CSWAP: c_uint = 2;
        const UCP_ATOMIC_OP_AND: c_uint = 3;
        const UCP_ATOMIC_OP_OR: c_uint = 4;
        const UCP_ATOMIC_OP_XOR: c_uint = 5;
        const DATATYPE_32_BITS: u64 = 4 << 3 => "ucp_dt_make_contig(4)";
        const DATATYPE_64_BITS: u64 = 8 << 3 => "ucp_dt_make_contig(8)";
    }
    // UCX touches only the fields that a struct's mask names, so each stops at our last.
    structs {
        struct Config <= "ucp_config_t" {}
        struct Context <= "struct ucp_context" {}
        struct Worker <= "struct ucp_worker" {}
        struct TransportWorker <= "struct uct_worker" {}
        struct WorkerAddress <= "ucp_address_t" {}
        struct Endpoint <= "struct ucp_ep" {}
        struct Memory <= "struct ucp_mem" {}
        struct RemoteKey <= "struct ucp_rkey" {}

        struct ContextParams <= "ucp_params_t" {
            field_mask: u64,
            features: u64,
            request_size: usize,
            request_init: Option<unsafe extern "C" fn(*mut c_void)>,
        }
        struct ContextAttributes <= "ucp_context_attr_t" {
            field_mask: u64,
            request_size: usize,
            thread_mode: c_uint,
            memory_types: u64,
        }
        struct WorkerParams <= "ucp_worker_params_t" { field_mask: u64, thread_mode: c_uint }
        struct EndpointParams <= "ucp_ep_params_t" {
            field_mask: u64,
            address: *const WorkerAddress,
            err_mode: c_uint,
            on_error: Option<unsafe extern "C" fn(*mut c_void, *mut Endpoint, Status)>
                => "err_handler.cb",
            on_error_argument: *mut c_void => "err_handler.arg",
        }
        struct MapParams <= "ucp_mem_map_params_t" {
            field_mask: u64,
            address: *mut c_void,
            length: usize,
            flags: c_uint,
            prot: c_uint,
            memory_type: c_uint,
        }
        struct MemoryAttributes <= "ucp_mem_attr_t" { field_mask: u64, address: *mut c_void }
        struct RequestParams <= "ucp_request_param_t" {
            op_attr_mask: u32,
            flags: u32,
            request: *mut c_void,
            cb: *mut c_void,
            datatype: u64,
            user_data: *mut c_void,
            reply_buffer: *mut c_void,
            memory_type: c_uint,
            recv_info: *mut c_void,
            memh: *mut Memory,
        }
    }
    required {
        fn ucs_status_string(status: Status) -> *const c_char;
        fn ucp_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint);

        fn ucp_config_read(
            prefix: *const c_char, file: *const c_char, config: *mut *mut Config,
        ) -> Status;
        fn ucp_config_modify(
            config: *mut Config, name: *const c_char, value: *const c_char,
        ) -> Status;
        fn ucp_config_release(config: *mut Config);
        fn ucp_init_version(
            major: c_uint, minor: c_uint, params: *const ContextParams, config: *const Config,
            context: *mut *mut Context,
        ) -> Status;
        fn ucp_context_query(context: *mut Context, attributes: *mut ContextAttributes) -> Status;
        fn ucp_cleanup(context: *mut Context);

        fn ucp_worker_create(
            context: *mut Context, params: *const WorkerParams, worker: *mut *mut Worker,
        ) -> Status;
        fn ucp_worker_get_address(
            worker: *mut Worker, address: *mut *mut WorkerAddress, len: *mut usize,
        ) -> Status;
        fn ucp_worker_release_address(worker: *mut Worker, address: *mut WorkerAddress);
        fn ucp_worker_progress(worker: *mut Worker) -> c_uint;
        fn ucp_worker_get_efd(worker: *mut Worker, file: *mut c_int) -> Status;
        fn ucp_worker_arm(worker: *mut Worker) -> Status;
        fn ucp_worker_destroy(worker: *mut Worker);

        fn ucp_mem_map(
            context: *mut Context, params: *const MapParams, memory: *mut *mut Memory,
        ) -> Status;
        fn ucp_mem_query(memory: *mut Memory, attributes: *mut MemoryAttributes) -> Status;
        fn ucp_mem_unmap(context: *mut Context, memory: *mut Memory) -> Status;
        fn ucp_rkey_pack(
            context: *mut Context, memory: *mut Memory, key: *mut *mut c_void, len: *mut usize,
        ) -> Status;
        fn ucp_rkey_buffer_release(key: *mut c_void);

        fn ucp_ep_create(
            worker: *mut Worker, params: *const EndpointParams, endpoint: *mut *mut Endpoint,
        ) -> Status;
        fn ucp_ep_close_nbx(endpoint: *mut Endpoint, params: *const RequestParams) -> StatusPointer;
        fn ucp_ep_flush_nbx(endpoint: *mut Endpoint, params: *const RequestParams) -> StatusPointer;
        fn ucp_ep_rkey_unpack(
            endpoint: *mut Endpoint, packed: *const c_void, key: *mut *mut RemoteKey,
        ) -> Status;
        fn ucp_rkey_ptr(key: *mut RemoteKey, remote: u64, local: *mut *mut c_void) -> Status;
        fn ucp_rkey_destroy(key: *mut RemoteKey);

        fn ucp_put_nbx(
            endpoint: *mut Endpoint, local: *const c_void, len: usize, remote: u64,
            key: *mut RemoteKey, params: *const RequestParams,
        ) -> StatusPointer;
        fn ucp_get_nbx(
            endpoint: *mut Endpoint, local: *mut c_void, len: usize, remote: u64,
            key: *mut RemoteKey, params: *const RequestParams,
        ) -> StatusPointer;
        fn ucp_atomic_op_nbx(
            endpoint: *mut Endpoint, operation: c_uint, operand: *const c_void, count: usize,
            remote: u64, key: *mut RemoteKey, params: *const RequestParams,
        ) -> StatusPointer;
        fn ucp_request_check_status(request: *mut c_void) -> Status;
        fn ucp_request_free(request: *mut c_void);
    }
    optional {
        fn ucs_debug_disable_signal(signal: c_int);
        fn ucs_socket_send_nb(socket: c_int, bytes: *const c_void, len: *mut usize) -> Status;
        fn uct_worker_destroy(worker: *mut TransportWorker);
        fn ucm_vm_munmap(address: *mut c_void, len: usize);
    }
}

/// The oldest release that has all of the above, and the interface that we ask for.
pub(super) const OLDEST: [c_uint; 3] = [1, 13, 0];

impl Api {
    /// Loads the library on the first call. The outcome holds for the life of the process.
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::find).as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Self> {
        let files = match std::env::var_os("MOORAGE_UCX_LIBRARY").filter(|file| !file.is_empty()) {
            Some(file) => vec![file],
            None => vec!["libucp.so.0".into(), "libucp.so".into()],
        };
        let handlers = signals::Handlers::now();
        // SAFETY: the names mean UCX, whose 1.x releases keep these signatures.
        let api = unsafe { Self::load(NAME, ffi::open(NAME, &files)?) }?;
        handlers.restore(&api);
        match api.version() {
            version if version >= OLDEST => Ok(api),
            [major, minor, _] => Err(Error::Unavailable {
                name: NAME.to_owned(),
                reason: format!("found {major}.{minor}, but need {}.{}", OLDEST[0], OLDEST[1]),
            }),
        }
    }

    pub(super) fn version(&self) -> [c_uint; 3] {
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: it only writes the three numbers.
        unsafe { (self.ucp_get_version)(&mut major, &mut minor, &mut release) };
        [major, minor, release]
    }

    /// The version as text, such as `1.22.0`.
    pub(super) fn release(&self) -> String {
        let [major, minor, release] = self.version();
        format!("{major}.{minor}.{release}")
    }

    #[inline]
    pub(super) fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == UCS_OK { Ok(()) } else { Err(self.error(call, status)) }
    }

    #[cold]
    pub(super) fn error(&self, call: &'static str, status: Status) -> Error {
        Error::Driver { call, code: status.into(), detail: self.describe(status) }
    }

    pub(super) fn describe(&self, status: Status) -> String {
        // SAFETY: every status, known or not, gives a C string in static storage.
        unsafe { CStr::from_ptr((self.ucs_status_string)(status)) }.to_string_lossy().into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs the UCX headers and a C compiler"]
    fn declarations_match_the_headers() {
        let prefix = std::env::var("MOORAGE_TEST_UCX_PREFIX").unwrap_or("/usr".into());
        let mut declarations = Api::declarations();
        // Proves that these are the headers of the library that the other tests load.
        declarations.constant("UCP_API_MINOR", Api::get().unwrap().version()[1].into());
        declarations.check(
            &[
                "ucp/api/ucp.h",
                "ucs/debug/debug.h",
                "ucs/sys/sock.h",
                "uct/api/uct.h",
                "ucm/api/ucm.h",
            ],
            &[&format!("-I{prefix}/include")],
        );
    }
}
