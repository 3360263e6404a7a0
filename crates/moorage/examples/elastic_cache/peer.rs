//! The process that reaches the cache over UCX. It unpacks each key once, and not for every loan.

use std::collections::HashMap;

use moorage::backend::{host::Host, ucx::Ucx};
use moorage::region::Window;
use moorage::{Access, Descriptor, Kind, Pool};

use crate::link::Link;
use crate::order::{DONE, Order, STALE};
use crate::{PATIENCE, Result, contents, verify};

pub(crate) fn run(link: &Link) -> Result<()> {
    let ucx = Ucx::open()?;
    let pool = Pool::builder(Host::source(Kind::Host)?).require(ucx.domain()).build()?;
    let address = link.receive(&ucx)?.ok_or("the server sent no address")?;
    // SAFETY: the server's first message is its worker's address.
    let server = unsafe { ucx.connect(&address) }?;

    // The start of each extent and a window on it, by the generation of its key.
    let mut extents = HashMap::new();
    while let Some(message) = link.receive(&ucx)? {
        match Order::parse(&message)? {
            Order::Unpack(extent) => {
                // SAFETY: the server made the descriptor, and we touch only what it lends.
                let window = unsafe { extent.open(&*server) }?;
                extents.insert(extent.generation(), (extent.address(), window));
            }
            Order::Forget(generation) => drop(extents.remove(&generation)),
            Order::Use(tag, loan) => match extents.get(&loan.generation()) {
                Some((start, window)) => {
                    let offset = usize::try_from(loan.address().0 - start.0)?;
                    transfer(&pool, &**window, offset, &loan, tag)?;
                    link.send(DONE)?;
                }
                None => link.send(STALE)?,
            },
            Order::UnmapAll => return Err("the peer has no mappings".into()),
        }
    }
    Ok(())
}

/// Writes the bytes of `remote` if it is lent for that, and otherwise reads and checks them. They are at
/// `offset` in `window`.
fn transfer(
    pool: &Pool,
    window: &dyn Window,
    offset: usize,
    remote: &Descriptor,
    tag: u8,
) -> Result<()> {
    let writes = remote.access().contains(Access::REMOTE_WRITE);
    let mut block = pool.alloc(remote.len())?;
    if writes {
        block.as_mut_slice()?.copy_from_slice(&contents(tag, remote.len()));
    }
    let (local, ticket) = block.lend(Access::LOCAL)?;
    // SAFETY: the server lends its range until we answer. Ours is on loan until the ticket completes,
    // and after the flush UCX no longer touches it.
    unsafe {
        if writes { window.put(local.span(), offset) } else { window.get(local.span(), offset) }?;
        window.flush(PATIENCE)?;
        ticket.complete();
    }
    if writes { Ok(()) } else { verify(tag, local.wait()?.as_slice()?) }
}
