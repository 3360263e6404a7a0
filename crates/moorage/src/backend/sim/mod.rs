//! A simulated device, for testing code that uses Moorage on a machine without a GPU.
//!
//! It is as awkward as a driver is allowed to be, and the same on every run. It is never chosen
//! in place of a real device.
//!
//! ```
//! use moorage::backend::sim::{Call, Sim};
//! use moorage::{Kind, memory::Chunk};
//!
//! let sim = Sim::new();
//! let stream = sim.stream()?;
//! let chunk = Chunk::new(sim.source(Kind::Device)?, 256, 256)?;
//!
//! let (device, address) = (sim.clone(), chunk.span().address);
//! // SAFETY: the chunk is ours, and outlives the kernel.
//! sim.enqueue(&stream, move || unsafe { device.write(address, b"done") }.unwrap())?;
//! let fence = stream.fence()?;
//! assert!(!fence.poll()?); // nothing runs until it is advanced or waited for
//! fence.wait()?;
//!
//! let mut seen = [0; 4];
//! sim.read(address, &mut seen)?;
//! assert_eq!(&seen, b"done");
//!
//! let failure = sim.fail_nth_of(Call::Allocate, 0);
//! assert!(Chunk::new(sim.source(Kind::Device)?, 256, 256).is_err() && failure.fired());
//!
//! drop(chunk);
//! assert_eq!((sim.allocated_bytes(), sim.violations()), (0, vec![]));
//! # Ok::<(), moorage::Error>(())
//! ```
//!
//! # Memory
//!
//! Device memory faults when the CPU touches it: use a stream, [`Sim::read`] or [`Sim::write`].
//! New memory holds [`Sim::DIRTY`]. In pinned, managed and shared memory above 4 MiB, that goes
//! only for the first 4 MiB, the last 4 KiB, and the first 4 KiB of each MiB. An allocation takes
//! the smallest free range that fits, so a freed address comes back at once. No two allocations
//! share a page.
//!
//! # Streams
//!
//! Fills, copies and kernels run on the thread that advances the stream or waits for it, unless
//! the device has [worker threads](SimBuilder::worker_thread). Neither polling nor awaiting runs
//! them. The copies of a batch run last first. The handle of a destroyed stream goes to the next new
//! one, while its work stays queued.
//!
//! Work stays queued until it has run, so a long test that enqueues work must also run it.
//!
//! # Calls and failures
//!
//! Whatever would reach a real driver through a backend trait is a [`Call`]: it is counted, and
//! can be [made to fail](Sim::fail_nth). A call that is made to fail has no effect. Destructors
//! and the controls on [`Sim`], such as `advance`, `enqueue` and `read`, are not calls.
//!
//! # Violations
//!
//! Where a real driver would crash or corrupt memory, this one adds a line to
//! [`Sim::violations`] and carries on. End each test by checking that there are none. They are:
//!
//! - work, a transfer or a registration that touches released or uncommitted memory;
//! - releasing memory twice, or while it is registered, or while queued work names it;
//! - a copy whose ends overlap;
//! - committing pages twice, or decommitting pages that are not committed;
//! - polling or waiting for an event that was recorded during a graph capture;
//! - using a per-thread stream on another thread, or a control on another device's stream;
//! - using a kept stream after the stream that it stands for was destroyed;
//! - a kernel that panics;
//! - after [`Sim::shut_down`], any call, and destroying a stream, an event or a mapping.
//!
//! A stream checks only its own device's memory: it takes another's pinned memory on trust.

mod builder;
mod calls;
mod capture;
mod control;
mod cover;
mod device;
mod domain;
mod graph;
mod handles;
mod holes;
mod keys;
mod memory;
mod queue;
mod rma;
mod runner;
mod runs;
mod schedule;
mod sharing;
mod source;
mod space;
mod transfers;
mod violations;
mod work;

use std::sync::Arc;

pub use builder::SimBuilder;
pub use calls::{Call, Calls, Injection};
pub use control::Stall;
pub(crate) use device::has_been_used;
pub use domain::{SimDomain, SimDomainBuilder};
pub use graph::Graph;
pub use queue::SimQueue;

use self::device::Device;
use self::sharing::SimSharing;
use self::source::SimSource;
use crate::error::{Error, Result};
use crate::memory::{Address, Inspector, Kind, Sharing, Source, Span};
use crate::sync::lock;

/// A simulated device. Clones are the same device.
#[derive(Clone, Debug)]
pub struct Sim {
    device: Arc<Device>,
    domain: SimDomain,
}

impl Sim {
    /// The byte that fills new memory.
    pub const DIRTY: u8 = 0xA5;

    /// A device of unlimited capacity, whose streams run only when told to.
    pub fn new() -> Self {
        Self::with(SimBuilder::default())
    }

    /// Starts describing a device.
    pub fn builder() -> SimBuilder {
        SimBuilder::default()
    }

    fn with(settings: SimBuilder) -> Self {
        let device = Device::new(settings);
        Self { domain: SimDomainBuilder::new(&device).finish(), device }
    }

    /// Its number, as in `sim:0`. Each device in a process has its own, counting from 0.
    pub fn ordinal(&self) -> u32 {
        self.device.ordinal
    }

    /// A source of device, pinned or managed memory. Only device memory can grow by pages.
    pub fn source(&self, kind: Kind) -> Result<Arc<dyn Source>> {
        if kind == Kind::Host {
            return Err(Error::Unsupported(format!("{} has no pageable memory", self.device)));
        }
        Ok(Arc::new(SimSource::new(&self.device, kind)?))
    }

    /// Device memory that other processes can map, in multiples of the page size.
    pub fn sharing(&self) -> Arc<dyn Sharing> {
        Arc::new(SimSharing(Arc::clone(&self.device)))
    }

    /// What the device knows of an address. In a reserved range, each commit is one allocation.
    pub fn inspector(&self) -> Arc<dyn Inspector> {
        self.device.clone()
    }

    /// The device's own domain: named `sim`, without limits, and the same on every call.
    pub fn domain(&self) -> SimDomain {
        self.domain.clone()
    }

    /// Starts describing another domain.
    pub fn domain_builder(&self) -> SimDomainBuilder {
        SimDomainBuilder::new(&self.device)
    }

    /// Reads device memory now, whatever is queued. Works after shutdown too.
    ///
    /// Pinned and managed memory is refused, since a slice of it may be borrowed elsewhere.
    pub fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        let target = Span::host(&raw mut *bytes);
        // SAFETY: we borrow the target exclusively, and the source is device memory.
        unsafe { self.transfer(target, self.device_span(address, target.len)) }
    }

    /// Writes device memory now, whatever is queued.
    ///
    /// # Safety
    ///
    /// The owner of those bytes allows it, as for a real kernel.
    pub unsafe fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: we borrow the source, and the caller vouches for the target.
        unsafe { self.transfer(self.device_span(address, bytes.len()), Span::host(bytes)) }
    }

    fn device_span(&self, address: Address, len: usize) -> Span {
        Span { address, len, memory: self.device.memory_type(Kind::Device) }
    }

    /// # Safety
    ///
    /// As for [`Memory::copy`](memory::Memory::copy).
    unsafe fn transfer(&self, target: Span, source: Span) -> Result<()> {
        self.device.origin.check()?;
        // SAFETY: the caller's promise is the one that `copy` needs.
        let outcome = unsafe { lock(&self.device.memory).copy(target, source) };
        outcome.map_err(|misuse| self.device.violation("a read or write", misuse))
    }

    /// The calls so far, those that failed included.
    pub fn calls(&self) -> Calls {
        lock(&self.device.counter).calls
    }

    /// Makes the `n`th call from now fail, counting from 0.
    pub fn fail_nth(&self, n: usize) -> Injection {
        lock(&self.device.counter).inject(None, n)
    }

    /// Makes the `n`th call of one kind from now fail, counting from 0.
    pub fn fail_nth_of(&self, call: Call, n: usize) -> Injection {
        lock(&self.device.counter).inject(Some(call), n)
    }

    /// Every [misuse](self#violations) so far, oldest first. After 1,000, a last line counts the rest.
    pub fn violations(&self) -> Vec<String> {
        lock(&self.device.violations).lines()
    }

    /// The bytes of every kind that are allocated or committed now.
    pub fn allocated_bytes(&self) -> usize {
        lock(&self.device.memory).allocated_bytes
    }

    /// The part of [`allocated_bytes`](Self::allocated_bytes) that counts against the capacity.
    pub fn device_bytes(&self) -> usize {
        lock(&self.device.memory).device_bytes
    }

    /// How many allocations, reserved ranges and shared parts are live.
    pub fn allocations(&self) -> usize {
        lock(&self.device.memory).blocks()
    }

    /// How many keys are live in all of its domains.
    pub fn registrations(&self) -> usize {
        self.device.live_keys.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Stops the driver, as the exit of a process does.
    ///
    /// Queued work never runs, waits end with [`Error::ShutDown`], and memory stays mapped.
    pub fn shut_down(&self) {
        self.device.shut_down();
    }
}

impl Default for Sim {
    fn default() -> Self {
        Self::new()
    }
}
