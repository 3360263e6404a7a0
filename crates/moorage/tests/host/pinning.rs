use std::process::Command;

use moorage::backend::host::{Host, limits};
use moorage::memory::Chunk;
use moorage::{Error, Kind};
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};

use crate::kernel::{has_flag, page, resident, status};

#[test]
fn pinned_chunks_are_locked_and_resident() {
    let chunk = Chunk::new(Host::source(Kind::Pinned).unwrap(), 1, 1).unwrap();
    let span = chunk.span();
    assert_eq!(span.memory.kind, Kind::Pinned);
    assert!(has_flag(span.address, "lo"));
    assert_eq!(resident(span.address, span.len), page());
}

#[test]
fn pinning_past_the_limit_names_it_and_leaks_nothing() {
    const CHILD: &str = "MOORAGE_TEST_UNPRIVILEGED";
    if std::env::var_os(CHILD).is_none() {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "pinning::pinning_past_the_limit_names_it_and_leaks_nothing"])
            .env(CHILD, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("1 passed"), "{report}");
        return;
    }
    let (limit, requested) = (64 << 10, 1 << 20);
    let bytes = Some(limit as u64);
    setrlimit(Resource::Memlock, Rlimit { current: bytes, maximum: bytes }).unwrap();
    if geteuid().is_root() {
        // SAFETY: it takes no pointers.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
    }
    assert_eq!(limits().locked_memory, Some(limit));
    let source = Host::source(Kind::Pinned).unwrap();
    let mapped = status("VmSize");
    for _ in 0..100 {
        let refusal = source.allocate(requested, 1).unwrap_err();
        assert_eq!(refusal, Error::LockedMemoryLimit { requested, limit });
    }
    assert!(status("VmSize") < mapped + requested);
    let chunk = Chunk::new(source, limit, 1).unwrap();
    assert_eq!(status("VmLck"), limit);
    drop(chunk);
    assert_eq!(status("VmLck"), 0);
}

#[test]
fn a_forked_child_leaves_the_parents_chunk_alone() {
    let chunk = Chunk::new(Host::source(Kind::Pinned).unwrap(), 1, 1).unwrap();
    let address = chunk.span().address;
    // SAFETY: the child takes no lock, and reads a page that its release left mapped.
    unsafe {
        address.as_ptr::<u8>().write(42);
        let child = libc::fork();
        if child == 0 {
            let refused = chunk.release() == Err(Error::Forked);
            libc::_exit(i32::from(!refused || address.as_ptr::<u8>().read() != 42));
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    assert!(has_flag(address, "lo"));
}
