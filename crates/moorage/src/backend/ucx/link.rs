//! A connection to one peer that can be cut with proof.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::outcome::Awaited;
use super::process::Identity;
use super::rma::Connection;
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::region::{Completion, Rma};

/// A UCP worker that serves one peer, on the context and the registrations of its
/// [`Ucx`](super::Ucx). Both sides make one, swap [addresses](Self::address) and
/// [`connect`](Self::connect).
///
/// Nothing stops one peer of a shared worker. A link's worker can be destroyed, and
/// [`disconnect`](Self::disconnect) then gives the proof that [`Peer::recall`](crate::Peer::recall)
/// needs. If the peer is on this machine, its death also ends our own transfers at once.
///
/// Over TCP, open the `Ucx` with [`survive_tcp_resets`](super::UcxBuilder::survive_tcp_resets), or a
/// peer's death may abort this process.
///
/// Dropping it proves nothing. Its worker goes once its connection and windows are dropped too, and
/// our transfers have ended.
///
/// ```no_run
/// use std::time::Duration;
///
/// use moorage::{Peer, backend::ucx::Ucx};
///
/// # fn swap_with_peer(_: Vec<u8>) -> Vec<u8> { Vec::new() }
/// let ucx = Ucx::builder().survive_tcp_resets().open()?;
/// let (link, peer) = (ucx.link()?, Peer::new());
/// // SAFETY: the peer answers with the address of its own link.
/// let rma = unsafe { link.connect(&swap_with_peer(link.address())) }?;
/// // Loans go out, whose tickets `peer` owes. Then the peer stops answering.
/// link.disconnect(Duration::from_secs(5))?;
/// // SAFETY: it knew no other address of ours, and has been disconnected.
/// unsafe { peer.recall() };
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Debug)]
pub struct Link {
    /// Its end, which comes only with the proof while this value lives.
    end: Awaited,
    /// Its place in the worker's links.
    number: u64,
    own: Identity,
    address: Vec<u8>,
}

impl Link {
    pub(super) fn new(worker: &Arc<Worker>) -> Result<Self> {
        let own = Identity::own()?;
        let (number, address, outcome) = worker.lock()?.add_link()?;
        let end = Awaited { worker: Arc::clone(worker), outcome };
        Ok(Self { end, number, own, address: own.encode(&address) })
    }

    /// What the peer's link [connects](Self::connect) to. It names this process too, and is not in
    /// UCX's own format. Give it to one peer only.
    pub fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    /// Connects to the peer's link, once. Call it even if you only lend, since it tells the link
    /// whose end to watch. Over TCP it blocks until the peer's kernel answers.
    ///
    /// The connection never reconnects, and its windows are never
    /// [mapped](crate::region::Window::mapped).
    ///
    /// # Safety
    ///
    /// `address` comes from the link of the one process that is given this link's address. Its
    /// checksum only catches accidents.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a damaged address or a second call, and [`Error::Driver`] if the peer
    /// is gone. After that, [`disconnect`](Self::disconnect) still works.
    pub unsafe fn connect(&self, address: &[u8]) -> Result<Arc<dyn Rma>> {
        let (worker, (peer, address)) = (&self.end.worker, Identity::decode(address)?);
        // SAFETY: the caller vouches for the address.
        let endpoint =
            unsafe { worker.lock()?.connect_link(self.number, peer, self.own, address) }?;
        Ok(Arc::new(Connection::holding(worker, endpoint)))
    }

    /// Cuts the peer off. After `Ok`, neither it nor anything that it has sent touches our memory
    /// through this link. Other peers are not affected.
    ///
    /// Our own transfers on the link have then ended, unless they have GPU memory on this side and UCX
    /// could not cancel them. A list's buffers are then quarantined, and a window's must not be reused.
    ///
    /// A peer on this machine may have mapped our memory, so this waits for its process to end, unless
    /// `UCX_TLS` names only network transports. The manual's page `docs/ucx-failures.md` has the
    /// argument and what it assumes.
    ///
    /// # Errors
    ///
    /// [`Error::Timeout`] if that process lives on, and [`Error::Unsupported`] if its end cannot be
    /// seen. The link then works as before. End the peer, and call again.
    pub fn disconnect(&self, timeout: Duration) -> Result<()> {
        self.end.worker.lock()?.try_to_cut(self.number)?;
        let what = "waiting for the peer's process to end, until which it may reach our memory,";
        self.end.wait(timeout)?.then_some(()).ok_or(Error::Timeout { what, after: timeout })
    }

    /// As [`disconnect`](Self::disconnect), with no timeout. It sleeps as an awaited transfer does,
    /// and can be cancelled.
    pub async fn disconnect_async(&self) -> Result<()> {
        self.end.worker.lock()?.try_to_cut(self.number)?;
        poll_fn(|context| {
            if self.end.wait(Duration::ZERO)? {
                return Poll::Ready(Ok(()));
            }
            self.end.wake_on_change(context.waker());
            Poll::Pending
        })
        .await
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Ok(mut state) = self.end.worker.lock() {
            state.drop_link(self.number);
        }
    }
}
