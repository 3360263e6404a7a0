//! One get or put, from its plan to the completion of its ticket.

use std::ffi::CStr;
use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use super::agent::{Agent, Pair, Request};
use super::place::{Place, Places};
use super::wire::Key;
use crate::backend::host::Host;
use crate::error::{Error, Result};
use crate::memory::{Chunk, Kind, Span};
use crate::region::Direction;
use crate::stream::Ticket;
use crate::sync::{Seat, Wakers, lock, wake};

/// One range that the caller wants moved.
#[derive(Clone, Copy, Debug)]
pub(super) struct Range {
    pub(super) local: Span,
    /// The index of the key whose registration holds `remote`.
    pub(super) key: usize,
    pub(super) remote: Place,
}

/// How a job ended, for those who wait for it.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    result: OnceLock<Result<()>>,
    wakers: Mutex<Wakers>,
}

impl Outcome {
    /// Whether the job has succeeded, or why it failed.
    pub(super) fn check(&self) -> Result<bool> {
        self.result.get().cloned().transpose().map(|done| done.is_some())
    }

    pub(super) fn is_pending(&self) -> bool {
        self.result.get().is_none()
    }

    /// Has `waker` woken at the end, unless that has come. Says whether it will be.
    pub(super) fn wake_at_end(&self, waker: &Waker) -> bool {
        let mut wakers = lock(&self.wakers);
        let is_pending = self.is_pending();
        if is_pending {
            wakers.entry(Seat::of(waker)).or_insert_with(|| waker.clone());
        }
        is_pending
    }

    fn set(&self, result: Result<()>) {
        let _ = self.result.set(result);
        let wakers = mem::take(&mut *lock(&self.wakers));
        wakers.into_values().for_each(wake);
    }
}

/// A registered stand-in for host memory that is not registered, which NIXL cannot move.
/// Registering that memory itself could overlap what the agent's owner has registered.
#[derive(Debug)]
struct Staging {
    /// Freed only once NIXL is known to have finished with it.
    chunk: ManuallyDrop<Chunk>,
    place: Place,
    /// The spans that it stands in for, end to end.
    spans: Vec<Span>,
}

impl Staging {
    fn new(agent: &Agent, spans: Vec<Span>) -> Result<Self> {
        let len = spans.iter().fold(0, |sum: usize, span| sum.saturating_add(span.len));
        let chunk = Chunk::new(Host::source(Kind::Host)?, len, 1)?;
        let place = Place::of(chunk.span())?;
        // SAFETY: the chunk is freed only after it has been deregistered.
        unsafe { agent.register(place, false) }?;
        Ok(Self { chunk: ManuallyDrop::new(chunk), place, spans })
    }

    /// Copies to the spans after a get, or from them before a put.
    ///
    /// # Safety
    ///
    /// The spans allow that, and NIXL is not using the chunk.
    unsafe fn copy(&self, direction: Direction) {
        let mut staged = self.chunk.span().address;
        for span in &self.spans {
            let (from, to) = match direction {
                Direction::Get => (staged, span.address),
                Direction::Put => (span.address, staged),
            };
            // SAFETY: the caller's promise. The chunk is ours alone, and as long as all the spans.
            unsafe { ptr::copy_nonoverlapping(from.as_ptr::<u8>(), to.as_ptr(), span.len) };
            staged = staged.offset(span.len);
        }
    }
}

/// A transfer of a list, or one operation of a window.
#[derive(Debug)]
pub(super) struct Job {
    direction: Direction,
    pub(super) keys: Vec<Key>,
    pairs: Vec<Pair>,
    /// The serials of our registrations that hold its local ranges.
    pub(super) registrations: Vec<u64>,
    staging: Option<Staging>,
    /// Those in flight. A request has one kind of memory on each side, so most jobs have one.
    requests: Vec<Request>,
    failure: Option<Error>,
    pub(super) has_lost_connection: bool,
    /// Whether a request was given up while it may still move bytes.
    is_in_doubt: bool,
    pub(super) ticket: Option<Ticket>,
    pub(super) outcome: Arc<Outcome>,
}

impl Job {
    /// Joins ranges that are neighbours on both sides, and stages what is not `registered`.
    ///
    /// # Safety
    ///
    /// Until the job has finished, the local spans may be read, and for a get written.
    pub(super) unsafe fn plan(
        agent: &Agent,
        registered: &Places<u64>,
        direction: Direction,
        keys: Vec<Key>,
        ranges: &[Range],
    ) -> Result<Self> {
        let (mut pairs, mut registrations, mut staged) = (Vec::<Pair>::new(), vec![], vec![]);
        let mut previous = None;
        for &Range { local: span, key, remote } in ranges {
            let local = Place::of(span)?;
            let serial = registered.covering(local).copied();
            if serial.is_none() && span.memory.is_host() {
                staged.push((span, remote));
                continue;
            }
            let is_in_same = serial.is_some() && previous == Some((serial, key));
            previous = Some((serial, key));
            match pairs.last_mut().filter(|_| is_in_same) {
                Some(it) if (it.local.end(), it.remote.end()) == (local.start, remote.start) => {
                    it.local.len += local.len;
                    it.remote.len += local.len;
                }
                _ => pairs.push(Pair { local, remote }),
            }
            registrations.extend(serial.filter(|_| !is_in_same));
        }
        let mut staging = None;
        if !staged.is_empty() {
            let new = staging.insert(Staging::new(agent, staged.iter().map(|it| it.0).collect())?);
            let mut local = Place { len: 0, ..new.place };
            for (_, remote) in staged {
                local = Place { start: local.end(), len: remote.len, ..local };
                pairs.push(Pair { local, remote });
            }
            if direction == Direction::Put {
                // SAFETY: the caller's promise, and nothing has been posted.
                unsafe { new.copy(direction) };
            }
        }
        Ok(Self {
            direction,
            keys,
            pairs,
            registrations,
            staging,
            requests: Vec::new(),
            failure: None,
            has_lost_connection: false,
            is_in_doubt: false,
            ticket: None,
            outcome: Arc::default(),
        })
    }

    /// # Safety
    ///
    /// The agent has the job's keys, and keeps them until the job has ended.
    pub(super) unsafe fn post(&mut self, agent: &Agent, peer: &CStr) {
        let kinds = |pair: &Pair| (pair.local.kind, pair.remote.kind);
        let mut pairs = mem::take(&mut self.pairs);
        pairs.sort_by_key(kinds);
        for alike in pairs.chunk_by(|a, b| kinds(a) == kinds(b)) {
            let request = match agent.request(self.direction, alike, peer) {
                Ok(request) => request,
                Err(cause) => return self.fail(cause),
            };
            // SAFETY: the caller's promise.
            let Err(cause) = (unsafe { self.start(agent, request) }) else { continue };
            // Some pairs may be under way, and NIXL keeps no track of them. A request ends only after
            // all before it on its connection, so one for the first byte stands in for them.
            let [local, remote] =
                [alike[0].local, alike[0].remote].map(|it| Place { len: 1, ..it });
            let first_byte = agent.request(self.direction, &[Pair { local, remote }], peer);
            // SAFETY: the caller's promise.
            return match first_byte.and_then(|request| unsafe { self.start(agent, request) }) {
                Ok(()) => self.fail(cause),
                // The connection has failed, or could not even start the first pair.
                Err(_) => self.lose_connection(peer, cause),
            };
        }
    }

    /// # Safety
    ///
    /// As for [`post`](Self::post), and the request is of the job's pairs.
    unsafe fn start(&mut self, agent: &Agent, request: Request) -> Result<()> {
        // SAFETY: the promises of `post` and `plan`. The domain does not end the registrations of a job.
        let status = unsafe { agent.post(&request) };
        self.keep_or_release(agent, request, status)
    }

    pub(super) fn poll(&mut self, agent: &Agent, peer: &CStr) {
        for request in mem::take(&mut self.requests) {
            let status = agent.is_complete(&request);
            // A request on UCX ends in a flush, which fails only once the connection moves nothing more.
            if let Err(cause) = self.keep_or_release(agent, request, status) {
                self.lose_connection(peer, cause);
            }
        }
    }

    fn keep_or_release(
        &mut self,
        agent: &Agent,
        request: Request,
        status: Result<bool>,
    ) -> Result<()> {
        match status {
            Ok(false) => self.requests.push(request),
            _ => agent.release(request),
        }
        status.map(drop)
    }

    fn lose_connection(&mut self, peer: &CStr, mut cause: Error) {
        if let Error::Driver { detail, .. } = &mut cause {
            *detail = format!("the connection to {peer:?} has failed; {detail}");
        }
        self.has_lost_connection = true;
        self.fail(cause);
    }

    /// Gives up on requests about which NIXL can tell no more.
    pub(super) fn abandon(&mut self, agent: &Agent, cause: Error) {
        self.is_in_doubt |= !self.requests.is_empty();
        self.requests.drain(..).for_each(|request| agent.release(request));
        self.fail(cause);
    }

    pub(super) fn fail(&mut self, cause: Error) {
        self.failure.get_or_insert(cause);
    }

    pub(super) fn is_in_flight(&self) -> bool {
        !self.requests.is_empty()
    }

    /// The part of the end that needs the agent.
    pub(super) fn deregister_staging(&mut self, agent: &Agent) {
        if let Some(staging) = self.staging.as_ref().filter(|_| !self.is_in_doubt) {
            // SAFETY: the job's requests have ended, and no other knows the place.
            if let Err(cause) = unsafe { agent.deregister(staging.place) } {
                self.staging = None;
                self.fail(cause);
            }
        }
    }

    /// The rest of the end. It runs wakers, so the agent must not be locked.
    pub(super) fn finish(self) {
        if self.is_in_doubt {
            drop(self.ticket);
        } else {
            if let Some(staging) = self.staging {
                if self.direction == Direction::Get && self.failure.is_none() {
                    // SAFETY: the promise of `plan` holds until this call returns.
                    unsafe { staging.copy(self.direction) };
                }
                drop(ManuallyDrop::into_inner(staging.chunk));
            }
            if let Some(ticket) = self.ticket {
                // SAFETY: each request is complete, was never posted, or has lost its connection.
                unsafe { ticket.complete() };
            }
        }
        self.outcome.set(self.failure.map_or(Ok(()), Err));
    }
}
