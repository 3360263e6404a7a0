//! The owner's side, as a pool sees it.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, fs, io};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::geteuid;

use super::offers::Offers;
use super::protocol::{DOMAIN, Key};
use super::server::Server;
use crate::error::{Error, Result};
use crate::memory::{Address, Source, Span};
use crate::os::refusal;
use crate::os::signals::spawn_without_signals;
use crate::region::{Descriptor, Domains};
use crate::stream::Fence;
use crate::sync::{Deadline, lock, unshared};

/// How long [`Exporter::stop`] waits for the thread. That may be in a user's waker, which in turn may
/// wait for the caller.
const STOP_PATIENCE: Duration = Duration::from_secs(1);

/// Hands the loans of one pool to the processes that ask for them.
pub(crate) struct Exporter {
    socket: u64,
    offers: Arc<Offers>,
    /// `None` once it is stopped.
    running: Mutex<Option<Running>>,
}

struct Running {
    thread: JoinHandle<()>,
    /// The thread ends when this is written.
    stop_signal: Arc<OwnedFd>,
}

impl Exporter {
    /// Checks that a descriptor has room for the key beside those of `domains`.
    pub(crate) fn check_domains(domains: &Domains) -> Result<()> {
        let names: Vec<_> = domains.exposed_names().collect();
        if names.len() >= Domains::MAX || names.contains(&DOMAIN) {
            let most = Domains::MAX - 1;
            let reason =
                format!("a shareable pool exposes at most {most}, and none named {DOMAIN:?}");
            return Err(Error::invalid("set of domains", reason));
        }
        Ok(())
    }

    pub(crate) fn start(source: &Arc<dyn Source>) -> Result<Self> {
        check_users_differ()?;
        let ([socket], offers) = (random()?, Offers::new());
        let stop_signal =
            eventfd(0, EventfdFlags::CLOEXEC).map_err(|it| refusal("eventfd", 0, it))?;
        let stop_signal = Arc::new(stop_signal);
        let server = Server::new(socket, source, &offers, &stop_signal)?;
        let thread = spawn_without_signals("moorage-share", || server.run());
        let thread = thread.map_err(|cause| Error::os("pthread_create", cause))?;
        Ok(Self { socket, offers, running: Mutex::new(Some(Running { thread, stop_signal })) })
    }

    /// Lets other processes map a loan until `ticket` settles. Returns the descriptor with the key for
    /// that, and a fence that passes once the ticket is completed and every mapping has ended.
    ///
    /// # Safety
    ///
    /// The descriptor's bytes are the source's, and stay mapped until that fence has passed.
    pub(crate) unsafe fn offer(
        &self,
        descriptor: Descriptor,
        ticket: Fence,
    ) -> Result<(Descriptor, Fence)> {
        self.offers.origin.check()?;
        let key = Key { socket: self.socket, secret: random()? };
        let address = Address(descriptor.address().0 as usize);
        let span = Span { address, len: descriptor.len(), memory: descriptor.memory_type() };
        let fence = self.offers.add(key.secret, span, descriptor.access(), ticket);
        Ok((descriptor.with_key(DOMAIN, key.encode().into()), fence))
    }

    /// The mappings of one loan.
    pub(crate) fn mappings_of(&self, descriptor: &Descriptor) -> usize {
        let key = self.offers.origin.check().and_then(|()| Key::of(descriptor));
        key.map_or(0, |key| self.offers.mappings_of(key.secret))
    }

    /// The mappings of all loans.
    pub(crate) fn mappings(&self) -> usize {
        self.offers.mappings()
    }

    /// Ends its thread, and lets go of the source. A loan that is still mapped never comes back.
    pub(crate) fn stop(&self) {
        if !self.offers.origin.is_here() {
            return;
        }
        let Some(Running { thread, stop_signal }) = lock(&self.running).take() else { return };
        let _ = rustix::io::write(&stop_signal, &1u64.to_ne_bytes());
        let is_this_thread = thread.thread().id() == thread::current().id();
        let has_ended = || Deadline::after(STOP_PATIENCE).poll(|| Ok(thread.is_finished()));
        if !is_this_thread && has_ended() == Ok(true) {
            let _ = thread.join();
        }
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.stop();
        // Only a forked child still has this, and the thread is not its own.
        std::mem::forget(unshared(&mut self.running).take());
    }
}

/// Without the secrets.
impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exporter").finish_non_exhaustive()
    }
}

/// A user namespace shows every user that it does not map under one number, usually that of `nobody`.
/// If this process has that number too, all of them would pass for its own user.
fn check_users_differ() -> Result<()> {
    let read = |path| fs::read_to_string(path).ok();
    let unmapped = read("/proc/sys/kernel/overflowuid").and_then(|it| it.trim().parse().ok());
    // Each line ends with how many users it maps.
    let lacks_users = |map: String| map.split_whitespace().last() != Some(&u32::MAX.to_string());
    if unmapped == Some(geteuid().as_raw()) && read("/proc/self/uid_map").is_some_and(lacks_users) {
        let reason = "this process's user namespace cannot tell its user from those that it does not \
                      map; run as a user that it maps, other than `nobody`";
        return Err(Error::Unavailable { name: "a shareable pool".into(), reason: reason.into() });
    }
    Ok(())
}

/// Words that nobody can guess.
fn random<const N: usize>() -> Result<[u64; N]> {
    let mut words = [0; N];
    // SAFETY: the kernel writes within the array. It gives up to 256 bytes whole or not at all.
    match unsafe { libc::getrandom(words.as_mut_ptr().cast(), size_of_val(&words), 0) } {
        -1 => Err(Error::os("getrandom", io::Error::last_os_error())),
        _ => Ok(words),
    }
}
