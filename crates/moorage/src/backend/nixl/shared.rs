//! The lock around an agent, the state behind it, and the thread that polls for those who do not.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::mem::{self, ManuallyDrop};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::agent::Agent;
use super::job::Job;
use super::peer::{Peer, Work};
use super::place::Places;
use super::wire::AgentAddress;
use crate::error::{Error, Result};
use crate::os::signals::spawn_without_signals;
use crate::process::Origin;
use crate::stream::settle_together;
use crate::sync::{lock, unshared};

/// The polling thread sleeps for an eighth of the time since a job last ended, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// What a `Nixl` and all that it hands out have in common.
#[derive(Debug)]
pub(super) struct Shared {
    pub(super) address: AgentAddress,
    origin: Origin,
    /// Leaked where the agent must not be destroyed.
    state: ManuallyDrop<Mutex<State>>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) agent: Agent,
    /// The serial of each live registration.
    pub(super) registered: Places<u64>,
    /// By a number that is never used again.
    pub(super) peers: BTreeMap<u64, Peer>,
    /// Empty whenever the lock is free.
    ended: Vec<Job>,
    last_number: u64,
    has_polling_thread: bool,
}

impl Shared {
    pub(super) fn new(agent: Agent) -> Result<Self> {
        let id = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
        let address = AgentAddress { id, metadata: agent.metadata(None)? };
        let state = State {
            agent,
            registered: Places::new(),
            peers: BTreeMap::new(),
            ended: Vec::new(),
            last_number: 0,
            has_polling_thread: false,
        };
        Ok(Self { address, origin: Origin::here(), state: ManuallyDrop::new(Mutex::new(state)) })
    }

    /// Runs `work` under the lock, and afterwards finishes the jobs that it ended.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.origin.check()?;
        let mut state = lock(&self.state);
        let result = work(&mut state);
        let mut ended = mem::take(&mut state.ended);
        ended.iter_mut().for_each(|job| job.deregister_staging(&state.agent));
        drop(state);
        settle_together(|| ended.into_iter().for_each(Job::finish));
        result
    }

    pub(super) fn progress(&self) -> Result<()> {
        self.with(|state| {
            state.advance();
            Ok(())
        })
    }

    /// Has a thread poll until no job is left. NIXL tells of a request's end only when it is asked.
    ///
    /// The thread that wakes tasks will not do: it would wait for the agent's lock behind a slow
    /// registration, and hold up every task meanwhile.
    pub(super) fn poll_in_background(self: &Arc<Self>) -> Result<()> {
        self.with(|state| {
            if !state.has_polling_thread {
                let shared = self.clone();
                let spawned =
                    spawn_without_signals("moorage-nixl", move || shared.poll_until_idle());
                spawned.map_err(|cause| Error::os("pthread_create", cause))?;
                state.has_polling_thread = true;
            }
            Ok(())
        })
    }

    fn poll_until_idle(&self) {
        let mut last_end = Instant::now();
        loop {
            let has_jobs = self.with(|state| {
                state.advance();
                if !state.ended.is_empty() {
                    last_end = Instant::now();
                }
                state.has_polling_thread = state.has_jobs();
                Ok(state.has_polling_thread)
            });
            if has_jobs != Ok(true) {
                return;
            }
            thread::sleep((last_end.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.origin.is_here() && !unshared(&mut self.state).has_jobs() {
            // SAFETY: nothing uses the field after this.
            unsafe { ManuallyDrop::drop(&mut self.state) };
        }
    }
}

impl State {
    /// A number for a new registration or peer, above all before it.
    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn has_jobs(&self) -> bool {
        self.peers.values().any(Peer::has_jobs)
    }

    /// Polls every job, starts those that can start, and closes the peers that nothing needs.
    pub(super) fn advance(&mut self) {
        let Self { agent, registered, peers, ended, .. } = self;
        let work = &mut Work { agent, registered, ended };
        peers.retain(|_, peer| {
            peer.advance(work);
            !peer.close_if_unused(agent)
        });
    }

    pub(super) fn peer(&mut self, number: u64) -> (&mut Peer, Work<'_>) {
        let Self { agent, registered, peers, ended, .. } = self;
        let peer = peers.get_mut(&number).expect("a peer stays while it has a link");
        (peer, Work { agent, registered, ended })
    }

    /// Finds a healthy peer at `address` or makes one, adds a link to it, and gives its number.
    ///
    /// # Safety
    ///
    /// The address is an agent's.
    pub(super) unsafe fn link(&mut self, address: AgentAddress, is_self: bool) -> Result<u64> {
        let is_usable = |peer: &Peer| peer.address.id == address.id && peer.check().is_ok();
        let number = match self.peers.iter().find(|(_, peer)| is_usable(peer)) {
            Some((&number, _)) => number,
            None => {
                let number = self.next_number();
                // SAFETY: the caller's promise.
                let peer = unsafe { Peer::connect(&self.agent, address, number, is_self) }?;
                self.peers.insert(number, peer);
                number
            }
        };
        self.peer(number).0.links += 1;
        Ok(number)
    }
}
