//! The options of a UCX worker.

use std::time::Duration;

use super::Ucx;
use super::api::Api;
use super::context::Context;
use super::resets;
use crate::error::Result;

/// The options of a [`Ucx`], beside UCX's own `UCX_*` environment variables.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UcxBuilder {
    pub(super) progress_pause: Option<Duration>,
    pub(super) detects_dead_peers: bool,
    wants_wakeups: bool,
    survives_tcp_resets: bool,
}

impl UcxBuilder {
    /// Starts a thread that serves peers while the program computes. It ends with the worker.
    ///
    /// Once it has found no work for a while, it sleeps until UCX announces more, or for `pause`
    /// at most. Awaited transfers sleep too. So `pause` is what work that UCX does not announce may
    /// wait. With 100 ms an idle thread takes under 1% of a core, and 0 takes a whole one.
    pub fn progress_thread(self, pause: Duration) -> Self {
        Self { progress_pause: Some(pause), ..self }
    }

    /// Lets your own event loop drive the worker, through [`Ucx::wakeups`].
    pub fn wakeups(self) -> Self {
        Self { wants_wakeups: true, ..self }
    }

    /// Whether anything will sleep until UCX has work.
    pub(super) fn sleeps(&self) -> bool {
        self.wants_wakeups || self.progress_pause.is_some_and(|pause| !pause.is_zero())
    }

    /// Has UCX watch each peer, so that a dead one's windows fail on every transport within about
    /// `UCX_KEEPALIVE_INTERVAL` (20 s by default), and all that its connection held is freed.
    ///
    /// A peer that is killed as it sends over shared memory can still block the whole worker, unless it
    /// has a [link](Ucx::link).
    ///
    /// Links need it. Workers that connect to each other must agree on it.
    /// From UCX 1.16 on such a connection has no atomic operations, and they give
    /// [`Error::Unsupported`](crate::Error::Unsupported).
    pub fn detect_dead_peers(self) -> Self {
        Self { detects_dead_peers: true, ..self }
    }

    /// Keeps UCX from aborting this process when a TCP peer dies while we answer its get or put. It
    /// includes [`detect_dead_peers`](Self::detect_dead_peers).
    ///
    /// This is a hook, which stays for the life of the process and serves all its users of UCX: a
    /// send on a dead socket waits until UCX's next receive reports the death. Install it before
    /// other threads use UCX. [`open`](Self::open) fails if it cannot be installed.
    pub fn survive_tcp_resets(self) -> Self {
        Self { survives_tcp_resets: true, ..self.detect_dead_peers() }
    }

    /// Makes a context and a worker. It blocks while UCX opens its transports.
    pub fn open(self) -> Result<Ucx> {
        let api = Api::get()?;
        if self.survives_tcp_resets {
            resets::install(api)?;
        }
        Ucx::on(Context::new(api, &self)?, &self)
    }
}
