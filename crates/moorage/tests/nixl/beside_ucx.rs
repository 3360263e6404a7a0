//! NIXL, whose wheel has a UCX of its own, in one process with the UCX backend.

use moorage::Device;
use moorage::backend::nixl::Nixl;
use moorage::conformance::Report;
use moorage::device::Transport;

use crate::agents::assert_conforms;
use crate::harness::*;

fn open_ucx() -> Transport {
    Transport::open("ucx", &Device::host()).unwrap()
}

fn open_agents() -> [Nixl; 2] {
    ["first", "second"].map(|name| Nixl::open(name).unwrap())
}

fn assert_both_conform(ucx: &Transport, [first, second]: &[Nixl; 2]) {
    let mut report = Report::new();
    report.check_transport(ucx, &Device::host());
    assert_eq!(report.failed(), 0, "{report}");
    assert_conforms(first, second);
}

#[test]
#[ignore = "needs NIXL and UCX"]
fn both_work_when_ucx_loads_first() {
    isolated(TCP, || assert_both_conform(&open_ucx(), &open_agents()));
}

#[test]
#[ignore = "needs NIXL and UCX"]
fn both_work_when_nixl_loads_first() {
    isolated(TCP, || {
        let agents = open_agents();
        assert_both_conform(&open_ucx(), &agents);
    });
}
