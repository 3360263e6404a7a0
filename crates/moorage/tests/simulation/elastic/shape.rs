//! What differs between worlds.

use moorage::backend::sim::Call;

use crate::oracle::Limits;
use crate::world::{LIMITS, Setup};

pub(super) const PAGE: usize = 64 << 10;
pub(super) const LARGE_PAGE: usize = 4 * PAGE;
/// No buffer is longer.
pub(super) const LONGEST: usize = 8 * PAGE;

/// The calls that may fail. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Failures {
    None,
    /// These leave nothing behind.
    Taking,
    /// These leave memory or keys with the pool.
    GivingBack,
    /// These fail a stream, and a ticket may be abandoned. Either keeps a pool from sleeping.
    Streams,
}

/// The calls of pools. A peer's transfers and the inspector are left alone, since they are checks.
const FALLIBLE: [(Call, Failures); 18] = [
    (Call::Allocate, Failures::Taking),
    (Call::Reserve, Failures::Taking),
    (Call::Commit, Failures::Taking),
    (Call::Register, Failures::Taking),
    (Call::Fill, Failures::Taking),
    (Call::Copy, Failures::Taking),
    (Call::CopyBatch, Failures::Taking),
    (Call::Export, Failures::Taking),
    (Call::Attach, Failures::Taking),
    (Call::Release, Failures::GivingBack),
    (Call::Decommit, Failures::GivingBack),
    (Call::Deregister, Failures::GivingBack),
    (Call::Record, Failures::Streams),
    (Call::Query, Failures::Streams),
    (Call::Wait, Failures::Streams),
    (Call::WaitEvent, Failures::Streams),
    (Call::Capture, Failures::Streams),
    (Call::Callback, Failures::Streams),
];

impl Failures {
    pub(super) fn calls(self) -> Vec<Call> {
        FALLIBLE.iter().filter(|(_, level)| *level <= self).map(|&(call, _)| call).collect()
    }

    pub(super) fn of(call: Call) -> Self {
        FALLIBLE.iter().find(|(it, _)| *it == call).unwrap().1
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) base: Setup,
    pub(super) failures: Failures,
    /// Whether the device's memory has contents.
    pub(super) has_bytes: bool,
    pub(super) capacity: usize,
    pub(super) large_pages: bool,
    pub(super) thread_cache: usize,
    pub(super) lazy_fences: bool,
    pub(super) shareable: bool,
    /// Whether keys go out with loans alone. A pool then makes longer extents.
    pub(super) only_lends: bool,
    /// Whether the exposed domain refuses keys that overlap, for each pool.
    pub(super) exclusive: [bool; 2],
    /// The limits of the second required domain.
    pub(super) max_keys: Option<usize>,
    pub(super) max_registration: usize,
    /// Whether the pools are closed as they are, perhaps asleep, before their buffers are dropped.
    pub(super) closes_early: bool,
}

impl Shape {
    pub(super) const PLAIN: Self = Self {
        base: Setup {
            limits: LIMITS[0],
            threads: 1,
            fails: true,
            passes_through: true,
            has_tenants: true,
        },
        failures: Failures::None,
        has_bytes: true,
        capacity: 1024 * PAGE,
        large_pages: false,
        thread_cache: 0,
        lazy_fences: false,
        shareable: false,
        only_lends: false,
        exclusive: [false; 2],
        max_keys: None,
        max_registration: usize::MAX,
        closes_early: false,
    };

    pub(super) fn of(seed: u64) -> Self {
        use Failures::*;
        let failures = [None, Taking, None, GivingBack, Streams][(seed / 2 % 5) as usize];
        // Memory in quarantine stays for good, and a long run has many worlds.
        let has_bytes = failures < GivingBack;
        let mut random = fastrand::Rng::with_seed(seed);
        let limits = LIMITS[random.usize(..LIMITS.len())];
        let mut one_in = |count| random.u8(..count) == 0;
        let is_cramped = one_in(4);
        let base = Setup {
            // The base's oracle does not know what the tenants have of a small device.
            limits: if is_cramped { Limits { capacity: 0, ..limits } } else { limits },
            threads: if seed.is_multiple_of(2) { 1 } else { 3 },
            fails: failures > None,
            passes_through: one_in(2),
            has_tenants: true,
        };
        Self {
            base,
            failures,
            has_bytes,
            capacity: if is_cramped { 80 * PAGE } else { Self::PLAIN.capacity },
            large_pages: one_in(3),
            thread_cache: if one_in(2) { PAGE } else { 0 },
            lazy_fences: one_in(2),
            shareable: one_in(3) && has_bytes,
            exclusive: [one_in(8), one_in(2)],
            max_keys: one_in(3).then_some(if one_in(2) { 3 } else { 8 }),
            max_registration: if one_in(3) { LONGEST + 50_000 } else { usize::MAX },
            closes_early: one_in(2),
            only_lends: one_in(3),
        }
    }
}
