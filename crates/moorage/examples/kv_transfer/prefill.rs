//! The process that sends: it computes each block, and writes it where `decode` asks.

use moorage::backend::{host::Host, ucx::Ucx};
use moorage::pool::BlockPool;
use moorage::region::{Domains, Rma};
use moorage::{Access, Descriptor, Kind};

use crate::link::Link;
use crate::{BLOCK_LEN, BLOCKS, LATE, PATIENCE, Result, contents};

pub(crate) fn run(link: &Link) -> Result<()> {
    let ucx = Ucx::open()?;
    let pool = BlockPool::builder(Host::source(Kind::Host)?, BLOCK_LEN)
        .domains(Domains::new().require(ucx.domain()))
        .build()?;
    let address = link.receive(&ucx)?.ok_or("decode sent no address")?;
    // SAFETY: the first message of `decode` is its worker's address.
    let decode = unsafe { ucx.connect(&address) }?;

    let serve = |request: &[u8]| {
        let (&id, descriptor) = request.split_first().ok_or("a request is empty")?;
        write_block(&pool, &*decode, id, &Descriptor::from_bytes(descriptor)?)?;
        link.send(&[id])
    };
    let next = || link.receive(&ucx);

    let mut held_back = None;
    for id in 0..BLOCKS {
        let request = next()?.ok_or("decode left early")?;
        if id == LATE { held_back = Some(request) } else { serve(&request)? }
    }
    // By now `decode` has given up on this one, and has filled other blocks.
    held_back.iter().try_for_each(|request| serve(request))?;
    while let Some(request) = next()? {
        serve(&request)?;
    }
    Ok(())
}

fn write_block(pool: &BlockPool, decode: &dyn Rma, id: u8, target: &Descriptor) -> Result<()> {
    let mut block = pool.acquire()?;
    block.as_mut_slice()?.copy_from_slice(&contents(id));

    // UCX reads the block after `put` has returned, so this side needs a loan too. An error below
    // drops the ticket, which keeps the block out of use for good.
    let (loan, ticket) = block.lend(Access::LOCAL)?;
    // SAFETY: `decode` made the descriptor, and lends the range until we report. Our own bytes stay
    // as they are until the ticket completes, and after the flush UCX no longer reads them.
    unsafe {
        let window = target.open(decode)?;
        window.put(loan.span(), 0)?;
        window.flush(PATIENCE)?;
        ticket.complete();
    }
    Ok(())
}
