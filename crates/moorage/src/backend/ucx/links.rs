//! The UCP workers of the [links](super::Link), and how one is cut.
//!
//! What a peer sends over TCP, a card or a queue in shared memory goes through the worker whose
//! address it has. Destroying that worker discards all that is queued, and closes the sockets and
//! queue pairs, with the endpoints that UCX made on the peer's behalf. Access that
//! [bypasses](super::process::Bypass) the worker ends only with the peer's process.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::api::*;
use super::handle::WorkerHandle;
use super::outcome::{News, Outcome};
use super::peer::Peer;
use super::process::{Identity, Process};
use super::worker::State;
use crate::error::{Error, Result};
use crate::sync::Deadline;

/// How long UCX gets to cancel a link's requests. They go with the worker anyway, but UCX then warns
/// of each.
const PATIENCE: Duration = Duration::from_millis(200);

/// The links whose workers live, by a number that is never reused.
#[derive(Debug, Default)]
pub(super) struct Links {
    open: BTreeMap<u64, OpenLink>,
    next_number: u64,
}

#[derive(Debug)]
struct OpenLink {
    worker: WorkerHandle,
    process: Process,
    /// Its place in `peers`, which it holds.
    endpoint: Option<usize>,
    end: Arc<Outcome>,
    /// Whether its [`Link`](super::Link) is gone, so that it lasts only while its endpoint is in use.
    is_dropped: bool,
}

impl Links {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn workers(&self) -> impl Iterator<Item = &WorkerHandle> {
        self.open.values().map(|link| &link.worker)
    }

    pub(super) fn ends(&self) -> impl Iterator<Item = &Arc<Outcome>> {
        self.open.values().map(|link| &link.end)
    }
}

impl State {
    /// Gives its number, its UCX address, and the outcome that is settled once it is cut.
    pub(super) fn add_link(&mut self) -> Result<(u64, Arc<[u8]>, Arc<Outcome>)> {
        if !self.detects_dead_peers {
            let reason = "a link needs a UCX worker that was opened with `detect_dead_peers`";
            return Err(Error::Unsupported(reason.into()));
        }
        // SAFETY: the state keeps both behind one lock, and drops the context last.
        let worker = unsafe { WorkerHandle::new(&self.context) }?;
        let (address, end) = (worker.address()?, Arc::<Outcome>::default());
        if let Some(alarm) = &mut self.alarm {
            alarm.watch(worker.file()?)?;
            alarm.ring();
        }
        let (number, process) = (self.links.next_number, Process::Unknown);
        self.links.next_number += 1;
        let link =
            OpenLink { worker, process, endpoint: None, end: end.clone(), is_dropped: false };
        self.links.open.insert(number, link);
        Ok((number, address, end))
    }

    /// Gives the endpoint, held once more for the caller.
    ///
    /// # Safety
    ///
    /// `address` is a whole worker address.
    pub(super) unsafe fn connect_link(
        &mut self,
        number: u64,
        peer: Identity,
        own: Identity,
        address: &[u8],
    ) -> Result<usize> {
        let link = self.links.open.get_mut(&number);
        let link =
            link.filter(|link| matches!(link.process, Process::Unknown)).ok_or_else(|| {
                Error::invalid("link", "it has been connected or disconnected before")
            })?;
        let api = self.context.api;
        link.process = Process::find(peer, own)?;
        if link.process.has_ended() {
            return Err(api.error("ucp_ep_create", UCS_ERR_CONNECTION_RESET));
        }
        if let Some(alarm) = &mut self.alarm {
            if let Process::Watched(file) = &link.process {
                alarm.watch(file.as_fd())?;
            }
            alarm.ring();
        }
        // SAFETY: the worker is live and locked, and the caller vouches for the address.
        let peer = unsafe { Peer::connect(api, link.worker.raw, address, true) }?;
        let endpoint = *link.endpoint.insert(self.peers.hold_for_link(peer));
        self.peers.hold_again(endpoint);
        Ok(endpoint)
    }

    /// Runs each link's worker, cuts those that are over, and tells whether any found work.
    pub(super) fn progress_links(&mut self) -> bool {
        let (mut found_work, mut over) = (false, Vec::new());
        for (&number, link) in &self.links.open {
            // Its last messages are of no use, and UCX may abort if it answers them.
            if link.process.has_ended() {
                over.push(number);
                continue;
            }
            found_work |= link.worker.run();
            if link.is_dropped && link.endpoint.is_none_or(|it| self.peers.is_unused_by_link(it)) {
                over.push(number);
            }
        }
        over.into_iter().for_each(|number| self.cut(number, UCS_ERR_CONNECTION_RESET));
        found_work
    }

    /// Cuts a link now if that is proof enough. If not, progress does once its peer has ended.
    pub(super) fn try_to_cut(&mut self, number: u64) -> Result<()> {
        if let Some(link) = self.links.open.get(&number)
            && !link.process.must_end(self.context.bypass)?
        {
            self.cut(number, UCS_ERR_CANCELED);
        }
        Ok(())
    }

    pub(super) fn drop_link(&mut self, number: u64) {
        let Some(link) = self.links.open.get_mut(&number) else { return };
        link.is_dropped = true;
        if link.endpoint.is_none_or(|it| self.peers.is_unused_by_link(it)) {
            self.cut(number, UCS_ERR_CANCELED);
        }
    }

    pub(super) fn cut_all_links(&mut self) {
        while let Some((&number, _)) = self.links.open.first_key_value() {
            self.cut(number, UCS_ERR_CANCELED);
        }
    }

    /// Destroys a link's worker. What we had started on it fails with `status`.
    fn cut(&mut self, number: u64, status: Status) {
        let Some(OpenLink { worker, endpoint, end, .. }) = self.links.open.remove(&number) else {
            return;
        };
        if let Some(index) = endpoint {
            // What has succeeded already is told so.
            self.peers.take_turn(index, &mut self.context, &mut self.slots);
            let peer = &mut self.peers[index];
            peer.fail(status);
            // SAFETY: it is open, watched and has failed, so nothing starts on it again.
            unsafe { peer.close() };
            let _ = Deadline::after(PATIENCE).poll(|| {
                let found_work = worker.run();
                peer.reap();
                Ok(!found_work && peer.has_reaped(peer.mark()))
            });
            // A GPU may still be copying for a request that has not ended.
            let is_in_doubt = peer.has_request_on_gpu();
            for (_, key) in self.keys.iter_mut().filter(|(_, key)| key.peer == index) {
                key.unpacked = None;
            }
            // SAFETY: its worker is destroyed next, with no progress in between.
            unsafe { peer.forget_requests() };
            if is_in_doubt {
                let (peer, lists, news) = self.peers.with_lists(index);
                lists.abandon(peer, news);
            }
        }
        drop(worker);
        if let Some(index) = endpoint {
            self.peers.take_turn(index, &mut self.context, &mut self.slots);
            self.peers.let_go(index);
        }
        self.peers.news.push(News::Settled(end, Ok(())));
    }
}
