//! The state that all handles to one device share.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, Weak};

use super::SimBuilder;
use super::calls::{Call, CallCounter, refusal};
use super::memory::Memory;
use super::schedule::Schedule;
use super::violations::Violations;
use crate::error::{Error, Result};
use crate::memory::{Address, Inspected, Inspector, Kind, MemoryType, Span, Vendor};
use crate::process::Origin;
use crate::stream::KeptStreams;
use crate::sync::{lock, wake};

/// Lets a domain reach the memory of any simulated device, as a network card reaches any GPU.
static DEVICES: Mutex<BTreeMap<u32, Weak<Device>>> = Mutex::new(BTreeMap::new());
static NEXT_ORDINAL: AtomicU32 = AtomicU32::new(0);

/// Whether this process has ever had a simulated device.
pub(crate) fn has_been_used() -> bool {
    NEXT_ORDINAL.load(Ordering::Relaxed) != 0
}

/// None of its locks but `kept` is held while another is taken, or while a user's closure runs.
pub(super) struct Device {
    pub(super) ordinal: u32,
    pub(super) settings: SimBuilder,
    pub(super) origin: Origin,
    /// Cleared under `memory`, so that no fill or copy is under way once it reads false.
    alive: AtomicBool,
    pub(super) counter: Mutex<CallCounter>,
    pub(super) violations: Mutex<Violations>,
    pub(super) memory: Mutex<Memory>,
    pub(super) schedule: Mutex<Schedule>,
    /// Signalled when `schedule` or `alive` changes.
    pub(super) changed: Condvar,
    pub(super) live_keys: AtomicUsize,
    /// The ordinals of the devices whose streams may fill and copy its memory.
    pub(super) peers: Mutex<BTreeSet<u32>>,
    pub(super) kept: KeptStreams,
}

impl Device {
    pub(super) fn new(settings: SimBuilder) -> Arc<Self> {
        let ordinal = NEXT_ORDINAL.fetch_add(1, Ordering::Relaxed);
        let device = Arc::new(Self {
            ordinal,
            origin: Origin::here(),
            alive: AtomicBool::new(true),
            counter: Mutex::default(),
            violations: Mutex::default(),
            memory: Mutex::new(Memory::new(ordinal, &settings)),
            schedule: Mutex::default(),
            changed: Condvar::new(),
            peers: Mutex::default(),
            live_keys: AtomicUsize::new(0),
            kept: KeptStreams::default(),
            settings,
        });
        lock(&DEVICES).insert(ordinal, Arc::downgrade(&device));
        device
    }

    pub(super) fn memory_type(&self, kind: Kind) -> MemoryType {
        match kind {
            Kind::Host => MemoryType::HOST,
            kind => MemoryType::new(kind, Vendor::Sim, self.ordinal),
        }
    }

    #[inline]
    pub(super) fn reaches(&self, memory: MemoryType) -> bool {
        memory.is_cpu_accessible() || (memory.vendor, memory.device) == (Vendor::Sim, self.ordinal)
    }

    /// The simulated device that keeps the books on `memory`, or else this one.
    pub(super) fn keeper(self: &Arc<Self>, memory: MemoryType) -> Arc<Self> {
        let other = (memory.vendor == Vendor::Sim && memory.device != self.ordinal)
            .then(|| lock(&DEVICES).get(&memory.device)?.upgrade());
        other.flatten().unwrap_or_else(|| Arc::clone(self))
    }

    #[inline]
    pub(super) fn is_alive(&self) -> bool {
        self.alive.load(Ordering::Acquire)
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        self.origin.check()?;
        if self.is_alive() { Ok(()) } else { Err(Error::ShutDown) }
    }

    pub(super) fn shut_down(&self) {
        let memory = lock(&self.memory);
        self.alive.store(false, Ordering::Release);
        drop(memory);
        // A waiter holds this lock from its look at `alive` until it sleeps.
        self.announce(Schedule::abandon_callbacks);
    }

    /// Changes the schedule, and wakes the threads and the callbacks that wait for that.
    pub(super) fn announce(&self, change: impl FnOnce(&mut Schedule)) {
        let mut schedule = lock(&self.schedule);
        change(&mut schedule);
        let wakers = std::mem::take(&mut schedule.to_wake);
        drop(schedule);
        self.changed.notify_all();
        wakers.into_iter().for_each(wake);
    }

    /// Begins every call.
    pub(super) fn enter(&self, call: Call, requested: usize) -> Result<()> {
        let injected = lock(&self.counter).count(call, requested);
        self.origin.check()?;
        if !self.is_alive() {
            self.violation(call.name(), "called after shutdown");
            return Err(Error::ShutDown);
        }
        injected
    }

    /// Begins what is no call, but needs the device in this process and alive.
    pub(super) fn check_usable(&self) -> Result<()> {
        self.origin.check()?;
        self.is_alive().then_some(()).ok_or(Error::ShutDown)
    }

    /// Begins every destructor that would call a real driver, and says whether to go on.
    pub(super) fn may_destroy(&self, what: &'static str) -> bool {
        if !self.origin.is_here() {
            return false;
        }
        let alive = self.is_alive();
        if !alive {
            self.violation(what, "destroyed after shutdown");
        }
        alive
    }

    /// Records a misuse, and gives the error for a caller that can return one.
    pub(super) fn violation(&self, what: &'static str, misuse: impl fmt::Display) -> Error {
        lock(&self.violations).add(what, &misuse);
        refusal(what, libc::EFAULT, misuse)
    }

    /// Records a violation if `span`, which is about to be given back, is still in use.
    pub(super) fn check_unused(&self, what: &'static str, span: Span) {
        let Span { address, len, .. } = span;
        let registered = lock(&self.memory).registered.meets(span);
        let named = lock(&self.schedule).named.meets(span);
        for (used, by) in [(registered, "registered"), (named, "named by queued work")] {
            if used {
                self.violation(what, format_args!("{len} bytes at {address} are still {by}"));
            }
        }
    }
}

impl Inspector for Device {
    fn inspect(&self, address: Address) -> Result<Option<Inspected>> {
        self.enter(Call::Inspect, 0)?;
        Ok(lock(&self.memory).inspect(address))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.origin.is_here() {
            lock(&DEVICES).remove(&self.ordinal);
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sim:{}", self.ordinal)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
