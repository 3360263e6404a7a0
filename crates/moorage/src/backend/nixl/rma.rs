//! Reaching a peer's memory: by lists, by windows, or by the caller's own requests.

use std::ffi::CStr;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use super::job::{Job, Outcome, Range};
use super::place::Place;
use super::shared::Shared;
use super::wire::{AgentAddress, Key};
use super::{NAME, no_atomics};
use crate::error::{Error, Result, check_bounds};
use crate::memory::{RemoteAddress, Span};
use crate::region::{Completion, Descriptor, Direction, ListDescriptor, Rma, Window};
use crate::stream::Ticket;
use crate::sync::{Deadline, lock};

/// Keeps one peer known to the agent.
#[derive(Debug)]
struct Link {
    shared: Arc<Shared>,
    /// Its number in the state's peers.
    peer: u64,
    agent_id: u64,
    alias: Arc<CStr>,
}

impl Link {
    fn read_key(&self, bytes: &[u8]) -> Result<Key> {
        let key = Key::from_bytes(bytes)?;
        if key.agent_id == self.agent_id {
            return Ok(key);
        }
        let reason = format!("it is from {:?}, not this connection's agent", key.metadata.name);
        Err(Error::invalid("NIXL key", reason))
    }

    /// Makes a job, which takes `ticket`. Without a job, the ticket stays where it is.
    ///
    /// # Safety
    ///
    /// The peer made the keys and allows the transfer. The local spans allow it until the outcome is in.
    unsafe fn submit(
        &self,
        direction: Direction,
        keys: Vec<Key>,
        ranges: &[Range],
        ticket: &mut Option<Ticket>,
    ) -> Result<Arc<Outcome>> {
        self.shared.with(|state| {
            let (peer, mut work) = state.peer(self.peer);
            // SAFETY: the caller's promise.
            let mut job =
                unsafe { Job::plan(work.agent, work.registered, direction, keys, ranges) }?;
            job.ticket = ticket.take();
            let outcome = job.outcome.clone();
            peer.submit(&mut work, job);
            Ok(outcome)
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.shared.with(|state| {
            let (peer, work) = state.peer(self.peer);
            peer.links -= 1;
            if peer.close_if_unused(work.agent) {
                state.peers.remove(&self.peer);
            }
            Ok(())
        });
    }
}

/// An [`Rma`] to one NIXL agent, from [`Nixl::connect`](super::Nixl::connect).
///
/// A list moves as one NIXL request, or as one for each pairing of host and GPU memory in it. Each put
/// or get of a window is a request too, and once one has failed, so does every flush of that window.
///
/// Local memory should be registered with [`Nixl::domain`](super::Nixl::domain). Other host memory is
/// copied through a block that is registered for the one transfer.
#[derive(Clone, Debug)]
pub struct NixlConnection(Arc<Link>);

impl NixlConnection {
    /// # Safety
    ///
    /// As for [`Nixl::connect`](super::Nixl::connect).
    pub(super) unsafe fn new(shared: &Arc<Shared>, address: AgentAddress) -> Result<Self> {
        let agent_id = address.id;
        shared.with(|state| {
            // SAFETY: the caller's promise.
            let peer = unsafe { state.link(address, agent_id == shared.address.id) }?;
            let alias = state.peer(peer).0.alias.clone();
            Ok(Self(Arc::new(Link { shared: shared.clone(), peer, agent_id, alias })))
        })
    }

    /// Gives the agent the keys of `descriptors`, for requests of your own. Those of a list are its
    /// [`groups`](ListDescriptor::groups).
    ///
    /// In a request, the peer is [`NixlKeys::peer_name`]. Host and pinned memory is `DRAM` with
    /// the device id 0. GPU memory is `VRAM` with the [device](crate::MemoryType::device) of the
    /// descriptor's memory type.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a key that is stale or another agent's. [`Error::Timeout`] if a key
    /// replaces an older one, and transfers or other [`NixlKeys`] of this peer outlast `timeout`.
    ///
    /// # Safety
    ///
    /// The peer made the descriptors. Keep the result until your requests on them have been released.
    pub unsafe fn load(&self, descriptors: &[Descriptor], timeout: Duration) -> Result<NixlKeys> {
        let link = &self.0;
        let with_bytes = descriptors.iter().filter(|descriptor| !descriptor.is_empty());
        let keys = with_bytes.map(|descriptor| link.read_key(descriptor.key_for(NAME)?));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let is_loaded = Deadline::after(timeout).poll(|| {
            link.shared.with(|state| {
                let (peer, mut work) = state.peer(link.peer);
                let is_loaded = peer.load(&mut work, &keys)?;
                peer.holds += usize::from(is_loaded);
                Ok(is_loaded)
            })
        })?;
        let late = Error::Timeout { what: "replacing a NIXL key", after: timeout };
        is_loaded.then(|| NixlKeys(link.clone())).ok_or(late)
    }

    /// The keys of `list`, and each of its entries that has bytes.
    fn ranges_of(&self, list: &ListDescriptor, local: &[Span]) -> Result<(Vec<Key>, Vec<Range>)> {
        let (mut keys, mut ranges) = (Vec::new(), Vec::with_capacity(local.len()));
        let mut key_of_group = vec![None; list.groups().len()];
        for (entry, &local) in list.entries().iter().zip(local).filter(|(entry, _)| entry.len > 0) {
            let key = *key_of_group[entry.group].get_or_insert(keys.len());
            if key == keys.len() {
                keys.push(self.0.read_key(list.groups()[entry.group].key_for(NAME)?)?);
            }
            ranges.push(Range { local, key, remote: keys[key].part(entry.address.0, entry.len)? });
        }
        Ok((keys, ranges))
    }
}

/// Keeps the keys that [`NixlConnection::load`] gave the agent there.
///
/// No key of that peer can be replaced while it lives. Once one needs to be, all transfers with the
/// peer wait, so drop it as soon as your requests have ended.
#[derive(Debug)]
#[must_use = "the agent may forget the keys once this is dropped"]
pub struct NixlKeys(Arc<Link>);

impl NixlKeys {
    /// The name under which the agent has the keys, which is not the one that the peer gave itself.
    ///
    /// Use it only to make requests. A notification apart from a request needs the peer's own name,
    /// and metadata that you have loaded.
    pub fn peer_name(&self) -> &CStr {
        &self.0.alias
    }
}

impl Drop for NixlKeys {
    fn drop(&mut self) {
        let _ = self.0.shared.with(|state| {
            state.peer(self.0.peer).0.holds -= 1;
            Ok(())
        });
    }
}

// SAFETY: see `NixlWindow`.
unsafe impl Rma for NixlConnection {
    fn domain_name(&self) -> &str {
        NAME
    }

    unsafe fn open(
        &self,
        key: &[u8],
        address: RemoteAddress,
        len: usize,
    ) -> Result<Box<dyn Window>> {
        let key = self.0.read_key(key)?;
        let place = key.part(address.0, len)?;
        Ok(Box::new(NixlWindow { link: self.0.clone(), key, place, unflushed: Mutex::default() }))
    }

    fn progress(&self) -> Result<()> {
        self.0.shared.progress()
    }

    unsafe fn transfer(
        &self,
        direction: Direction,
        list: &ListDescriptor,
        local: &[Span],
        ticket: Ticket,
    ) -> Result<Box<dyn Completion>> {
        let mut ticket = Some(ticket);
        let submitted = self.ranges_of(list, local).and_then(|(keys, ranges)| {
            // SAFETY: the caller's promise holds until the ticket is completed, which the job does
            // after its last use of the spans.
            unsafe { self.0.submit(direction, keys, &ranges, &mut ticket) }
        });
        if let Some(ticket) = ticket {
            // SAFETY: no job took it, so nothing was started.
            unsafe { ticket.complete() };
        }
        let outcome = submitted?;
        outcome.check()?;
        Ok(Box::new(Awaited { shared: self.0.shared.clone(), outcome }))
    }
}

/// The caller's end of a job. If it is dropped early, the polling thread sees the job through.
#[derive(Debug)]
struct Awaited {
    shared: Arc<Shared>,
    outcome: Arc<Outcome>,
}

impl Completion for Awaited {
    fn wait(&self, timeout: Duration) -> Result<bool> {
        Deadline::after(timeout).poll(|| {
            if self.outcome.is_pending() {
                self.shared.progress()?;
            }
            self.outcome.check()
        })
    }

    fn wake_on_change(&self, waker: &Waker) {
        if !self.outcome.wake_at_end(waker) || self.shared.poll_in_background().is_err() {
            waker.wake_by_ref();
        }
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        if self.outcome.is_pending() {
            // Without a thread, the job ends in a later call that makes progress.
            let _ = self.shared.poll_in_background();
        }
    }
}

#[derive(Debug)]
struct NixlWindow {
    link: Arc<Link>,
    key: Key,
    place: Place,
    /// The jobs that no flush has seen succeed.
    unflushed: Mutex<Vec<Arc<Awaited>>>,
}

impl NixlWindow {
    /// # Safety
    ///
    /// As for [`Window::put`] or [`Window::get`].
    unsafe fn start(&self, direction: Direction, local: Span, offset: usize) -> Result<()> {
        check_bounds(offset, local.len, self.place.len)?;
        if local.len == 0 {
            return Ok(());
        }
        let remote = Place { start: self.place.start + offset, len: local.len, ..self.place };
        let (keys, ranges) = (vec![self.key.clone()], [Range { local, key: 0, remote }]);
        // SAFETY: the caller's promise holds until a flush succeeds, which is after the outcome.
        let outcome = unsafe { self.link.submit(direction, keys, &ranges, &mut None) }?;
        let status = outcome.check();
        if status != Ok(true) {
            let shared = self.link.shared.clone();
            lock(&self.unflushed).push(Arc::new(Awaited { shared, outcome }));
        }
        status.map(drop)
    }
}

// SAFETY: NIXL is given only the caller's spans and staging of our own, and a flush succeeds only once
// every earlier job of the window has.
unsafe impl Window for NixlWindow {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(Direction::Put, local, offset) }
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(Direction::Get, local, offset) }
    }

    unsafe fn fetch_add(&self, _: usize, _: u64, _: Duration) -> Result<u64> {
        Err(no_atomics())
    }

    unsafe fn compare_swap(&self, _: usize, _: u64, _: u64, _: Duration) -> Result<u64> {
        Err(no_atomics())
    }

    fn flush(&self, timeout: Duration) -> Result<()> {
        let (deadline, earlier) = (Deadline::after(timeout), lock(&self.unflushed).clone());
        for job in earlier {
            if !job.wait(deadline.remaining().unwrap_or(Duration::MAX))? {
                return Err(Error::Timeout { what: "a NIXL flush", after: timeout });
            }
        }
        lock(&self.unflushed).retain(|job| job.outcome.check() != Ok(true));
        Ok(())
    }
}
