//! The server's side of its talk with the other two processes.

use moorage::backend::ucx::Ucx;
use moorage::pool::{KeyWatch, Loan};
use moorage::{Access, Buffer, Descriptor, Pool};

use crate::Result;
use crate::link::Link;
use crate::order::{DONE, Order};

/// The process that runs [`peer`](crate::peer).
pub(crate) struct Peer<'a> {
    link: &'a Link,
    ucx: &'a Ucx,
    keys: KeyWatch,
}

impl<'a> Peer<'a> {
    pub(crate) fn new(link: &'a Link, ucx: &'a Ucx, cache: &Pool) -> Result<Self> {
        link.send(&ucx.address())?;
        Ok(Self { link, ucx, keys: cache.watch_keys() })
    }

    /// Tells it which of the cache's keys came and went since it was last told.
    pub(crate) fn tell_keys(&mut self) -> Result<()> {
        let changes = self.keys.changes();
        for extent in &changes.removed {
            Order::Forget(extent.generation()).send(self.link)?;
        }
        for extent in &changes.added {
            let whole = extent.describe(Access::REMOTE_READ | Access::REMOTE_WRITE)?;
            Order::Unpack(whole).send(self.link)?;
        }
        let (came, went) = (changes.added.len(), changes.removed.len());
        if came + went > 0 {
            println!("  the peer is told of keys: {came} came and {went} went");
        }
        Ok(())
    }

    /// Has it read or write `block`, as `access` says, and waits for that.
    pub(crate) fn lend(&mut self, block: Buffer, access: Access, tag: u8) -> Result<Buffer> {
        let (loan, ticket) = block.lend(access)?;
        // This costs next to nothing unless the cache's keys have changed.
        self.tell_keys()?;
        if !self.accepts(loan.descriptor(), tag)? {
            return Err("the peer lacks the key of a new loan".into());
        }
        // SAFETY: the peer answers only after its flush, and then leaves the block alone.
        unsafe { ticket.complete() };
        Ok(loan.wait()?)
    }

    /// Orders a transfer, which the peer refuses if it knows that the descriptor is stale.
    pub(crate) fn accepts(&self, descriptor: &Descriptor, tag: u8) -> Result<bool> {
        Order::Use(tag, descriptor.clone()).send(self.link)?;
        Ok(self.link.receive(self.ucx)?.ok_or("the peer left early")? == DONE)
    }
}

/// The process that runs [`neighbour`](crate::neighbour).
pub(crate) struct Neighbour<'a>(pub(crate) &'a Link);

impl Neighbour<'_> {
    /// Has it map and check `buffer`. The loan lasts until [`unmap_all`](Self::unmap_all).
    pub(crate) fn map(&self, buffer: Buffer, tag: u8) -> Result<Loan> {
        let (loan, ticket) = buffer.lend(Access::REMOTE_READ)?;
        self.ask(Order::Use(tag, loan.descriptor().clone()))?;
        // SAFETY: no transport has the descriptor, and the loan itself waits for the mapping.
        unsafe { ticket.complete() };
        Ok(loan)
    }

    pub(crate) fn unmap_all(&self) -> Result<()> {
        self.ask(Order::UnmapAll)
    }

    fn ask(&self, order: Order) -> Result<()> {
        order.send(self.0)?;
        self.0.receive_without_ucx()?.ok_or("the neighbour left early")?;
        Ok(())
    }
}
