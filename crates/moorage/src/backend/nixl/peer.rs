//! What the agent knows of one peer, and the jobs on their connection.
//!
//! NIXL adds a peer's keys one by one, and finds them by address. It cannot replace or drop one: it can
//! only drop them all, and not while a request is in flight. So a key over the range of an older one
//! calls for a *reset*. New jobs queue, those in flight end, and the agent drops the peer's keys. They
//! are then loaded again as jobs need them.
//!
//! The agent knows the peer under an *alias*. So a reset leaves alone what the agent's owner has loaded
//! under the peer's own name, and a new connection never meets what a failed one left behind.

use std::collections::VecDeque;
use std::ffi::{CStr, CString};
use std::sync::Arc;

use super::agent::Agent;
use super::job::Job;
use super::metadata::cut_short;
use super::place::Places;
use super::wire::{AgentAddress, Key};
use crate::error::{Error, Result};

/// Nobody tells us when a registration ends, so a reset clears the keys when there would be more.
const MAX_KEYS: usize = 16_384;

#[derive(Debug)]
struct Known {
    serial: u64,
    is_loaded: bool,
}

#[derive(Debug)]
pub(super) struct Peer {
    pub(super) address: AgentAddress,
    /// What requests call it. Our own agent has no alias, and goes by its name.
    pub(super) alias: Arc<CStr>,
    /// Whether it is our own agent, which always has its own keys.
    is_self: bool,
    /// How many `Link`s name it.
    pub(super) links: usize,
    /// How many `NixlKeys` keep a reset off.
    pub(super) holds: usize,
    /// The newest key that we have met for each range. It outlasts resets, to tell stale keys.
    known: Places<Known>,
    /// Whether the agent has a key that `known` has not.
    needs_reset: bool,
    queued: VecDeque<Job>,
    in_flight: Vec<Job>,
    /// Why it is of no more use.
    failure: Option<Error>,
}

impl Peer {
    /// `number` makes its alias unique.
    ///
    /// # Safety
    ///
    /// The address is an agent's.
    pub(super) unsafe fn connect(
        agent: &Agent,
        address: AgentAddress,
        number: u64,
        is_self: bool,
    ) -> Result<Self> {
        let mut alias = address.metadata.name.clone();
        if !is_self {
            let text = format!("{}/moorage-{number}", alias.to_string_lossy());
            alias =
                CString::new(text).map_err(|cause| Error::invalid("NIXL address", cause))?.into();
            // SAFETY: the caller's promise.
            unsafe { agent.load(&address.metadata.under(&alias)) }?;
        }
        Ok(Self {
            address,
            alias,
            is_self,
            links: 0,
            holds: 0,
            known: Places::new(),
            needs_reset: false,
            queued: VecDeque::new(),
            in_flight: Vec::new(),
            failure: None,
        })
    }

    /// Has the agent forget it, if nothing needs it any more. Says whether it did.
    pub(super) fn close_if_unused(&self, agent: &Agent) -> bool {
        let is_unused = self.links == 0 && !self.has_jobs();
        if is_unused && !self.is_self {
            // SAFETY: we have no job, and the caller's own requests need a hold, which has a link.
            unsafe { agent.forget(&self.alias) };
        }
        is_unused
    }

    pub(super) fn has_jobs(&self) -> bool {
        !self.queued.is_empty() || !self.in_flight.is_empty()
    }

    pub(super) fn uses_registration(&self, serial: u64) -> bool {
        let is_in_key = |job: &Job| self.is_self && job.keys.iter().any(|key| key.serial == serial);
        let mut jobs = self.queued.iter().chain(&self.in_flight);
        jobs.any(|job| job.registrations.contains(&serial) || is_in_key(job))
    }

    /// Gives the connection's failure, if it is known to have had one.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn unavailable(&self, cause: impl std::fmt::Display) -> Error {
        let name = format!("the NIXL agent {:?}", self.address.metadata.name);
        Error::Unavailable { name, reason: format!("{cause}; `connect` tries again") }
    }

    /// Starts `job`, or queues it behind a reset.
    pub(super) fn submit(&mut self, work: &mut Work<'_>, job: Job) {
        self.queued.push_back(job);
        self.start_queued(work);
    }

    pub(super) fn advance(&mut self, work: &mut Work<'_>) {
        self.poll_in_flight(work);
        self.start_queued(work);
    }

    fn poll_in_flight(&mut self, work: &mut Work<'_>) {
        for mut job in std::mem::take(&mut self.in_flight) {
            job.poll(work.agent, &self.alias);
            self.keep_or_end(work, job);
        }
    }

    fn keep_or_end(&mut self, work: &mut Work<'_>, job: Job) {
        if job.has_lost_connection && self.failure.is_none() {
            self.failure = Some(self.unavailable("the connection has failed"));
        }
        if job.is_in_flight() { &mut self.in_flight } else { &mut *work.ended }.push(job);
    }

    fn start_queued(&mut self, work: &mut Work<'_>) {
        while let Some(mut job) = self.queued.pop_front() {
            match self.load(work, &job.keys) {
                Ok(false) => return self.queued.push_front(job),
                // SAFETY: the keys are loaded, and no reset happens while a job is in flight.
                Ok(true) => unsafe { job.post(work.agent, &self.alias) },
                Err(cause) => job.fail(cause),
            }
            self.keep_or_end(work, job);
        }
    }

    /// Gives the agent the keys that it lacks, or returns `false` while a reset has to wait.
    pub(super) fn load(&mut self, work: &mut Work<'_>, keys: &[Key]) -> Result<bool> {
        self.check()?;
        if self.is_self {
            let is_live = |key: &Key| work.registered.0.get(&key.place) == Some(&key.serial);
            return keys.iter().find(|key| !is_live(key)).map_or(Ok(true), |key| Err(stale(key)));
        }
        self.learn(keys)?;
        if !self.needs_reset && keys.iter().all(|key| self.known.0[&key.place].is_loaded) {
            return Ok(true);
        }
        // If the peer has died, its jobs must find out first: a failed load leaves them in doubt.
        self.poll_in_flight(work);
        self.check()?;
        if self.needs_reset && (self.holds > 0 || !self.in_flight.is_empty()) {
            return Ok(false);
        }
        self.load_missing(work.agent, keys).map(|()| true).map_err(|cause| {
            let failure = self.unavailable(cause);
            self.in_flight.iter_mut().for_each(|job| job.abandon(work.agent, failure.clone()));
            work.ended.append(&mut self.in_flight);
            self.failure.insert(failure).clone()
        })
    }

    /// Enters `keys` in `known`, in place of older ones. Fails if one of them is stale.
    fn learn(&mut self, keys: &[Key]) -> Result<()> {
        let is_known = |known: &Places<Known>, key: &Key| {
            known.0.get(&key.place).is_some_and(|it| it.serial == key.serial)
        };
        let new = keys.iter().filter(|key| !is_known(&self.known, key)).count();
        if new == 0 {
            return Ok(());
        }
        let is_stale = |known: &Places<Known>, key: &Key| {
            known.overlapping(key.place).any(|(_, it)| it.serial > key.serial)
        };
        if let Some(key) = keys.iter().find(|key| is_stale(&self.known, key)) {
            return Err(stale(key));
        }
        if self.known.0.len() + new > MAX_KEYS {
            self.known.0.clear();
            self.needs_reset = true;
        }
        for key in keys {
            if is_known(&self.known, key) || is_stale(&self.known, key) {
                continue;
            }
            let older: Vec<_> = self.known.overlapping(key.place).map(|(place, _)| place).collect();
            for place in older {
                self.needs_reset |= self.known.0.remove(&place).is_some_and(|it| it.is_loaded);
            }
            self.known.0.insert(key.place, Known { serial: key.serial, is_loaded: false });
        }
        // One of the keys may have shown that another is stale.
        keys.iter().find(|key| !is_known(&self.known, key)).map_or(Ok(()), |key| Err(stale(key)))
    }

    /// Resets first if that is needed. The caller has seen that no job or hold is in the way.
    fn load_missing(&mut self, agent: &Agent, keys: &[Key]) -> Result<()> {
        if self.needs_reset {
            // SAFETY: there is no job in flight, and no hold.
            unsafe { self.drop_keys(agent) }?;
            self.known.0.values_mut().for_each(|known| known.is_loaded = false);
            self.needs_reset = false;
        }
        for key in keys {
            if let Some(known) = self.known.0.get_mut(&key.place).filter(|it| !it.is_loaded) {
                // SAFETY: a key comes through an unsafe call, whose caller vouches for it.
                unsafe { agent.load(&key.metadata.under(&self.alias)) }?;
                known.is_loaded = true;
            }
        }
        Ok(())
    }

    /// NIXL's own call for this also closes the connection. UCX keeps a closed endpoint and its
    /// socket on both sides while their agents live, so each reset would leak those.
    ///
    /// # Safety
    ///
    /// No request to the peer is in flight.
    unsafe fn drop_keys(&self, agent: &Agent) -> Result<()> {
        // SAFETY: the caller's promise. This metadata has no connections and no keys.
        let _refused = unsafe { agent.load(&cut_short(&self.alias)) };
        if !agent.has_keys_of(&self.alias) {
            return Ok(());
        }
        // SAFETY: the caller's promise, and that of `connect`.
        unsafe {
            agent.forget(&self.alias);
            agent.load(&self.address.metadata.under(&self.alias))
        }
    }
}

/// What a peer needs of the state around it.
pub(super) struct Work<'a> {
    pub(super) agent: &'a Agent,
    pub(super) registered: &'a Places<u64>,
    /// Where it puts jobs that have ended.
    pub(super) ended: &'a mut Vec<Job>,
}

fn stale(key: &Key) -> Error {
    let (len, start) = (key.place.len, key.place.start);
    let reason = format!("it is stale: its registration of {len} bytes at {start:#x} has ended");
    Error::invalid("NIXL key", reason)
}
