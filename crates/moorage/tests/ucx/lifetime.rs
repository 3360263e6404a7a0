//! Who keeps the context alive, and what a forked child may do.

use std::ffi::{c_uint, c_void};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{env, fs, ptr};

use libloading::Library;
use moorage::backend::shm::LocalGroup;
use moorage::backend::ucx::{Ucx, UcxRegistration};
use moorage::memory::Span;
use moorage::symmetric::SymmetricHeap;
use moorage::{Access, ByteSize, Error};

use crate::harness::*;

// Programs rely on these traits, which a private field can take away.
const _: () = {
    const fn crosses_threads_and_unwinding<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
    crosses_threads_and_unwinding::<Ucx>();
    crosses_threads_and_unwinding::<UcxRegistration>();
};

#[test]
#[ignore = "needs UCX"]
fn things_drop_in_any_order_and_leave_nothing() {
    isolated(SHM, || {
        let files = || fs::read_dir("/proc/self/fd").unwrap().count();
        let mut counts = (0..5).map(|first| {
            let ucx = Ucx::open().unwrap();
            let memory = Exposed::new(&ucx, Backing::Allocated, 4096);
            let registered = Exposed::new(&ucx, Backing::Registered, 4096);
            // SAFETY: the address is our own.
            let rma = unsafe { ucx.connect(&ucx.address()) }.unwrap();
            let window = memory.open(&*rma);
            // SAFETY: the memory is ours, and allows everything.
            assert_eq!(unsafe { window.fetch_add(0, 1, LONG) }, Ok(0));
            let mut things: Vec<Box<dyn Send>> = vec![
                Box::new(ucx),
                Box::new(memory),
                Box::new(registered),
                Box::new(rma),
                Box::new(window),
            ];
            things.rotate_left(first);
            drop(things);
            files()
        });
        let first = counts.next().unwrap();
        counts.for_each(|count| assert_eq!(count, first));
    });
}

/// A context made the way a program that uses UCX itself would make it.
struct UsersContext {
    library: Library,
    handle: *mut c_void,
}

impl UsersContext {
    fn new() -> Self {
        type Init =
            unsafe extern "C" fn(c_uint, c_uint, *const u64, *const u8, *mut *mut c_void) -> i8;
        // The field mask, then the features: one-sided transfers and 64-bit atomics.
        let params = [1, 1 << 1 | 1 << 3];
        let file = env::var_os("MOORAGE_UCX_LIBRARY").unwrap_or("libucp.so.0".into());
        let mut handle = ptr::null_mut();
        // SAFETY: the file is UCX, which has this function, and reads only the fields in the mask.
        unsafe {
            let library = Library::new(file).unwrap();
            let init = library.get::<Init>("ucp_init_version").unwrap();
            assert_eq!(init(1, 13, params.as_ptr(), ptr::null(), &mut handle), 0);
            Self { library, handle }
        }
    }
}

impl Drop for UsersContext {
    fn drop(&mut self) {
        type Cleanup = unsafe extern "C" fn(*mut c_void);
        // SAFETY: UCX has this function, and the tests are done with the context.
        unsafe { self.library.get::<Cleanup>("ucp_cleanup").unwrap()(self.handle) };
    }
}

on_both_transports!(the_users_context_is_used_and_given_back);

fn the_users_context_is_used_and_given_back(settings: Settings) {
    isolated(settings, || {
        let (context, owner) = (UsersContext::new(), Arc::new(()));
        let target = Target::start(Backing::Allocated);
        target.work();
        // The second round shows that the first did not clean the context up.
        for round in 0..2 {
            // SAFETY: the context outlives the round, and only this thread uses it.
            let ucx = unsafe { Ucx::from_raw(context.handle, owner.clone()) }.unwrap();
            assert!(!ucx.domain().allows_overlap());
            let memory = Exposed::new(&ucx, Backing::Registered, 4096);
            let window = target.window(&ucx);
            drop(ucx);
            // SAFETY: the target allows everything.
            assert_eq!(unsafe { window.fetch_add(0, 1, LONG) }, Ok(round));
            drop(window);
            assert_eq!(Arc::strong_count(&owner), 2);
            drop(memory);
            assert_eq!(Arc::strong_count(&owner), 1);
        }
    });
}

#[test]
#[ignore = "needs UCX"]
fn an_atomic_that_the_users_context_lacks_leaves_a_heap_whole() {
    // UCX logs its refusal.
    isolated_with_output(SHM, || {
        let (context, group) = (UsersContext::new(), LocalGroup::threads(1).unwrap().remove(0));
        // SAFETY: the context outlives the heap, and only this thread uses it. Without the feature,
        // the UCX releases under test either refuse the operation or do it.
        let ucx = unsafe { Ucx::from_raw(context.handle, ()) }.unwrap();
        let builder = SymmetricHeap::on_network(Arc::new(group), Arc::new(ucx));
        let mut heap = builder.size(ByteSize::mib(2)).build().unwrap();
        let (narrow, wide) = (heap.calloc::<u32>(1).unwrap(), heap.calloc::<u64>(1).unwrap());
        match heap.atomic_add(narrow, 1, 0) {
            Err(Error::Unsupported(reason)) => assert!(reason.contains("UCP_FEATURE_AMO32")),
            done => assert_eq!(done, Ok(0)),
        }
        assert_eq!(heap.atomic_add(wide, 1, 0), Ok(0));
        heap.destroy().unwrap();
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_leaked_registration_keeps_the_context() {
    isolated(SHM, || {
        let (context, owner) = (Box::leak(Box::new(UsersContext::new())), Arc::new(()));
        // SAFETY: the context and the bytes last for good, and only this thread uses them.
        unsafe {
            let ucx = Ucx::from_raw(context.handle, owner.clone()).unwrap();
            drop(ucx.domain().register(leaked(64), Access::LOCAL).unwrap());
        }
        assert_eq!(Arc::strong_count(&owner), 2);
    });
}

#[test]
fn a_null_context_is_refused() {
    // SAFETY: it is refused before any use.
    assert!(matches!(unsafe { Ucx::from_raw(ptr::null_mut(), ()) }, Err(Error::Invalid { .. })));
}

#[test]
#[ignore = "needs UCX"]
fn a_forked_child_gets_errors_and_leaves_the_parent_alone() {
    isolated(TCP, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(Backing::Registered));
        let window = target.window(&ucx);
        target.work();
        // SAFETY: the target allows everything. The child takes no lock but the allocator's, which
        // the C library resets, and leaves through `_exit`.
        unsafe {
            assert_eq!(window.fetch_add(0, 1, LONG), Ok(0));
            let child = libc::fork();
            if child == 0 {
                let outcomes = [
                    ucx.progress(),
                    ucx.source().allocate(4096, 8).map(drop),
                    window.put(Span::host(&[7_u8][..]), 0),
                    window.flush(LONG),
                ];
                drop((ucx, window));
                libc::_exit(outcomes.iter().any(|outcome| *outcome != Err(Error::Forked)).into());
            }
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            assert_eq!(window.fetch_add(0, 1, LONG), Ok(1));
        }
    });
}
