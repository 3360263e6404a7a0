//! The store's side of each decoder: what it owes, and getting that back when it dies.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use moorage::backend::ucx::{Link, Ucx};
use moorage::pool::BatchLoan;
use moorage::{Access, Batch, Peer};
use tokio::net::unix::OwnedReadHalf;
use tokio::process::Child;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use crate::Result;
use crate::channel::{self, Job, Loaned};
use crate::decoder::{DOOMED, SOUND};
use crate::model::Request;

pub(crate) struct Decoders(Vec<Decoder>);

pub(crate) struct Decoder {
    peer: Peer,
    jobs: UnboundedSender<Job>,
    is_gone: Arc<AtomicBool>,
}

impl Decoders {
    /// Starts the processes, and for each a task that ends when it has exited and owes nothing.
    pub(crate) async fn start(ucx: &Ucx) -> Result<(Self, JoinSet<Result<()>>)> {
        let (mut decoders, mut listeners) = (Vec::new(), JoinSet::new());
        for role in [SOUND, DOOMED, SOUND] {
            let (mut socket, process) = channel::spawn(role)?;
            let link = ucx.link()?;
            let _connection = channel::connect(&mut socket, &link).await?;

            let ((answers, mut orders), (jobs, mut queue)) =
                (socket.into_split(), unbounded_channel::<Job>());
            tokio::spawn(async move {
                while let Some(job) = queue.recv().await
                    && job.send(&mut orders).await.is_ok()
                {}
            });
            let (peer, is_gone) = (Peer::new(), Arc::default());
            decoders.push(Decoder { peer: peer.clone(), jobs, is_gone: Arc::clone(&is_gone) });
            listeners.spawn(async move {
                take_answers(answers, &peer).await;
                is_gone.store(true, Relaxed);
                take_back(link, &peer, process, role).await
            });
        }
        Ok((Self(decoders), listeners))
    }

    pub(crate) fn any(&self) -> Result<&Decoder> {
        let alive: Vec<_> = self.0.iter().filter(|it| !it.is_gone.load(Relaxed)).collect();
        Ok(fastrand::choice(alive).ok_or("no decoder is left")?)
    }
}

impl Decoder {
    /// Lends it a prompt to read and room for a reply, and waits until it has written that.
    pub(crate) async fn ask(
        &self,
        request: Request,
        prompt: Batch<'_>,
        reply: Batch<'_>,
    ) -> moorage::Result<()> {
        let (prompt, reply) = (prompt.ready().await?, reply.ready().await?);
        // Nothing is awaited from here to the message, so the decoder hears of every loan that it owes.
        let (_, prompt) = self.lend(prompt, Access::REMOTE_READ)?;
        let (loan, reply) = self.lend(reply, Access::REMOTE_WRITE)?;
        // It fails only if the decoder has died, and then both loans are recalled.
        let _ = self.jobs.send(Job { request, prompt, reply });
        loan.await
    }

    fn lend<'a>(
        &self,
        batch: Batch<'a>,
        access: Access,
    ) -> moorage::Result<(BatchLoan<'a>, Loaned)> {
        let (loan, ticket) = batch.lend(access)?;
        let loaned = Loaned { number: self.peer.owes(&ticket)?, list: loan.descriptor().clone() };
        Ok((loan, loaned))
    }
}

/// Ends each loan that the decoder answers, even if its request is long gone, until the socket closes.
async fn take_answers(mut answers: OwnedReadHalf, peer: &Peer) {
    while let Ok(number) = channel::receive_answer(&mut answers).await {
        // SAFETY: a decoder answers once its transfer is complete, and then leaves those blocks alone.
        unsafe { peer.complete(number) };
    }
}

async fn take_back(link: Link, peer: &Peer, mut process: Child, role: &str) -> Result<()> {
    // A closed socket is no proof yet: a put of the decoder's may still be on its way.
    link.disconnect_async().await?;
    let debts = peer.debts();
    // SAFETY: the disconnect has succeeded, and the decoder had no other way to our memory.
    unsafe { peer.recall() };

    let (status, loans, kib) = (process.wait().await?, debts.tickets, debts.bytes >> 10);
    println!("a decoder ended with {status}; {loans} loans of {kib} KiB were recalled");
    let is_as_planned = match role {
        DOOMED => status.signal() == Some(libc::SIGKILL) && loans > 0,
        _ => status.success() && loans == 0,
    };
    if is_as_planned { Ok(()) } else { Err(format!("a {role} decoder should not end so").into()) }
}
