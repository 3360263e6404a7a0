//! Finding a CUDA function by its plain name and the version of CUDA that its caller was built for.

use std::ffi::{CStr, CString, c_char};

use crate::entry::Out;
use crate::status::*;

const PER_THREAD_STREAMS: u64 = 2;
const FOUND: u32 = 0;
const ABSENT: u32 = 1;

/// The endings of the exported names whose parameters a caller of that version expects, best first.
fn suffixes(name: &str, version: i32) -> &'static [&'static str] {
    match (name, version) {
        ("cuStreamGetCaptureInfo", 12_030..) => &["_v3"],
        ("cuStreamGetCaptureInfo", ..11_030) | ("cuGetProcAddress", ..12_000) => &[],
        // Their parameters changed then, and the double has only the older forms.
        ("cuCtxCreate", 11_040..) => &[],
        ("cuCtxGetDevice" | "cuCtxSynchronize" | "cuMemcpyBatchAsync", 13_000..) => &[],
        _ => &["_v2", ""],
    }
}

/// The address of a function that this library exports.
fn exported(name: String) -> Option<usize> {
    let name = CString::new(name).ok()?;
    // SAFETY: zeros are a value of this C struct, and on success its name is a C string. The
    // library is this one, so opening it again runs no code, and closing it leaves it loaded.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(exported as *const _, &raw mut found) == 0 {
            return None;
        }
        let library = libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let address = libc::dlsym(library, name.as_ptr()) as usize;
        libc::dlclose(library);
        (address != 0).then_some(address)
    }
}

/// It works before `cuInit`. An unknown name is no error: it gives a null function.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: Out<usize>,
    version: i32,
    flags: u64,
    result: Out<u32>,
) -> Status {
    if name.is_null() || flags > PER_THREAD_STREAMS {
        return INVALID_VALUE;
    }
    if flags == PER_THREAD_STREAMS {
        return NOT_SUPPORTED;
    }
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let mut candidates = suffixes(&name, version).iter().filter(|_| name.starts_with("cu"));
    let address = candidates.find_map(|suffix| exported(format!("{name}{suffix}")));
    result.offer(if address.is_some() { FOUND } else { ABSENT });
    function.set(address.unwrap_or(0)).err().unwrap_or(SUCCESS)
}
