//! Binding to a NUMA node, also where a container forbids it.

use moorage::Error;
use moorage::backend::host::{HostSourceBuilder, limits};
use moorage::memory::Chunk;

use crate::process::alone;

#[test]
fn chunks_are_bound_to_a_numa_node_that_exists() {
    let refusal = HostSourceBuilder::new().numa_node(u32::MAX).build().unwrap_err();
    assert!(refusal.to_string().starts_with("invalid NUMA node: 4294967295 is not among"));
    for node in limits().numa_nodes {
        let private = match HostSourceBuilder::new().numa_node(node).build() {
            // Containers often forbid the call.
            Err(Error::Unavailable { .. }) => continue,
            source => source.unwrap(),
        };
        for source in [private.shareable().unwrap(), private] {
            let chunk = Chunk::new(source, 1, 1).unwrap();
            let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
            assert!(maps.contains(&format!("{:x} bind:{node}", chunk.span().address.0)), "{maps}");
        }
    }
}

/// Makes `mbind` fail on this thread. The filter that was added last gives the `errno`.
fn deny_mbind(errno: i32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_mbind as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program outlives the call, which copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

#[test]
#[ignore = "needs seccomp filters"]
fn a_node_that_is_forbidden_is_refused_at_build_with_the_way_round() {
    alone(|| {
        for (errno, remedy) in [(libc::EPERM, "CAP_SYS_NICE"), (libc::EINVAL, "cpuset.mems")] {
            deny_mbind(errno);
            let error = HostSourceBuilder::new().numa_node(0).build().unwrap_err();
            assert!(matches!(error, Error::Unavailable { .. }), "{error}");
            assert!(error.to_string().contains(remedy), "{error}");
        }
    });
}
