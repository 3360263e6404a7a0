//! The thread of a shareable pool, which answers importers and notices when they go.
//!
//! It never waits for one importer, so a silent or stopped one holds up nobody else.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::vec;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use super::offers::Offers;
use super::protocol::{self, BATCH, Request, Secret};
use crate::error::{Error, Result};
use crate::memory::{ExportedPart, Source, Span};
use crate::os::refusal;
use crate::os::socket::{Line, Listener, Peer, Received};
use crate::sync::Deadline;
use crate::sync::panics::contain;

/// How long an importer may take over its next request, until it has all the parts.
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);
/// How long a process gets to end after its line has closed, if the kernel cannot tell when it has.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// The time between two [rounds](Server::look_over). It is shortest when a line has just closed, since
/// that process is likely to be ending, and then doubles.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// How long the thread sleeps after a failure that would otherwise make it spin.
const PAUSE: Duration = Duration::from_millis(20);

/// The tokens by which epoll names what is ready. Each importer gets a higher one.
const STOP: u64 = 0;
const CALLER: u64 = 1;

pub(super) struct Server {
    source: Arc<dyn Source>,
    offers: Arc<Offers>,
    listener: Listener,
    events: OwnedFd,
    stop_signal: Arc<OwnedFd>,
    /// A descriptor to give up when the process has no other, to refuse a caller or ask about
    /// an importer's process.
    spare: Option<OwnedFd>,
    importers: HashMap<u64, Importer>,
    last_token: u64,
    next_round: Deadline,
    /// From the next round to the one after.
    interval: Duration,
}

struct Importer {
    line: Line,
    /// The loan against which its mapping is counted, once it has asked.
    loan: Option<Secret>,
    /// The parts that it has yet to be sent.
    unsent: vec::IntoIter<ExportedPart>,
    /// When its next request is due. Never, once it has all the parts.
    due: Deadline,
    /// When its [`EXIT_GRACE`] ends. Never, while its line is open.
    grace: Deadline,
}

impl Importer {
    fn has_all_parts(&self) -> bool {
        self.loan.is_some() && self.unsent.len() == 0
    }

    /// Whether it is late with a request, or its process has ended.
    fn is_gone(&self) -> Result<bool> {
        Ok(self.due.has_passed()
            || match self.line.peer()? {
                Peer::Alive => false,
                Peer::Ended => true,
                Peer::Unknown => self.grace.has_passed(),
            })
    }

    /// Sends the next parts, and closes their files, which keep a GPU's memory alive.
    fn send_batch(&mut self) -> Result<()> {
        for _ in 0..BATCH {
            let Some(part) = self.unsent.next() else { break };
            let (message, file) = protocol::encode_part(&part, self.unsent.len())?;
            if !self.line.send(&message, file)? {
                return Err(Error::os("sendmsg", Errno::PIPE));
            }
        }
        self.due =
            if self.has_all_parts() { Deadline::NEVER } else { Deadline::after(REQUEST_PATIENCE) };
        Ok(())
    }
}

impl Server {
    pub(super) fn new(
        socket: u64,
        source: &Arc<dyn Source>,
        offers: &Arc<Offers>,
        stop_signal: &Arc<OwnedFd>,
    ) -> Result<Self> {
        let backlog = libc::SOMAXCONN as usize;
        let listener = Listener::new(&protocol::address(socket)?, backlog, Deadline::now())?;
        let server = Self {
            source: Arc::clone(source),
            offers: Arc::clone(offers),
            listener: listener.ok_or_else(|| Error::os("bind", Errno::ADDRINUSE))?,
            events: epoll::create(CreateFlags::CLOEXEC)
                .map_err(|it| refusal("epoll_create", 0, it))?,
            stop_signal: Arc::clone(stop_signal),
            spare: fcntl_dupfd_cloexec(stop_signal, 0).ok(),
            importers: HashMap::new(),
            last_token: CALLER,
            next_round: Deadline::now(),
            interval: LONGEST_INTERVAL,
        };
        server.watch(stop_signal, STOP)?;
        server.watch(&server.listener, CALLER)?;
        Ok(server)
    }

    pub(super) fn run(mut self) {
        let mut events = Vec::with_capacity(64);
        loop {
            let timeout = self.next_round.remaining().filter(|_| !self.importers.is_empty());
            let timeout = timeout.map(|timeout| Timespec::try_from(timeout).unwrap_or_default());
            if epoll::wait(&self.events, spare_capacity(&mut events), timeout.as_ref()).is_err() {
                std::thread::sleep(PAUSE);
            }
            for event in events.drain(..) {
                match event.data.u64() {
                    STOP => return self.importers.into_values().for_each(|it| it.line.hang_up()),
                    CALLER => self.admit(),
                    token => self.serve(token),
                }
            }
            if self.next_round.has_passed() {
                self.look_over();
            }
        }
    }

    fn watch(&self, file: impl AsFd, token: u64) -> Result<()> {
        epoll::add(&self.events, file, EventData::new_u64(token), EventFlags::IN)
            .map_err(|errno| refusal("epoll_ctl", 0, errno))
    }

    fn regain_spare(&mut self) {
        if self.spare.is_none() {
            self.spare = fcntl_dupfd_cloexec(&self.stop_signal, 0).ok();
        }
    }

    fn admit(&mut self) {
        self.regain_spare();
        let line = match self.listener.accept() {
            Ok(Some(line)) => line,
            Ok(None) => return,
            Err(cause) => return self.turn_away(&cause),
        };
        self.last_token += 1;
        if let Err(cause) = self.watch(&line, self.last_token) {
            return refuse(&line, &cause);
        }
        let (due, grace) = (Deadline::after(REQUEST_PATIENCE), Deadline::NEVER);
        let importer = Importer { line, loan: None, unsent: vec::IntoIter::default(), due, grace };
        self.importers.insert(self.last_token, importer);
    }

    /// Tells the next caller why it could not be admitted.
    fn turn_away(&mut self, cause: &Error) {
        self.spare = None;
        match self.listener.accept() {
            Ok(line) => line.iter().for_each(|line| refuse(line, cause)),
            // The caller is still there, and would wake this thread again at once.
            Err(_) => std::thread::sleep(PAUSE),
        }
        self.regain_spare();
    }

    /// Takes one message from an importer.
    fn serve(&mut self, token: u64) {
        let Some(importer) = self.importers.get_mut(&token) else { return };
        let request = match importer.line.receive() {
            Ok(Received::Message(message, _)) => Request::decode(&message),
            Ok(Received::Nothing) => return,
            Ok(Received::Closed) => return self.note_closed(token),
            Err(_) => None,
        };
        let served = match request {
            Some(Request::Done) => return self.dismiss(token),
            // It may have mapped the bytes, so a bad message must not end its mapping.
            _ if importer.has_all_parts() => Ok(()),
            Some(Request::Map(wanted)) if importer.loan.is_none() => {
                self.offers.begin_mapping(wanted).and_then(|span| {
                    importer.loan = Some(wanted.secret);
                    // SAFETY: the span lies in a loan, whose bytes stay while a mapping is counted.
                    importer.unsent = unsafe { export(&*self.source, span) }?.into_iter();
                    importer.send_batch()
                })
            }
            Some(Request::More) if importer.loan.is_some() => importer.send_batch(),
            _ => Err(Error::invalid("request", "it is damaged, or from another version")),
        };
        if let Err(cause) = served {
            refuse(&importer.line, &cause);
            self.dismiss(token);
        }
    }

    /// Ends the connection of an importer that maps nothing. It hangs up last, so an importer that sees
    /// that knows that its mapping no longer counts.
    fn dismiss(&mut self, token: u64) {
        let Some(Importer { line, loan, unsent, .. }) = self.importers.remove(&token) else {
            return;
        };
        // Closing would not do this while a forked child holds the socket too.
        let _ = epoll::delete(&self.events, &line);
        drop(unsent);
        loan.into_iter().for_each(|loan| self.offers.end_mapping(loan));
        line.hang_up();
    }

    /// Deals with a line that closed before its importer said that it was done.
    ///
    /// That is no proof of unmapping. A living process may have closed it by mistake, and a dying one
    /// closes its files one by one, while its GPU is still at work. So the mapping counts until the
    /// process has ended.
    fn note_closed(&mut self, token: u64) {
        let Some(importer) = self.importers.get_mut(&token).filter(|it| it.has_all_parts()) else {
            return self.dismiss(token);
        };
        // A closed line is always ready, and would keep this thread awake.
        let _ = epoll::delete(&self.events, &importer.line);
        importer.grace = Deadline::after(EXIT_GRACE);
        (self.next_round, self.interval) = (Deadline::now(), SHORTEST_INTERVAL);
    }

    /// A round, which finds what no line reports: importers that are late, and processes that have
    /// ended.
    fn look_over(&mut self) {
        let mut gone = Vec::new();
        for (&token, importer) in &self.importers {
            let is_gone = importer.is_gone().or_else(|_| {
                self.spare = None;
                importer.is_gone()
            });
            if is_gone == Ok(true) {
                gone.push(token);
            }
        }
        self.regain_spare();
        gone.into_iter().for_each(|token| self.dismiss(token));
        self.next_round = Deadline::after(self.interval);
        self.interval = LONGEST_INTERVAL.min(self.interval * 2);
    }
}

fn refuse(line: &Line, cause: &Error) {
    let _ = line.send(&protocol::encode_refusal(cause), None);
}

/// At least one part. A source's panic ends here, since other loans still need this thread.
///
/// # Safety
///
/// As for [`Source::export`].
unsafe fn export(source: &dyn Source, span: Span) -> Result<Vec<ExportedPart>> {
    let export = || {
        if !source.is_alive() {
            return Err(Error::ShutDown);
        }
        // SAFETY: the caller's promise.
        unsafe { source.export(span) }
    };
    match contain(export) {
        Some(Ok(parts)) if parts.is_empty() => Err(Error::invalid("source", "it gave no parts")),
        Some(exported) => exported,
        None => Err(Error::invalid("source", "it panicked")),
    }
}
