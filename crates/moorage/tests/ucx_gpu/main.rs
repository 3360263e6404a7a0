//! CUDA memory on a UCX before 1.19, which needs a current context. `shim.c` stands in for its CUDA
//! transports, and aborts where they would fail.

#![cfg(all(feature = "ucx", feature = "cuda"))]

#[allow(dead_code, unused, reason = "the tests without a GPU use the rest")]
#[path = "../ucx/harness.rs"]
mod harness;

use std::ffi::{c_int, c_void};
use std::time::Duration;
use std::{ptr, thread};

use harness::*;
use libloading::Library;
use moorage::backend::cuda::Cuda;
use moorage::backend::ucx::Ucx;
use moorage::memory::{Span, Vendor};
use moorage::pool::Contents;
use moorage::{Access, Kind, MemoryType, Pool};

/// Host bytes that pass for a GPU's.
fn on_gpu(len: usize) -> Span {
    Span { memory: MemoryType::new(Kind::Device, Vendor::Cuda, 0), ..leaked(len) }
}

fn has_context() -> bool {
    type GetCurrent = unsafe extern "C" fn(*mut *mut c_void) -> c_int;
    let mut context = ptr::null_mut();
    // SAFETY: the file is the driver, which is loaded by now and has this function.
    unsafe {
        let driver = Library::new("libcuda.so.1").unwrap();
        assert_eq!(driver.get::<GetCurrent>("cuCtxGetCurrent").unwrap()(&mut context), 0);
    }
    !context.is_null()
}

#[test]
#[ignore = "needs UCX 1.13 behind shim.c, and the CUDA double"]
fn a_gpu_is_current_for_its_registration_and_for_progress_on_any_thread() {
    isolated(SHM, || {
        let ucx = Ucx::open().unwrap();
        assert!(!ucx.domain().allows_overlap());
        // SAFETY: the bytes are never freed.
        let registration = unsafe { ucx.domain().register(on_gpu(4096), Access::LOCAL) }.unwrap();
        ucx.progress().unwrap();
        thread::scope(|scope| scope.spawn(|| ucx.progress()).join().unwrap()).unwrap();
        registration.deregister().unwrap();
        drop(ucx);
        assert!(!has_context());
    });
}

#[test]
#[ignore = "needs UCX 1.13 behind shim.c, and the CUDA double"]
fn a_gpu_is_current_for_a_put_from_it_and_for_the_progress_thread() {
    isolated(TCP, || {
        let ucx = Ucx::builder().progress_thread(Duration::ZERO).open().unwrap();
        let target = Target::start(Backing::Registered);
        let window = target.window(&ucx);
        // SAFETY: the bytes are never freed, and the target allows everything.
        unsafe { window.put(on_gpu(LEN), 0) }.unwrap();
        // Only the progress thread can take the put to its end.
        while target.bytes() != pattern(LEN) {
            target.work();
            thread::sleep(SHORT);
        }
        target.work();
        window.flush(LONG).unwrap();
        assert!(!has_context());
    });
}

/// UCX's CUDA transports see only the first handle under a key.
#[test]
#[ignore = "needs UCX 1.13 behind shim.c, and the CUDA double"]
fn a_buffer_of_pages_lies_in_one_handle_before_and_after_a_sleep() {
    isolated(TCP, || {
        let (ucx, gpu) = (Ucx::open().unwrap(), Cuda::open(0).unwrap());
        let builder = Pool::builder(gpu.source(Kind::Device).unwrap()).suspendable();
        // SAFETY: no peer gets a descriptor.
        let pool = unsafe { builder.expose(ucx.domain(), Access::REMOTE_READ) }.build().unwrap();
        let buffer = pool.alloc(100 << 20).unwrap();
        let is_in_one_handle = || {
            let ends = [0, buffer.len() - 1].map(|offset| buffer.address().offset(offset));
            let [first, last] = ends.map(|at| gpu.inspector().inspect(at).unwrap().unwrap().id);
            first == last
        };
        assert!(is_in_one_handle());
        let before = buffer.describe(Access::REMOTE_READ).unwrap();
        pool.suspend(Contents::Discard).unwrap();
        assert_eq!(gpu.inspector().inspect(buffer.address()), Ok(None));
        pool.resume().unwrap();
        let after = buffer.describe(Access::REMOTE_READ).unwrap();
        assert!(is_in_one_handle() && after.key("ucx").is_some());
        assert!(pool.is_current(&after) && !pool.is_current(&before));
        assert!(!has_context());
    });
}
