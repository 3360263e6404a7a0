//! A device with a pool of each kind, and a stream.

use std::fmt::Debug;

use bytemuck::{Pod, Zeroable};
use moorage::backend::sim::Sim;
use moorage::typed::ShadowPool;
use moorage::{Address, Kind, Pool, Result, Stream};

pub(crate) struct Rig {
    pub(crate) sim: Sim,
    pub(crate) device: Pool,
    pub(crate) pinned: Pool,
    pub(crate) stream: Stream,
}

impl Rig {
    pub(crate) fn new() -> Result<Self> {
        let sim = Sim::new();
        let pool = |kind| Pool::builder(sim.source(kind)?).alignment(1).build();
        let (device, pinned) = (pool(Kind::Device)?, pool(Kind::Pinned)?);
        Ok(Self { device, pinned, stream: sim.stream()?, sim })
    }

    pub(crate) fn shadows(&self) -> Result<ShadowPool> {
        ShadowPool::new(self.device.clone(), self.pinned.clone())
    }

    /// What the device holds once all its streams have finished.
    pub(crate) fn settled(&self, address: Address, len: usize) -> Vec<u8> {
        assert!(self.sim.finish_all());
        let mut bytes = vec![0; len];
        self.sim.read(address, &mut bytes).unwrap();
        bytes
    }

    /// Enqueues a kernel that writes `bytes`. The caller holds a guard on them.
    pub(crate) fn launch_write(&self, stream: &Stream, address: Address, bytes: Vec<u8>) {
        let sim = self.sim.clone();
        // SAFETY: the device checks its own memory, to which no reference exists.
        self.sim.enqueue(stream, move || unsafe { sim.write(address, &bytes) }.unwrap()).unwrap();
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert!(self.sim.finish_all());
            assert_eq!(self.sim.violations(), [""; 0]);
        }
    }
}

/// More aligned than any pool's buffers are by default.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(1024))]
pub(crate) struct Aligned(pub(crate) [u8; 1024]);

// SAFETY: it is only bytes.
unsafe impl Zeroable for Aligned {}
// SAFETY: it is only bytes, as many as its alignment, so it has no padding.
unsafe impl Pod for Aligned {}

#[track_caller]
pub(crate) fn assert_fails<T: Debug>(outcome: Result<T>, cause: &str) {
    let text = outcome.unwrap_err().to_string();
    assert!(text.contains(cause), "{text:?} does not say {cause:?}");
}
