//! An open device, and the one door through which its driver is called.

use std::fmt;
use std::sync::{Mutex, OnceLock};

use super::Gpu;
use super::all_streams::AllStreams;
use super::driver::{Driver, Facts, Life, RELAXED, has_status, status};
use super::relay::Relays;
use super::side_streams::SideStreams;
use crate::error::{Error, Result};
use crate::memory::{Kind, MemoryType, Vendor};
use crate::size::ByteSize;
use crate::stream::{KeptStreams, StagingBlocks, Stream};
use crate::sync::lock;

/// A device that is open until the process ends.
///
/// Closing a CUDA device would reset it under whatever was leaked or is still running, and would
/// need a driver call during exit.
pub(crate) struct Context {
    pub(super) vendor: Vendor,
    pub(super) ordinal: u32,
    pub(super) facts: Facts,
    pub(super) kept: KeptStreams,
    pub(super) relays: Relays,
    pub(super) side_streams: SideStreams,
    staging: OnceLock<Option<StagingBlocks>>,
    all_streams: OnceLock<Stream>,
    life: &'static Life,
    driver: Box<dyn Driver>,
}

/// Device `ordinal` of a driver that has `count`. Only its first use runs `start`.
pub(crate) fn open<D: Driver + 'static>(
    vendor: Vendor,
    life: &'static Life,
    (ordinal, count): (u32, u32),
    start: impl FnOnce(i32) -> Result<(D, Facts)>,
) -> Result<Gpu> {
    static OPEN: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());

    life.check()?;
    let Some(number) = i32::try_from(ordinal).ok().filter(|_| ordinal < count) else {
        return Err(Error::Unavailable {
            name: format!("{vendor}:{ordinal}"),
            reason: format!("the last device is {vendor}:{}", count.saturating_sub(1)),
        });
    };
    let mut open = lock(&OPEN);
    if let Some(found) = open.iter().find(|it| (it.vendor, it.ordinal) == (vendor, ordinal)) {
        return Ok(Gpu(found));
    }
    let (driver, facts) = start(number)?;
    let context = Context {
        vendor,
        ordinal,
        facts,
        kept: KeptStreams::default(),
        relays: Relays::default(),
        side_streams: SideStreams::default(),
        staging: OnceLock::new(),
        all_streams: OnceLock::new(),
        life,
        driver: Box::new(driver),
    };
    let context = &*Box::leak(Box::new(context));
    open.push(context);
    Ok(Gpu(context))
}

/// Those of a driver's `count` devices that its `get_state` calls active, or cannot tell about.
pub(crate) fn in_use(
    life: &Life,
    count: u32,
    get_state: impl Fn(i32, &mut u32, &mut i32) -> Result<()>,
) -> Result<Vec<u32>> {
    life.check()?;
    let is_in_use = |&ordinal: &u32| {
        let mut active = 0;
        get_state(ordinal.cast_signed(), &mut 0, &mut active).is_err() || active != 0
    };
    Ok((0..count).filter(is_in_use).collect())
}

impl Context {
    /// Runs `work` with this device current and in the relaxed capture mode, then restores both.
    ///
    /// A failure to restore is not reported: the result of `work` may own something by then.
    pub(super) fn call<T>(&self, work: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        self.while_current(|driver| in_relaxed_mode(driver, work))
    }

    /// [`call`](Self::call) for work that no capture mode forbids.
    pub(super) fn while_current<T>(
        &self,
        work: impl FnOnce(&dyn Driver) -> Result<T>,
    ) -> Result<T> {
        let previous = self.enter()?;
        let result = work(&*self.driver);
        self.leave(previous);
        result
    }

    /// [`while_current`](Self::while_current) for work on streams and events, from which the driver
    /// can tell the device. If it wants a current context all the same, `work` runs again with one.
    pub(super) fn by_handle<T>(&self, work: impl Fn(&dyn Driver) -> Result<T>) -> Result<T> {
        self.life.check()?;
        match work(&*self.driver) {
            Err(error) if has_status(&error, status::INVALID_CONTEXT) => self.while_current(work),
            result => result,
        }
    }

    /// [`by_handle`](Self::by_handle), in the relaxed capture mode.
    pub(super) fn relaxed<T>(&self, work: impl Fn(&dyn Driver) -> Result<T>) -> Result<T> {
        self.by_handle(|driver| in_relaxed_mode(driver, &work))
    }

    /// Makes this device current, and returns what [`leave`](Self::leave) needs to undo that.
    pub(super) fn enter(&self) -> Result<i32> {
        self.life.check()?;
        self.driver.enter()
    }

    pub(super) fn leave(&self, previous: i32) {
        let _ = self.life.check().and_then(|()| self.driver.leave(previous));
    }

    /// [`call`](Self::call) for work that takes `requested` bytes, and may find none.
    pub(super) fn acquire<T>(
        &self,
        requested: usize,
        work: impl FnOnce(&dyn Driver) -> Result<T>,
    ) -> Result<T> {
        self.call(work).map_err(|error| match error {
            Error::Driver { call, code, .. } if code == status::OUT_OF_MEMORY.into() => {
                let total = ByteSize(self.facts.total_memory);
                let detail = format!("{self} is out of memory, and no setting raises its {total}");
                Error::Exhausted { call, requested, detail }
            }
            other => other,
        })
    }

    pub(super) fn staging_blocks(&'static self) -> Option<&'static StagingBlocks> {
        let blocks = || Gpu(self).source(Kind::Pinned).ok().map(StagingBlocks::new);
        self.staging.get_or_init(blocks).as_ref()
    }

    pub(super) fn all_streams(&'static self) -> &'static Stream {
        self.all_streams.get_or_init(|| Stream::new(AllStreams::of(self)))
    }

    /// Fails in a forked child, and once the driver has shut down.
    pub(super) fn check(&self) -> Result<()> {
        self.life.check()
    }

    pub(super) fn is_alive(&self) -> bool {
        self.life.is_alive()
    }

    pub(super) fn memory(&self, kind: Kind) -> MemoryType {
        MemoryType::new(kind, self.vendor, self.ordinal)
    }

    pub(super) fn lacks(&self, what: &str) -> Error {
        Error::Unsupported(format!("{self} has no {what}"))
    }
}

fn in_relaxed_mode<T>(
    driver: &dyn Driver,
    work: impl FnOnce(&dyn Driver) -> Result<T>,
) -> Result<T> {
    let mode = driver.exchange_capture_mode(RELAXED)?;
    let result = work(driver);
    if mode != RELAXED {
        let _ = driver.exchange_capture_mode(mode);
    }
    result
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.vendor, self.ordinal)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({})", self.facts.name)
    }
}
