//! Counting driver calls, and making chosen ones fail.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::sync::lock;

macro_rules! calls {
    ($($(#[$doc:meta])* $call:ident => $name:literal,)*) => {
        /// A kind of call to the simulated driver.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Call {
            $($(#[$doc])* $call,)*
        }

        impl Call {
            const ALL: &[Self] = &[$(Self::$call),*];

            pub(super) fn name(self) -> &'static str {
                match self {
                    $(Self::$call => concat!("sim ", $name),)*
                }
            }
        }
    };
}

calls! {
    /// `Source::allocate`, and `Sharing::create`.
    Allocate => "allocate",
    /// `Source::release`.
    Release => "release",
    /// `Source::reserve`.
    Reserve => "reserve",
    /// `Reservation::commit` and `Reservation::commit_pieces`.
    Commit => "commit",
    /// `Reservation::decommit`.
    Decommit => "decommit",
    /// Making a stream.
    CreateStream => "create stream",
    /// `Queue::fill`.
    Fill => "fill",
    /// `Queue::copy`.
    Copy => "copy",
    /// `Queue::record`.
    Record => "record",
    /// `Event::query`.
    Query => "query",
    /// `Event::wait`.
    Wait => "wait",
    /// `Queue::wait_event`.
    WaitEvent => "wait event",
    /// `Queue::capture` and `Queue::record_in_capture`.
    Capture => "capture",
    /// `Domain::register`.
    Register => "register",
    /// `Registration::deregister` and `Registration::revoke`.
    Deregister => "deregister",
    /// `Inspector::inspect`.
    Inspect => "inspect",
    /// `SharedMemory::export` and `Source::export`.
    Export => "export",
    /// `SharedMemory::attach` and `Source::import`.
    Attach => "attach",
    /// `SharedMemory::detach`.
    Detach => "detach",
    /// `Rma::open`, and each group of an `Rma::transfer`.
    Open => "open",
    /// `Window::put`, and each entry of a list that is put.
    Put => "put",
    /// `Window::get`, and each entry of a list that is got.
    Get => "get",
    /// `Window::fetch_add` and `Window::compare_swap`.
    Atomic => "atomic",
    /// `Window::flush`.
    Flush => "flush",
    /// `Source::grant_access` and `Reservation::grant_access`.
    GrantAccess => "grant access",
    /// `Reservation::revoke_access`.
    RevokeAccess => "revoke access",
    /// `Queue::copy_batch`.
    CopyBatch => "copy batch",
    /// `Event::wake_when_complete`.
    Callback => "callback",
}

/// How many calls of each kind a device had taken at one moment.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Calls([usize; Call::ALL.len()]);

impl Calls {
    /// The calls of all kinds.
    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }

    /// The calls of one kind.
    pub fn of(&self, call: Call) -> usize {
        self.0[call as usize]
    }
}

impl fmt::Debug for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(Call::ALL.iter().zip(self.0).filter(|(_, count)| *count > 0)).finish()
    }
}

/// A failure that strikes one call, with [`Error::Driver`]. Dropping this leaves it armed.
#[derive(Clone, Debug)]
pub struct Injection(Arc<Mutex<Trap>>);

#[derive(Debug)]
struct Trap {
    only: Option<Call>,
    /// How many calls it still lets through; `None` once it has fired or was disarmed.
    skip: Option<usize>,
    exhaustion: bool,
    struck: Option<Call>,
}

impl Injection {
    /// Makes the error [`Error::Exhausted`], after which a caller may reclaim and retry.
    pub fn exhausted(self) -> Self {
        lock(&self.0).exhaustion = true;
        self
    }

    /// Whether a call has failed because of it.
    pub fn fired(&self) -> bool {
        self.struck().is_some()
    }

    /// The kind of call that failed because of it.
    pub fn struck(&self) -> Option<Call> {
        lock(&self.0).struck
    }

    /// Withdraws it, if it has not fired.
    pub fn disarm(&self) {
        lock(&self.0).skip = None;
    }
}

#[derive(Debug, Default)]
pub(super) struct CallCounter {
    pub(super) calls: Calls,
    armed: Vec<Injection>,
}

impl CallCounter {
    pub(super) fn inject(&mut self, only: Option<Call>, n: usize) -> Injection {
        let trap = Trap { only, skip: Some(n), exhaustion: false, struck: None };
        let injection = Injection(Arc::new(Mutex::new(trap)));
        self.armed.push(injection.clone());
        injection
    }

    /// Counts a call for `requested` bytes, and fails it if its turn has come.
    pub(super) fn count(&mut self, call: Call, requested: usize) -> Result<()> {
        self.calls.0[call as usize] += 1;
        let mut outcome = Ok(());
        self.armed.retain(|injection| {
            let mut trap = lock(&injection.0);
            let Some(skip) = trap.skip else { return false };
            if trap.only.is_some_and(|only| only != call) {
                return true;
            }
            trap.skip = skip.checked_sub(1);
            if skip == 0 {
                trap.struck = Some(call);
                outcome = Err(match trap.exhaustion {
                    true => exhausted(call, requested, "an injected failure"),
                    false => refusal(call.name(), libc::EIO, "an injected failure"),
                });
            }
            skip > 0
        });
        outcome
    }
}

pub(super) fn exhausted(call: Call, requested: usize, detail: impl fmt::Display) -> Error {
    Error::Exhausted { call: call.name(), requested, detail: detail.to_string() }
}

pub(super) fn refusal(call: &'static str, errno: i32, detail: impl fmt::Display) -> Error {
    Error::Driver { call, code: errno.into(), detail: detail.to_string() }
}
