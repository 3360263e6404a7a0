//! The thread of a shareable pool, which answers importers and notices when they go.
//!
//! It never waits for one importer, so a silent or stopped one holds up nobody else.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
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

/// How long an importer may take over its next request, until it has all the parts.
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);
/// How long a process may take to end after its line has closed. One that calls `exec` never does.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);
/// How often importers are looked over, and how often while one is ending.
const SLOW_ROUND: Duration = Duration::from_secs(1);
const QUICK_ROUND: Duration = Duration::from_millis(2);
/// How long callers wait when not even a refusal can be sent.
const PAUSE: Duration = Duration::from_millis(20);

/// The tokens of events. Importers have those after.
const STOP: u64 = 0;
const CALLER: u64 = 1;

pub(super) struct Server {
    source: Arc<dyn Source>,
    offers: Arc<Offers>,
    listener: Listener,
    events: OwnedFd,
    stop_signal: Arc<OwnedFd>,
    /// A descriptor to give up when the process has no other, so that a caller can be told so.
    spare: Option<OwnedFd>,
    importers: HashMap<u64, Importer>,
    last_token: u64,
    ending: Vec<Ending>,
    next_round: Deadline,
}

struct Importer {
    line: Line,
    process: Peer,
    /// The loan against which its mapping is counted, once it has asked.
    loan: Option<Secret>,
    /// The parts that it has yet to be sent.
    unsent: vec::IntoIter<ExportedPart>,
    /// When its next request is due, until it may be mapping.
    due: Deadline,
}

impl Importer {
    fn has_all_parts(&self) -> bool {
        self.loan.is_some() && self.unsent.len() == 0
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

/// The mapping of an importer whose line closed without a word. A dying process closes its files one
/// by one, so its GPU or network card may be at work until it has ended.
struct Ending {
    process: Peer,
    loan: Secret,
    deadline: Deadline,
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
            ending: Vec::new(),
            next_round: Deadline::now(),
        };
        server.watch(stop_signal, STOP)?;
        server.watch(&server.listener, CALLER)?;
        Ok(server)
    }

    pub(super) fn run(mut self) {
        let mut events = Vec::with_capacity(64);
        loop {
            let is_idle = self.importers.is_empty() && self.ending.is_empty();
            let timeout = self.next_round.remaining().filter(|_| !is_idle);
            let timeout = timeout.map(|timeout| Timespec::try_from(timeout).unwrap_or_default());
            if epoll::wait(&self.events, spare_capacity(&mut events), timeout.as_ref()).is_err() {
                std::thread::sleep(QUICK_ROUND);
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

    fn admit(&mut self) {
        if self.spare.is_none() {
            self.spare = fcntl_dupfd_cloexec(&self.stop_signal, 0).ok();
        }
        let line = match self.listener.accept() {
            Ok(Some(line)) => line,
            Ok(None) => return,
            Err(cause) => return self.turn_away(&cause),
        };
        self.last_token += 1;
        if let Err(cause) = self.watch(&line, self.last_token) {
            return refuse(&line, &cause);
        }
        let (process, due) = (line.peer(), Deadline::after(REQUEST_PATIENCE));
        let importer =
            Importer { line, process, loan: None, unsent: vec::IntoIter::default(), due };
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
        self.spare = fcntl_dupfd_cloexec(&self.stop_signal, 0).ok();
    }

    /// Takes one message from an importer.
    fn serve(&mut self, token: u64) {
        let Some(importer) = self.importers.get_mut(&token) else { return };
        let request = match importer.line.receive() {
            Ok(Received::Message(message, _)) => Request::decode(&message),
            Ok(Received::Nothing) => return,
            Ok(Received::Closed) => return self.lose(token),
            Err(_) => None,
        };
        let served = match request {
            Some(Request::Done) => return self.dismiss(token),
            // It may be mapping, so nothing else that it says can free the bytes.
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

    fn remove(&mut self, token: u64) -> Option<Importer> {
        let importer = self.importers.remove(&token)?;
        // Closing would not do this while a forked child holds the socket too.
        let _ = epoll::delete(&self.events, &importer.line);
        Some(importer)
    }

    /// Ends the connection of an importer that maps nothing. It hangs up last, so an importer that sees
    /// that knows that its mapping no longer counts.
    fn dismiss(&mut self, token: u64) {
        let Some(Importer { line, loan, unsent, .. }) = self.remove(token) else { return };
        drop(unsent);
        loan.into_iter().for_each(|loan| self.offers.end_mapping(loan));
        line.hang_up();
    }

    /// Ends the connection of an importer whose line has closed.
    fn lose(&mut self, token: u64) {
        if !self.importers.get(&token).is_some_and(Importer::has_all_parts) {
            return self.dismiss(token);
        }
        if let Some(Importer { process, loan: Some(loan), .. }) = self.remove(token) {
            self.ending.push(Ending { process, loan, deadline: Deadline::after(EXIT_PATIENCE) });
            self.next_round = Deadline::now();
        }
    }

    /// Finds what no line reports: importers that are late, and processes that have ended.
    fn look_over(&mut self) {
        let mut known = HashMap::new();
        let mut has_ended =
            |process: Peer| *known.entry(process).or_insert_with(|| process.has_ended());
        let gone = self.importers.iter().filter(|(_, importer)| {
            importer.due.has_passed() || has_ended(importer.process) == Some(true)
        });
        for token in gone.map(|(&token, _)| token).collect::<Vec<_>>() {
            self.dismiss(token);
        }
        let is_over =
            |it: &mut Ending| it.deadline.has_passed() || has_ended(it.process) != Some(false);
        for ended in self.ending.extract_if(.., is_over) {
            self.offers.end_mapping(ended.loan);
        }
        self.next_round =
            Deadline::after(if self.ending.is_empty() { SLOW_ROUND } else { QUICK_ROUND });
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
    if !source.is_alive() {
        return Err(Error::ShutDown);
    }
    // SAFETY: the caller's promise.
    match catch_unwind(AssertUnwindSafe(|| unsafe { source.export(span) })) {
        Ok(Ok(parts)) if parts.is_empty() => Err(Error::invalid("source", "it gave no parts")),
        Ok(exported) => exported,
        Err(_) => Err(Error::invalid("source", "it panicked")),
    }
}
