//! The socket between the store and a decoder. A real service would use its RPC layer.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net;
use std::sync::Arc;

use moorage::ListDescriptor;
use moorage::backend::ucx::Link;
use moorage::region::Rma;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::Result;
use crate::model::Request;

/// What the store asks of a decoder.
pub(crate) struct Job {
    pub(crate) request: Request,
    pub(crate) prompt: Loaned,
    pub(crate) reply: Loaned,
}

/// A loan, as its borrower sees it.
pub(crate) struct Loaned {
    /// What to answer when it has finished.
    pub(crate) number: u64,
    pub(crate) list: ListDescriptor,
}

/// Runs this program again with `role` as its argument, and the socket's far end as its input.
pub(crate) fn spawn(role: &str) -> Result<(UnixStream, Child)> {
    let (near, far) = net::UnixStream::pair()?;
    let mut command = Command::new(std::env::current_exe()?);
    let process = command.arg(role).stdin(OwnedFd::from(far)).kill_on_drop(true).spawn()?;
    Ok((for_tokio(near)?, process))
}

/// The far end, in the process that [`spawn`] started.
pub(crate) fn to_parent() -> Result<UnixStream> {
    for_tokio(io::stdin().as_fd().try_clone_to_owned()?.into())
}

fn for_tokio(socket: net::UnixStream) -> Result<UnixStream> {
    socket.set_nonblocking(true)?;
    Ok(UnixStream::from_std(socket)?)
}

/// Both ends call this first.
pub(crate) async fn connect(socket: &mut UnixStream, link: &Link) -> Result<Arc<dyn Rma>> {
    send_bytes(socket, &link.address()).await?;
    let theirs = receive_bytes(socket).await?;
    // SAFETY: the other end has sent its link's address, as this one did.
    Ok(unsafe { link.connect(&theirs) }?)
}

impl Job {
    pub(crate) async fn send(&self, socket: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        socket.write_u64(self.request.0).await?;
        for Loaned { number, list } in [&self.prompt, &self.reply] {
            socket.write_u64(*number).await?;
            send_bytes(socket, &list.to_bytes()).await?;
        }
        Ok(())
    }

    /// `None` after the last.
    pub(crate) async fn receive(socket: &mut UnixStream) -> Result<Option<Self>> {
        let request = match socket.read_u64().await {
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            number => Request(number?),
        };
        let (prompt, reply) = (Loaned::receive(socket).await?, Loaned::receive(socket).await?);
        Ok(Some(Self { request, prompt, reply }))
    }
}

impl Loaned {
    async fn receive(socket: &mut UnixStream) -> Result<Self> {
        let number = socket.read_u64().await?;
        Ok(Self { number, list: ListDescriptor::from_bytes(&receive_bytes(socket).await?)? })
    }
}

pub(crate) async fn answer(socket: &mut UnixStream, number: u64) -> io::Result<()> {
    socket.write_u64(number).await
}

pub(crate) async fn receive_answer(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<u64> {
    socket.read_u64().await
}

async fn send_bytes(socket: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    socket.write_u16(bytes.len().try_into()?).await?;
    Ok(socket.write_all(bytes).await?)
}

async fn receive_bytes(socket: &mut UnixStream) -> Result<Vec<u8>> {
    let mut bytes = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut bytes).await?;
    Ok(bytes)
}
